"""Hessian backpropagation beside a plain gradient and torch.func: python -m benchmarks.hbp

A time is the median, over rounds, of its ratio to the peer's in the same round.
"""

import statistics
from functools import partial

import torch
from torch.func import functional_call, jvp, vjp

import gradcost
from benchmarks import yardstick
from benchmarks.workloads import built, plain_step
from gradcost.engine.curvature.backprop import backpropagate, evaluate_for
from gradcost.spec.techniques.curvature import Curvature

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
    torch.set_num_threads(1)
    recursion()
    exact_products()
