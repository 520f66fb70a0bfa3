"""What the pages offer to whom, and what they say when they cannot."""

import html
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gradcost import Client
from gradcost.schema.answers import Candidate
from gradcost.schema.job import Hardware, Worker
from gradcost.service.placement import Demand
from gradcost.service.store import tokens
from gradcost.spec import parse_spec
from gradcost.units import format_least_bytes, parse_size
from gradcost_api.middleware.access import COOKIE
from tests.api.test_fits import NOTHING
from tests.support.queueing import claim, saved, submit
from tests.support.servers import on_sqlite
from tests.support.specs import MLP

BROWSER = {"Accept": "text/html", "Upgrade-Insecure-Requests": "1", "Sec-Fetch-Site": "same-origin"}
CODE = {"kind": "python", "factory": "a.py:f"}


@on_sqlite
def test_people_are_offered_exactly_what_they_may_do(api, database, mlp_profile):
    done, queued = saved(database, mlp_profile, owner="owner"), submit(database, owner="owner")
    code = submit(database, model=CODE)
    running = {
        "/new",
        "/fit",
        *(f"/{to}?from={id}" for to in ("new", "fit") for id in (done, queued)),
    }
    changing = {f"/jobs/{done}/delete", f"/jobs/{queued}/cancel"}
    coding = {f"/new?from={code}", f"/fit?from={code}"}
    for name, scopes, expected in [
        ("reader", ["read"], set()),
        ("other", ["read", "submit"], running),
        ("owner", ["read", "submit", "code"], running | changing | coding),
        ("admin", ["admin"], running | changing | coding | {f"/jobs/{code}/cancel"}),
    ]:
        api.post("/signin", data={"token": tokens.create(database, name, scopes)[1]})
        paths = ["/", "/new", "/fit", *(f"/jobs/{id}" for id in (done, queued, code))]
        text = "".join(api.get(path).text for path in paths)
        offered = re.findall(r'(?:href|action)="(/new|/fit|[^"]*(?:from=\w+|cancel|delete))"', text)
        assert set(offered) == expected, name


@on_sqlite
def test_a_fits_candidate_is_offered_to_those_who_may_run_it_and_runs_once(api, database):
    spec = parse_spec({"model": MLP, "labels": {"branch": "main"}}).model_dump(mode="json")
    row = dict.fromkeys(Candidate.model_fields) | {"title": "plain", "spec": spec, "devices": 1}
    row = Candidate(**row | dict.fromkeys(["fits", "on_frontier", "simulated"], False))
    path = f"/jobs/{Client(api.url).fit(spec, '1MB', max_batch=True).id}"
    assert claim(database).answer(NOTHING.model_copy(update={"candidates": [row]}), "")
    assert (
        "the way with the largest batch" in api.get(path).text
        and "fastest" not in api.get(path).text
    )
    fields = re.findall(r'"hidden" name="(\w+)" value="(.*?)"', api.get(path).text, re.DOTALL)
    form = {name: html.unescape(value) for name, value in fields}
    (made,) = {api.post("/new", data=form).headers["location"] for _ in range(2)}
    assert api.get(f"/v1{made}").json()["spec"]["labels"] == {}
    api.post("/signin", data={"token": tokens.create(database, "reader", ["read"])[1]})
    assert "Candidates" in api.get(path).text and 'action="/new"' not in api.get(path).text


@on_sqlite
def test_signing_in_again_ends_the_session_before(api, database):
    secret = tokens.create(database, "me", ["read"])[1]
    first, second = (api.post("/signin", data={"token": secret}).cookies[COOKIE] for _ in range(2))
    assert [bool(tokens.of_session(database, cookie)) for cookie in (first, second)] == [
        False,
        True,
    ]


@on_sqlite
def test_a_browser_is_not_told_to_call_a_route_or_to_set_a_header(api, database):
    queued = submit(database)
    paths = ["/jobs/gone", "/sweeps/gone", "/nowhere", "/v1/fits/gone", f"/v1/jobs/{queued}/html"]
    for path in paths:
        message = re.search(r'"message">(.*)</p>', api.get(path, headers=BROWSER).text)[1]
        assert re.match("There is no|Job .* is queued", message), path
        assert not re.search("GET|/v1|/docs", message), path
    program = api.get("/v1/jobs/gone", headers={"Accept": "text/html, */*"})
    assert "GET /v1/jobs" in program.json()["error"]["message"]
    tokens.create(database, "me", ["read"])
    download = api.get("/v1/jobs?format=csv", headers=BROWSER | {"Referer": f"{api.url}/workers"})
    assert download.headers["location"] == "/signin?next=%2Fworkers"


@on_sqlite
def test_deleting_twice_from_a_page_is_no_error(api, database, mlp_profile):
    path = f"/jobs/{saved(database, mlp_profile)}"
    assert [api.post(f"{path}/delete").status_code for _ in range(2)] == [303, 303]
    assert api.get(path).status_code == 404


@on_sqlite
def test_every_route_documents_its_422_as_it_is_sent(api):
    paths = api.get("/openapi.json").json()["paths"].values()
    replies = [operation["responses"]["422"] for path in paths for operation in path.values()]
    schemas = {reply["content"]["application/json"]["schema"]["$ref"] for reply in replies}
    assert schemas == {"#/components/schemas/Refusal"}


@given(st.integers(1, 10**12))
@example(87_940_001)
@example(999_901)
def test_a_least_budget_is_enough_when_it_is_typed_back(count):
    assert count <= parse_size(format_least_bytes(count).replace(",", "")) <= 1.1 * count


def worker(device="cpu", gigabytes=8, allow_code=False, **fields):
    hardware = {device: Hardware(name="A100", memory_bytes=gigabytes * 10**9)}
    return Worker(id="w", devices=[device], hardware=hardware, allow_code=allow_code, **fields)


@pytest.mark.parametrize(
    ("alive", "reason"),
    [
        ([worker("cuda:0", 40)], "no worker with --allow-code is running"),
        ([worker("cuda:0", 8, True)], "no worker with 20.00 GB on one device is running"),
        (
            [worker("cpu", 40, True), worker("cuda:0", 8, True)],
            "no worker with a cuda device and 20.00 GB on one device is running",
        ),
        (
            [worker("cuda:0", 40, True, draining=True), worker()],
            "every worker that could run it is shutting down",
        ),
        ([worker("cpu", 40, True, draining=True)], "no worker with a cuda device is running"),
    ],
)
def test_a_job_waits_only_for_what_is_missing(alive, reason):
    spec = {"model": CODE, "device": "cuda", "needs": {"memory": "20GB", "device_name": "a100"}}
    demand = Demand.of(parse_spec(spec).model_dump(mode="json"))
    assert demand.why_it_waits(alive) == f"waiting: {reason}"
