"""A profile that was measured elsewhere is a job like any other, and is trusted in nothing."""

import copy
import json
import math
import random
import socket
from contextlib import closing
from datetime import timedelta
from functools import reduce
from operator import getitem

import pytest

from gradcost import Client
from gradcost.errors import JobFailedError, ServiceError
from gradcost.service.store import jobs, listing, results, retention, transfer
from gradcost.service.store.migrate import open_database
from gradcost.service.uploads import reading
from gradcost.service.uploads.faults import ProfileError
from tests.api.test_access import bearer
from tests.report import watched
from tests.store.test_migrate import HERE, restored
from tests.support.measuring import profile_of
from tests.support.queueing import claim, saved
from tests.support.servers import on_sqlite
from tests.support.serving import serving
from tests.support.specs import MLP

JSON = {"Content-Type": "application/json"}
GONE = object()


def post(api, document, **headers):
    content = document if isinstance(document, bytes) else json.dumps(document).encode()
    return api.post("/v1/profiles", content=content, headers=JSON | headers)


def edited(document, place, value):
    document = copy.deepcopy(document)
    holder = reduce(getitem, place[:-1], document)
    if value is GONE:
        del holder[place[-1]]
    else:
        holder[place[-1]] = value
    return document


def assert_served(api, job, other):
    own = ("", "/profile", "/functions?group=line", "/modules?format=csv", "/trace", "/log")
    paths = [f"/v1/jobs/{job['id']}{part}" for part in own]
    paths += ["/", f"/jobs/{job['id']}", f"/new?from={job['id']}", "/metrics", "/v1/names"]
    paths += ["/v1/jobs?format=csv&sort=step_seconds&limit=1", "/v1/functions?limit=2"]
    for base, head in ((job["id"], other), (other, job["id"])):
        paths += [f"{path}?base={base}&head={head}" for path in ("/compare", "/v1/deltas")]
    paths += [f"/compare?job={job['id']}&job={other}&per={per}" for per in ("step", "sample")]
    for path in paths:
        assert api.get(path).status_code == 200, path
    for path in ("/history", "/v1/history"):
        query = {"name": job["name"], "limit": 3}
        assert api.get(path, params=query).status_code == 200, path


@pytest.fixture
def document(mlp_profile):
    return mlp_profile.model_dump(mode="json")


def test_an_upload_is_a_finished_job_that_is_marked(api, database, mlp_profile, document):
    measured = saved(database, mlp_profile)
    reply = post(api, document)
    job = reply.json()
    assert (reply.status_code, reply.headers["Location"]) == (201, f"/v1/jobs/{job['id']}")
    assert (job["status"], job["uploaded"], job["ran_on"]) == ("succeeded", True, "cpu")
    assert api.get(f"/v1/jobs/{job['id']}/profile").json() == document
    assert [item["uploaded"] for item in api.get("/v1/jobs").json()["items"]] == [True, False]
    rows = api.get("/v1/jobs?format=csv").text.splitlines()
    assert [row.rpartition(",")[2] for row in rows] == ["uploaded", "true", "false"]
    points = api.get("/v1/history", params={"name": job["name"]}).json()["items"]
    assert [(p["uploaded"], p["trend"]) for p in points] == [(True, "unchanged"), (False, "first")]
    pages = ["/", f"/jobs/{job['id']}", f"/v1/jobs/{job['id']}/html"]
    pages += [f"/history?name={job['name']}", f"/compare?base={measured}&head={job['id']}"]
    for path in [*pages, f"/compare?job={measured}&job={job['id']}&per=step"]:
        assert api.get(path).text.count(">uploaded<") == 1, path
    assert ">uploaded<" not in api.get(f"/jobs/{measured}").text
    events = api.get(f"/v1/jobs/{job['id']}/trace").json()["traceEvents"]
    live = [event["args"]["total"] for event in events if event["ph"] == "C"]
    assert max(live) == job["peak_bytes"]
    assert api.delete(f"/v1/jobs/{job['id']}").status_code == 204


def test_an_upload_is_exported_imported_and_pruned(api, database, document, tmp_path):
    job_id = post(api, document).json()["id"]
    transfer.export_to(database, tmp_path / "export.db", print)
    assert retention.delete_all(database, retention.expired(database, timedelta(0), 0)) == 1
    transfer.import_from(tmp_path / "export.db", database, print)
    assert jobs.get(database, job_id).uploaded
    assert results.profile(database, job_id) == document


def test_a_scripts_profile_needs_no_code_scope_and_is_never_run(api, database, mlp_profile):
    document = watched.script(mlp_profile).model_dump(mode="json")
    document["spec"]["source"] = {"bundle": "0" * 64}
    assert post(api, document, **bearer(database, "reader", "read")).status_code == 403
    api.headers.update(bearer(database, "ann", "read", "submit"))
    job = post(api, document).json()
    assert (job["owner"], job["attempt"]) == ("ann", 0)
    assert claim(database, allow_code=True) is None
    assert api.post("/v1/jobs", json=job["spec"]).status_code == 403
    assert api.post("/new", data={"spec": json.dumps(job["spec"])}).status_code == 403


def test_a_key_gives_the_same_upload_and_refuses_any_other_request(api, document):
    key, other = {"Idempotency-Key": "a"}, {"Idempotency-Key": "b"}
    assert post(api, document, **key).json() == post(api, document, **key).json()
    assert post(api, document | {"notes": ["other"]}, **key).status_code == 409
    error = {"error": {"kind": "crash", "message": ""}}
    assert post(api, document | error, **key).status_code == 409
    assert api.post("/v1/jobs", json=document["spec"], headers=key).status_code == 409
    assert api.post("/v1/jobs", json=document["spec"], headers=other).status_code == 202
    assert post(api, document, **other).status_code == 409
    assert len(api.get("/v1/jobs").json()["items"]) == 2


@on_sqlite
def test_an_upload_counts_as_a_request_and_not_as_a_queued_job(database, settings_, document):
    with serving(database, settings_, max_queued=1, requests_per_minute=3) as api:
        assert api.post("/v1/jobs", json=document["spec"]).status_code == 202
        assert [post(api, document).status_code for _ in range(3)] == [201, 201, 429]


def test_a_document_with_an_error_is_a_failed_job(api, document):
    message = "\x1b[31mred\0 at https://me:hunter2@host\n\ud800"
    error = {"kind": "over_budget", "message": message, "traceback": None}
    handle = Client(api.url).upload_profile(document | {"error": error})
    with pytest.raises(JobFailedError) as failure:
        handle.wait()
    assert failure.value.kind == "over_budget"
    assert str(failure.value) == "?[31mred\ufffd at https://me:***@host\n\ufffd"
    assert handle.profile().model_dump(mode="json") == document
    assert api.get("/v1/names").json()["items"] == []


def test_a_run_out_of_memory_is_a_failed_job_and_no_estimate(api, database, mlp_profile):
    measured = saved(database, mlp_profile)
    job = Client(api.url).upload_profile(watched.out_of_memory(mlp_profile)).state()
    assert (job.error.kind, job.estimated, job.can_be_fitted) == ("out_of_memory", False, False)
    (item,) = api.get(f"/v1/frontier?job={job.id}").json()["items"]
    assert (item["estimated"], item["strategy"], item["precision"]) == (False, "script", None)
    for path in ("/", f"/jobs/{job.id}", f"/compare?base={measured}&head={job.id}"):
        assert 'class="predicted"' not in (text := api.get(path).text), path
        assert "an estimate has" not in text, path
    assert_served(api, job.model_dump(), measured)


@on_sqlite
def test_a_script_is_listed_as_one_and_has_no_fit(api, mlp_profile):
    job = Client(api.url).upload_profile(watched.script(mlp_profile)).state()
    for strategy, count in (("script", 1), ("plain", 0)):
        assert len(api.get(f"/v1/jobs?strategy={strategy}&model=train.py").json()["items"]) == count
    assert "fp32" not in api.get("/v1/jobs?format=csv").text
    assert "Fit it" not in api.get(f"/jobs/{job.id}").text
    assert api.get(f"/fit?from={job.id}").status_code == 409
    assert api.post("/v1/fits", json={"spec": job.spec, "budget": "1GB"}).status_code == 422
    grid = {"spec": job.spec, "strategies": ["plain", "checkpoint"]}
    assert api.post("/v1/sweeps", json=grid).status_code == 422


@on_sqlite
def test_a_large_body_is_refused_before_it_has_arrived(api):
    head = "POST /v1/profiles HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    over = reading.MAX_PROFILE_BYTES + 1
    announced = f"{head}Content-Length: {over}\r\n\r\n".encode()
    chunked = f"{head}Transfer-Encoding: chunked\r\n\r\n{2 * over:x}\r\n".encode() + b" " * over
    for start in (announced, chunked):
        with socket.create_connection(("127.0.0.1", api.base_url.port), 60) as connection:
            connection.sendall(start)
            assert connection.recv(100).startswith(b"HTTP/1.1 413")
    with pytest.raises(ServiceError, match="limit of 64 MiB"):
        Client(api.url).upload_profile({"notes": ["x" * over]})
    assert post(api, b"[" + b"[]," * 2_000_000 + b"[]]").status_code == 413


@on_sqlite
@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "is not JSON"),
        (b"\xff\xfe\xfd", "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        (b"9" * 5000, "is not JSON"),
        (b"[1]", "should be a JSON object"),
        (b'{"error": {"kind": "crash", "message": ""}}', "failed before it had a profile"),
        (b'{"format": 2}', "Upgrade the service"),
    ],
    ids=range(7),
)
def test_a_body_that_is_no_profile_is_refused(api, body, words):
    reply = post(api, body)
    assert (reply.status_code, reply.json()["error"]["kind"]) == (422, "invalid_profile")
    assert words in reply.json()["error"]["message"]


@on_sqlite
def test_only_json_is_taken_and_in_any_of_its_encodings(api, document):
    for encoding in ("utf-8-sig", "utf-16"):
        assert post(api, json.dumps(document).encode(encoding)).status_code == 201
    assert post(api, document, **{"Content-Type": "application/yaml"}).status_code == 415


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        (("time", "step_seconds"), math.nan, "time.step_seconds: should be a finite number"),
        (("time", "step_seconds"), "inf", "time.step_seconds: should be a finite number"),
        (("time", "step_seconds"), 5e-324, "no step is so fast"),
        (("time", "step_seconds"), None, "this is no estimate"),
        (("time", "samples_seconds"), [], "time.samples_seconds: is empty"),
        (("estimated",), True, "estimated: is true"),
        (("memory", "resident_bytes"), -1, "memory.resident_bytes: is -1, and cannot be negative"),
        (("memory", "leak_bytes_per_step"), 2**63, "which is too large"),
        (("memory", "peak_bytes"), 0, "memory.at_peak: sums to"),
        (("memory", "at_peak_sites", 0, "bytes"), 10**9, "memory.at_peak_sites: sum to"),
        (("memory", "timeline"), [], "memory.timeline: is empty"),
        (("memory", "timeline", 1), {}, r"memory.timeline\[1\].seconds: is missing"),
        (("notes",), ["a\0"], r"notes\[0\]: .* holds a NUL"),
        (("notes",), [0] * 250_001, "notes: has more than 250,000 entries"),
        (("lines",), {"a\0": ""}, "lines: .* holds a NUL"),
        (("functions", 0, "name"), "\ud800", r"functions\[0\].name"),
        (("functions", 0, "source"), "a.py:" + "1" * 5000, "may have 4,000"),
        (("functions", 0, "module"), "a." * 64 + "a", "over 64 levels deep"),
        (("functions", 1, "id"), 0, "ids count up"),
        (("functions", 1, "parent"), 1, "does not come before it"),
        (("functions", 1, "depth"), 2**31, r"functions\[1\].depth"),
        (("functions", 0, "calls"), 2**62 - 1, "the sum of their calls is too large"),
        (("strategy",), {"kind": "hbp"}, "strategy.kind: is 'hbp', but the spec's is plain"),
        (("strategy",), {"kind": []}, "strategy.kind"),
        (("spec", "strategy"), "plian", "spec.strategy: unknown kind"),
        (("spec", "name"), "\0", "spec.name: .* holds a NUL"),
        (("error",), {"kind": "A b", "message": ""}, "error.kind"),
        (("error",), "it broke", "error: "),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and value.isprintable() else "",
)
def test_a_fault_is_refused_by_its_place(document, place, value, words):
    with pytest.raises(ProfileError, match=words):
        reading.read_upload(json.dumps(edited(document, place, value)).encode())


def test_every_released_profile_is_taken(api, database, mlp_profile, tmp_path):
    other = saved(database, mlp_profile)
    with closing(open_database(f"sqlite:///{restored('0004', tmp_path)}")) as old:
        found, _ = listing.page(old, listing.Filter(), 100)
        documents = [results.profile(old, job.id) for job in found if job.peak_bytes is not None]
    documents.append(json.loads((HERE / "schema_0001/profile.json").read_text()))
    for document in documents:
        job = post(api, document).raise_for_status().json()
        assert api.get(f"/v1/jobs/{job['id']}/profile").json()["memory"] == document["memory"]
        assert_served(api, job, other)


@pytest.fixture(scope="module")
def documents(mlp_profile):
    """One of each shape."""
    growing = watched.script(
        mlp_profile, **watched.LEAK, **watched.HOST_LEAK, peak_samples_bytes=[1, 2]
    )
    strategies = [
        {"kind": "checkpoint", "policy": "memory"},
        {"kind": "hbp", "newton": True},
        {"kind": "quantities", "names": ["variance"]},
    ]
    profiles = [
        *(profile_of(MLP, strategy=strategy) for strategy in strategies),
        profile_of(MLP, strategy={"kind": "pipeline", "stages": 2}, estimate=True),
        watched.with_ranks(growing, {}),
        watched.out_of_memory(mlp_profile),
    ]
    return [profile.model_dump(mode="json") for profile in profiles]


def test_a_diverged_newton_step_and_its_check_are_taken(api, documents):
    document = edited(documents[1], ("strategy", "losses"), [1.0, math.inf, None])
    document["check"] = {"passed": False, "max_error": math.nan, "note": "It is off."}
    job = post(api, document).raise_for_status().json()
    assert job["error"]["kind"] == "check_failed"
    assert "1, nan, nan" in api.get(f"/jobs/{job['id']}").text


def places(value, place=()):
    """Of a list, only its first item's."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value[:1]):
            yield (*place, key)
            yield from places(item, (*place, key))


ODD = [GONE, None, 0, -1, 1e-300, 2**61, 1e300, math.nan, True, "", "\0", "<i>²", [], {}]


def test_no_edit_of_a_profile_gives_a_500(api, database, mlp_profile, documents):
    other = saved(database, mlp_profile)
    chance, statuses = random.Random(0), set()
    for document in documents:
        whole = post(api, document).raise_for_status().json()
        assert_served(api, whole, other)
        for place in chance.sample([*places(document)], 12):
            reply = post(api, edited(document, place, chance.choice(ODD)))
            statuses.add(reply.status_code)
            if reply.is_success:
                assert_served(api, reply.json(), whole["id"])
    assert statuses == {201, 422}
