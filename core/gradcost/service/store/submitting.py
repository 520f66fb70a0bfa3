"""Put jobs in the queue: all of a request's or none, and no more than their owner may have.

An uploaded profile's job is stored here too. It has ended, and is never in the queue.
"""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from gradcost.errors import ConflictError, GradcostError, QueueFullError, SpecTooLargeError
from gradcost.profile import Profile
from gradcost.schema.job import Failure, Job, is_script
from gradcost.service.store import results
from gradcost.service.store.database import Database
from gradcost.service.store.jobs import SELECT_JOBS, ending, get, get_fit, job_of
from gradcost.service.store.lanes import lane_of
from gradcost.service.store.tables import fits, jobs, labels, sweeps
from gradcost.spec import Spec
from gradcost.spec.fit import Question
from gradcost.spec.root import MAX_NAME

_UNSTARTED = dict.fromkeys(
    ("error", "progress", "worker", "peak_bytes", "step_seconds", "started_at", "finished_at")
)
_INSERT_JOB, _INSERT_LABEL = jobs.insert(), labels.insert()
_QUEUED = sa.select(sa.func.count()).where(jobs.c.status == "queued")
_QUEUED_BY = {
    False: _QUEUED.where(jobs.c.owner == sa.bindparam("owner")),
    True: _QUEUED.where(jobs.c.owner.is_(None)),
}


@dataclass(frozen=True, kw_only=True)
class Sender:
    # The name of the token, where the service has tokens.
    owner: str | None = None
    idempotency_key: str | None = None
    max_queued: int | None = None

    @property
    def stored_key(self) -> str | None:
        """Each owner has keys of their own. No header can hold the line break."""
        key = self.idempotency_key
        return key if key is None or self.owner is None else f"{self.owner}\n{key}"


def submit_each(
    database: Database, requests: Sequence[tuple[Spec, Sender]]
) -> list[Job | Exception]:
    """In one transaction, unless one of them is a repeat or is refused."""
    if len(requests) > 1:
        rows = [_single_row(*request) for request in requests]
        with suppress(IntegrityError, QueueFullError):
            with database.transaction() as connection:
                _add(database, connection, [sender for _, sender in requests], rows)
            return [Job.model_validate(_UNSTARTED | row) for row in rows]
    answers: list[Job | Exception] = []
    for request in requests:
        try:
            answers.append(submit(database, *request))
        except GradcostError as error:
            answers.append(error)
    return answers


def submit(database: Database, spec: Spec, sender: Sender) -> Job:
    """With a key that was used before, returns the job that it made then."""
    return _submit_row(database, sender, _single_row(spec, sender), None)


def submit_fit(database: Database, question: Question, sender: Sender) -> Job:
    row = _single_row(question.spec, sender)
    # A fit for a card only estimates, so it waits as an estimate does.
    devices = None if question.spec.gpu else question.devices
    row.update(kind="fit", strategy="fit", lane=lane_of(row["spec"], sender.owner, devices))
    if question.spec.has_default_name:
        row["name"] = question.spec.default_name("fit")
    return _submit_row(database, sender, row, question.model_dump(exclude={"spec"}))


def _submit_row(
    database: Database, sender: Sender, row: dict[str, Any], question: dict[str, Any] | None
) -> Job:
    def more(connection: sa.Connection) -> None:
        if question:
            connection.execute(fits.insert().values(job_id=row["id"], question=question))

    query = SELECT_JOBS.where(jobs.c.idempotency_key == row["idempotency_key"])
    if (earlier := _insert(database, sender, [row], more, query)) is None:
        return Job.model_validate(_UNSTARTED | row)
    job = job_of(earlier)
    asked = get_fit(database, job.id)[0] if job.kind == "fit" else None
    if job.uploaded or (job.spec, asked) != (row["spec"], question):
        raise ConflictError(
            f"This Idempotency-Key was already used for job {job.id}, with another spec. Use a "
            "new key."
        )
    return job


def store_upload(
    database: Database,
    profile: Profile,
    failure: Failure | None,
    gzipped_trace: bytes,
    sender: Sender,
) -> Job:
    """With a key that was used before, returns the job that it made then."""
    row = _single_row(profile.spec, sender) | ending("failed" if failure else "succeeded", failure)
    # Its spec may name a bundle, which is not the uploader's to keep from `prune` or to export.
    row.update(uploaded=True, bundle=None, lane="", created_at=row["finished_at"])

    def more(connection: sa.Connection) -> None:
        results.save(connection, row["id"], profile, gzipped_trace)

    query = SELECT_JOBS.where(jobs.c.idempotency_key == row["idempotency_key"])
    if (earlier := _insert(database, replace(sender, max_queued=None), [row], more, query)) is None:
        return get(database, row["id"])
    job = job_of(earlier)
    is_alike = job.uploaded and job.error == failure
    if not (is_alike and results.profile(database, job.id) == profile.model_dump(mode="json")):
        raise ConflictError(
            f"This Idempotency-Key was already used for job {job.id}, with another request. Use a "
            "new key."
        )
    return job


def submit_sweep(database: Database, name: str, specs: Sequence[Spec], sender: Sender) -> str:
    """Returns the sweep's id."""
    if sender.max_queued is not None and len(specs) > sender.max_queued:
        raise SpecTooLargeError(
            f"The sweep has {len(specs)} jobs, but at most {sender.max_queued} of your jobs may "
            "be queued. Split the sweep."
        )
    sweep_id, now = secrets.token_hex(8), datetime.now(UTC)
    hashed, rows = hashlib.sha256(), list[dict[str, Any]]()
    for spec in specs:
        hashed.update(spec.model_dump_json().encode())
        rows.append(_row(spec, sender, now) | {"sweep_id": sweep_id})
        if spec.model is specs[0].model:  # It is nearly all of a large spec, and is held once.
            rows[-1]["spec"]["model"] = rows[0]["spec"]["model"]
    digest = hashed.hexdigest()
    insert = sweeps.insert().values(
        id=sweep_id,
        idempotency_key=sender.stored_key,
        name=name,
        owner=sender.owner,
        digest=digest,
        created_at=now,
    )
    query = sa.select(sweeps).where(sweeps.c.idempotency_key == sender.stored_key)
    earlier = _insert(database, sender, rows, lambda writer: writer.execute(insert), query)
    if earlier is not None and earlier.digest != digest:
        raise ConflictError(
            f"This Idempotency-Key was already used for sweep {earlier.id}, with another grid. "
            "Use a new key."
        )
    return sweep_id if earlier is None else str(earlier.id)


def _insert(
    database: Database,
    sender: Sender,
    rows: list[dict[str, Any]],
    more: Callable[[sa.Connection], object],
    earlier: sa.Select[Any],
) -> sa.Row[Any] | None:
    """Returns what `earlier` finds, if the sender's key was used before."""
    while True:
        try:
            with database.transaction() as connection:
                _add(database, connection, [sender], rows, more)
            return None
        except IntegrityError:
            if sender.idempotency_key is None:
                raise
        # Unless it was deleted a moment ago.
        if found := database.rows(earlier):
            return found[0]


def _add(
    database: Database,
    connection: sa.Connection,
    senders: list[Sender],
    rows: list[dict[str, Any]],
    more: Callable[[sa.Connection], object] = lambda _: None,
) -> None:
    connection.execute(_INSERT_JOB, rows)
    more(connection)
    if named := [
        {"job_id": row["id"], "key": key, "value": value}
        for row in rows
        for key, value in row["spec"]["labels"].items()
    ]:
        connection.execute(_INSERT_LABEL, named)
    # After the insert, so that a request that is only repeated is not refused.
    limits = {s.owner: s.max_queued for s in senders if s.max_queued is not None}
    if limits:
        database.lock(connection, "queue")
    for owner, most in limits.items():
        if connection.execute(_QUEUED_BY[owner is None], {"owner": owner}).scalar_one() > most:
            raise QueueFullError(
                f"At most {most:,} of your jobs may be queued. Wait until some have started, or "
                "cancel some."
            )


def _single_row(spec: Spec, sender: Sender) -> dict[str, Any]:
    return _row(spec, sender, datetime.now(UTC)) | {"idempotency_key": sender.stored_key}


def _row(spec: Spec, sender: Sender, now: datetime) -> dict[str, Any]:
    document = spec.model_dump(mode="json")
    return {
        "id": secrets.token_hex(8),
        "name": spec.name,
        # Postgres limits the length of what it indexes.
        "model": spec.model.title[:MAX_NAME],
        "strategy": "script" if is_script(document) else spec.strategy.kind,
        "device": spec.device,
        "needs_code": spec.needs_code,
        "bundle": spec.source and spec.source.bundle,
        "owner": sender.owner,
        "lane": lane_of(document, sender.owner),
        "status": "queued",
        "attempt": 0,
        "lost_leases": 0,
        "created_at": now,
        "spec": document,
    }
