"""Train a deep sigmoid network on digits: python -m benchmarks.hbp_training [PICTURE]

Every optimizer gets the same batches. Its settings are the best of a grid on one seed, with a
constant learning rate or one that falls linearly to zero. Its figures are medians over five others.
`alpha="auto"` has no grid. The contenders take turns on each seed, so that their times compare.
"""

import sys
import time
from itertools import pairwise, product
from math import inf, isfinite
from statistics import median

import torch
from sklearn.datasets import load_digits
from torch import nn

import gradcost

WIDTHS = [64, 128, 128, 64, 64, 32, 10]
STEPS, BATCH, EVERY = 300, 256, 2
TUNING_SEED, SEEDS = 0, range(1, 6)
LOSS = nn.CrossEntropyLoss()
NEITHER = {"average_input_jacobian": False, "average_parameter_jacobian": False}


def first_order(kind):
    def make(model, **settings):
        optimizer = kind(model.parameters(), **settings)

        def step(x, y, lr):
            optimizer.param_groups[0]["lr"] = lr
            optimizer.zero_grad()
            LOSS(model(x), y).backward()
            optimizer.step()

        return step

    return make


def newton(**fields):
    def make(model, **settings):
        optimizer = gradcost.NewtonCG(model, LOSS, **settings, **fields)

        def step(x, y, lr):
            optimizer.lr = lr or optimizer.lr
            optimizer.step(x, y)

        return step

    return make


def grid(**axes):
    axes["decay"] = [False, True]
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


NEWTON_GRID = grid(lr=[0.01, 0.03, 0.1], alpha=[1e-3, 3e-4, 1e-4])
CONTENDERS = {
    "SGD": (first_order(torch.optim.SGD), grid(lr=[0.1, 0.3, 1, 3, 10], momentum=[0, 0.9, 0.99])),
    "Adam": (
        first_order(torch.optim.Adam),
        grid(lr=[1e-3, 3e-3, 1e-2, 2e-2, 5e-2], betas=[(0.9, 0.999), (0.8, 0.9), (0.6, 0.9)]),
    ),
    "NewtonCG, a fixed alpha": (newton(mode="abs", **NEITHER), NEWTON_GRID),
    'NewtonCG, alpha="auto"': (newton(), [{"alpha": "auto"}]),
}


def data():
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return [(images[part].float() / 16, labels[part]) for part in order.split(1500)]


def train(make, settings, seed, training, held_out):
    """The loss on all training images as it goes, the seconds up to each, and the accuracy."""
    torch.manual_seed(seed)
    layers = [part for pair in pairwise(WIDTHS) for part in (nn.Linear(*pair), nn.Sigmoid())]
    model, (x, y) = nn.Sequential(*layers[:-1]), training
    step = make(model, **{key: value for key, value in settings.items() if key != "decay"})
    losses, seconds = [LOSS(model(x), y).item()], [0.0]
    for done in range(0, STEPS, EVERY):
        lr = settings.get("lr", 0) * (1 - settings.get("decay", 0) * (done - done % 10) / STEPS)
        batches = [torch.randperm(len(x))[:BATCH] for _ in range(EVERY)]
        start = time.perf_counter()
        try:
            for batch in batches:
                step(x[batch], y[batch], lr)
            loss = None
        except gradcost.CurvatureError:
            loss = inf
        seconds.append(seconds[-1] + time.perf_counter() - start)
        loss = loss or LOSS(model(x), y).item()
        losses.append(loss if isfinite(loss) else inf)
    accuracy = (model(held_out[0]).argmax(1) == held_out[1]).float().mean().item()
    return losses, seconds, accuracy


def tuned(make, choices, parts):
    if len(choices) == 1:
        return choices[0]
    return min(choices, key=lambda choice: train(make, choice, TUNING_SEED, *parts)[0][-1])


def seconds_until(goal, losses, seconds):
    return next((took for loss, took in zip(losses, seconds, strict=True) if loss <= goal), inf)


def draw(curves, file):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(9.5, 3.7), sharey=True, layout="constrained")
    colours = ["#444444", "#c2570c", "#7fb2dd", "#0b62a4"]
    for (title, (losses, seconds)), colour in zip(curves.items(), colours, strict=True):
        # It shares its plateau with another line.
        style = {
            "color": colour,
            **({"linestyle": (0, (2, 3)), "zorder": 3} if title == "SGD" else {}),
        }
        panels[0].semilogy(range(0, STEPS + 1, EVERY), losses, label=title, **style)
        panels[1].semilogy(seconds, losses, **style)
    for panel, label in zip(panels, ("steps", "seconds"), strict=True):
        panel.set(xlabel=label, xlim=(0, None))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="#e6e6e6")
    panels[0].set_ylabel("training loss")
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(file, dpi=130, facecolor="white", metadata={"Software": None})


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts, curves = data(), {}
    settings = {title: tuned(*contender, parts) for title, contender in CONTENDERS.items()}
    runs = {title: [] for title in CONTENDERS}
    for seed, title in product(SEEDS, CONTENDERS):
        runs[title].append(train(CONTENDERS[title][0], settings[title], seed, *parts))
    goal = median(losses[-1] for losses, _, _ in runs["Adam"])
    allowed = median(seconds[-1] for _, seconds, _ in runs["Adam"])
    print(
        "| | Settings | Training loss | Over the seeds | Held-out accuracy | Over the seeds | Time "
        "| To Adam's last loss | Of Adam's time |"
    )
    print("|---" * 9 + "|")
    for title, found in runs.items():
        losses, seconds, accuracies = zip(*found, strict=True)
        curves[title] = [list(map(median, zip(*each, strict=True))) for each in (losses, seconds)]
        lasts = [run[-1] for run in losses]
        needed = median(seconds_until(goal, *run[:2]) for run in found)
        words = ", ".join(f"{key} {value}" for key, value in settings[title].items())
        print(
            f"| {title} | {words} | {median(lasts):.2g} | {min(lasts):.2g} to {max(lasts):.2g} | "
            f"{median(accuracies):.1%} | {min(accuracies):.1%} to {max(accuracies):.1%} | "
            f"{curves[title][1][-1]:.2f} s | {needed:.2f} s | {needed / allowed:.2f}× |"
        )
    if sys.argv[1:]:
        draw(curves, sys.argv[1])
