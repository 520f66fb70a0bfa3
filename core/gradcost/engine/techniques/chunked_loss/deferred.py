"""A tensor that stands for logits, and computes them only if something other than a loss asks.

It is an ordinary member of autograd's graph, and ops on it are answered below autograd. So whatever
a model does with it gets the right values and the right gradients. Only the losses in `losses.py`
take a short cut, from the head's input straight to the loss.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor

from gradcost.engine.measure.recorder.private import uncompiled
from gradcost.engine.ops.private import has_kernel, tree_leaves, tree_map_only, without_data
from gradcost.engine.techniques.chunked_loss import private
from gradcost.engine.techniques.chunked_loss.layout import RULES, Layout, indexed
from gradcost.engine.techniques.chunked_loss.losses import LOSSES, Logits
from gradcost.engine.techniques.chunked_loss.product import Product

Step = Callable[[Tensor], Tensor]

_VIEWS = {"alias", "detach", "view", "_unsafe_view", "squeeze", "unsqueeze"}
_VIEWS |= {"permute", "t", "transpose", "slice", "select"}
_IN_PLACE = {"add_", "div_", "mul_", "neg_", "tanh_"}
# They reach the memory without any op.
_READERS = {
    *("tolist", "numpy", "data_ptr", "__array__", "__dlpack__"),
    *("__repr__", "__format__", "__deepcopy__", "__reduce_ex__"),
}
_HOOKS = {"register_hook", "retain_grad"}


@dataclass(eq=False)
class _Storage:
    """What tensors that are views of each other share: a recipe, and later the values."""

    product: Product | None
    steps: tuple[Step, ...]
    values: Tensor | None = None
    tensors: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)

    def real(self, asker: str) -> Tensor:
        if self.product is not None:
            self.product.tell(asker)
            with torch.no_grad(), private.without_autocast():
                self.values = _through(self.steps, self.product.computed())
            self.product, self.steps = None, ()
        assert self.values is not None
        return self.values


class DeferredLogits(Tensor):
    _storage: _Storage
    # From the storage's values to its own.
    _views: tuple[Step, ...]
    _layout: Layout

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("input")
        with private.without_subclass_functions():
            if isinstance(first, cls):
                product = first._storage.product
                if name in _READERS:
                    return func(first._real(name).detach(), *args[1:], **kwargs)
                if product is not None and name in _HOOKS and not _is_fsdps(args[1:]):
                    product.is_hooked = True
                if product is not None and func in LOSSES:
                    rest = {key: value for key, value in kwargs.items() if key != "input"}
                    logits = Logits(first, product, first._layout)
                    if (loss := logits.loss(func, args[1:], rest)) is not None:
                        return loss
            return func(*args, **kwargs)

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        # Inference mode leaves these whole.
        if has_kernel(func.name(), "CompositeImplicitAutograd"):
            return func.decompose(*args, **kwargs)
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        if name in ("add", "mul") and not isinstance(args[0], cls) and not kwargs:
            operands = (args[1], args[0], *args[2:])
        else:
            operands = args
        first = operands[0]
        if torch.Tag.inplace_view in func.tags and isinstance(first, cls):
            return first._reshaped_in_place(func, args[1:], kwargs)
        if len(given) == 1 and given[0] is first and first._storage.product is not None:
            made = first._deferred(name, func, operands[1:], kwargs)
            if made is not None:
                return made
        wrappers: dict[int, Tensor] = {}

        def real(tensor: DeferredLogits) -> Tensor:
            wrappers[id(values := tensor._real(name))] = tensor
            return values

        args, kwargs = tree_map_only(cls, real, (args, kwargs))
        result = func(*args, **kwargs)
        writes = name.endswith("_") or "out" in kwargs
        return tree_map_only(Tensor, lambda t: wrappers.get(id(t), t), result) if writes else result

    def _real(self, asker: str) -> Tensor:
        return _through(self._views, self._storage.real(asker))

    def _deferred(self, name: str, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        storage, is_in_place = self._storage, name in _IN_PLACE
        if is_in_place:
            if len(storage.tensors) > 1 or self._views:
                return None
            name = name.removesuffix("_")
            op = getattr(torch.ops.aten, name)
        if (found := self._after(name, op, args, kwargs)) is None:
            return None
        layout, form = found
        copies = tree_map_only(Tensor, Tensor.clone, args)
        step: Step = partial(_call, op, copies, kwargs)
        if name in _VIEWS:
            return _made(form, self.device, storage, (*self._views, step), layout)
        restride: Step = partial(_with_strides, form.stride())
        steps = (*storage.steps, *self._views, step, restride)
        if not is_in_place:
            return _made(form, self.device, _Storage(storage.product, steps), (), layout)
        if form.dtype != self.dtype:
            return None
        storage.steps, self._layout = steps, layout
        return self

    def _after(self, name: str, op: Any, args: Any, kwargs: Any) -> tuple[Layout, Tensor] | None:
        """The result's layout, and a meta tensor like it."""
        if name == "index" and (picked := indexed(self._layout, args[0])):
            shape = (*picked.rows.shape[:-1], self.shape[-1])
            return picked, torch.empty(shape, dtype=self.dtype, device="meta")
        if name not in RULES or kwargs.get("device", self.device) not in (None, self.device):
            return None
        reach = 1 + sum((n - 1) * each for n, each in zip(self.shape, self.stride(), strict=True))
        offset = int(self.storage_offset())
        own = torch.empty(offset + max(reach, 0), dtype=self.dtype, device="meta")
        others = tree_map_only(Tensor, lambda t: torch.empty_like(t, device="meta"), args)
        named = {key: value for key, value in kwargs.items() if key != "device"}
        form = op(own.as_strided(self.shape, self.stride(), offset), *others, **named)
        if name in _VIEWS and form.dtype != self.dtype:
            return None
        layout = self._layout.after(name, op, args, kwargs, form)
        return None if layout is None else (layout, form)

    def _reshaped_in_place(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        self._real(op.overloadpacket.__name__)
        self._views = (*self._views, torch.ops.aten.alias, partial(_call, op, args, kwargs))
        with private.without_dispatch():
            op(self, *args, **kwargs)
        return self


def _is_fsdps(hooks: tuple[object, ...]) -> bool:
    """Its hook only waits for the backward pass to arrive, which it still does."""
    return any(getattr(hook, "__module__", "").startswith("torch.distributed.") for hook in hooks)


def _made(
    form: Tensor, device: torch.device, storage: _Storage, views: tuple[Step, ...], layout: Layout
) -> DeferredLogits:
    made: DeferredLogits = without_data(
        DeferredLogits, form.shape, form.stride(), form.dtype, device, int(form.storage_offset())
    )
    made._storage, made._views, made._layout = storage, views, layout
    storage.tensors[id(made)] = made
    return made


def _call(op: Any, args: Any, kwargs: Any, tensor: Tensor) -> Tensor:
    result: Tensor = op(tensor, *args, **kwargs)
    return result


def _with_strides(strides: tuple[int, ...], tensor: Tensor) -> Tensor:
    """The views that follow were worked out for these."""
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _through(steps: tuple[Step, ...], values: Tensor) -> Tensor:
    for step in steps:
        values = step(values)
    return values


class _Defer(torch.autograd.Function):
    """Its backward pass is the head's own, for the gradient of logits that were really used."""

    @staticmethod
    def forward(ctx: Any, product: Product, hidden: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        ctx.product = ref(product)
        shape, classes = hidden.shape[:-1], len(weight)
        rows = torch.arange(shape.numel(), device=hidden.device).view(*shape, 1)
        layout = Layout(rows=rows, axis=len(shape), classes=range(classes))
        form = torch.empty(*shape, classes, dtype=product.dtype, device="meta")
        return _made(form, hidden.device, _Storage(product, ()), (), layout)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        # No weight of the head has its gradient before this returns, so none has been updated.
        if (product := ctx.product()) is not None:
            product.outlive_update()
        if gradient is None:
            return None, None, None, None
        (hidden, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        flat, dtype = gradient.reshape(-1, len(weight)), gradient.dtype
        with private.without_autocast():
            return (
                None,
                (flat @ weight.to(dtype)).view(hidden.shape) if wanted[1] else None,
                flat.T @ hidden.reshape(len(flat), -1).to(dtype) if wanted[2] else None,
                flat.sum(0) if wanted[3] else None,
            )


def deferred(product: Product) -> Tensor:
    logits: Tensor = _Defer.apply(product, *product.given)  # type: ignore[no-untyped-call]
    product.node = logits.grad_fn
    return logits
