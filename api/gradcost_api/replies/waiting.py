"""Say why a queued job has not started."""

from collections.abc import Callable

from gradcost.schema.job import Job, Worker
from gradcost.service.placement import Demand


def explained(found: list[Job], workers: Callable[[], list[Worker]]) -> list[Job]:
    if all(job.status != "queued" for job in found):
        return found
    alive = workers()
    return [_with_reason(job, alive) if job.status == "queued" else job for job in found]


def _with_reason(job: Job, alive: list[Worker]) -> Job:
    demand = Demand.of(job.spec, 1 if job.kind == "fit" else None)
    return job.model_copy(update={"progress": demand.why_it_waits(alive)})
