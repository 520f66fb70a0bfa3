"""What workers do with jobs: claim one, keep its lease, end it, and take back lapsed leases.

Every write after the claim is conditional on the attempt. A worker that froze and lost its job
can therefore wake up at any point, and change nothing.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from gradcost.profile import Profile
from gradcost.schema.answers import Fit
from gradcost.schema.job import Failure
from gradcost.service.store import results
from gradcost.service.store.database import Database
from gradcost.service.store.jobs import ending
from gradcost.service.store.tables import fits, jobs
from gradcost.system.logs import fields

MAX_LOST_LEASES = 3

_OF_AN_ATTEMPT = ("lease_ends", "worker", "devices", "ran_on", "progress", "started_at")
_REQUEUED = dict.fromkeys(_OF_AN_ATTEMPT) | {"status": "queued"}
_GIVEN_UP = Failure(
    kind="worker_lost",
    message=f"A worker stopped answering while it ran this job, {MAX_LOST_LEASES} times over, so "
    "the job is not tried again. The job may have used up the machine's memory. Look at the "
    "workers' output, and then submit it again.",
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lease:
    """A worker's hold on one attempt of a job. Each method says whether it still held."""

    database: Database
    job_id: str
    attempt: int
    seconds: float
    spec: dict[str, Any]
    kind: str

    def renew(self, progress: str, log: str | None = None) -> bool:
        values = {"lease_ends": self.database.now() + self.seconds, "progress": progress}
        begin = self.database.statement if log is None else self.database.transaction
        with begin() as connection:
            return self._update(connection, values, log)

    def succeed(
        self, profile: Profile, gzipped_trace: bytes, log: str, failure: Failure | None = None
    ) -> bool:
        """With a `failure`, the job fails and keeps its profile."""
        state = ending("succeeded") if failure is None else ending("failed", failure)
        with self.database.transaction() as connection:
            if held := self._update(connection, state, log):
                results.save(connection, self.job_id, profile, gzipped_trace)
            return held

    def answer(self, fit: Fit, log: str) -> bool:
        update = fits.update().where(fits.c.job_id == self.job_id)
        with self.database.transaction() as connection:
            if held := self._update(connection, ending("succeeded"), log):
                connection.execute(update.values(answer=fit.model_dump(mode="json")))
            return held

    def fail(self, failure: Failure, log: str) -> bool:
        with self.database.transaction() as connection:
            return self._update(connection, ending("failed", failure), log)

    def hand_back(self) -> bool:
        with self.database.transaction() as connection:
            return self._update(connection, _REQUEUED, None)

    def _update(self, connection: sa.Connection, values: dict[str, Any], log: str | None) -> bool:
        mine = (
            jobs.c.id == self.job_id,
            jobs.c.attempt == self.attempt,
            jobs.c.status == "running",
        )
        held = connection.execute(jobs.update().where(*mine).values(values)).rowcount == 1
        if held and log is not None:
            results.save_log(connection, self.job_id, log)
        return held


def claim(
    database: Database, number: int, worker: str, devices: Sequence[str], seconds: float
) -> Lease | None:
    """Take this job, unless another worker has been faster."""
    queued = jobs.alias("queued")
    unlocked = sa.select(queued.c.number).where(
        queued.c.number == number, queued.c.status == "queued"
    )
    update = (
        jobs.update()
        .where(jobs.c.number == unlocked.with_for_update(skip_locked=True).scalar_subquery())
        .values(status="running", attempt=jobs.c.attempt + 1, worker=worker)
        .values(devices=list(devices), ran_on=devices[0].partition(":")[0])
        .values(lease_ends=database.now() + seconds, started_at=datetime.now(UTC))
        .returning(jobs.c.id, jobs.c.attempt, jobs.c.spec, jobs.c.kind)
    )
    if not (claimed := database.rows(update)):
        return None
    job_id, attempt, spec, kind = claimed[0]
    return Lease(database, job_id, attempt, seconds, spec, kind)


def reap(database: Database) -> int:
    """Requeue the jobs whose lease has lapsed, or fail them at the cap. Returns the requeued."""
    running = jobs.alias("running")
    numbers = (
        sa.select(running.c.number)
        .where(running.c.status == "running", running.c.lease_ends < database.now())
        .with_for_update(skip_locked=True)
    )
    lapsed = jobs.update().where(jobs.c.number.in_(numbers)).returning(jobs.c.id, jobs.c.attempt)
    lapsed = lapsed.values(lost_leases=jobs.c.lost_leases + 1)
    has_tries = jobs.c.lost_leases + 1 < MAX_LOST_LEASES
    failed = database.rows(lapsed.where(~has_tries).values(ending("failed", _GIVEN_UP)))
    requeued = database.rows(lapsed.where(has_tries).values(_REQUEUED))
    for rows, fate in (
        (failed, "failed: worker_lost"),
        (requeued, "requeued: its worker stopped answering"),
    ):
        for row in rows:
            logger.warning(fate, extra=fields(job=row.id, attempt=row.attempt))
    return len(requeued)
