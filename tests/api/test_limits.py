"""The limits on a token, and the client that obeys them."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradcost import Client, ServiceError
from gradcost.client import connection
from gradcost.service.store import listing
from gradcost_api.middleware import access
from tests.api.test_access import bearer
from tests.support.queueing import claim
from tests.support.servers import on_sqlite
from tests.support.serving import serving
from tests.support.specs import MLP


def test_racing_submissions_to_two_apis_fill_a_tokens_queue_exactly(database, settings_):
    a, b = (bearer(database, name, "submit") for name in "ab")
    with (
        serving(database, settings_, max_queued=7) as one,
        serving(database, settings_, max_queued=7) as two,
        ThreadPoolExecutor(12) as pool,
    ):

        def post(index, headers=a):
            key = {"Idempotency-Key": str(index)}
            return (one, two)[index % 2].post(
                "/v1/jobs", json={"model": MLP}, headers=headers | key
            )

        replies = list(pool.map(post, range(36)))
        assert Counter(reply.status_code for reply in replies) == {202: 7, 429: 29}
        # A repeat is no new job, so there is room for it.
        assert [r.text for r in pool.map(post, range(36))] == [r.text for r in replies]
        full = post(99)
        assert (full.json()["error"]["kind"], full.headers["Retry-After"]) == ("queue_full", "5")
        assert post(0, b).status_code == 202
        for sizes, status in (([*range(1, 8)], 429), ([*range(1, 9)], 413)):
            grid = {"spec": {"model": MLP}, "batch_sizes": sizes}
            assert one.post("/v1/sweeps", json=grid, headers=b).status_code == status
        assert listing.count_by_status(database)["queued"] == 8
        claim(database)
        assert post(99).status_code == 202


@on_sqlite
def test_each_token_and_each_guesser_has_a_rate_of_its_own(database, settings_, monkeypatch):
    monkeypatch.setattr(access, "time", SimpleNamespace(monotonic=lambda: 0.0))
    a, b = (bearer(database, name, "read") for name in "ab")
    with serving(database, settings_, requests_per_minute=2) as api:
        for headers, status in ((a, 200), ({"Authorization": "Bearer guess"}, 401), (b, 200)):
            replies = [api.get("/v1/jobs", headers=headers) for _ in range(3)]
            assert [reply.status_code for reply in replies] == [status, status, 429]
            assert replies[-1].headers["Retry-After"] == "30"
        assert api.get("/healthz").status_code == 200


@given(st.integers(1, 20), st.lists(st.floats(0, 5), max_size=80))
def test_a_bucket_keeps_to_its_rate_and_tells_the_true_wait(per_minute, gaps):
    buckets, now = access.Buckets(), 0.0
    for taken, gap in enumerate(gaps, 1):
        now += gap
        if wait := buckets.take("a", per_minute, now):
            assert buckets.take("a", per_minute, now + wait - 0.01)
            now += wait
            assert not buckets.take("a", per_minute, now)
        assert taken <= per_minute * (1 + now / 60) + 1e-3


@on_sqlite
def test_every_route_that_reads_a_body_has_a_limit_for_chunks(api):
    for path in ("/v1/jobs", "/v1/sweeps", "/new", "/signin"):
        chunks = (b" " * 2**16 for _ in range(60))
        reply = api.post(path, content=chunks, headers={"Content-Type": "application/json"})
        assert (reply.status_code, reply.json()["error"]["kind"]) == (413, "too_large")


@contextmanager
def scripted(*replies):
    """A server that gives these statuses and headers in turn. With None, it hangs up."""
    script, keys = iter(replies), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            keys.append(self.headers["Idempotency-Key"])
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if reply := next(script):
                self.send_response(reply[0])
                self.send_header("Retry-After", reply[1])
                self.end_headers()
                self.wfile.write(
                    json.dumps({"id": "a", "error": {"kind": "k", "message": "m"}}).encode()
                )

        do_DELETE = do_POST

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield Client(f"http://127.0.0.1:{server.server_port}", patience_seconds=60), keys
        finally:
            server.shutdown()


@pytest.fixture
def slept(monkeypatch):
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    monkeypatch.setattr(connection, "time", clock)
    return pauses


def test_the_client_waits_as_it_is_told_and_repeats_its_key(slept):
    with scripted((429, "7"), None, (503, "2"), (502, ""), (202, ""), (202, "")) as (client, keys):
        client.submit({"model": MLP}), client.submit({"model": MLP})
    assert [int(pause) for pause in slept] == [7, 0, 2, 0]
    assert len(set(keys[:5])) == 1 and keys[0] and keys[5] != keys[0]


def test_the_client_gives_up_on_what_waiting_does_not_mend(slept):
    with scripted((429, "40"), (429, "40"), (413, "1"), None) as (client, keys):
        for status in (429, 413):
            with pytest.raises(ServiceError) as caught:
                client.submit({"model": MLP})
            assert caught.value.status == status
        with pytest.raises(ServiceError, match="No gradcost service"):
            client.job("a").delete()
    with pytest.raises(ServiceError, match="No gradcost service"):
        Client(client.url).submit({"model": MLP})
    assert (len(keys), len(slept)) == (4, 1)
