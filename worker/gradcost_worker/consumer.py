"""The Celery worker that receives wake-ups."""

import threading
from collections.abc import Callable

from gradcost.service.broker import WAKE, Broker, queue_name


def start_consumer(broker: Broker, worker_id: str, wake: Callable[[], None]) -> None:
    """On a thread, and without Celery's signal handlers: how to stop is the worker's decision.

    The task only rings the dispatcher, so the solo pool is enough and a long job blocks no message.
    """

    def look_for_jobs() -> None:
        wake()

    broker.app.task(look_for_jobs, name=WAKE, shared=False)
    # The pool looks its tasks up in the default app.
    broker.app.set_default()
    controller = broker.app.WorkController(
        hostname=f"gradcost@{worker_id}",
        queues=[queue_name(worker_id)],
        pool_cls="solo",
        concurrency=1,
        without_gossip=True,
        without_heartbeat=True,
        without_mingle=True,
    )
    threading.Thread(target=controller.start, name="celery", daemon=True).start()
