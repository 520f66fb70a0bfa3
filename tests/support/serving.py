"""The API on a real socket and a real database, in this process and with no worker."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from contextlib import contextmanager

import httpx
import uvicorn

from gradcost.service.broker import Broker
from gradcost_api.app import create_app
from gradcost_api.context import Context


class Server(uvicorn.Server):
    """Stops on an event. uvicorn's own polls and then sleeps, for up to 0.2 s in every test."""

    def __init__(self, app):
        super().__init__(uvicorn.Config(app, log_config=None))
        self.stop = Future()

    async def main_loop(self):
        await self.on_tick(0)
        await asyncio.wrap_future(self.stop)

    async def shutdown(self, sockets=None):
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.shutdown()
        await asyncio.gather(*self.server_state.tasks, return_exceptions=True)
        await self.lifespan.shutdown()


@contextmanager
def serving(database, settings, **fields):
    defaults = {"sweep_seconds": 0.1, "allowed_hosts": ["Box:9000"], "token_cache_seconds": 0}
    app = create_app(Context(database=database, broker=Broker(settings), **defaults | fields))
    server = Server(app)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            # There is no TLS here, and loading the certificates takes as long as a migration.
            with httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False) as client:
                client.app, client.url = app, url
                yield client
        finally:
            server.stop.set_result(None)
            thread.join()
