"""Watch a model while it is exported: note where each op comes from, and what export would lose.

Export records the ops of a forward pass and nothing else. It goes through a custom autograd
function and forgets its backward, it drops gradient hooks, and it turns a number from Python's
`random` into a constant. Each would give wrong gradients without a word, so each is refused.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.fx.traceback import annotate
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from gradcost.engine.measure.recorder import Visit
from gradcost.engine.measure.recorder.hooks import around_modules
from gradcost.engine.measure.recorder.sources import Sources
from gradcost.engine.ops.private import tree_leaves
from gradcost.engine.techniques.pipeline import private
from gradcost.engine.techniques.pipeline.graph.attributes import Snapshot
from gradcost.engine.verify.generators import RandomState, unseen_by_torch
from gradcost.errors import PipelineError
from gradcost.system.printable import printable

# The key in a node's `custom` metadata whose value is an index into `places`.
PLACE = "gradcost"

_GET_DATA, _SET_DATA = (getattr(Tensor.data, name) for name in ("__get__", "__set__"))
# What export follows is fake. Anything else becomes a constant, which gets no gradient.
_REAL = (Tensor, nn.Parameter)
_HOOKING = (Tensor.register_hook, Tensor.register_post_accumulate_grad_hook)


class NotExportableError(PipelineError):
    pass


class ExportGuard(TorchFunctionMode):
    def __init__(self, model: nn.Module, boundary: str) -> None:
        """Frames from the file `boundary` outwards are not the model's."""
        super().__init__()
        self.places: list[tuple[tuple[Visit, ...], str | None]] = []
        # The tensors that the model put into new attributes, and whether it checkpoints itself.
        self.stored: dict[str, Tensor] = {}
        self.saw_checkpoint = False
        self._model = model
        self._boundary = boundary
        self._paths = {id(module): printable(path) for path, module in model.named_modules()}
        self._sources = Sources(boundary)
        self._visits: tuple[Visit, ...] = ()
        self._calls = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The modules' attributes are put back afterwards, as they may hold fake tensors."""
        snapshot, randomness = Snapshot(self._model), RandomState(unseen_by_torch(self._model))
        try:
            with around_modules(self._enter, self._leave), self:
                yield
            for name in snapshot.changed():
                raise NotExportableError(
                    f"it changes the attribute {name}, which export would freeze (if only its "
                    "first call does that, call it once before)"
                )
            if randomness.has_moved():
                raise NotExportableError(
                    "it draws from Python's or NumPy's random numbers, which export would freeze"
                )
            self.stored = snapshot.stored()
        finally:
            snapshot.restore()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        frame = sys._getframe(1)
        source = self._sources.of(frame)
        if func in _HOOKING:
            raise NotExportableError(f"it puts a hook on a gradient{_at(source)}")
        if func == _SET_DATA:
            raise NotExportableError(f"it assigns to a tensor's `.data`{_at(source)}")
        if any(type(t) in _REAL and t.requires_grad for t in tree_leaves((args, kwargs))):
            raise NotExportableError(
                f"it reaches a weight through a plain list, dict or closure{_at(source)}, and not "
                "as an attribute of a module"
            )
        # Export does not follow `.data`.
        func = Tensor.detach if func == _GET_DATA else func
        if function := self._custom_function(frame):
            raise NotExportableError(
                f"export would lose the backward of its autograd function {function}{_at(source)}"
            )
        self.places.append((self._visits, source))
        with annotate({PLACE: len(self.places) - 1}):
            return func(*args, **(kwargs or {}))

    def _custom_function(self, frame: FrameType | None) -> str | None:
        stack = []
        while frame is not None and frame.f_code.co_filename != self._boundary:
            self.saw_checkpoint |= frame.f_code.co_filename == checkpoint.__file__
            stack.append(frame.f_code)
            frame = frame.f_back
        name = private.running_function(stack)
        # That one has no backward.
        return None if name == private.CHECKPOINT_INPUTS else name

    def _enter(self, module: nn.Module, _: Any) -> None:
        path = self._paths.get(id(module))
        if private.backward_hooks(module):
            raise NotExportableError(
                f"export would lose the backward hook of {path or 'the model'}"
            )
        self._calls += 1
        source = self._sources.of(sys._getframe(1))
        self._visits += (Visit(self._calls, type(module).__name__, path, source),)

    def _leave(self, *_: Any) -> None:
        self._visits = self._visits[:-1]


def _at(source: str | None) -> str:
    return f" (at {source})" if source else ""
