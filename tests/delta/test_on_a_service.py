"""A history and the compare page go by the same rule as the gate."""

from tests.support.queueing import saved
from tests.support.runs import MB, RANDOM, run, site, with_memory

FACTORY = {"model": {"kind": "python", "factory": "net.py:make"}, "loss": None, "reduction": None}


def trends(api):
    points = api.get("/v1/history", params={"name": "net"}).json()["items"]
    return [point["trend"] for point in points[::-1]]


def test_chance_is_no_trend_and_the_page_says_so(api, database, mlp_profile):
    model = RANDOM["long-tailed lengths"]
    runs = [run(mlp_profile, own, n) for n, own in enumerate([model] * 3 + [model.but(moments=3)])]
    ids = [saved(database, profile, name="net") for profile in runs]
    assert abs(runs[1].memory.peak_bytes - runs[0].memory.peak_bytes) > 5 * MB
    assert trends(api) == ["first", "unchanged", "unchanged", "regressed"]
    page = api.get("/compare", params={"base": ids[0], "head": ids[1]}).text
    assert "so it gets no verdict" in page
    assert "which may be chance" in page


def test_garbage_and_the_hosts_leak_are_trends_and_rows(api, database, mlp_profile):
    def point(garbage, host):
        profile = with_memory(
            mlp_profile,
            garbage_bytes_per_step=garbage,
            host_leak_bytes_per_step=host,
            host_leak_sites=[site(host, "net.py:3", "<b>kept (a list)")] if host else [],
        )
        return saved(database, profile, name="net", **FACTORY)

    figures = [(None, None), (4, 0), (0, 0), (0, MB), (0, MB + 5000), (4, MB)]
    ids = [point(*pair) for pair in figures]
    assert trends(api) == ["first", "unchanged", "improved", "regressed", "unchanged", "regressed"]
    page = api.get("/compare", params={"base": ids[2], "head": ids[3]}).text
    assert "Causes of the host leak" in page
    assert "held by &lt;b&gt;kept (a list)" in page
    assert "Garbage a step" not in page
