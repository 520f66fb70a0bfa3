"""Start a fork server, and have it start engine processes."""

import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Self

from gradcost.system.children import Children


class ForkServer:
    """With `preload`, jobs start warm. Without it, each imports torch for itself."""

    def __init__(self, environment: Mapping[str, str], preload: bool) -> None:
        self._environment = environment
        self.hides_gpus = environment.get("CUDA_VISIBLE_DEVICES") == ""
        # On macOS a process that has loaded the system's frameworks cannot be forked safely.
        self._preload = preload and sys.platform == "linux"
        self._children = Children()
        self._start()

    def fork(self, descriptors: Sequence[int]) -> None:
        """Hand over the engine's ends of the three pipes that `gradcost.wire` describes."""
        try:
            socket.send_fds(self._connection, [b"."], descriptors)
        except OSError:  # The server has died.
            self.close()
            self._start()
            socket.send_fds(self._connection, [b"."], descriptors)

    def close(self) -> None:
        self._connection.close()
        self._children.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        self._connection, theirs = socket.socketpair()
        # -P keeps a `random.py` in the working folder from replacing the real one.
        command = [sys.executable, "-P", "-m", "gradcost.engine.process.forkserver"]
        with theirs:
            self._children.spawn(
                [*command, str(theirs.fileno())] + ["--preload"] * self._preload,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
            )
