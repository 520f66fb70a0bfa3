"""Time the job list, a history and a job's top functions, with 1,000 and with 10,000 jobs.

python -m benchmarks.service.queries [sqlite] [postgres]
"""

import json
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from datetime import timedelta

import sqlalchemy as sa

from benchmarks.service.connection import Connection
from benchmarks.service.deployment import KINDS, deployed
from gradcost.engine.run import Request, run
from gradcost.profile import Profile
from gradcost.service.store import history, lanes, queue, submitting, tables
from gradcost.service.store.database import Database

FUNCTIONS = 500
SIZES = (1_000, 10_000)
NAMES = 10
ROUNDS = 400


def fill(database: Database, profile: Profile, count: int) -> None:
    """One job is saved as a worker saves it, and the others are copies under ten names."""
    first = submitting.submit(database, profile.spec, submitting.Sender())
    lease = queue.claim(database, lanes.heads(database)[0].number, "worker", ["cpu"], 60)
    assert lease and lease.succeed(profile, b"", "")
    jobs, document = tables.jobs, profile.model_dump(mode="json", exclude={"functions"})
    with database.transaction() as connection:
        model = dict(connection.execute(sa.select(jobs)).mappings().one())
        del model["number"]
        copies = []
        for index in range(1, count):
            name, later = f"model-{index % NAMES}", timedelta(seconds=index)
            labels = {"repository": "acme/models", "branch": "main", "commit": f"{index:040x}"}
            times = {key: model[key] + later for key in ("created_at", "finished_at")}
            own = {"id": f"{index * 0x9E3779B97F4A7C15 % 2**64:016x}", "name": name, **times}
            copies.append(model | own | {"spec": model["spec"] | {"name": name, "labels": labels}})
        connection.execute(jobs.insert(), copies)
        rows = connection.execute(sa.select(jobs).where(jobs.c.id != first.id)).all()
        connection.execute(tables.history.insert(), [history.row_of(r, document) for r in rows])
        for table in (tables.profiles, tables.functions):
            columns = [jobs.c.id if c.name == "job_id" else c for c in table.c]
            copied = sa.select(*columns).select_from(jobs.join(table, table.c.job_id == first.id))
            copied = copied.where(jobs.c.id != first.id).order_by(jobs.c.number)
            connection.execute(table.insert().from_select(table.c, copied))
    if not database.is_sqlite:  # As autovacuum would have by then.
        with database.statement() as connection:
            connection.exec_driver_sql("ANALYZE")


def measure(kind: str, profile: Profile) -> None:
    with ExitStack() as stack:
        asked = {}
        for size in SIZES:
            deployment = stack.enter_context(deployed(kind))
            fill(deployment.database, profile, size)
            deployment.start_api()
            asked[size] = deployment.port
        connections = {size: Connection(port) for size, port in asked.items()}
        ids = {
            size: [job["id"] for job in json.loads(c.ask("GET", "/v1/jobs?limit=500")[1])["items"]]
            for size, c in connections.items()
        }
        samples = defaultdict(list)
        for index in range(ROUNDS):
            for size, connection in connections.items():
                top = f"/v1/jobs/{ids[size][index]}/functions?sort=self_at_peak_bytes&limit=20"
                paths = {
                    "healthz": "/healthz",
                    "job list": "/v1/jobs",
                    "history": f"/v1/history?name=model-{index % NAMES}",
                    "top functions": top,
                }
                for title, path in paths.items():
                    start = time.perf_counter()
                    status, body = connection.ask("GET", path)
                    samples[title, size].append(time.perf_counter() - start)
                    assert status == 200 and (title == "healthz" or json.loads(body)["next"])
    median = {key: statistics.median(seconds) for key, seconds in samples.items()}
    small, large = SIZES
    print(f"{kind}: healthz takes {median['healthz', large] * 1e3:.2f} ms")
    for title in list(paths)[1:]:
        seconds = median[title, large]
        print(
            f"  {title}: {seconds * 1e3:.2f} ms, {seconds / median[title, small]:.2f}x of "
            f"{small:,} jobs, {seconds / median['healthz', large]:.1f}x of healthz"
        )


def main() -> None:
    spec = {"model": {"kind": "zoo", "name": "gpt"}, "optimizer": "adamw", "steps": 1}
    profile = run(Request(spec=spec)).profile
    assert len(profile.functions) >= FUNCTIONS
    profile = profile.model_copy(update={"functions": profile.functions[:FUNCTIONS]})
    for kind in sys.argv[1:] or KINDS:
        measure(kind, profile)


if __name__ == "__main__":
    main()
