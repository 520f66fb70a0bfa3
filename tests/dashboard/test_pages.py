"""The pages in Chromium."""

import re

from playwright.sync_api import expect
from pytest import approx

from gradcost import Client
from gradcost.report.html.standalone import standalone_page
from gradcost.schema.job import Failure, Hardware, Worker
from gradcost.service.store import tokens, workers
from gradcost.units import format_bytes
from tests.report import watched
from tests.support.browsing import drawn, skip_to_refresh, visit, was_refused
from tests.support.measuring import profile_of
from tests.support.processes import Running, gradcost
from tests.support.queueing import claim, saved, submit
from tests.support.servers import on_sqlite
from tests.support.specs import MLP, ROOT

# Markup for a page and for a template, and a way out of a script element.
NASTY = "</script><img src=x onerror=alert(1)><a href='//e.example'>%{y}</a>\"{{7*7}}"


def test_a_newcomer_runs_two_jobs_and_compares_them(page, tmp_path):
    with Running(
        "up", "--port", 0, "--device", "cpu", environment={"GRADCOST_DATA": str(tmp_path)}
    ) as up:
        page.goto(up.url)
        page.get_by_role("button", name="Run: A Newton step").click()
        expect(page.locator("#strategy")).to_contain_text("Curvature blocks")
        page.get_by_role("link", name="Run again with changes").click()
        text = page.get_by_label("Edit the spec")
        text.fill(
            re.sub(
                r"strategy:.*(?=optimizer:)", "strategy: plian\n", text.input_value(), flags=re.S
            )
        )
        page.get_by_role("button", name="Run the spec").click()
        expect(text).to_have_accessible_description(re.compile("strategy: unknown kind.*'plain'"))
        was_refused(page, 422)
        text.fill(text.input_value().replace("plian", "plain"))
        page.get_by_role("button", name="Run the spec").click()
        expect(page.locator("#headline")).to_contain_text("Not needed")
        plain, newton = Client(up.url).jobs()
        page.get_by_role("link", name="Jobs", exact=True).click()
        for name in ("sigmoid_mlp-plain", "sigmoid_mlp-hbp"):
            page.get_by_label(f"Compare {name}").press("Space")
        page.get_by_role("button", name="Compare").press("Enter")
        page.wait_for_url(f"**/compare?base={newton.id}&head={plain.id}")
        drawn(page)
        expect(page.locator("#headline .big").first).to_have_text(
            format_bytes(plain.peak_bytes - newton.peak_bytes)
        )
        expect(page.locator("#overlaid .trace")).to_have_count(2)
        page.get_by_role("link", name="sigmoid_mlp-plain").click()
        page.get_by_role("link", name="Fit it").click()
        page.get_by_label("Budget").fill("lots")
        page.get_by_label("Budget").press("Enter")
        expect(page.get_by_label("Budget")).to_have_accessible_description(re.compile("not a size"))
        was_refused(page, 422)
        page.get_by_label("Budget").fill("1GB")
        page.get_by_label("Budget").press("Enter")
        expect(page.locator("#answer")).to_contain_text(
            f"plain, at {format_bytes(plain.peak_bytes)}"
        )
        drawn(page)
        page.get_by_role("link", name="API").click()
        expect(page.locator("#routes")).to_contain_text("/v1/history")


@on_sqlite
def test_an_error_stands_at_its_field_and_the_list_follows_the_job(
    page, api, database, mlp_profile
):
    page.goto(f"{api.url}/new")
    page.get_by_label("Zoo model").select_option("deep_mlp")
    page.get_by_role("textbox", name="width").fill("32")
    page.get_by_label("Strategy").select_option("pipeline")
    page.get_by_label("Micro-batches").fill("64")
    page.get_by_label("Micro-batches").press("Enter")
    expect(page.get_by_label("Micro-batches")).to_have_accessible_description(
        re.compile("8 or fewer")
    )
    was_refused(page, 422)
    page.get_by_label("Batch size").fill("64")
    page.get_by_label("Batch size").press("Enter")
    expect(page.locator("#progress")).to_contain_text("no worker is running")
    (job,) = Client(api.url).jobs()
    assert (job.spec["model"]["args"], job.spec["strategy"]["microbatches"]) == ({"width": 32}, 64)
    page.clock.install()
    page.goto(api.url)
    (tick := page.get_by_label("Compare deep_mlp")).press("Space")
    claim(database).fail(Failure(kind="crash", message="it broke"), "")
    skip_to_refresh(page)
    expect(page.locator("#jobs .status")).to_have_text("failed")
    expect(tick).to_be_checked(), expect(tick).to_be_focused()
    page.get_by_label("Status").select_option("queued")
    page.get_by_role("button", name="Filter").click()
    page.wait_for_url(f"{api.url}/?status=queued")
    expect(page.locator("#jobs")).to_contain_text("No job matches")


@on_sqlite
def test_the_table_and_the_icicle_agree_with_the_routes_and_live_in_the_url(
    page, api, database, mlp_profile
):
    job = f"/jobs/{saved(database, mlp_profile)}"
    visit(page, api.url + job)
    page.get_by_label("By op").check()
    page.get_by_label("Inside the module").fill("2")
    page.get_by_role("button", name="Allocated").press("Enter")
    page.get_by_label("Zoom to").select_option(label="(the model)")
    expected = api.get(f"/v1{job}/functions?group=op&module=2&sort=self_used_bytes&limit=15").json()
    visit(page, page.url)
    cells = [row.split("\t") for row in page.locator("#functions-table tbody tr").all_inner_texts()]
    assert [(row[0], row[3]) for row in cells] == [
        (row["key"], format_bytes(row["self_used_bytes"])) for row in expected["items"]
    ]
    expect(page.locator(".slice").first).to_have_attribute("data-module", ".")
    page.locator(".trail").get_by_role("button", name="step").click()
    shares = dict(
        page.locator(".slice").evaluate_all(
            "all => all.map(s => [s.dataset.module, parseFloat(s.style.width) / 100])"
        )
    )
    for row in api.get(f"/v1{job}/modules").json()["items"]:
        share = shares.get("outside" if row["module"] is None else f".{row['module']}", 0)
        assert share == approx(row["at_peak_bytes"] / mlp_profile.memory.peak_bytes, abs=5e-4)


@on_sqlite
def test_users_text_stays_text_on_every_page_at_phone_width_in_the_dark(
    page, api, database, mlp_profile
):
    def nasty(rows, *fields):
        return [row.model_copy(update=dict.fromkeys(fields, NASTY)) for row in rows]

    sites = nasty(mlp_profile.memory.at_peak_sites, "module", "source", "function")
    profile = mlp_profile.model_copy(
        update={
            "functions": nasty(mlp_profile.functions, "name", "module", "source"),
            "memory": mlp_profile.memory.model_copy(
                update={"at_peak_sites": sites, "leak_sites": sites}
            ),
            "notes": [NASTY],
            "lines": {NASTY: NASTY},
        }
    )
    own = {
        "name": NASTY,
        "labels": {"branch": NASTY, "commit": NASTY},
        "environment": {"device_name": NASTY},
    }
    ids = [saved(database, profile, log=NASTY, peak_bytes=peak, **own) for peak in (10**6, 10**7)]
    model = {"kind": "python", "factory": "<b onclick=alert(1)>a.py:f"}
    ids += [saved(database, mlp_profile, model=model, loss=None, reduction=None, name=NASTY)]
    ids += [submit(database, name=NASTY)]
    claim(database).fail(Failure(kind="crash", message=NASTY, traceback=NASTY), NASTY)
    submit(database, name=NASTY, device="cuda")
    hardware = {"cpu": Hardware(name=NASTY, memory_bytes=1)}
    workers.announce(
        database, Worker(id=NASTY, devices=["cpu"], hardware=hardware, allow_code=True), 99
    )
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    history = str(api.build_request("GET", "/history", params={"name": NASTY, "module": NASTY}).url)
    paths = [
        "/",
        f"/jobs/{ids[0]}",
        f"/jobs/{ids[3]}",
        f"/new?from={ids[0]}",
        "/workers",
        "/history",
    ]
    paths += [f"/compare?base={ids[2]}&head={ids[0]}", "/compare?job=" + "&job=".join(ids)]
    for url in [*(api.url + path for path in paths), history]:
        policy = page.goto(url).headers["content-security-policy"]
        assert re.search(r"script-src 'self' 'sha256-[^' ]*';", policy)
        drawn(page)
        assert "onerror=alert(1)" in page.locator("main").text_content(), url
        assert (
            page.locator("main img, main [onclick], a[href*='e.example']:not([href^='/'])").count()
            == 0
        ), url
        assert page.locator("svg a").count() == 0, url
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, url
    regressed = page.locator(".environment", has_text="regressed").locator(".chart").first
    ring = regressed.evaluate("chart => gradcost.data(chart.id).data.at(-1)")
    assert (ring["name"], ring["y"]) == ("regression", [10])
    regressed.scroll_into_view_if_needed()
    regressed.locator(".point").nth(1).hover(force=True)
    expect(regressed.locator(".hovertext")).to_contain_text("</script><img src=x")
    regressed.locator(".point").nth(1).click(force=True)
    page.wait_for_url(f"**/jobs/{ids[1]}")
    drawn(page)
    colour = "getComputedStyle(document.querySelector('#live .trace path')).fill"
    assert page.evaluate(colour) == "rgb(108, 155, 212)"
    page.get_by_label("Switch between light and dark").press("Enter")
    page.wait_for_function(f"() => {colour} === 'rgb(121, 166, 220)'")


def test_a_saved_page_opens_without_a_server_with_its_strategys_panel(page, tmp_path):
    file = tmp_path / "page.html"
    assert gradcost("run", ROOT / "examples/leaky.yaml", "--html", file, cwd=ROOT).returncode == 0
    visit(page, file.as_uri())
    expect(page.locator("#leak")).to_contain_text("self.norms.append")
    for strategy, words, has_predictions in [
        ("checkpoint", "Measured step peak", True),
        ({"kind": "quantities", "names": ["variance"]}, "0.weight", False),
        ({"kind": "pipeline", "stages": 1}, "Predicted for other numbers of devices", True),
    ]:
        file.write_text(standalone_page(profile_of(MLP, strategy=strategy, steps=1)))
        visit(page, file.as_uri())
        expect(page.locator("#strategy")).to_contain_text(words)
        assert bool(page.locator("#strategy .predicted").count()) == has_predictions
        assert page.locator("#headline .predicted").count() == 0
    file.write_text(standalone_page(profile_of(MLP, strategy="checkpoint", estimate=True)))
    visit(page, f"{file.as_uri()}?by=flops")
    # The peak, and its two parts.
    expect(page.locator("#headline .predicted")).to_have_count(3)
    assert not re.search(r"\d (ms|µs)|NaN|[Mm]easured", page.locator("main").inner_text())


@on_sqlite
def test_an_uploaded_scripts_texts_stay_text_and_fit_a_phone(page, api, mlp_profile, tmp_path):
    sites = [watched.site(NASTY, 4, NASTY)]
    growth = {**watched.LEAK, **watched.GARBAGE, **watched.HOST_LEAK}
    growth |= dict.fromkeys(["leak_sites", "garbage_sites", "host_leak_sites"], sites)
    running = watched.script(mlp_profile, ["python", "a.py", NASTY, "x" * 200], **growth)
    running = running.model_copy(update={"weight_dtypes": ["bf16"]})
    # Where the weights' dtypes are not known, the spec's default must not pass for them.
    older = mlp_profile.model_copy(update={"weight_dtypes": None})
    profiles = [watched.with_ranks(running, {}), watched.out_of_memory(older, source=NASTY)]
    ran, failed = (
        Client(api.url).upload_profile(profile.model_copy(update={"lines": {NASTY: NASTY}})).id
        for profile in profiles
    )
    (file := tmp_path / "page.html").write_bytes(api.get(f"/v1/jobs/{failed}/html").content)
    paths = ["/", f"/jobs/{ran}", f"/jobs/{failed}", f"/compare?base={ran}&head={failed}"]
    page.set_viewport_size({"width": 360, "height": 740})
    for url in [*(api.url + path for path in paths), file.as_uri()]:
        visit(page, url)
        shown = page.locator("main").inner_text()
        assert "onerror=alert(1)" in shown and "uploaded" in shown, url
        assert not re.search("NaN|fp32|Fit it", shown), url
        assert "bf16 weights" in shown or not url.endswith(f"/jobs/{ran}")
        assert page.locator("main img, svg a").count() == 0, url
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, url
    expect(page.locator("#headline")).to_contain_text("asking for 4.00 GB more")
    expect(page.locator("#icicle .slice")).not_to_have_count(0)


@on_sqlite
def test_signing_in_leads_back_and_another_sites_page_cannot_use_the_session(page, api, database):
    secret = tokens.create(database, "me", ["read", "submit"])[1]
    page.goto(f"{api.url}/workers")
    page.get_by_label("Token").fill(secret)
    page.get_by_label("Token").press("Enter")
    page.wait_for_url(f"{api.url}/workers")
    assert page.evaluate("document.cookie") == ""
    # Another port is the same site, so the browser does send the cookie.
    spec = "model: {kind: zoo, name: gpt}"
    form = f'<form method=post action="{api.url}/new"><button name=spec value="{spec}">'
    page.route(
        "http://127.0.0.1:1024/", lambda route: route.fulfill(body=form, content_type="text/html")
    )
    page.goto("http://127.0.0.1:1024/")
    page.get_by_role("button").click()
    expect(page.locator("h1")).to_have_text("Cross site")
    was_refused(page, 403)
    assert list(Client(api.url, secret).jobs()) == []
    page.goto(api.url)
    page.get_by_role("button", name="Sign out me").click()
    page.wait_for_url("**/signin")
    page.goto(api.url)
    expect(page.locator("h1")).to_have_text("Sign in")
