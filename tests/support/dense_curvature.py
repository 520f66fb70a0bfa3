"""Curvature blocks from their definitions, with dense Jacobians. It shares no code with gradcost.

A model here is a Sequential, and each child is one layer of the recursion.
"""

import torch
from torch.autograd.functional import hessian, jacobian
from torch.func import functional_call

KEPT = {"hessian": lambda r: r, "ggn": torch.zeros_like, "clip": torch.relu, "abs": torch.abs}
MODES = list(KEPT)
FLAGS = [(True, True), (True, False), (False, True), (False, False)]


def trainable(module):
    return {name: p for name, p in module.named_parameters() if p.requires_grad}


def square(tensor, size):
    return tensor.reshape(size, size)


def whole_blocks(model, loss_fn, x, y, mode):
    """The exact blocks of mode hessian or ggn, on any graph."""
    output = model(x).detach()
    loss_hessian = square(hessian(lambda out: loss_fn(out, y), output), output.numel())
    blocks = {}
    for name, parameter in trainable(model).items():

        def forward(value, name=name):
            return functional_call(model, {name: value}, (x,))

        if mode == "hessian":
            block = hessian(lambda value, f=forward: loss_fn(f(value), y), parameter.detach())
        else:
            matrix = jacobian(forward, parameter.detach()).reshape(output.numel(), -1)
            block = matrix.T @ loss_hessian @ matrix
        blocks[name] = square(block, parameter.numel())
    return blocks


class Definitions:
    """Each layer's derivatives, from which the recursion follows in any mode."""

    def __init__(self, model, loss_fn, x, y):
        samples, values = len(x), [x]
        for layer in model:
            values.append(layer(values[-1].clone()).detach())
        output = values.pop().requires_grad_()
        (gradient,) = torch.autograd.grad(loss_fn(output, y), output)
        self._start = _per_sample(hessian(lambda out: loss_fn(out, y), output), samples)
        self._layers = []
        for index, layer in reversed(list(enumerate(model))):
            value = values[index]

            def forward(v, parameters=None, layer=layer):
                return functional_call(layer, parameters or {}, (v.clone(),))

            parameters = {
                f"{index}.{name}": _derivatives(
                    lambda p, n=name, v=value: forward(v, {n: p}), parameter.detach(), gradient
                )
                for name, parameter in trainable(layer).items()
            }
            if not trainable(model[:index]):
                self._layers.append((parameters, None, None))
                break
            jacobians, own = _derivatives(forward, value, gradient)
            jacobians = _per_sample(jacobians, samples, gradient.numel())
            self._layers.append((parameters, jacobians, _per_sample(own, samples)))
            gradient = (gradient.reshape(samples, 1, -1) @ jacobians).reshape(value.shape)

    def blocks(self, mode, flags=None):
        """With `flags`, (average_input_jacobian, average_parameter_jacobian). Without, exact."""
        matrices = self._start if flags is None else self._start.sum(0)
        blocks = {}
        for parameters, jacobians, own in self._layers:
            for name, (by_parameter, own_block) in parameters.items():
                block = _sandwich(by_parameter, matrices, flags and flags[1])
                block = block.sum(0) if flags is None else block
                blocks[name] = block + own_block if mode == "hessian" else block
            if jacobians is not None:
                matrices = _sandwich(jacobians, matrices, flags and flags[0])
                matrices = matrices + KEPT[mode](own if flags is None else own.sum(0))
        return blocks


def _derivatives(forward, at, gradient):
    """The Jacobian, by sample and output, and the Hessian of <gradient, output>."""
    own = hessian(lambda value: (forward(value) * gradient).sum(), at)
    return jacobian(forward, at).reshape(len(gradient), -1, at.numel()), square(own, at.numel())


def _per_sample(full, samples, rows=None):
    rows = rows or round(full.numel() ** 0.5)
    return torch.einsum("ninj->nij", full.reshape(samples, rows // samples, samples, -1))


def _sandwich(jacobians, matrices, average):
    if average:
        return jacobians.mean(0).T @ matrices @ jacobians.mean(0)
    each = jacobians.mT @ matrices @ jacobians
    return each if average is None else each.mean(0)


def assert_blocks_match(blocks, expected):
    assert sorted(blocks) == sorted(expected)
    for name, matrix in expected.items():
        torch.testing.assert_close(
            blocks[name].dense(), matrix, rtol=1e-9, atol=1e-12, msg=lambda m, n=name: f"{n}: {m}"
        )
        vector = torch.linspace(-1, 2, len(matrix), dtype=matrix.dtype, device=matrix.device)
        product = blocks[name].multiply(vector)
        torch.testing.assert_close(product, matrix @ vector, rtol=1e-9, atol=1e-11)
