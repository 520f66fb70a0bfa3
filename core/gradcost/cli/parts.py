"""`gradcost api` and `gradcost worker`, each of which becomes the process of its package."""

import ipaddress
import os
import socket
import sys
from argparse import Namespace

from gradcost.cli.data import database_of, settings_of
from gradcost.errors import SettingError


def api(options: Namespace) -> int:
    listener = listen(options.host, options.port)
    is_exposed = not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    host = f"[{options.host}]" if ":" in options.host else options.host
    flags = [f"--allow-host={name}" for name in (host, *options.allow_host)]
    if is_exposed and not options.allow_anyone:
        _require_a_token(options)
        # A page that points its own name at this address gets no token that way.
        flags += ["--needs-tokens"] + ["--any-host"] * (not options.allow_host)
    settings_of(options)
    print(f"The gradcost API listens at http://{host}:{listener.getsockname()[1]}", flush=True)
    os.execv(sys.executable, api_command(listener) + flags)


def worker(options: Namespace) -> int:
    settings_of(options)
    os.execv(sys.executable, worker_command(options))


def _require_a_token(options: Namespace) -> None:
    from gradcost.service.store import tokens

    with database_of(options) as database:
        if all(token.revoked_at for token in tokens.by_digest(database).values()):
            raise SettingError(
                f"--host is {options.host}, and there is no token: whoever reaches the API could "
                "run jobs. Make one with `gradcost token create NAME`, or pass --allow-anyone."
            )


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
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
