"""Nobody is let in without a token, and a token does only what its scopes say."""

import re
from datetime import timedelta

import pytest
import sqlalchemy as sa

from gradcost.errors import ConflictError, SettingError
from gradcost.schema import bundle
from gradcost.service.store import jobs, tables, tokens
from tests.support.queueing import saved, submit
from tests.support.servers import on_sqlite
from tests.support.serving import serving
from tests.support.specs import MLP, factory
from tests.test_bundle import zipped

PUBLIC = {
    *("GET /healthz", "GET /readyz", "GET /static/{name}"),
    *("GET /signin", "POST /signin", "POST /signout"),
}
BROWSER = {"Accept": "text/html"}


def bearer(database, name, *scopes):
    return {"Authorization": f"Bearer {tokens.create(database, name, scopes)[1]}"}


def every_route(routes):
    for route in routes:
        if inner := getattr(route, "original_router", None):
            yield from every_route(inner.routes)
        else:
            yield from (f"{method} {route.path}" for method in route.methods)


def test_every_route_is_guarded(api, database, mlp_profile):
    job_id = saved(database, mlp_profile, owner="all")
    revoked = bearer(database, "gone", "admin")
    tokens.revoke(database, "gone")
    lacking = {
        "GET": bearer(database, "blind", "submit", "code"),
        "else": bearer(database, "all", "read", "code"),
    }
    routes = set(every_route(api.app.routes))
    documented = {f"{m.upper()} {p}" for p, ms in api.app.openapi()["paths"].items() for m in ms}
    assert routes > documented | PUBLIC | {"GET /", "GET /docs", "GET /openapi.json", "POST /new"}
    for line in routes - PUBLIC:
        method, path = re.sub(r"\{\w+\}", job_id, line).split()
        for headers in (
            {},
            revoked,
            {"Authorization": "Bearer gc_x"},
            {"Cookie": "gradcost_session=x"},
        ):
            reply = api.request(method, path, headers=headers)
            assert (reply.status_code, reply.headers["WWW-Authenticate"]) == (401, "Bearer"), line
        headers = lacking.get(method, lacking["else"])
        assert api.request(method, path, headers=headers).status_code == 403, line
        foreign = (
            {"Origin": "http://site.example"}
            if method != "GET"
            else {"Sec-Fetch-Site": "cross-site"}
        )
        assert api.request(method, path, headers=foreign).json()["error"]["kind"] == "cross_site"
    assert jobs.get(database, job_id).status == "succeeded"


@on_sqlite
def test_code_needs_its_own_scope(api, database):
    plain, coder = bearer(database, "a", "submit"), bearer(database, "b", "submit", "code")
    content = zipped([("a.py", "")])
    digest, python = bundle.digest_of(content), {"model": factory("plain")}
    asks = [
        ("PUT", f"/v1/bundles/{digest}", {"content": content}),
        ("POST", "/v1/jobs", {"json": python}),
        ("POST", "/v1/jobs", {"json": {"model": MLP, "source": {"bundle": digest}}}),
        ("POST", "/v1/sweeps", {"json": {"spec": python, "batch_sizes": [2]}}),
        ("POST", "/v1/fits", {"json": {"spec": python, "budget": 1}}),
        (
            "POST",
            "/fit",
            {"data": {"spec": "model: {kind: python, factory: 'a.py:f'}", "budget": 1}},
        ),
        ("POST", "/new", {"data": {"spec": "model: {kind: python, factory: 'a.py:f'}"}}),
    ]
    for method, path, body in asks:
        refused = api.request(method, path, headers=plain, **body)
        assert (refused.status_code, "scope code" in refused.text) == (403, True)
        assert api.request(method, path, headers=coder, **body).status_code < 400


def test_a_job_is_changed_only_by_its_owner_or_an_admin(api, database):
    a, b = (bearer(database, name, "read", "submit") for name in "ab")
    admin = bearer(database, "root", "admin")
    key = {"Idempotency-Key": "the same"}
    own, other = (api.post("/v1/jobs", json={"model": MLP}, headers=h | key).json() for h in (a, b))
    assert (own["owner"], other["owner"]) == ("a", "b")
    sweep = api.post("/v1/sweeps", json={"spec": {"model": MLP}}, headers=a).headers["Location"]
    job, unowned = f"/v1/jobs/{own['id']}", f"/v1/jobs/{submit(database)}"
    for path in (job, sweep, unowned, job.removeprefix("/v1")):
        assert api.post(f"{path}/cancel", headers=b).status_code == 403
    assert [api.post(f"{p}/cancel", headers=a).status_code for p in (job, sweep)] == [200, 200]
    assert [api.delete(job, headers=h).status_code for h in (b, admin, a)] == [403, 204, 404]


def test_only_digests_are_stored_and_a_name_is_free_again_once_revoked(database):
    token, secret = tokens.create(database, "ci", ["read"])
    session = tokens.open_session(database, token)
    with database.statement() as connection:
        stored = [connection.execute(sa.select(t)).all() for t in (tables.tokens, tables.sessions)]
    assert all(stored) and secret[3:] not in str(stored) and session not in str(stored)
    with pytest.raises(ConflictError, match="Revoke it"):
        tokens.create(database, "ci", ["admin"])
    with pytest.raises(SettingError, match="mean 'submit'"):
        tokens.create(database, "other", ["sumbit"])
    tokens.revoke(database, token.id)
    assert tokens.create(database, "ci", ["read"])[1] != secret


@on_sqlite
def test_a_service_does_not_fall_open_when_its_last_token_is_revoked(api, database, settings_):
    assert api.get("/v1/jobs").status_code == 200
    with serving(database, settings_, needs_tokens=True) as exposed:
        assert exposed.get("/v1/jobs").status_code == 401
    tokens.revoke(database, tokens.create(database, "only", ["admin"])[0].id)
    assert api.get("/v1/jobs").status_code == 401


def test_a_session_ends_by_signing_out_by_age_and_with_its_token(api, database, monkeypatch):
    secret = tokens.create(database, "a", ["read", "submit"])[1]

    def sign_in(**more):
        reply = api.post("/signin", data={"token": secret, **more})
        api.cookies.clear()
        return reply, {"Cookie": reply.headers["Set-Cookie"].partition(";")[0]}

    away = api.get("/history?name=a%26b", headers=BROWSER)
    assert away.headers["Location"] == "/signin?next=%2Fhistory%3Fname%3Da%2526b"
    assert api.post("/signin", data={"token": "wrong"}).status_code == 401
    for elsewhere in ("//site.example", "/\\site.example", "https://site.example", "/\t/site"):
        assert sign_in(next=elsewhere)[0].headers["Location"] == "/"
    reply, first = sign_in(next="/workers")
    assert (reply.headers["Location"], secret in reply.headers["Set-Cookie"]) == ("/workers", False)
    assert {"HttpOnly", "SameSite=lax"} <= {*reply.headers["Set-Cookie"].split("; ")}
    for origin, status in (({}, 401), ({"Origin": "null"}, 403), ({"Origin": api.url}, 202)):
        assert (
            api.post("/v1/jobs", json={"model": MLP}, headers=first | origin).status_code == status
        )
    second = sign_in()[1]
    api.post("/signout", headers=first)
    monkeypatch.setattr(tokens, "SESSION_LENGTH", timedelta(0))
    cookies = [first, sign_in()[1], second]
    assert [api.get("/v1/jobs", headers=c).status_code for c in cookies] == [401, 401, 200]
    tokens.revoke(database, "a")
    assert api.get("/v1/jobs", headers=second).status_code == 401
