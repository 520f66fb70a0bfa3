"""`gradcost health`, for a container's health check."""

import socket
from argparse import Namespace
from contextlib import closing

from gradcost.client import Client
from gradcost.settings import Settings


def health(options: Namespace) -> int:
    if options.worker:
        return _of_worker()
    with Client(options.url, patience_seconds=0) as client:
        checks = client.readiness()
    for name, verdict in checks.items():
        print(f"{name}: {verdict}")
    return int(set(checks.values()) != {"ok"})


def _of_worker() -> int:
    from gradcost.service.store import workers
    from gradcost.service.store.database import Database

    host = socket.gethostname()
    with closing(Database(Settings.from_environment().database_url)) as database:
        own = [w.id for w in workers.alive(database) if w.id.rpartition("-")[0] == host]
    print(f"alive: {', '.join(own)}" if own else f"No worker on {host} is alive.")
    return int(not own)
