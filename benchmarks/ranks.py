"""Real processes in a gloo group, kept from one call to the next."""

import multiprocessing.forkserver
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import wait

import torch
from torch import distributed

from gradcost.engine.ranks.group import PRELOADED


def start_fork_server():
    """A job's stages come from it too, so they find transformers loaded."""
    models = [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "bert")]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*PRELOADED, *models])
    multiprocessing.forkserver.ensure_running()
    return context


class RankError(Exception):
    pass


class Ranks:
    def __init__(self, count):
        self.count = count
        self._processes, self._connections = [], []

    def run(self, function, *args, **kwargs):
        """Call it on every rank, and give the results by rank."""
        if not self._processes:
            self._start()
        for connection in self._connections:
            connection.send((function, args, kwargs))
        results = {}
        while len(results) < self.count:
            for connection in wait([c for c in self._connections if c not in results]):
                failed, results[connection] = connection.recv()
                if failed:
                    # The others may be waiting for that one.
                    self.close()
                    raise RankError(results[connection])
        return [results[connection] for connection in self._connections]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._connections = [], []

    def _start(self):
        context = start_fork_server()
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            arguments = theirs, rank, self.count, f"{self._folder.name}/store"
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._connections.append(ours)
            theirs.close()


def _serve(connection, rank, count, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=count)
    while True:
        function, args, kwargs = connection.recv()
        try:
            connection.send((False, function(*args, **kwargs)))
        except Exception:
            connection.send((True, traceback.format_exc()))
