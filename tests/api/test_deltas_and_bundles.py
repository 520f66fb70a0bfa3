import gzip

from gradcost import Client, compare
from gradcost.schema import bundle
from tests.support.measuring import profile_of
from tests.support.queueing import claim
from tests.support.specs import MLP
from tests.test_bundle import zipped


def test_a_delta_is_the_comparison_of_two_stored_profiles(api, database, mlp_profile):
    profiles, client = [mlp_profile, profile_of(MLP, batch_size=64)], Client(str(api.base_url))
    base, head, waiting = (client.submit({"model": MLP}).id for _ in range(3))
    for profile in profiles:
        claim(database).succeed(profile, gzip.compress(b"{}"), "")
    assert client.delta(base, head) == compare(*profiles)
    for query, status in [({"head": waiting}, 409), ({"head": "nothing"}, 404), ({}, 422)]:
        assert api.get("/v1/deltas", params={"base": base, **query}).status_code == status


def test_a_bundle_is_stored_once_under_its_own_digest(api):
    content, escaping = zipped([("a.py", "")]), zipped([("../a.py", "")])
    digest = bundle.digest_of(content)
    path, spec = f"/v1/bundles/{digest}", {"model": MLP, "source": {"bundle": digest}}
    assert api.get(path).status_code == 404
    assert "source.bundle" in api.post("/v1/jobs", json=spec).json()["error"]["message"]
    assert api.put(path, content=escaping).json()["error"]["kind"] == "invalid_bundle"
    assert api.put(f"/v1/bundles/{bundle.digest_of(escaping)}", content=escaping).status_code == 422
    assert api.put("/v1/bundles/short", content=content).status_code == 422
    assert [api.put(path, content=content).status_code for _ in range(2)] == [200, 200]
    assert api.get(path).json() == {"digest": digest, "bytes": len(content)}
    assert api.post("/v1/jobs", json=spec).status_code == 202
    spec["source"]["directory"] = "../.."
    assert api.post("/v1/jobs", json=spec).status_code == 422


def test_a_bundle_is_code_and_has_a_size_limit(api, database, monkeypatch):
    digest = Client(str(api.base_url)).upload(zipped([("a.py", "")]))
    api.post("/v1/jobs", json={"model": MLP, "source": {"bundle": digest}})
    assert claim(database) is None
    monkeypatch.setattr(bundle, "MAX_BUNDLE_BYTES", 100)
    assert api.put(f"/v1/bundles/{digest}", content=iter([bytes(60)] * 3)).status_code == 413
