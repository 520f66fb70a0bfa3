"""Start a watcher inside the process of a script, once that has imported torch."""

import ctypes
import multiprocessing.util
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradcost import wire
from gradcost.engine.estimate.addresses import widen_heap
from gradcost.engine.measure import current
from gradcost.engine.measure.recorder import private
from gradcost.engine.script import overlay
from gradcost.engine.script.emulation.heap import split_large_mappings
from gradcost.engine.script.emulation.session import Emulation, emulated
from gradcost.engine.script.exchange import Report, job_folder, read_request
from gradcost.engine.script.watchers import EstimatingWatcher, ScriptWatcher
from gradcost.errors import EstimateError

_emulation: Emulation | None = None


def attach() -> None:
    folder, request = job_folder(), read_request()
    Report(pid=os.getpid()).send(folder)
    if request.spec.estimate:
        _emulate(folder, request)
    os.register_at_fork(after_in_child=lambda: _watch_once_training(folder, request))
    if "--multiprocessing-fork" in sys.orig_argv:
        _watch_once_training(folder, request)
    else:
        _watcher(folder, request).start()


def _emulate(folder: Path, request: wire.Request) -> None:
    """For the rest of the process's life, and of its forks."""
    global _emulation

    def stop(error: EstimateError) -> NoReturn:
        watcher = current.watcher or _watcher(folder, request)
        assert isinstance(watcher, EstimatingWatcher)
        watcher.refuse(error)

    widen_heap()
    assert overlay.running is not None
    session = emulated(request.spec, overlay.running, stop)
    _emulation = session.__enter__()
    # It must outlast all that a script does on its way out, such as saving.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
    os.register_at_fork(before=split_large_mappings, after_in_child=_emulation.kernels.restart)


def _watcher(folder: Path, request: wire.Request) -> ScriptWatcher:
    if _emulation is None:
        return ScriptWatcher(folder, request)
    return EstimatingWatcher(folder, request, _emulation)


def _watch_once_training(folder: Path, request: wire.Request) -> None:
    """A child of `multiprocessing` may be a rank. A DataLoader's worker is left alone."""
    pid = os.getpid()

    @private.uncompiled
    def start(*_: Any) -> None:
        is_idle = os.getpid() == pid and current.watcher is None and not private.in_node()
        if is_idle and torch.utils.data.get_worker_info() is None:
            started = _watcher(folder, request)
            started.start()
            # Such a child may end without `atexit`.
            multiprocessing.util.Finalize(None, started.end, exitpriority=0)

    register_module_parameter_registration_hook(start)
    register_optimizer_step_pre_hook(start)
