"""The `with` block: put off the logits of a model's head, and say when that saved nothing."""

from collections.abc import Callable
from contextlib import ContextDecorator, ExitStack
from typing import Self
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradcost.engine.measure.recorder.private import uncompiled
from gradcost.engine.measure.recorder.sources import warn_at_users_line
from gradcost.engine.slicing.placeholder import Placeholder
from gradcost.engine.techniques.chunked_loss import private
from gradcost.engine.techniques.chunked_loss.deferred import deferred
from gradcost.engine.techniques.chunked_loss.heads import (
    Head,
    caught,
    has_matrix,
    head_at,
    heads_of,
)
from gradcost.engine.techniques.chunked_loss.product import Product
from gradcost.errors import ChunkedLossError, ChunkedLossWarning
from gradcost.spec.techniques.chunked_loss import FEWEST_ROWS, usual_chunk_rows

_NO_EFFECT = "chunked_loss had no effect, because {}."
_NO_HEAD = "the model has no Linear layer or embedding that could be its head"
_NOT_CALLED = (
    "no input was multiplied by the weight of {}, which gradcost took for the model's head. In "
    "your own loop you can name another: chunked_loss(model, head=...)"
)
_NOT_PLAIN = "the input or the weight of {} is quantised, sharded or of another special kind"
_CHECKPOINTED = "{} runs inside a checkpointed block. Leave the head out of that block"
_UNUSED = "no cross-entropy was taken of the output of {}"
_NEEDED = "{asker} needs the whole output of the module {head!r}"
_ADAPTED = ". The head has a LoRA adapter: leave it out of the targets"
_ALSO_NEEDED = (
    "chunked_loss took the loss in chunks, but {} as well, so the logits were held whole once, "
    "which takes the memory that chunking saves."
)


class ChunkedLoss(ContextDecorator):
    """What `chunked_loss` returns. It can be entered again, and can decorate a function."""

    def __init__(
        self,
        model: nn.Module,
        heads: list[Head],
        chunk_rows: int | None = None,
        say: Callable[[str], object] | None = None,
    ) -> None:
        # How many losses were taken in chunks, and how often a training pass needed real logits.
        self.losses = self.whole_logits = 0
        self.most_logits = 0
        self._heads, self._chunk_rows, self._say = heads, chunk_rows, say or _warn
        paths = {module: path for path, module in model.named_modules()}
        self._names = {h.layer: paths.get(h.layer) or type(h.layer).__name__ for h in heads}
        self._products: WeakSet[Product] = WeakSet()
        self._untrained: WeakSet[Product] = WeakSet()
        self._reason: str | None = None
        # Whether a head's product was met, and whether it was in a pass that trains.
        self._has_met = self._has_trained = False
        self._said: set[str] = set()
        self._depth, self._stack = 0, ExitStack()

    def __enter__(self) -> Self:
        if not self._depth:
            self._stack.enter_context(caught(self._heads, self._catch))
            self._stack.enter_context(register_optimizer_step_pre_hook(uncompiled(self._on_update)))
        self._depth += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._stack.close()
        for product in [*self._untrained]:
            product.outlive_update()
        # The loss of logits that are still alive may follow.
        if error is None and not self._products:
            self._confirm()

    def __str__(self) -> str:
        return self.failure or (
            f"Losses taken in chunks: {self.losses}. Logits held whole: {self.whole_logits}."
        )

    @property
    def failure(self) -> str | None:
        """Why no loss has been taken in chunks so far."""
        if self.losses:
            return None
        names = " or ".join(self._names.values())
        unmet = (_UNUSED if self._has_met else _NOT_CALLED).format(names)
        return _NO_EFFECT.format(self._reason or (unmet if self._heads else _NO_HEAD))

    def _catch(
        self, head: Head, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor | None:
        self._has_met, trains = True, torch.is_grad_enabled()
        # Accumulation follows the loss without computing it, to find out how it reduces.
        if isinstance(hidden, Placeholder) or hidden.is_meta:
            return None
        self._has_trained |= trains
        if not all(map(_is_plain, (hidden, weight, *([] if bias is None else [bias])))):
            self._reason = _NOT_PLAIN.format(self._names[head.layer])
            return None
        # Its second pass may lie outside the block, and has to save what the first did.
        if private.is_in_checkpoint():
            self._reason = _CHECKPOINTED.format(self._names[head.layer])
            return None
        rows, width = hidden.shape[:-1].numel(), weight.shape[-1]
        fits = hidden.dim() > 1 and hidden.shape[-1] == width and len(weight) > 1
        agree = hidden.dtype == weight.dtype or torch.is_autocast_enabled(hidden.device.type)
        # Generating text takes a few rows at a time, and needs their values.
        if not (fits and agree) or rows < (1 if trains else FEWEST_ROWS):
            return None
        chunk_rows = self._chunk_rows or usual_chunk_rows(rows, width)
        product = Product(hidden, weight, bias, chunk_rows, _Listener(self, head, trains))
        self._products.add(product)
        self.most_logits = max(self.most_logits, rows * len(weight))
        if not trains:
            self._untrained.add(product)
        return deferred(product)

    def _on_update(self, *_: object) -> None:
        for product in [*self._products]:
            product.outlive_update()
        self._confirm()

    def _confirm(self) -> None:
        if (self._has_trained or not self._has_met) and self.failure:
            self._say_once(self.failure)

    def _on_real(self, head: Head, asker: str, was_chunked: bool) -> None:
        reason = _NEEDED.format(asker=asker.strip("_"), head=self._names[head.layer])
        reason += _ADAPTED * bool({"base_layer", "lora_B"} & {*self._names[head.layer].split(".")})
        # Of several guesses at the head, most are wrong.
        if was_chunked or len(self._heads) == 1:
            self.whole_logits += 1
            self._say_once((_ALSO_NEEDED if was_chunked else _NO_EFFECT).format(reason))
        self._reason = reason

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._say(message)


class _Listener:
    """Hears what becomes of one product."""

    def __init__(self, block: ChunkedLoss, head: Head, trains: bool) -> None:
        self._block, self._head, self._trains = block, head, trains
        self._was_chunked = False

    def __call__(self, asker: str | None) -> None:
        if asker is None:
            self._was_chunked = True
            self._block.losses += 1
        elif self._trains:
            self._block._on_real(self._head, asker, self._was_chunked)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return type(tensor) in (Tensor, nn.Parameter) and is_dense and tensor.is_floating_point()


def _warn(message: str) -> None:
    warn_at_users_line(message, ChunkedLossWarning)


def chunked_loss(
    model: nn.Module, *, head: nn.Module | None = None, chunk_rows: int | None = None
) -> ChunkedLoss:
    """Take the cross-entropy of a model's logits in chunks, so that they are never held whole.

        with gradcost.chunked_loss(model):
            loss = model(**batch).loss
        loss.backward()

    The block may also lie around a whole trainer. Any other use of the logits gets the real ones,
    with a `ChunkedLossWarning`. `head` is the Linear layer that makes the logits, or the embedding
    that the model multiplies by, and by default it is looked for. `chunk_rows` is the number of
    tokens in a chunk: by default 128 to 512, by the model's width.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"chunked_loss() takes an nn.Module, but got {type(model).__name__}. "
            "For a trainer, pass its model."
        )
    if head is not None and not has_matrix(head):
        raise ChunkedLossError(
            f"head: is a {type(head).__name__}. Give a layer with a weight, such as model.lm_head."
        )
    if chunk_rows is not None and not (type(chunk_rows) is int and chunk_rows > 0):
        raise ChunkedLossError(f"chunk_rows: is {chunk_rows!r}. Give a whole number above 0.")
    heads = heads_of(model) if head is None else [head_at(model, head)]
    return ChunkedLoss(model, heads, chunk_rows)
