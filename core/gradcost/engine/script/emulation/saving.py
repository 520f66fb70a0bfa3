"""Keep weights that were never computed from being saved, here or anywhere else."""

import io
import os
import pickle
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import wraps
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradcost.engine.ops import private as ops
from gradcost.engine.script.emulation import private
from gradcost.engine.script.emulation.cuda_api import Patch
from gradcost.engine.script.emulation.kernels import ScriptKernels
from gradcost.engine.script.overlay import Overlay
from gradcost.system.printable import printable

# Up to this size it is a metric that goes to another rank, and no weight.
_MOST_PICKLED_BYTES = 256
_UPLOADS = """create_commit upload_file upload_folder upload_large_folder preupload_lfs_files
delete_file delete_files delete_folder delete_repo create_branch create_tag delete_branch delete_tag
super_squash_history batch_bucket_files sync_bucket""".split()  # noqa: SIM905
_MOST_NAMES = 3
_SKIPPED = (
    "The script saves or uploads at {}. That was left out, because an estimate computes no weights."
)
_KEPT = "The script would have changed or deleted {}. An estimate leaves such files as they are."
_WAY_OUT = "Have the script save later or not at all, or watch fewer steps with --steps."


class Saving:
    def __init__(self, kernels: ScriptKernels, overlay: Overlay) -> None:
        self._kernels = kernels
        self.overlay = overlay
        overlay.on_reading_stub = lambda: self._refuse("it reads back weights that it saved")
        self._lines: dict[str, None] = {}

    def notes(self) -> Iterator[str]:
        kept = dict.fromkeys(printable(Path(path).name) for path in self.overlay.kept)
        for text, names in ((_SKIPPED, [*self._lines]), (_KEPT, [*kept])):
            more = f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
            yield from [text.format(", ".join(names[:_MOST_NAMES]) + more)] * bool(names)

    def patches(self) -> Iterator[Patch]:
        save = self._saver(torch.save, "obj", "f")
        yield from ((owner, "save", save) for owner in (torch, torch.serialization))
        yield torch.jit, "save", lambda m, f, *_, **__: self._skip(f)
        yield torch.export, "save", lambda ep, f, **_: self._skip(f)
        for owner, name in ((subprocess.Popen, "__init__"), (os, "system")):
            yield owner, name, self._starter(getattr(owner, name))

    def of_safetensors(self, module: ModuleType) -> Iterator[Patch]:
        """Native code writes its files."""
        save_file, save = module.save_file, module.save

        def to_bytes(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if self._has_placeholders(tensors):
                self._skip(None)
            return save(tensors, *args, **kwargs)

        name = "tensors" if module.__name__.endswith("torch") else "tensor_dict"
        yield module, "save_file", self._saver(save_file, name, "filename")
        yield module, "save", to_bytes

    def of_h5py(self, module: ModuleType) -> Iterator[Patch]:
        start = module.File.__init__

        def opened(file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
            name = name if mode == "r" else self.overlay.writable(name, mode != "w")
            start(file, name, mode, *args, **kwargs)

        yield module.File, "__init__", opened

    def of_the_hub(self, module: ModuleType) -> Iterator[Patch]:
        def upload(*_: Any, run_as_future: bool = False, **__: Any) -> Any:
            self._note()
            done: Future[None] = Future()
            done.set_result(None)
            return done if run_as_future else None

        def create(repo_id: str, **_: Any) -> Any:
            return SimpleNamespace(repo_id=repo_id, url=repo_id)

        for name, own in {**dict.fromkeys(_UPLOADS, upload), "create_repo": create}.items():
            yield from [(module.HfApi, name, staticmethod(own))] * hasattr(module.HfApi, name)
            yield from [(module, name, own)] * hasattr(module, name)

    def _saver(self, real: Callable[..., None], *names: str) -> Callable[..., None]:
        """`names` are those of its first two arguments: what is saved, and where."""

        @wraps(real)
        def save(*args: Any, **kwargs: Any) -> None:
            saved, target, *rest = (*args, *(kwargs.pop(name) for name in names[len(args) :]))
            if self._has_placeholders(saved):
                return self._skip(target)
            with self._kernels.card.working(False), ops.without_torch_function():
                return real(saved, self.overlay.writable(target), *rest, **kwargs)

        return save

    def _starter(self, real: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(real)
        def start(*args: Any, **kwargs: Any) -> Any:
            if self.overlay.has_stubs:
                self._refuse("it starts a program, which could copy weights that it saved")
            return real(*args, **kwargs)

        return start

    def _skip(self, target: Any) -> None:
        if not self.overlay.write_stub(target):
            self._refuse("it saves weights to a buffer or a stream, which could end up anywhere")
        self._note()

    def _note(self) -> None:
        self._lines[self._kernels.script_line() or "an unknown line"] = None

    def _refuse(self, reason: str) -> NoReturn:
        self._kernels.refuse(f"{reason}, and an estimate never computes them", _WAY_OUT)

    def _has_placeholders(self, saved: object) -> bool:
        kernels, found = self._kernels, []
        if isinstance(saved, torch.UntypedStorage | torch.TypedStorage):  # `pickle` saves each so.
            storage = private.untyped(saved)
            with ops.without_torch_function(), ops.without_handler():
                saved = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            if storage.nbytes() <= _MOST_PICKLED_BYTES:
                return False

        class Finder(pickle.Pickler):
            def persistent_id(self, given: object) -> int | None:
                if isinstance(given, Tensor):
                    found.append(given in kernels.card.storages or kernels.lacks_values(given))
                return 0 if isinstance(given, Tensor) else None

        with ops.without_torch_function():
            try:
                Finder(_Nowhere()).dump(saved)
            except Exception:  # Another pickler may get further.
                return True
        return any(found)


class _Nowhere(io.RawIOBase):
    def write(self, data: Any) -> int:
        return memoryview(data).nbytes
