from gradcost import Client
from gradcost.schema.answers import Fit
from gradcost.service.placement import Demand
from gradcost.service.store import lanes
from gradcost.spec import parse_spec
from tests.support.queueing import claim
from tests.support.specs import MLP

NOTHING = Fit(
    fits=False,
    budget_bytes=1,
    best=None,
    candidates=[],
    alternatives=[],
    snippet=None,
    notes=["no"],
)


def test_a_fit_is_a_job_that_a_worker_without_its_gpu_can_answer(api, database):
    client, spec = Client(api.url), {"model": MLP, "device": "cuda"}
    handle = client.fit(spec, "1kB", devices=4, idempotency_key="k")
    assert client.fit(spec, 1000, devices=4, idempotency_key="k").id == handle.id
    asked = {"json": {"spec": spec, "budget": 5}, "headers": {"Idempotency-Key": "k"}}
    assert api.post("/v1/fits", **asked).status_code == 409
    assert [head.demand.stages for head in lanes.heads(database)] == [4]
    waiting = api.get(f"/v1/fits/{handle.id}").json()
    assert (waiting["kind"], waiting["question"]["budget"], waiting["answer"]) == (
        "fit",
        1000,
        None,
    )
    assert claim(database).answer(NOTHING, "")
    assert handle.wait() == NOTHING
    assert [job.name for job in client.jobs(strategy="fit")] == ["layers-fit"]
    assert ",fit,succeeded," in api.get("/v1/jobs?strategy=fit&format=csv").text
    assert "/v1/fits/" in api.get(f"/v1/jobs/{handle.id}/profile").json()["error"]["message"]
    assert api.get(f"/v1/fits/{client.submit(spec).id}").status_code == 404


def test_an_estimate_for_gpus_takes_one_device_of_any_kind(api, database):
    spec = {"model": MLP, "device": "cuda", "estimate": True, "strategy": "pipeline"}
    job = Client(api.url).submit(spec)
    assert Demand.of(parse_spec(spec).model_dump(mode="json")).stages == 1
    assert claim(database, devices=["cuda:0", "cpu"]).job_id == job.id
    assert job.state().devices == ["cpu"]
