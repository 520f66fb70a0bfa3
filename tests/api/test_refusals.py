"""No bad request gives a 500, and each gets the same shape of answer."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.specs import MLP

JSON = {"Content-Type": "application/json"}
SPEC = {"json": {"model": MLP}}

REFUSED = [
    ("POST /v1/jobs", {"content": b"{", "headers": JSON}, 422, "not valid JSON"),
    ("POST /v1/jobs", {"content": b"", "headers": JSON}, 422, "empty"),
    ("POST /v1/jobs", {"content": b"\xff\x81\x00", "headers": JSON}, 422, "UTF-8"),
    ("POST /v1/jobs", {"content": b'{"steps": NaN}', "headers": JSON}, 422, "finite"),
    ("POST /v1/jobs", {"content": b'{"name": "\\ud800"}', "headers": JSON}, 422, "surrogate"),
    ("POST /v1/jobs", {"content": b"[" * 10**5, "headers": JSON}, 422, "32 levels"),
    ("POST /v1/jobs", {"json": {"model": MLP, "name": "a\0"}}, 422, "NUL"),
    ("POST /v1/jobs", {"json": {"model": MLP, "stepz": 1}}, 422, "'steps'"),
    ("POST /v1/jobs", {"content": b" " * (2**20 + 1), "headers": JSON}, 413, "1 MiB"),
    ("POST /v1/jobs", {"data": {"model": "gpt"}}, 415, "application/yaml"),
    ("POST /v1/jobs", {**SPEC, "headers": {"Idempotency-Key": "k" * 256}}, 422, "255"),
    ("POST /v1/jobs", {**SPEC, "headers": {"Origin": "https://site.example"}}, 403, "page"),
    ("GET /healthz", {"headers": {"Host": "site.example"}}, 400, "--allow-host"),
    ("GET /v1/jobs?limit=501", {}, 422, "500"),
    ("GET /v1/jobs?nmae=x", {}, 422, "mean 'name'"),
    ("GET /v1/jobs?limit=nan", {}, 422, "limit"),
    ("GET /v1/jobs?status=done", {}, 422, "succeeded"),
    ("GET /v1/jobs?name=%00", {}, 422, "NUL"),
    ("GET /v1/jobs?label=a:%00", {}, 422, "NUL"),
    ("GET /v1/jobs?label=team", {}, 422, "key:value"),
    ("GET /v1/jobs?cursor=99999999999999999999", {}, 422, "cursor"),
    ("GET /v1/jobs/x?wait=nan", {}, 422, "wait"),
    ("GET /v1/jobs/x?wait=-1", {}, 422, "wait"),
    ("GET /v1/jobs/%00", {}, 404, "no job"),
    ("GET /v1/jobs/%00/log", {}, 404, "no job"),
    ("GET /v1/jobs/x/functions?sort=job_id", {}, 422, "sort"),
    ("POST /v1/jobs/%00/cancel", {}, 404, "no job"),
    ("GET /v2/jobs", {}, 404, "/docs"),
    ("DELETE /v1/jobs", {}, 405, "DELETE"),
]


def test_each_bad_request_is_refused_with_its_reason(api):
    for line, options, status, reason in REFUSED:
        reply = api.request(*line.split(), **options)
        assert reply.status_code == status, (line, reply.text)
        assert reason in reply.json()["error"]["message"], (line, reply.text)
    assert api.get("/v1/jobs").json() == {"items": [], "next": None}


def test_a_chunked_body_has_the_same_limit(api):
    reply = api.post("/v1/jobs", content=(b" " * 2**16 for _ in range(20)), headers=JSON)
    assert reply.status_code == 413


def test_loopback_names_and_the_services_own_pages_are_let_in(api):
    for host in ("localhost:1234", "[::1]:80", "127.0.0.1", "box:9000"):
        headers = {"Host": host, "Origin": f"http://{host}"}
        assert api.post("/v1/jobs", **SPEC, headers=headers).status_code == 202


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    path=st.sampled_from(["/v1/jobs", "/v1/jobs/0/functions"]),
    query=st.dictionaries(
        st.sampled_from(["name", "status", "strategy", "label", "limit", "cursor", "module"]),
        st.text(max_size=8) | st.integers().map(str) | st.just("9" * 18),
        max_size=2,
    ),
)
def test_no_query_gives_a_server_error(api, path, query):
    assert api.get(path, params=query).status_code in (200, 404, 422)
