"""`gradcost up`: the API and a worker as two child processes that stop together."""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress

from gradcost.cli.data import settings_of
from gradcost.cli.parts import api_command, listen, worker_command
from gradcost.client import Client
from gradcost.errors import ServiceError
from gradcost.service.store import workers
from gradcost.service.store.migrate import open_database
from gradcost.system.children import Children
from gradcost.system.redaction import hide_process
from gradcost.system.signals import STOPPING_A_SERVICE, unwinding

_STOP_SECONDS = 20
_PART_ENDED = "gradcost: the API or the worker has ended, so the service stops. See the log above."
_BANNER = """\
gradcost is up at {url}
Results are kept in {database}

Open that address to run an example, or try:
  curl {url}/v1/jobs -H 'Content-Type: application/yaml' -d 'model: {{kind: zoo, name: gpt}}'

Ctrl-C stops it."""


def up(options: Namespace) -> int:
    settings = settings_of(options)
    listener = listen("127.0.0.1", options.port)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    database = open_database(settings.database_url)
    others = {worker.id for worker in workers.alive(database)}
    hide_process()
    api = api_command(listener) + ["--no-code-workers"] * (not options.allow_code)
    worker = [*worker_command(options), "--sole"]
    with (
        suppress(KeyboardInterrupt),
        unwinding(even_if_ignored=STOPPING_A_SERVICE),
        Children(grace_seconds=_STOP_SECONDS) as parts,
    ):
        with listener:
            for command, shared in ((api, [listener.fileno()]), (worker, [])):
                parts.spawn([*command, "--exit-with-stdin"], stdin=subprocess.PIPE, pass_fds=shared)
        if _comes_up(url, parts, lambda: any(w.id not in others for w in workers.alive(database))):
            database.close()
            where = database.url.database if database.is_sqlite else database
            print(_BANNER.format(url=url, database=where), flush=True)
        ended = parts.first_ended()
        print(_PART_ENDED, file=sys.stderr)
        return 2 if ended and ended.status == 2 else 1
    return 0


def _comes_up(url: str, parts: Children, has_worker: Callable[[], bool]) -> bool:
    with Client(url, patience_seconds=0) as client:
        while not parts.first_ended(0.05):
            with suppress(ServiceError):
                client.request("GET", "/healthz", timeout=1)
                if has_worker():
                    return True
    return False
