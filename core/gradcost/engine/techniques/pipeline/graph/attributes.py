"""The plain Python values on a model's modules, which an export takes as constants."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from gradcost.engine.techniques.pipeline import private
from gradcost.engine.verify.state import saved_attributes

_PLAIN = (bool, int, float, str, type(None))
_CONTAINERS = (list, dict, set)


def digest_of(modules: Iterable[nn.Module]) -> str:
    """It changes with a mode, a dropout rate, a temperature or a hook."""
    seen = [
        (
            [value for value in vars(module).values() if type(value) in _PLAIN],
            [_title(hook) for hook in private.forward_hooks(module)],
            len(private.backward_hooks(module)),
        )
        for module in modules
    ]
    return hashlib.sha256(repr(seen).encode()).hexdigest()


def _title(hook: Any) -> object:
    """The same in every process."""
    code = getattr(hook, "__code__", None)
    return (code.co_name, code.co_firstlineno) if code else type(hook).__name__


class Snapshot:
    def __init__(self, model: nn.Module) -> None:
        self._modules = [
            (path, module, dict(vars(module))) for path, module in model.named_modules()
        ]
        self.restore = saved_attributes(model, with_hooks=True)
        self._sizes = [
            (f"{path}.{key}".lstrip("."), value, len(value))
            for path, _, attributes in self._modules
            for key, value in attributes.items()
            if isinstance(value, _CONTAINERS)
        ]

    def changed(self) -> Iterator[str]:
        """The attributes whose plain value is another now, or that have grown or shrunk.

        A model may install hooks on its first call, and note that in a private flag, as those of
        transformers do. Both are undone, so it does that in every export.
        """
        resized = [name for name, now, before in self._sizes if len(now) != before]
        hooks = [
            name for name in resized if name.rpartition(".")[2].startswith(private.FORWARD_HOOKS)
        ]
        for name, old, new in self._pairs():
            is_plain = type(old) in _PLAIN and old is not None
            is_flag = hooks and new is True and name.rpartition(".")[2].startswith("_")
            if (
                is_plain
                and not is_flag
                and new is not old
                and (isinstance(new, Tensor) or new != old)
            ):
                yield name
        yield from (name for name in resized if name not in hooks)

    def stored(self) -> dict[str, Tensor]:
        """The tensors in attributes that held none."""
        return {
            n: new
            for n, old, new in self._pairs()
            if isinstance(new, Tensor) and not isinstance(old, Tensor)
        }

    def _pairs(self) -> Iterator[tuple[str, Any, Any]]:
        for path, module, attributes in self._modules:
            for key, new in vars(module).items():
                yield f"{path}.{key}".lstrip("."), attributes.get(key), new
