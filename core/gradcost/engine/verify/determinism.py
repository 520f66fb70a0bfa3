"""Take the randomness out of a step, so that two ways of running it can be compared."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradcost.engine.ops.eager_mode import EagerMode
from gradcost.engine.verify.generators import RandomState, all_generators, of_torch

# Where each function that drops out takes its rate: by position, and by name.
_RATES = {
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), (5, "dropout")),
}


class NoDropout(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "").partition(".")[0]
        position, keyword = _RATES.get(name) or ((1, "p") if "dropout" in name else (None, None))
        if position is not None:
            # A packed sequence's lengths come before the other arguments.
            position += keyword == "dropout" and type(args[position]) is int
            if len(args) > position:
                args = (*args[:position], 0.0, *args[position + 1 :])
            elif keyword in kwargs:
                kwargs[keyword] = 0.0
        return func(*args, **kwargs)


class _SameDraws(EagerMode):
    """Each random op starts from one state, so it does not matter in which order they run."""

    supports_higher_order_operators = True

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        super().__init__()
        torch.manual_seed(0)
        self._rewind = RandomState(of_torch(all_generators(model, device))).rewind

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            self._rewind()
        return func(*args, **(kwargs or {}))


@contextmanager
def deterministic(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"), NoDropout(), _SameDraws(model, device):
        yield
