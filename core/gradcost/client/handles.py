"""A job, a fit or a sweep on the service. Every method asks the service anew."""

import math
import time
from collections.abc import Callable
from urllib.parse import quote

import httpx

from gradcost.client.connection import Connection
from gradcost.errors import JobFailedError
from gradcost.profile import Profile
from gradcost.schema.answers import Fit, Sweep
from gradcost.schema.job import Job

_POLL_SECONDS = 0.5
# For the reply to a request that is sent at the deadline.
_GRACE_SECONDS = 5


class JobHandle:
    def __init__(self, connection: Connection, job_id: str) -> None:
        self.id = job_id
        self._connection = connection
        self._path = f"/v1/jobs/{quote(job_id, safe='')}"

    def state(self, wait: float = 0) -> Job:
        return self._state(wait, None)

    def wait(
        self, timeout: float | None = None, progress: Callable[[Job], object] | None = None
    ) -> Profile:
        """Raises `JobFailedError` if the job fails or is cancelled, and `TimeoutError` if late."""
        self.see_through(timeout, progress)
        return self.profile()

    def see_through(self, timeout: float | None, progress: Callable[[Job], object] | None) -> None:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            left = max(0.0, deadline - time.monotonic())
            job = self._state(min(left, _POLL_SECONDS if progress else 30.0), deadline)
            if job.finished:
                break
            if progress:
                progress(job)
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"Job {self.id} is still {job.status} after {timeout} s. It was not "
                    "cancelled, so you can wait for it again."
                )
        if job.error is not None:
            raise job.error.as_error()
        if job.status == "cancelled":
            raise JobFailedError(f"Job {self.id} was cancelled.", "cancelled")

    def profile(self) -> Profile:
        return Profile.model_validate_json(self._get("profile").content)

    def trace(self) -> bytes:
        """The content of a JSON file that Perfetto opens."""
        return self._get("trace").content

    def log(self) -> str:
        return self._get("log").text

    def cancel(self) -> Job:
        reply = self._connection.request("POST", f"{self._path}/cancel")
        return Job.model_validate_json(reply.content)

    def delete(self) -> None:
        """Of a job that has ended, with all that it measured."""
        self._connection.request("DELETE", self._path)

    def __repr__(self) -> str:
        return f"JobHandle({self._connection.url}{self._path})"

    def _get(self, part: str) -> httpx.Response:
        return self._connection.request("GET", f"{self._path}/{part}")

    def _state(self, wait: float, deadline: float | None) -> Job:
        options = {"params": {"wait": wait}, "timeout": _timeout(wait, deadline)}
        reply = self._connection.request("GET", self._path, deadline, **options)
        return Job.model_validate_json(reply.content)


class FitHandle:
    def __init__(self, connection: Connection, job_id: str) -> None:
        self.id = job_id
        self.job = JobHandle(connection, job_id)
        self._connection = connection

    def wait(
        self, timeout: float | None = None, progress: Callable[[Job], object] | None = None
    ) -> Fit:
        """Raises as a job's does."""
        self.job.see_through(timeout, progress)
        reply = self._connection.request("GET", f"/v1/fits/{quote(self.id, safe='')}")
        return Fit.model_validate(reply.json()["answer"])


class SweepHandle:
    def __init__(self, connection: Connection, sweep_id: str) -> None:
        self.id = sweep_id
        self._connection = connection
        self._path = f"/v1/sweeps/{quote(sweep_id, safe='')}"

    def state(self) -> Sweep:
        return self._state(None)

    def wait(
        self, timeout: float | None = None, progress: Callable[[Sweep], object] | None = None
    ) -> Sweep:
        """Until all its jobs have ended. One that fails is a row like any other."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not (sweep := self._state(deadline)).finished:
            if progress:
                progress(sweep)
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"Sweep {self.id} has not ended after {timeout} s. It was not cancelled, so "
                    "you can wait for it again."
                )
            time.sleep(_POLL_SECONDS)
        return sweep

    def cancel(self) -> Sweep:
        reply = self._connection.request("POST", f"{self._path}/cancel")
        return Sweep.model_validate_json(reply.content)

    def _state(self, deadline: float | None) -> Sweep:
        reply = self._connection.request("GET", self._path, deadline, timeout=_timeout(0, deadline))
        return Sweep.model_validate_json(reply.content)


def _timeout(wait: float, deadline: float | None) -> float:
    """A service that hangs must not keep the caller long past the deadline."""
    left = math.inf if deadline is None else max(0, deadline - time.monotonic())
    return min(wait + 60, left + _GRACE_SECONDS)
