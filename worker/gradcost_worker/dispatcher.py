"""Hand a worker's free devices to waiting jobs. One job at a time has a device."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

from gradcost.errors import StoreError
from gradcost.launch import ForkServer
from gradcost.launch.environment import scrubbed_environment
from gradcost.schema.job import Worker
from gradcost.service.store import lanes, queue, workers
from gradcost.service.store.database import Database
from gradcost.settings import Settings
from gradcost.system.logs import fields
from gradcost_worker.attempt import Attempt
from gradcost_worker.scheduling import Choice, Turns

logger = logging.getLogger(__name__)


class Dispatcher(threading.Thread):
    def __init__(self, worker: Worker, database: Database, settings: Settings) -> None:
        super().__init__(name="dispatcher", daemon=True)
        self._worker = worker
        self._database = database
        self._settings = settings
        self._turns = Turns(worker)
        # Only this thread takes from it, and the jobs' threads give back.
        self._free = set(worker.devices)
        self._wakeup = threading.Event()
        self._closing = threading.Event()
        self._abort = threading.Event()
        self._servers = {
            device: ForkServer(scrubbed_environment(device), preload=True)
            for device in worker.devices
        }

    def wake(self) -> None:
        self._wakeup.set()

    def close(self, hand_back: bool) -> None:
        """Take no more jobs. The running ones are finished, or are put back in the queue."""
        self._closing.set()
        if hand_back:
            self._abort.set()
        self.wake()

    def run(self) -> None:
        with ExitStack() as stack:
            for server in self._servers.values():
                stack.enter_context(server)
            pool = stack.enter_context(ThreadPoolExecutor(len(self._servers), "job"))
            while not self._closing.is_set():
                self._wakeup.wait()
                # Cleared before the look, so that a job which arrives after it sets it again.
                self._wakeup.clear()
                try:
                    self._fill(pool)
                except StoreError as error:
                    logger.warning("%s", error)
                except Exception:
                    logger.exception("Starting a job failed unexpectedly. The worker carries on.")

    def _fill(self, pool: ThreadPoolExecutor) -> None:
        database, passed = self._database, set()
        while self._free and not self._closing.is_set():
            heads = [head for head in lanes.heads(database) if head.number not in passed]
            choice = heads and self._turns.choose(heads, workers.alive(database), {*self._free})
            if not choice:
                return
            number, seconds = choice.head.number, self._settings.lease_seconds
            # Another worker may be faster.
            passed.add(number)
            if lease := queue.claim(database, number, self._worker.id, choice.devices, seconds):
                self._turns.served(choice)
                self._free.difference_update(choice.held)
                pool.submit(self._run, lease, choice)

    def _run(self, lease: queue.Lease, choice: Choice) -> None:
        try:
            first, *others = choice.devices
            # A warm server sees one GPU, and that cannot be changed once torch is loaded.
            with (
                ForkServer(scrubbed_environment(*choice.devices), preload=False)
                if others
                else nullcontext(self._servers[first])
            ) as server:
                Attempt(lease, self._settings, self._abort).run(server)
        except StoreError as error:
            logger.warning("%s", error, extra=fields(job=lease.job_id))
        except Exception:
            logger.exception(
                "The job stopped on an unexpected error in the worker.",
                extra=fields(job=lease.job_id),
            )
        finally:
            self._free.update(choice.held)
            self.wake()
