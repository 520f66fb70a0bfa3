"""Have the database itself write down each change of a job's status, and hold the run to that."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from gradcost.schema.job import UNFINISHED
from gradcost.service.store.database import Database

_TABLE = "CREATE TABLE audit (job_id TEXT, old TEXT, new TEXT, attempt INTEGER)"
_INSERT = "INSERT INTO audit VALUES (NEW.id, OLD.status, NEW.status, NEW.attempt);"
_TRIGGER = "CREATE TRIGGER audited AFTER UPDATE OF status ON jobs FOR EACH ROW"
_FUNCTION = (
    "CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql "
    f"AS $$ BEGIN {_INSERT} RETURN NEW; END $$"
)


def start_audit(database: Database) -> None:
    on_postgres = [_FUNCTION, f"{_TRIGGER} EXECUTE FUNCTION audit()"]
    statements = [f"{_TRIGGER} BEGIN {_INSERT} END"] if database.is_sqlite else on_postgres
    with database.transaction() as connection:
        for statement in (_TABLE, *statements):
            connection.exec_driver_sql(statement)


def violations(database: Database, accepted: Collection[str]) -> Iterator[str]:
    with database.statement() as connection:
        ask = connection.exec_driver_sql
        status = dict(ask("SELECT id, status FROM jobs").all())
        changes = ask("SELECT job_id, old, new, attempt FROM audit").all()
        parts = [
            set(ask(f"SELECT job_id FROM {table}").scalars())
            for table in ("profiles", "functions", "traces", "history")
        ]
    endings, claims = Counter[str](), defaultdict(list)
    for job_id, old, new, attempt in changes:
        endings[job_id] += new not in UNFINISHED
        claims[job_id] += [attempt] * (new == "running")
        if old not in UNFINISHED or old == new:
            yield f"{job_id} went from {old} to {new}"
    yield from (f"{job_id} was lost" for job_id in set(accepted) - status.keys())
    yield from (f"{job_id} was stored beside its twin" for job_id in status.keys() - set(accepted))
    for job_id, state in status.items():
        if endings[job_id] != 1:
            yield f"{job_id} is {state}, and ended {endings[job_id]} times"
        if sorted(claims[job_id]) != list(range(1, len(claims[job_id]) + 1)):
            yield f"{job_id} was claimed as the attempts {claims[job_id]}"
        if {job_id in part for part in parts} != {state == "succeeded"}:
            yield f"{job_id} is {state}, and its results do not agree"
