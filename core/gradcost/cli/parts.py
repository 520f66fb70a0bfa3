"""`gradcost api` and `gradcost worker`, each of which becomes the process of its package."""

import ipaddress
import os
import socket
import sys
from argparse import Namespace

from gradcost.errors import SettingError
from gradcost.settings import Settings


def api(options: Namespace) -> int:
    settings_of(options)
    listener = listen(options.host, options.port, options.allow_anyone)
    host = f"[{options.host}]" if ":" in options.host else options.host
    print(f"The gradcost API listens at http://{host}:{listener.getsockname()[1]}", flush=True)
    hosts = [f"--allow-host={name}" for name in (host, *options.allow_host)]
    os.execv(sys.executable, api_command(listener) + hosts)


def worker(options: Namespace) -> int:
    settings_of(options)
    os.execv(sys.executable, worker_command(options))


def settings_of(options: Namespace) -> Settings:
    """Puts `--data` in the environment, where the processes that are started later look for it."""
    if options.data:
        os.environ["GRADCOST_DATA"] = str(options.data.absolute())
    return Settings.from_environment()


def listen(host: str, port: int, allow_anyone: bool = False) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (allow_anyone or ipaddress.ip_address(address[0]).is_loopback):
            raise SettingError(
                f"--host is {host}, and the API has no sign-in: whoever reaches it could run jobs. "
                "Keep to 127.0.0.1 and use a tunnel, or pass --allow-anyone."
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise SettingError(
            f"Cannot listen on {host}:{port}: {reason}. Try another --port."
        ) from None
    listener.set_inheritable(True)
    return listener


def api_command(listener: socket.socket) -> list[str]:
    return [sys.executable, "-P", "-m", "gradcost_api", f"--socket={listener.fileno()}"]


def worker_command(options: Namespace) -> list[str]:
    flags = [f"--device={name}" for name in options.device] + ["--allow-code"] * options.allow_code
    return [sys.executable, "-P", "-m", "gradcost_worker", *flags]
