"""The processes of a job's stages, from their start to their end.

A process that has run an op or touched CUDA cannot be forked safely, and a cold start takes
seconds. So an engine process forks its ranks before it does anything else, and the ranks waits for
its asked. Any other caller gets them from a fork server.
"""

import faulthandler
import multiprocessing
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

from gradcost.engine.failures import failure_of
from gradcost.engine.techniques.pipeline.job.messages import Rank, RankRequest, StageReport
from gradcost.engine.techniques.pipeline.job.stage import run_stage
from gradcost.engine.training.loop import Progress
from gradcost.errors import JobFailedError
from gradcost.schema.job import Failure
from gradcost.system.exit_status import describe_exit
from gradcost.system.parent_watch import when_closed

# A stage's death also shows as an error in its peers, which may be heard first.
_GRACE_SECONDS = 0.3
PRELOADED = [__name__, "torch._dynamo", "torch.distributed.pipelining"]


class RankGroup:
    def __init__(self, stages: int, folder: Path | None = None, is_untouched: bool = False) -> None:
        """`is_untouched` says that no op has run in this process."""
        is_forked = is_untouched and sys.platform == "linux"
        context: Any = multiprocessing.get_context("fork" if is_forked else "forkserver")
        if is_forked:
            for name in PRELOADED:
                __import__(name)
        else:
            context.set_forkserver_preload(PRELOADED)
        self.folder = Path(tempfile.mkdtemp(prefix="gradcost-", dir=folder))
        self._locks = context.Lock(), context.Semaphore(0)
        self._connections: list[Connection] = []
        self._processes: list[Any] = []
        for stage in range(stages):
            ours, theirs = context.Pipe()
            rank = Rank(stage, stages, self.folder, *self._locks)
            process = context.Process(target=_serve, args=(theirs, rank))
            process.start()
            theirs.close()
            self._connections.append(ours)
            self._processes.append(process)

    def run(self, asked: RankRequest, turns: int, progress: Progress) -> list[StageReport]:
        """At most `turns` stages compute at once."""
        for _ in range(turns):
            self._locks[1].release()
        reports: dict[int, StageReport] = {}
        for stage, connection in enumerate(self._connections):
            self._heard(stage, lambda: connection.send(asked))  # noqa: B023
        while len(reports) < len(self._processes):
            ready = wait([*self._connections, *(process.sentinel for process in self._processes)])
            self._check_alive(0)
            for stage, connection in enumerate(self._connections):
                message = self._heard(stage, connection.recv) if connection in ready else None
                if isinstance(message, Failure):
                    self._check_alive(_GRACE_SECONDS)
                    raise self._error(stage, message)
                if isinstance(message, StageReport):
                    reports[stage] = message
                elif message is not None:
                    progress(message)
        return [reports[stage] for stage in sorted(reports)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.join()
            connection.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _heard(self, stage: int, exchange: Callable[[], Any]) -> Any:
        try:
            return exchange()
        except (EOFError, OSError):
            self._processes[stage].join(5)
            self._check_alive(0)
            raise

    def _check_alive(self, seconds: float) -> None:
        ended = wait([process.sentinel for process in self._processes], seconds)
        for stage, process in enumerate(self._processes):
            if process.sentinel in ended or not process.is_alive():
                process.join(1)
                message = f"its process {describe_exit(process.exitcode)}. See the job's log."
                raise self._error(stage, Failure(kind="crash", message=message))

    def _error(self, stage: int, failure: Failure) -> JobFailedError:
        message = f"Stage {stage} of {len(self._processes)}: {failure.message}"
        return JobFailedError(message, failure.kind, failure.traceback)


def _serve(connection: Connection, rank: Rank) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    when_closed(parent.sentinel, lambda: os._exit(1))
    faulthandler.enable(sys.__stderr__ or 2)
    asked: RankRequest = connection.recv()
    try:
        connection.send(
            run_stage(asked, rank, connection.send if rank.stage == 0 else lambda _: None)
        )
    except BaseException as error:  # The user's code may well call sys.exit.
        traceback.clear_frames(error.__traceback__)
        connection.send(failure_of(error, asked.request))
    # If it ended now, its peers would report a broken connection of their own.
    connection.recv()
