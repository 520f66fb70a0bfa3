"""A worker from start to stop: its slots, its place among the live workers, and the reaper."""

import logging
import secrets
import socket
from contextlib import suppress
from queue import Empty, SimpleQueue

from gradcost.broker import Broker
from gradcost.errors import StoreError
from gradcost.job import Worker
from gradcost.settings import Settings
from gradcost.store import queue, workers
from gradcost.store.migrate import open_database
from gradcost_worker.consumer import start_consumer
from gradcost_worker.slot import Slot

logger = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: Settings, devices: list[str], allow_code: bool) -> None:
        worker_id = f"{socket.gethostname()}-{secrets.token_hex(3)}"
        self._worker = Worker(id=worker_id, devices=devices, allow_code=allow_code)
        self._settings = settings
        self._database = open_database(settings.database_url)
        self._broker = Broker(settings)
        self._slots = [Slot(device, self._worker, self._database, settings) for device in devices]
        self._requests: SimpleQueue[bool] = SimpleQueue()

    def run(self) -> None:
        """Returns once `close` was called and the slots have ended."""
        worker = self._worker
        for slot in self._slots:
            slot.start()
        start_consumer(self._broker, worker.id, self._wake)
        self._sweep()
        devices = ",".join(worker.devices)
        logger.info(
            "worker=%s devices=%s allow_code=%s ready", worker.id, devices, worker.allow_code
        )
        while (request := self._next_request(self._settings.sweep_seconds)) is None:
            self._sweep()
        for slot in self._slots:
            slot.close(hand_back=request)
        with suppress(StoreError):
            workers.withdraw(self._database, worker.id)
        while busy := [slot for slot in self._slots if slot.is_alive()]:
            if self._next_request(0.05):
                for slot in busy:
                    slot.close(hand_back=True)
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

    def _wake(self) -> None:
        for slot in self._slots:
            slot.wake()

    def _sweep(self) -> None:
        """Repairs whatever was lost since the last one: a worker, a lease or a wake-up."""
        try:
            workers.announce(self._database, self._worker, self._settings.lease_seconds)
            if requeued := queue.reap(self._database):
                logger.warning("requeued=%d jobs whose lease had lapsed", requeued)
                self._broker.wake(worker.id for worker in workers.alive(self._database))
            gone = workers.forget_lapsed(self._database)
        except StoreError as error:
            logger.warning("%s", error)
            return
        for worker_id in gone:
            self._broker.clear(worker_id, for_good=True)
        self._broker.clear(self._worker.id)
        self._wake()
