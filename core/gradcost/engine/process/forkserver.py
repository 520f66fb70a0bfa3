"""Fork a fresh engine process for each job, from a process that has done the slow imports.

Its arguments are a socket's descriptor and, optionally, `--preload`. Nothing here may run an op or
touch CUDA: a child that is forked after OpenMP has run hangs, and CUDA does not survive a fork.

Between the server and each engine stands a monitor. It reports the engine's exit status, and it
kills all that the engine has started when the supervisor's pipe closes. The engine could not do
that for itself while it is stuck in native code.
"""

import gc
import json
import os
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from gradcost import wire
from gradcost.errors import UnsupportedTorchError
from gradcost.schema.job import Failure
from gradcost.system.children import when_closed
from gradcost.system.descendants import adopt_orphans, kill_descendants

# Any optimizer imports dynamo, which takes as long as torch itself.
_ENGINE = ("gradcost.engine.process.main", "torch._dynamo")
_SCRIPT = ("gradcost.engine.script.command",)
_GIVEN_NVML_CHECK = os.environ.get(wire.NVML_CHECK)
_TRANSFORMERS = ("transformers.models.auto.modeling_auto", "transformers.models.gpt2.modeling_gpt2")


def serve(connection: socket.socket, preload: bool) -> None:
    # Imports make no garbage, and looking for it takes a third of their time.
    gc.disable()
    os.environ[wire.NVML_CHECK] = "1"
    if preload:
        with suppress(UnsupportedTorchError):  # Each job will meet the error, and report it.
            _preload()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(connection, 1, 3)[1]:
        _fork(lambda: _monitor(connection, *descriptors))
        for descriptor in descriptors:
            os.close(descriptor)


def _preload() -> None:
    for name in _ENGINE:
        import_module(name)
    found = find_spec("transformers")
    # An editable checkout can change between jobs.
    if found and found.origin and "-packages" in found.origin:
        for name in _TRANSFORMERS:
            with suppress(Exception):  # The job that needs it will meet the error, and report it.
                import_module(name)
    gc.collect()
    # Otherwise a child's first collection would copy every page that it shares with the server.
    gc.freeze()


def _fork(child: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    status = 1
    try:
        child()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _monitor(connection: socket.socket, parent_pipe: int, log: int, events: int) -> None:
    connection.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    adopt_orphans()
    os.set_inheritable(events, False)
    path = os.read(parent_pipe, 4096)
    if not path:
        return
    folder = Path(os.fsdecode(path))
    engine = _fork(lambda: _engine(folder, parent_pipe, log, events))
    os.close(log)
    # Both sides set the group, so that it exists before either goes on.
    with suppress(OSError):
        os.setpgid(engine, engine)
    ended = False

    def kill() -> None:
        kill_descendants()
        with suppress(OSError):
            if not ended:
                os.killpg(engine, signal.SIGKILL)

    _tell(events, wire.STARTED, engine)
    watcher = when_closed(parent_pipe, kill)
    status = os.waitstatus_to_exitcode(os.waitpid(engine, 0)[1])
    kill()
    ended = True
    _tell(events, wire.EXITED, status)
    watcher.join()
    shutil.rmtree(folder, ignore_errors=True)


def _engine(folder: Path, parent_pipe: int, log: int, events: int) -> None:
    os.setpgid(0, 0)
    os.close(parent_pipe)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    # A script's own process loads torch, and this one only runs its command.
    request = json.loads((folder / wire.REQUEST_FILE).read_bytes())
    is_script = request["spec"]["model"]["kind"] == "script"
    if is_script:  # Its torch has to find GPUs as it does without gradcost.
        del os.environ[wire.NVML_CHECK]
        os.environ |= {} if _GIVEN_NVML_CHECK is None else {wire.NVML_CHECK: _GIVEN_NVML_CHECK}
    try:
        process, *_ = (import_module(name) for name in (_SCRIPT if is_script else _ENGINE))
    except UnsupportedTorchError as error:
        failure = Failure.of(error).model_dump_json()
        (folder / wire.FAILURE_FILE).write_text(failure, encoding="utf-8")
        return
    gc.enable()
    process.main(folder, lambda text: _tell(events, wire.PROGRESS, text))


def _tell(events: int, event: str, value: object) -> None:
    with suppress(BrokenPipeError):
        os.write(events, f"{event} {value}\n".encode())


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), preload="--preload" in sys.argv)
