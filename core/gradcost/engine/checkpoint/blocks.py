"""The fallback: `torch.utils.checkpoint` around whole blocks, with their state put back.

Left to itself, that function runs a block a second time on the state that the first time left. So
BatchNorm updates its statistics twice, and spectral norm or a generator of the block's own gives
other values, and wrong gradients.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gradcost.engine.checkpoint.runtime import private
from gradcost.engine.checkpoint.state import saved_generators, saved_module
from gradcost.engine.models.workload import tensors_in
from gradcost.engine.recorder.private import is_compiled

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules, or else the model's children."""
    return list(dict.fromkeys(_listed_in(model) or _callable_children(model)))


def _listed_in(module: nn.Module) -> list[nn.Module]:
    children = [] if is_compiled(module) else list(module.children())
    if isinstance(module, _LISTS) and len(children) > 1:
        return _callable_children(module)
    return [block for child in children for block in _listed_in(child)]


def _callable_children(module: nn.Module) -> list[nn.Module]:
    found = []
    for child in [] if is_compiled(module) else module.children():
        # A ResNet's stage is a sequence of blocks. A sequence of bare layers is one block.
        is_stage = isinstance(child, nn.Sequential) and all(list(c.children()) for c in child)
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        found += _callable_children(child) if is_stage or is_list else [child]
    return found


@contextmanager
def checkpointed(blocks: Sequence[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for block in blocks:
            own = vars(block)
            stack.callback(_put_back, own, own.get("forward"))
            own["forward"] = partial(_run, block, block.forward)
        yield


@contextmanager
def noting_order(blocks: Sequence[nn.Module], fit: dict[nn.Module, bool]) -> Iterator[None]:
    """Note the blocks as they run, and whether each leaves its inputs alone, as it must."""
    versions: dict[nn.Module, list[tuple[Tensor, int]]] = {}

    def enter(block: nn.Module, args: Any, kwargs: Any) -> None:
        versions[block] = [(t, private.version_of(t)) for t in tensors_in((args, kwargs))]

    def leave(block: nn.Module, *_: Any) -> None:
        unchanged = all(private.version_of(t) == version for t, version in versions.pop(block))
        fit[block] = fit.get(block, True) and unchanged

    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(leave))
        yield


def _put_back(attributes: dict[str, Any], forward: object) -> None:
    attributes.pop("forward", None)
    if forward is not None:
        attributes["forward"] = forward


def _run(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    again = _AsItWas(block)
    return checkpoint(
        partial(forward, **kwargs),
        *args,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), again),
    )


class _AsItWas:
    """While it is entered, a block has the state that it had when this was made."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._rewinds = self._saved()
        self._buffers = [
            (private.buffers_of(module), name, buffer.clone())
            for module in block.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        ]
        self._returns: list[Callable[[], object]] = []

    def __enter__(self) -> None:
        self._returns = self._saved()
        for rewind in self._rewinds:
            rewind()
        # Stand-ins, because writing to the real buffers would spoil what autograd saved of them.
        for buffers, name, copy in self._buffers:
            buffers[name] = copy.clone()

    def __exit__(self, *_: object) -> None:
        while self._returns:
            self._returns.pop()()

    def _saved(self) -> list[Callable[[], object]]:
        return [*saved_generators(self._block), *map(saved_module, self._block.modules())]
