import socket
import threading

import httpx
import pytest
import uvicorn

from gradcost.broker import Broker
from gradcost_api.app import create_app
from gradcost_api.context import Context


@pytest.fixture
def api(database, settings_):
    """The API on a real socket and a real database, with no worker."""
    context = Context(
        database=database, broker=Broker(settings_), sweep_seconds=0.1, allowed_hosts=["Box:9000"]
    )
    server = uvicorn.Server(uvicorn.Config(create_app(context), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
            yield client
        server.should_exit = True
        thread.join()
