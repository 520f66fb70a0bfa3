"""The Celery app. A message carries no job: it only tells a worker to look in the database.

No broker alone prevents both losing a task and running it twice, so none is trusted to. Each
worker has a queue of its own, where a busy or unsuitable worker cannot swallow another's wake-up.
"""

import logging
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from celery import Celery
from kombu.transport import sqlalchemy as embedded

from gradcost.errors import SettingError
from gradcost.settings import EMBEDDED_BROKER_FILE, Settings

WAKE = "gradcost.wake"

_EMBEDDED = "sqla+sqlite:///"
_REDIS = ("redis://", "rediss://", "redis+socket://")

logger = logging.getLogger(__name__)


def queue_name(worker_id: str) -> str:
    return f"wake.{worker_id}"


class Broker:
    """No method raises when the broker is down: workers then find their jobs at the next sweep."""

    def __init__(self, settings: Settings) -> None:
        self.app = _make_app(settings)
        self._to_wake: set[str] = set()
        self._changed = threading.Condition()
        threading.Thread(target=self._publish, name="publisher", daemon=True).start()

    def wake(self, worker_ids: Iterable[str]) -> None:
        """Returns at once. Wake-ups that pile up behind a slow broker are sent as one."""
        with self._changed:
            self._to_wake.update(worker_ids)
            self._changed.notify()

    def clear(self, worker_id: str, for_good: bool = False) -> None:
        """Empty a worker's queue, where the embedded transport keeps every delivered message."""
        with _tolerated(), self.app.connection_for_write() as connection:
            queue = self.app.amqp.queues[queue_name(worker_id)](connection.default_channel)
            queue.purge()
            if for_good:
                # kombu deletes only the bindings that this connection has declared.
                queue.declare()
                queue.delete()

    def _publish(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._to_wake)
                worker_id = self._to_wake.pop()
            with _tolerated():
                self.app.send_task(WAKE, queue=queue_name(worker_id))


@contextmanager
def _tolerated() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each transport has errors of its own.
        logger.warning("The broker failed, so jobs may start a few seconds late: %s", error)


def _make_app(settings: Settings) -> Celery:
    app = Celery("gradcost", set_as_current=False)
    app.conf.update(
        # These two outrank CELERY_BROKER_URL, which may be set for another application.
        broker_read_url=settings.broker_url,
        broker_write_url=settings.broker_url,
        broker_transport_options={"max_retries": 0, **_transport_options(settings)},
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        accept_content=["json"],
        task_serializer="json",
        task_ignore_result=True,
        task_publish_retry=False,
        worker_enable_remote_control=False,
        worker_prefetch_multiplier=0,
    )
    return app


def _transport_options(settings: Settings) -> dict[str, Any]:
    url = settings.broker_url
    if url.startswith(_REDIS):
        timeouts = {"socket_timeout": 5, "socket_connect_timeout": 5}
        return {"global_keyprefix": settings.broker_prefix, **timeouts}
    if not url.startswith(_EMBEDDED):
        raise SettingError("GRADCOST_BROKER_URL should be redis://host:port/0, or be unset.")
    _prepare_file(Path(unquote(url.removeprefix(_EMBEDDED))))
    # The default is a second, and this transport refuses the option that would change it.
    embedded.Transport.polling_interval = 0.1
    return {}


def _prepare_file(file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(file)) as connection:
            connection.execute("PRAGMA schema_version")
    except sqlite3.OperationalError:  # Busy or unwritable, but not damaged.
        pass
    except sqlite3.DatabaseError:
        # A file that the user named may be something else of theirs.
        if file.name == EMBEDDED_BROKER_FILE:
            file.unlink(missing_ok=True)
