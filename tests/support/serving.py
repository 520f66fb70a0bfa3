"""The API on a real socket and a real database, in this process and with no worker."""

import socket
import threading
from contextlib import contextmanager

import httpx
import uvicorn

from gradcost.service.broker import Broker
from gradcost_api.app import create_app
from gradcost_api.context import Context


@contextmanager
def serving(database, settings, **fields):
    defaults = {"sweep_seconds": 0.1, "allowed_hosts": ["Box:9000"], "token_cache_seconds": 0}
    app = create_app(Context(database=database, broker=Broker(settings), **defaults | fields))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                client.app, client.url = app, url
                yield client
        finally:
            server.should_exit = True
            thread.join()
