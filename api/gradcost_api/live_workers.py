"""Know the live workers, and wake them without making a submission wait for that."""

import logging
import threading
import time

from gradcost.errors import StoreError
from gradcost.schema.job import Worker
from gradcost.service.broker import Broker
from gradcost.service.store import workers
from gradcost.service.store.database import Database

# Submissions that come faster than this share one wake-up.
_PAUSE_SECONDS = 0.1
_FRESH_SECONDS = 0.5

logger = logging.getLogger(__name__)


class LiveWorkers:
    def __init__(self, database: Database, broker: Broker) -> None:
        self._database, self._broker = database, broker
        self._alive: list[Worker] = []
        self._read_at = -_FRESH_SECONDS
        self._bell = threading.Event()
        threading.Thread(target=self._keep_waking, name="live_workers", daemon=True).start()

    def wake(self) -> None:
        self._bell.set()

    def current(self) -> list[Worker]:
        self._alive, self._read_at = workers.alive(self._database), time.monotonic()
        return self._alive

    def recent(self) -> list[Worker]:
        return self._alive if time.monotonic() < self._read_at + _FRESH_SECONDS else self.current()

    def _keep_waking(self) -> None:
        while self._bell.wait():
            self._bell.clear()
            try:
                self._broker.wake(worker.id for worker in self.current() if not worker.draining)
            except StoreError as error:
                logger.warning("%s", error)
            time.sleep(_PAUSE_SECONDS)
