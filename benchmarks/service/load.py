"""Submissions from many clients at once, and claims from a long queue.

python -m benchmarks.service.load [sqlite] [postgres]
"""

import json
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import sqlalchemy as sa

from benchmarks.service.connection import Connection
from benchmarks.service.deployment import KINDS, TINY, answers, deployed
from benchmarks.service.servers import free_port, wait_until
from gradcost.schema.job import Worker
from gradcost.service.store import lanes, queue, submitting, tables, workers
from gradcost.service.store.database import Database
from gradcost.spec import parse_spec
from gradcost_worker.scheduling import Turns

CLIENTS, SUBMISSIONS, TOKENS, READERS = 50, 2000, 10, 2
ROUNDS = 3
QUEUES = (1_000, 100_000)
CLAIMS = 300


def flood(port: int, secrets: list[str], count: int) -> tuple[float, list[tuple[int, bytes]]]:
    """Submissions a second, and the replies."""
    body, start = json.dumps({"model": TINY}).encode(), threading.Barrier(CLIENTS + 1)

    def client(index: int) -> list[tuple[int, bytes]]:
        with closing(Connection(port, secrets[index % len(secrets)])) as connection:
            start.wait()
            return [connection.ask("POST", "/v1/jobs", body) for _ in range(count // CLIENTS)]

    with ThreadPoolExecutor(CLIENTS) as pool:
        shares = pool.map(client, range(CLIENTS))
        start.wait()
        began = time.perf_counter()
        replies = [reply for share in shares for reply in share]
    return len(replies) / (time.perf_counter() - began), replies


def read(port: int, secret: str, done: threading.Event) -> list[int]:
    """As a dashboard does, but thirty times as often."""
    with closing(Connection(port, secret)) as connection:
        statuses = []
        while not done.wait(0.05):
            statuses.append(connection.ask("GET", "/v1/jobs?limit=25")[0])
        return statuses


def submissions(kind: str) -> None:
    ours, theirs, statuses, accepted = [], [], Counter[int](), set()
    with deployed(kind) as deployment, ThreadPoolExecutor(READERS) as pool:
        secrets = [deployment.token(f"client-{index}") for index in range(TOKENS)]
        deployment.start_api()
        deployment.start(str(port := free_port()), module="benchmarks.service.bare")
        wait_until(lambda: answers(f"http://127.0.0.1:{port}"), "the bare route")
        for _ in range(ROUNDS):
            theirs.append(flood(port, secrets, SUBMISSIONS)[0])
            done = threading.Event()
            readers = [pool.submit(read, deployment.port, s, done) for s in secrets[:READERS]]
            try:
                rate, replies = flood(deployment.port, secrets, SUBMISSIONS)
            finally:
                done.set()
            ours.append(rate)
            statuses.update([status for status, _ in replies])
            statuses.update(status for reader in readers for status in reader.result())
            accepted |= {json.loads(body)["id"] for status, body in replies if status == 202}
        with deployment.database.statement() as connection:
            stored = set(connection.scalars(sa.select(tables.jobs.c.id)))
    rate, bare = statistics.median(ours), statistics.median(theirs)
    print(
        f"{kind}: {rate:.0f} submissions a second, {rate / bare:.2f}x the bare route's {bare:.0f}; "
        f"replies {dict(statuses)}; {len(accepted - stored)} lost, {len(stored - accepted)} extra"
    )


def queue_up(database: Database, count: int) -> None:
    """Of five owners. The older half needs a GPU, which the claiming worker does not have."""
    for device in ("cuda", "cpu"):
        spec = parse_spec({"model": TINY, "device": device})
        for owner in "abcde":
            sender = submitting.Sender(owner=owner)
            submitting.submit_sweep(database, "queue", [spec] * (count // 10), sender)


def claim_seconds(database: Database, worker: Worker, turns: Turns) -> float:
    start = time.perf_counter()
    choice = turns.choose(lanes.heads(database), workers.alive(database), worker.devices)
    assert choice and queue.claim(database, choice.head.number, worker.id, choice.devices, 60)
    turns.served(choice)
    return time.perf_counter() - start


def claims(kind: str) -> None:
    worker = Worker(id="worker", devices=["cpu"], allow_code=False)
    with ExitStack() as stack:
        databases = [stack.enter_context(deployed(kind)).database for _ in QUEUES]
        for database, count in zip(databases, QUEUES, strict=True):
            queue_up(database, count)
        turns = {database: Turns(worker) for database in databases}
        rounds = [[claim_seconds(d, worker, turns[d]) for d in databases] for _ in range(CLAIMS)]
    short, long = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{kind}: a claim takes {long * 1e3:.2f} ms with {QUEUES[1]:,} queued, "
        f"{long / short:.2f}x of {QUEUES[0]:,}"
    )


if __name__ == "__main__":
    for kind in sys.argv[1:] or KINDS:
        submissions(kind)
        claims(kind)
