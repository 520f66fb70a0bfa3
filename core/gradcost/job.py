"""A spec on its way through the service."""

from datetime import datetime
from typing import Any, Literal, Self

from gradcost.errors import GradcostError
from gradcost.printable import printable
from gradcost.profile import Value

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

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED


class Worker(Value):
    id: str
    devices: list[str]
    allow_code: bool

    def can_run(self, device: str, needs_code: bool) -> bool:
        has_device = device == "auto" or any(own.startswith(device) for own in self.devices)
        return has_device and (self.allow_code or not needs_code)
