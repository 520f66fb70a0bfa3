"""A spec on its way through the service."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, Self

from gradcost.errors import GradcostError, JobFailedError
from gradcost.profile import Value
from gradcost.spec.techniques import can_estimate, strategy_title
from gradcost.system.printable import printable

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]

UNFINISHED: tuple[Status, ...] = ("queued", "running")


def is_script(spec: Mapping[str, Any]) -> bool:
    """Of a spec as it is stored. A script's has the step's fields too, but they say nothing."""
    return bool(spec["model"]["kind"] == "script")


def step_title(spec: Mapping[str, Any]) -> str:
    return "script" if is_script(spec) else strategy_title(spec)


def precision_of(spec: Mapping[str, Any]) -> str | None:
    return None if is_script(spec) else str(spec["precision"])


def is_estimate(
    spec: Mapping[str, Any], peak_bytes: int | None, step_seconds: float | None
) -> bool:
    """A script that was measured has no time either, if it ran out of memory."""
    is_measured = is_script(spec) and not spec.get("estimate")
    return peak_bytes is not None and step_seconds is None and not is_measured


def is_cut_short(spec: Mapping[str, Any], peak_bytes: int | None, error_kind: str | None) -> bool:
    """A script that ran out of memory has the bytes of that moment, which is not its peak."""
    is_measured = is_script(spec) and not spec.get("estimate")
    return peak_bytes is not None and error_kind == "out_of_memory" and is_measured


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
    # Its profile was measured elsewhere, so the figures are the uploader's word.
    uploaded: bool = False

    @property
    def estimated(self) -> bool:
        """Also true of a job that ran out of memory, and has the estimate of what it needed."""
        return is_estimate(self.spec, self.peak_bytes, self.step_seconds)

    @property
    def is_cut_short(self) -> bool:
        return is_cut_short(self.spec, self.peak_bytes, self.error.kind if self.error else None)

    @property
    def strategy_kind(self) -> str:
        if self.kind == "fit":
            return "fit"
        return "script" if is_script(self.spec) else str(self.spec["strategy"]["kind"])

    @property
    def strategy_title(self) -> str:
        return "fit" if self.kind == "fit" else step_title(self.spec)

    @property
    def can_be_fitted(self) -> bool:
        return self.kind != "fit" and not is_script(self.spec) and can_estimate(self.spec)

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
