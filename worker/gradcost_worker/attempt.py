"""Run one claimed job to its end, or until its lease is lost."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import ValidationError

from gradcost.errors import DiskFullError, GradcostError, StoreError
from gradcost.fit import solve
from gradcost.launch import ForkServer, Launch
from gradcost.launch.clock import Clock
from gradcost.launch.engine import BoundedLog
from gradcost.launch.variants import measure_or_estimate, run_variant
from gradcost.schema.bundle import unpack
from gradcost.schema.checkout import Checkout
from gradcost.schema.job import Failure
from gradcost.service.store import bundles, jobs
from gradcost.service.store.queue import Lease
from gradcost.settings import Settings
from gradcost.spec import Spec, parse_spec
from gradcost.spec.fit import Question
from gradcost.spec.source import Source
from gradcost.system.logs import fields
from gradcost.system.printable import printable
from gradcost.system.redaction import redacted

logger = logging.getLogger(__name__)

_Errors = type[Exception] | tuple[()]
_STOPPED = "stopped: the job was cancelled, or requeued after this worker missed its heartbeats"
_DISK_FULL = Failure(
    kind="disk_full",
    message="The job was measured, but the database's disk has no room for its profile. Free some "
    "space on that disk, and submit the job again.",
)


class _StopError(Exception):
    """The attempt ends without a result."""


class Attempt:
    def __init__(self, lease: Lease, settings: Settings, abort: threading.Event) -> None:
        self._lease = lease
        self._settings = settings
        self._abort = abort
        self._named = fields(job=lease.job_id, attempt=lease.attempt)
        self._log = BoundedLog()
        self._saved_log: str | None = None
        # Far more often than the lease needs, because it also carries progress and cancels.
        self._beat_seconds = min(0.5, lease.seconds / 4)
        self._renewed = time.monotonic()
        self._next_beat = self._renewed

    def run(self, server: ForkServer) -> None:
        lease = self._lease
        logger.info("started", extra=self._named)
        try:
            state = self._measure_and_save(server)
        except _StopError:
            handed_back = self._abort.is_set() and lease.hand_back()
            state = "handed back" if handed_back else _STOPPED
        logger.info(state, extra=self._named)

    def _measure_and_save(self, server: ForkServer) -> str:
        try:
            with ExitStack() as stack:
                launch = self._launch(stack)
                if self._lease.kind == "fit":
                    return self._fit(server, launch)
                outcome = measure_or_estimate(server, launch)
            results = outcome.profile, outcome.gzipped_trace
            failure = _redacted_failure(outcome.failure) if outcome.failure else None
            succeed = partial(self._lease.succeed, *results, failure=failure)
            self._save(succeed, unless=DiskFullError)
            return f"failed: {failure.kind}" if failure else "succeeded"
        except _StopError:
            raise
        except DiskFullError as error:
            # A failure is small, and may fit where the profile did not.
            logger.warning("%s", error, extra=self._named)
            failure = _DISK_FULL
        except StoreError as error:
            # The lease lapses, and the job is tried again. Where the database lives stays private.
            logger.warning("%s", error, extra=self._named)
            raise _StopError from None
        except GradcostError as error:
            failure = Failure.of(error)
        except Exception as error:
            logger.exception(
                "The job failed on an unexpected error in the worker.", extra=self._named
            )
            message = (
                f"The worker failed with an unexpected {type(error).__name__}, which is probably "
                "a bug in gradcost. The worker's own output has the traceback."
            )
            failure = Failure(kind="internal_error", message=printable(message))
        self._save(partial(self._lease.fail, _redacted_failure(failure)))
        return f"failed: {failure.kind}"

    def _fit(self, server: ForkServer, launch: Launch) -> str:
        asked, _ = jobs.get_fit(self._lease.database, self._lease.job_id)
        answer = solve(Question(spec=launch.spec, **asked), partial(run_variant, server, launch))
        self._save(partial(self._lease.answer, answer), unless=DiskFullError)
        return "succeeded"

    def _launch(self, stack: ExitStack) -> Launch:
        clock = Clock(excuses_imports=self._lease.kind != "fit")
        spec = _stored_spec(self._lease.spec)
        checkout, roots = None, []
        if spec.source:
            checkout = self._unpacked(spec.source, stack)
            roots = checkout.factory_roots(spec.source.spec_folder)
        return Launch(
            spec=spec,
            clock=clock,
            roots=roots,
            checkout=checkout,
            tick=self._heartbeat,
            output=self._log.add,
            time_limit_seconds=self._settings.time_limit_seconds,
            memory_limit_bytes=self._settings.memory_limit_bytes,
        )

    def _unpacked(self, source: Source, stack: ExitStack) -> Checkout:
        scratch = TemporaryDirectory(prefix="gradcost-source-", ignore_cleanup_errors=True)
        root = Path(stack.enter_context(scratch)).resolve()
        content = bundles.content(self._lease.database, source.bundle)
        files = unpack(content, root, partial(self._heartbeat, "unpacking the source"))
        return Checkout.of(root, files, source.directory, source.roots)

    def _heartbeat(self, progress: str) -> None:
        if self._abort.is_set():
            raise _StopError
        if time.monotonic() < self._next_beat:
            return
        self._next_beat = time.monotonic() + self._beat_seconds
        log = redacted(self._log.text())
        changed = log if log != self._saved_log else None
        if self._write(partial(self._lease.renew, printable(progress), changed)):
            self._saved_log = log

    def _save(self, end: Callable[[str], bool], unless: _Errors = ()) -> None:
        while not self._write(partial(end, redacted(self._log.text())), unless):
            if self._abort.wait(self._beat_seconds):
                raise _StopError

    def _write(self, write: Callable[[], bool], unless: _Errors = ()) -> bool:
        """False if the database is away. That is borne for as long as the lease lasts."""
        try:
            held = write()
        except unless:
            raise
        except StoreError as error:
            logger.warning("%s", error, extra=self._named)
            if time.monotonic() < self._renewed + self._lease.seconds:
                return False
            held = False
        if not held:
            raise _StopError
        self._renewed = time.monotonic()
        return True


def _stored_spec(document: dict[str, Any]) -> Spec:
    """Rules for new input do not hold for a job that was queued before an upgrade."""
    try:
        return Spec.model_validate(document)
    except ValidationError:
        # For the error in the user's words, as when a newer API took a field that is unknown here.
        return parse_spec(document)


def _redacted_failure(failure: Failure) -> Failure:
    """An error's text may quote a URL with its password."""
    texts = {name: redacted(text) for name, text in failure if text is not None}
    return failure.model_copy(update=texts)
