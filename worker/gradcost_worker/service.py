"""A worker from start to stop: its place among the live workers, and the reaper."""

import logging
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

from gradcost.errors import StoreError
from gradcost.schema.job import Worker
from gradcost.service.broker import Broker
from gradcost.service.store import queue, workers
from gradcost.service.store.migrate import open_database
from gradcost.settings import Settings
from gradcost.system.logs import fields
from gradcost_worker.dispatcher import Dispatcher

logger = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: Settings, worker: Worker) -> None:
        self._worker = worker
        self._settings = settings
        self._database = open_database(settings.database_url)
        self._broker = Broker(settings)
        self._dispatcher = Dispatcher(self._worker, self._database, settings)
        self._requests: SimpleQueue[bool] = SimpleQueue()

    def run(self) -> None:
        """Returns once `close` was called and the running jobs have ended."""
        worker = self._worker
        self._dispatcher.start()
        self._broker.consume(worker.id, self._dispatcher.wake)
        self._sweep()
        offer = {"devices": ",".join(worker.devices), "allow_code": worker.allow_code}
        logger.info("ready", extra=fields(worker=worker.id, **offer))
        swept = time.monotonic()
        while self._dispatcher.is_alive():
            pause = 0.05 if self._worker.draining else self._settings.sweep_seconds
            if (hand_back := self._next_request(pause)) is not None:
                self._dispatcher.close(hand_back)
                self._worker = worker.model_copy(update={"draining": True})
                logger.info("stopping" if hand_back else "draining", extra=fields(worker=worker.id))
            if hand_back is False or time.monotonic() >= swept + self._settings.sweep_seconds:
                swept = time.monotonic()
                self._sweep()
        with suppress(StoreError):
            workers.withdraw(self._database, worker.id)
            # For the jobs that were handed back, or that waited for this worker's GPUs.
            self._wake_others()
        self._database.close()
        self._broker.clear(worker.id, for_good=True)

    def close(self, hand_back: bool) -> None:
        """Safe in a signal handler, where taking a lock could deadlock."""
        self._requests.put(hand_back)

    def _next_request(self, seconds: float) -> bool | None:
        try:
            return self._requests.get(timeout=seconds)
        except Empty:
            return None

    def _wake_others(self) -> None:
        alive = workers.alive(self._database)
        self._broker.wake(other.id for other in alive if other.id != self._worker.id)

    def _sweep(self) -> None:
        """Repairs whatever was lost since the last one: a worker, a lease or a wake-up."""
        try:
            workers.announce(self._database, self._worker, self._settings.lease_seconds)
            if queue.reap(self._database):
                self._wake_others()
            gone = workers.forget_lapsed(self._database)
        except StoreError as error:
            logger.warning("%s", error)
            return
        self._dispatcher.wake()
        for worker_id in (*gone, self._worker.id):
            # It looks again afterwards, because a wake-up may be among what is cleared.
            self._broker.clear_soon(worker_id, worker_id in gone, then=self._dispatcher.wake)
