"""Hessian backpropagation beside a plain gradient and torch.func: python -m benchmarks.hbp [PART]…

A time is the median, over rounds, of its ratio to the peer's in the same round.
"""

import os
import statistics
import sys
import time
from functools import partial

import torch
from torch import nn
from torch.func import functional_call, jvp, vjp

import gradcost
from benchmarks import yardstick
from benchmarks.checkpoint import job
from benchmarks.workloads import built, plain_step
from gradcost.engine.curvature.backprop import backpropagate, evaluate_for
from gradcost.spec.techniques.curvature import Curvature
from gradcost.spec.zoo_table import ZOO

NEITHER = {"average_input_jacobian": False, "average_parameter_jacobian": False}
TRAINING_STEPS = 20


def ratios(peer, *steps, rounds):
    peers, *others = yardstick.cpu_rounds(peer, *steps, rounds=rounds)
    medians = [yardstick.median_ratio(times, peers) for times in others]
    return statistics.median(peers), medians


def newton_step(trained, **flags):
    """Its learning rate is zero, so that every round solves the same systems."""
    work = built("sigmoid_mlp")
    newton = gradcost.NewtonCG(work.model, work.loss, mode="abs", **flags)
    for _ in range(trained):
        newton.step(work.inputs, work.target)
    newton.lr = 0
    return partial(newton.step, work.inputs, work.target)


def recursion():
    work = built("sigmoid_mlp")
    plain = plain_step(work)

    def with_gradient(**flags):
        curvature = Curvature(mode="abs", **flags)
        return lambda: backpropagate(evaluate_for(work, curvature), curvature, True)

    steps = {
        "Both flags true, `gradcost.hbp`": partial(
            gradcost.hbp, work.model, work.loss, work.inputs, work.target, mode="abs"
        ),
        "The same with the gradient, as in a job": with_gradient(),
        "Both flags true, with the Newton step": newton_step(0),
        f"The same after {TRAINING_STEPS} steps of training": newton_step(TRAINING_STEPS),
        "Both flags false, with the gradient": with_gradient(**NEITHER),
        "Both flags false, with the Newton step": newton_step(0, **NEITHER),
        f"Both flags false, after {TRAINING_STEPS} steps of training": newton_step(
            TRAINING_STEPS, **NEITHER
        ),
    }
    for step in steps.values():
        step()
    plain_bytes = yardstick.step_peak_bytes(plain)
    print(f"\n`sigmoid_mlp`, mode abs. A plain gradient peaks at {plain_bytes / 1e6:.2f} MB")
    print("| | Time | Step peak | Plain gradient |\n|---|---|---|---|")
    for title, step in steps.items():
        seconds, (ratio,) = ratios(plain, step, rounds=200)
        peak = yardstick.step_peak_bytes(step) / plain_bytes
        print(f"| {title} | {ratio:.2f}× | {peak:.2f}× | {seconds * 1e3:.1f} ms |", flush=True)


def at_real_size():
    print("\n`cifar_3c3d` with a batch of 32, mode abs, against a plain gradient")
    print("| Activations | Time | Step peak | Blocks keep | A product with `0.weight` |")
    print("|---|---|---|---|---|")
    for activation in (nn.ReLU, nn.Sigmoid):
        work, curvature = built("cifar_3c3d"), Curvature(mode="abs")
        for index, layer in enumerate(work.model):
            work.model[index] = activation() if isinstance(layer, nn.ReLU) else layer
        plain = plain_step(work)

        def step(work=work, curvature=curvature):
            return backpropagate(evaluate_for(work, curvature), curvature, with_gradients=True)

        passes = step()
        assert passes.blocks.method == "recursion"
        product = partial(passes.blocks["0.weight"].multiply, passes.gradients["0.weight"])
        _, (ratio, one) = ratios(plain, step, product, rounds=15)
        peak = yardstick.step_peak_bytes(step) / yardstick.step_peak_bytes(plain)
        kept = f"{passes.blocks.bytes / 1e6:.1f} MB"
        print(f"| {activation.__name__} | {ratio:.2f}× | {peak:.2f}× | {kept} | {one:.3f}× |")


def shortest_specs():
    print("\n| `strategy: hbp` | Method | Check | Time | Step peak | The job |")
    print("|---|---|---|---|---|---|")
    for name in (name for name in ZOO if name != "chain"):
        start = time.monotonic()
        profile = job({"model": {"kind": "zoo", "name": name}, "strategy": "hbp"})
        found, took = profile["strategy"], time.monotonic() - start
        print(
            f"| `{name}` | {found['method']} | {profile['check']['passed']} | "
            f"{found['time_multiple']:.1f}× | {found['peak_multiple']:.1f}× | {took:.0f} s |",
            flush=True,
        )


def func_products(work, name, vector):
    """The Gauss-Newton product by torch.func: as it is usually written, and with its vjp kept."""
    others = {key: value.detach() for key, value in work.model.named_parameters()}

    def forward(value):
        return functional_call(work.model, {**others, name: value}, (work.inputs,))

    def product(pull=None):
        output, tangent = jvp(forward, (others[name],), (vector,))
        p = output.softmax(1)
        cotangent = p * (tangent - (p * tangent).sum(1, keepdim=True)) / len(p)
        return (pull or vjp(forward, others[name])[1])(cotangent)[0]

    return product, partial(product, vjp(forward, others[name])[1])


def exact_products():
    work = built("cifar_3c3d")
    build = partial(gradcost.hbp, work.model, work.loss, work.inputs, work.target, exact=True)
    blocks = build()
    print("\n`cifar_3c3d`, an exact Gauss-Newton product, as a share of torch.func's time")
    print("| Block | torch.func | gradcost | Against a kept vjp | With building |")
    print("|---|---|---|---|---|")
    for name in (name for name in blocks if name.endswith("weight")):
        vector = torch.randn_like(work.model.get_parameter(name))
        fresh, kept = func_products(work, name, vector)
        ours = partial(blocks[name].multiply, vector)
        expected = fresh()
        assert (ours() - expected).norm() < 1e-4 * expected.norm()
        seconds, (ratio, first) = ratios(
            fresh, ours, lambda n=name, v=vector: build()[n].multiply(v), rounds=9
        )
        _, (against_kept,) = ratios(kept, ours, rounds=9)
        figures = " | ".join(f"{figure:.2f}×" for figure in (ratio, against_kept, first))
        print(f"| `{name}` | {seconds * 1e3:.0f} ms | {figures} |", flush=True)


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    torch.set_num_threads(1)
    parts = {
        part.__name__: part for part in (recursion, at_real_size, exact_products, shortest_specs)
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
