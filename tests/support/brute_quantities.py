"""Each quantity from its definition, with dense Jacobians. It shares no code with gradcost."""

import torch
from torch.autograd.functional import hessian, jacobian
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.dense_curvature import trainable

FIRST_ORDER = ["grad", "batch_grad", "batch_l2", "sum_grad_squared", "variance"]
GAUSS_NEWTON = ["diag_ggn", "batch_diag_ggn"]
HESSIAN = ["diag_hessian", "batch_diag_hessian"]


def brute_force(model, loss_fn, x, y, with_hessian=False):
    output = model(x).detach().requires_grad_()
    samples, size = len(output), output[0].numel()
    (slopes,) = torch.autograd.grad(loss_fn(output, y), output)
    slopes = slopes.reshape(samples, size)
    whole = hessian(lambda out: loss_fn(out, y), output).reshape(samples, size, samples, size)
    found = {name: {} for name in FIRST_ORDER + GAUSS_NEWTON + HESSIAN * with_hessian}
    for name, parameter in trainable(model).items():

        def forward(value, name=name):
            with sdpa_kernel(SDPBackend.MATH):
                return functional_call(model, {name: value}, (x,)).reshape(samples, size)

        at, shape = parameter.detach(), (samples, *parameter.shape)
        jacobians = jacobian(forward, at).reshape(samples, size, -1)
        each = torch.einsum("nf,nfp->np", slopes, jacobians).reshape(shape)
        ggn = torch.einsum("nfp,nfng,ngp->np", jacobians, whole, jacobians).reshape(shape)
        values = [each.sum(0), each, each.reshape(samples, -1).square().sum(1)]
        values += [each.square().sum(0), each.var(0, correction=0), ggn.sum(0), ggn]
        if with_hessian:
            own = [hessian(lambda v, n=n: forward(v)[n] @ slopes[n], at) for n in range(samples)]
            own = torch.stack([h.reshape(at.numel(), -1).diagonal() for h in own]).reshape(shape)
            values += [(ggn + own).sum(0), ggn + own]
        for quantity, value in zip(found, values, strict=True):
            found[quantity][name] = value
    return found


def assert_match(results, expected, atol=1e-12):
    actual = {name: results[name] for name in expected}
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=atol, check_device=False)
