"""Checkpoint plans beside their peers: python -m benchmarks.checkpoint [PART]… [--plot FILE]

Contenders take turns on one thread. A time ratio is the median over the rounds, and after it in
brackets comes the ratio of the best times.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median

import torch

from benchmarks import yardstick
from benchmarks.checkpoint_peers import Steps
from benchmarks.workloads import built
from gradcost.engine.techniques.checkpoint.by_ops import OpPlanner
from gradcost.engine.techniques.checkpoint.dry_run import DryRun
from gradcost.engine.techniques.checkpoint.planner.layout import Layout
from gradcost.engine.techniques.checkpoint.planner.search import Search

PARAMETER_BYTES = 10**6
TINY = {"batch_size": 2, "width": 32, "seq_len": 32}
ROUNDS = {"gpt2": 20, "resnet56": 25, "unet": 25}


def steps_of(name, **args):
    steps = Steps(name, built(name, **args))
    steps.plain()()
    return steps


def chains():
    print("| `chain`, its parameter counted | Plain | Planned | Less by | Extra forwards |")
    print("|---|---|---|---|---|")
    cases = [(n, residual, {"policy": "memory"}) for n in (6, 100) for residual in (False, True)]
    cases.append((1000, False, {"policy": "memory"}))
    cases += [(100, False, {"step_budget": mb}) for mb in (9 * 10**6, 9_100_000, 4_100_000)]
    for n, residual, aim in cases:
        steps = steps_of("chain", n=n, residual=residual)
        planned = steps.planned(**aim)
        plain, ours = (
            yardstick.step_peak_bytes(s) + PARAMETER_BYTES for s in (steps.plain(), planned)
        )
        with yardstick.OpCounts() as ops:
            planned()
        extra = ops.counts["tanh"] / (n - 1) - 1
        how = aim.get("policy") or f"budget {(aim['step_budget'] + PARAMETER_BYTES) / 1e6:g} MB"
        print(
            f"| {n} {'residual' if residual else 'tanh'}, {how} | {plain / 1e6:.1f} MB | "
            f"{ours / 1e6:.1f} MB | {plain / ours:.1f}× | {extra:.2f} |"
        )


def models():
    """Each in a process of its own: what ran before decides how often malloc meets page faults."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        return dict(zip(ROUNDS, pool.map(compare, ROUNDS), strict=True))


def compare(name):
    """By contender: the step peak, and the time against plain."""
    torch.set_num_threads(1)
    steps = steps_of(name)
    contenders = {"plain": steps.plain(), **steps.peers()}
    budgets = {
        "gradcost, 50%": "50%",
        "gradcost, every block's peak": yardstick.step_peak_bytes(contenders["every block"]),
        "gradcost, lowest": steps.lowest_peak_bytes(),
    }
    contenders |= {title: steps.planned(step_budget=budget) for title, budget in budgets.items()}
    peaks = [yardstick.step_peak_bytes(step) for step in contenders.values()]
    rounds = yardstick.cpu_rounds(*contenders.values(), rounds=ROUNDS[name])
    seconds = dict(zip(contenders, rounds, strict=True))
    print(f"\n| `{name}`, {median(seconds['plain']):.2f} s | Step peak | × plain | × every block |")
    print("|---|---|---|---|")
    points = {}
    for (title, times), peak in zip(seconds.items(), peaks, strict=True):
        others = [seconds["plain"], seconds["every block"]]
        ratios = [yardstick.median_ratio(times, other) for other in others]
        cells = [
            f"{r:.2f} ({min(times) / min(o):.2f})" for r, o in zip(ratios, others, strict=True)
        ]
        print(f"| {title} | {peak / 1e6:.1f} MB | {' | '.join(cells)} |", flush=True)
        points[title] = (peak, ratios[0])
    return points


def planning():
    print("\n| Planning `gpt2` | Ops | Plain step | Planning | In plain steps | Against 8 layers |")
    print("|---|---|---|---|---|---|")
    for budget in ("50%", "20%"):
        first = None
        for layers in (8, 80):
            steps = steps_of("gpt2", layers=layers)
            (plain,) = yardstick.cpu_seconds(steps.plain(), rounds=2)
            start = time.process_time()
            ops = steps.plan(step_budget=budget).summary.forward_ops
            took = time.process_time() - start
            first = first or took
            print(
                f"| {layers} layers, {budget} | {ops:,} | {plain:.2f} s | {took:.1f} s | "
                f"{took / plain:.1f} | {took / first:.1f}× |",
                flush=True,
            )


def small_ops():
    steps = steps_of("gpt2", layers=48, **TINY)
    plain = steps.plain()
    ratios = []
    for _ in range(3):
        seconds = median(yardstick.cpu_rounds(plain, rounds=9)[0])
        start = time.process_time()
        plan = steps.plan(step_budget="60%")
        ratios.append((time.process_time() - start) / seconds)
    print(f"\nPlanning 48 layers of 32 takes {median(ratios):.0f} plain steps of {seconds:.3f} s.")
    contenders = {
        "plain": plain,
        "every block": steps.by_block(),
        "first half of the blocks": steps.by_block(0.5),
        "gradcost, 60%": steps.under(lambda: plan),
    }
    rounds = yardstick.cpu_rounds(*contenders.values(), rounds=41)
    print("| | Step peak | × plain | × every block |\n|---|---|---|---|")
    for (title, step), times in zip(contenders.items(), rounds, strict=True):
        cells = " | ".join(f"{yardstick.median_ratio(times, other):.2f}" for other in rounds[:2])
        print(f"| {title} | {yardstick.step_peak_bytes(step) / 1e6:.1f} MB | {cells} |", flush=True)


def search():
    """The search alone, on the graph that the survey gave."""
    print("\n| 200 layers | Ops | 60% | 30% | 20% | The lowest peak |\n|---|---|---|---|---|---|")
    for name, arguments in (("gpt2", TINY), ("gpt", TINY), ("deep_mlp", {"width": 32})):
        steps = steps_of(name, layers=200, **arguments)
        dry_run = DryRun(steps.model, [steps.loss], torch.device("cpu"))
        with dry_run.undone():
            graph = OpPlanner(dry_run).graph
        cells = []
        for share in (0.6, 0.3, 0.2, 0):
            start = time.process_time()
            found = Search(Layout(graph))
            assert found.within(int(share * found.plain.peak_bytes)) or found.lowest
            cells.append(f"{time.process_time() - start:.1f} s")
        print(f"| `{name}` | {len(graph.nodes):,} | {' | '.join(cells)} |", flush=True)


def capped():
    print("\n| Capped at a third of the plain peak | Cap | Plain | Planned step peak | Check |")
    print("|---|---|---|---|---|")
    for name, batch_size in (("gpt2", 16), ("resnet56", 256)):
        spec = {"model": {"kind": "zoo", "name": name}, "batch_size": batch_size, "steps": 1}
        cap_bytes = job(spec)["memory"]["peak_bytes"] // 3
        spec["memory_limit"] = cap_bytes
        plain = job(spec).get("error", {"kind": "fits"})["kind"]
        planned = job({**spec, "strategy": {"kind": "checkpoint", "step_budget": "18%"}})
        print(
            f"| `{name}`, batch {batch_size} | {cap_bytes / 1e6:.0f} MB | `{plain}` | "
            f"{planned['memory']['step_peak_bytes'] / 1e6:.0f} MB | {planned['check']['note']} |",
            flush=True,
        )


def job(spec):
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({**spec, "device": "cpu"}, file)
        file.flush()
        command = [sys.executable, "-m", "gradcost", "run", file.name, "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)


if __name__ == "__main__":
    parts = {p.__name__: p for p in (chains, models, small_ops, planning, search, capped)}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--plot", help="draw the models' figures to this file; needs matplotlib")
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    torch.set_num_threads(1)
    results = {name: parts[name]() for name in options.parts or parts}
    if options.plot:
        from benchmarks.checkpoint_plot import draw

        draw(results["models"], options.plot)
