import gzip
import json
from types import SimpleNamespace

import pytest

from gradcost import Client, JobFailedError, ServiceError, Spec
from gradcost.errors import SettingError
from gradcost.schema.job import Failure, Worker
from gradcost.service.store import workers
from gradcost.spec import ZooModel
from gradcost_api.routes import jobs as job_routes
from tests.support.processes import eventually
from tests.support.queueing import claim
from tests.support.specs import MLP, factory


def submit(api, **fields):
    return api.post("/v1/jobs", json={"model": MLP, **fields}).json()["id"]


def listed(api, **query):
    return [job["id"] for job in api.get("/v1/jobs", params=query).json()["items"]]


def test_a_spec_is_taken_in_each_syntax(api):
    bodies = {
        "application/json; charset=utf-8": b'{"model": {"kind": "zoo", "name": "gpt"}}',
        "application/x-yaml": "model: {kind: ZOO, name: gpt}\r\n".encode("utf-16"),
        "application/toml": b'[model]\nkind = "zoo"\nname = "gpt"',
    }
    for content_type, body in bodies.items():
        reply = api.post("/v1/jobs", content=body, headers={"Content-Type": content_type})
        job = reply.json()
        assert (reply.status_code, job["status"], job["error"]) == (202, "queued", None)
        assert (job["spec"]["name"], job["spec"]["batch_size"]) == ("gpt-plain", 8)
        assert api.get(reply.headers["Location"]).json() == job
        assert job["created_at"].endswith("Z")


def test_an_idempotency_key_gives_the_same_job_for_the_same_spec_only(api):
    def post(seed):
        return api.post(
            "/v1/jobs", json={"model": MLP, "seed": seed}, headers={"Idempotency-Key": "k"}
        )

    first, again, other = post(0), post(0), post(1)
    assert (again.status_code, again.json()["id"]) == (202, first.json()["id"])
    assert (other.status_code, other.json()["error"]["kind"]) == (409, "conflict")
    assert len(listed(api)) == 1


def test_filters_combine(api):
    a = submit(api, name="a", labels={"team": "x:y", "gpu": 1})
    b = submit(api, name="b", labels={"team": "x:y"})
    c = submit(api, name="a")
    api.post(f"/v1/jobs/{c}/cancel")
    assert listed(api, name="", status="", strategy="", label="", cursor="") == [c, b, a]
    assert listed(api, name="a") == [c, a]
    assert listed(api, name="a", status="queued", strategy="plain") == [a]
    assert listed(api, label="team:x:y") == [b, a]
    assert listed(api, label=["team:x:y", "gpu:1"]) == [a]
    assert listed(api, strategy="other") == []


def test_pages_neither_skip_nor_repeat_while_jobs_arrive(api):
    expected = [submit(api) for _ in range(6)][::-1]
    pages, cursor = [], ""
    while cursor is not None:
        page = api.get("/v1/jobs", params={"limit": 2, "cursor": cursor}).json()
        pages.append([job["id"] for job in page["items"]])
        cursor = page["next"]
        submit(api)
    assert pages == [expected[:2], expected[2:4], expected[4:]]


def test_wait_answers_when_the_job_ends_or_the_time_does(api, database, monkeypatch):
    job_id, pauses = submit(api), []
    failure = Failure(kind="model_error", message="no", traceback="line 1")

    async def sleep(seconds):
        pauses.append(seconds)
        if sum(pauses) > 1:
            claim(database).fail(failure, "its log")

    monkeypatch.setattr(job_routes, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(job_routes, "time", SimpleNamespace(monotonic=lambda: sum(pauses)))
    assert api.get(f"/v1/jobs/{job_id}?wait=0.5").json()["status"] == "queued"
    assert sum(pauses) == pytest.approx(0.5)
    job = api.get(f"/v1/jobs/{job_id}?wait=1000").json()
    assert sum(pauses) < 1.1
    assert (job["status"], job["error"]) == ("failed", failure.model_dump())
    assert api.get(f"/v1/jobs/{job_id}/log").text == "its log"


def test_a_queued_job_says_why_it_waits(api, database):
    def why(**fields):
        return api.get(f"/v1/jobs/{submit(api, **fields)}").json()["progress"]

    assert why() == "waiting: no worker is running"
    workers.announce(database, Worker(id="w", devices=["cpu"], allow_code=False), 60)
    assert why() == "waiting for its turn"
    assert [worker["id"] for worker in api.get("/v1/workers").json()["items"]] == ["w"]
    assert why(device="cuda") == "waiting: no worker with a cuda device is running"
    assert why(model=factory("plain")) == "waiting: no worker with --allow-code is running"


def test_the_api_requeues_the_job_of_the_last_worker_to_die(api, database):
    job_id = submit(api)
    claim(database, seconds=-1)
    assert eventually(lambda: listed(api, status="queued")) == [job_id]


def test_results_are_served_and_functions_can_be_narrowed(api, database, mlp_profile):
    job = f"/v1/jobs/{submit(api)}"
    assert [api.get(f"{job}/{part}").status_code for part in ("profile", "trace")] == [409, 409]
    claim(database).succeed(mlp_profile, gzip.compress(b'{"traceEvents": []}'), "")
    profile = json.loads(mlp_profile.model_dump_json())
    rows = profile["functions"]

    def functions(**query):
        return api.get(f"{job}/functions", params=query).json()

    assert api.get(f"{job}/profile").json() == profile
    assert api.get(f"{job}/trace").json() == {"traceEvents": []}
    assert api.get(job).json()["peak_bytes"] == profile["memory"]["peak_bytes"]
    assert functions() == {"items": rows, "next": None}
    nodes = [row for row in rows if (row["module"], row["kind"]) == ("2", "autograd")]
    assert functions(module="2", kind="autograd", phase="backward")["items"] == nodes != []
    first = functions(sort="self_used_bytes", limit=3)
    second = functions(sort="self_used_bytes", limit=3, cursor=first["next"])
    ranked = sorted(rows, key=lambda row: -row["self_used_bytes"])
    assert first["items"] + second["items"] == ranked[:6]
    assert api.post(f"{job}/cancel").status_code == 409


def test_the_openapi_document_refers_only_to_schemas_that_it_has(api):
    reply = api.get("/openapi.json")
    names = {part.partition('"')[0] for part in reply.text.split("#/components/schemas/")[1:]}
    assert {"Spec", "Profile", "Job"} <= names <= reply.json()["components"]["schemas"].keys()


def test_the_client_lists_cancels_and_raises(api):
    with Client(str(api.base_url)) as client:
        handles = [client.submit({"model": MLP, "labels": {"n": n % 2}}) for n in range(103)]
        assert [job.id for job in client.jobs(labels={"n": "0"})] == [h.id for h in handles[::-2]]
        assert client.submit(Spec(model=ZooModel(name="gpt"))).state().name == "gpt-plain"
        with pytest.raises(SettingError, match="ASCII"):
            client.submit({"model": MLP}, idempotency_key="größe")
        with pytest.raises(TimeoutError, match="still queued"):
            handles[0].wait(timeout=0)
        assert handles[0].cancel().status == handles[0].cancel().status == "cancelled"
        with pytest.raises(JobFailedError, match="cancelled"):
            handles[0].wait()
        with pytest.raises(ServiceError) as refusal:
            client.job("absent").wait()
    assert (refusal.value.status, refusal.value.kind) == (404, "not_found")
