"""A spec on its way through the service."""

from datetime import datetime
from typing import Any, Literal, Self

from gradcost.errors import GradcostError, JobFailedError
from gradcost.profile import Value
from gradcost.spec.techniques import can_estimate, strategy_title
from gradcost.system.printable import printable

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]

UNFINISHED: tuple[Status, ...] = ("queued", "running")


class Failure(Value):
    kind: str
    message: str
    traceback: str | None = None

    @classmethod
    def of(cls, error: GradcostError) -> Self:
        traceback = getattr(error, "traceback", None)
        return cls(kind=error.kind, message=printable(str(error)), traceback=traceback)

    def as_error(self) -> JobFailedError:
        return JobFailedError(self.message, self.kind, self.traceback)


class Job(Value):
    id: str
    name: str
    status: Status
    spec: dict[str, Any]
    error: Failure | None
    progress: str | None
    attempt: int
    worker: str | None
    peak_bytes: int | None
    step_seconds: float | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    # An older service sends none of these.
    model: str | None = None
    ran_on: str | None = None
    simulated: bool = False
    kind: Literal["profile", "fit"] = "profile"
    owner: str | None = None
    sweep_id: str | None = None
    devices: list[str] | None = None

    @property
    def estimated(self) -> bool:
        """Also true of a job that ran out of memory, and has the estimate of what it needed."""
        return self.peak_bytes is not None and self.step_seconds is None

    @property
    def strategy_title(self) -> str:
        return "fit" if self.kind == "fit" else strategy_title(self.spec)

    @property
    def can_be_fitted(self) -> bool:
        return self.kind != "fit" and can_estimate(self.spec)

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED


class Hardware(Value):
    name: str
    memory_bytes: int


class Worker(Value):
    id: str
    devices: list[str]
    allow_code: bool
    # By device.
    hardware: dict[str, Hardware] = {}
    libraries: dict[str, str] = {}
    # It finishes its jobs, and takes no more.
    draining: bool = False
    # It is the worker of `gradcost up`, and no other is to be expected.
    is_sole: bool = False


class WorkerState(Worker):
    heartbeat_age_seconds: float
    jobs: list[Job]
