"""One device of a worker, which runs one job at a time."""

import logging
import threading

from gradcost.errors import StoreError
from gradcost.job import Worker
from gradcost.launch import ForkServer
from gradcost.launch.environment import scrubbed_environment
from gradcost.settings import Settings
from gradcost.store import queue
from gradcost.store.database import Database
from gradcost_worker.attempt import Attempt

logger = logging.getLogger(__name__)


class Slot(threading.Thread):
    def __init__(self, device: str, worker: Worker, database: Database, settings: Settings) -> None:
        super().__init__(name=device, daemon=True)
        self._worker = worker
        self._database = database
        self._settings = settings
        self._wanted = wanted_devices(device, worker.devices)
        self._bell = threading.Event()
        self._closing = threading.Event()
        self._abort = threading.Event()
        self._server = ForkServer(scrubbed_environment(device), preload=True)

    def wake(self) -> None:
        self._bell.set()

    def close(self, hand_back: bool) -> None:
        """Take no more jobs. The current one is finished, or is put back in the queue."""
        self._closing.set()
        if hand_back:
            self._abort.set()
        self.wake()

    def run(self) -> None:
        with self._server:
            while not self._closing.is_set():
                self._bell.wait()
                # Cleared before the claim, so that a job which arrives after it rings again.
                self._bell.clear()
                try:
                    while not self._closing.is_set() and (lease := self._claim()):
                        Attempt(lease, self._settings, self._abort).run(self._server)
                except StoreError as error:
                    logger.warning("device=%s %s", self.name, error)
                except Exception:
                    logger.exception("device=%s met a fault, and carries on", self.name)

    def _claim(self) -> queue.Lease | None:
        worker, seconds = self._worker, self._settings.lease_seconds
        return queue.claim(self._database, worker.id, self._wanted, worker.allow_code, seconds)


def wanted_devices(device: str, all_devices: list[str]) -> list[str]:
    """The values of a spec's `device` that this device serves. `auto` prefers a GPU."""
    if device != "cpu":
        return ["cuda", "auto"]
    return ["cpu", "auto"] if all_devices == ["cpu"] else ["cpu"]
