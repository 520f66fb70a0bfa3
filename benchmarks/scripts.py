"""Scripts and watched loops: python -m benchmarks.scripts [leaks] [overhead] [growth]"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

import gradcost
from benchmarks.leak_cases import HEALTHY, LEAKY
from benchmarks.recorder import tiny_layers
from benchmarks.workloads import built

FIELDS = ("leak", "garbage", "host_leak")
# A watch records none of the steps between these two.
RECORDED = (45, 68)


def run_script(folder, *command, steps=30):
    flags = ["--json", "--steps", str(steps), "--"]
    argv = [sys.executable, "-m", "gradcost", "run", *flags, *map(str, command)]
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return gradcost.Profile.model_validate_json(done.stdout)


def leaks():
    print("\n| Script | Found, bytes a step | True | Line | Holder |\n|---|--:|--:|---|---|")
    alarms = []
    for name, case in (LEAKY | HEALTHY).items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "train.py").write_text(case.script())
            memory = run_script(folder, sys.executable, "train.py").memory
        if case.field is None:
            alarms += [name] * any(getattr(memory, f"{f}_bytes_per_step") for f in FIELDS)
            continue
        sites = getattr(memory, f"{case.field}_sites")
        site = next((s for s in sites if s.source == f"train.py:{case.guilty_line}"), None)
        found, true = sum(s.bytes for s in sites), f"{case.bytes:,.0f}" if case.bytes else ""
        line, holder = ("right", site.holder or "") if site else ("MISSED", "")
        print(f"| {name} | {found:,} | {true} | {line} | {holder} |", flush=True)
    print(f"\nAlarms among {len(HEALTHY)} healthy scripts: {alarms or 'none'}")


def trainer(workload):
    optimizer = torch.optim.AdamW(workload.model.parameters())

    def seconds_of(steps):
        """By the loop's own clock, so with all that gradcost does in a step."""
        samples = []
        for _ in range(steps):
            start = time.process_time()
            optimizer.zero_grad()
            workload.loss_of(workload.forward()).backward()
            optimizer.step()
            samples.append(time.process_time() - start)
        return samples

    return seconds_of


def overhead():
    print(
        "\n| Model | Plain | Not recorded | The profile's step time | Recorded, with its census |"
    )
    print("|---|--:|--:|--:|--:|")
    models = {
        "gpt2": lambda: built("gpt2", 4),
        "resnet56": lambda: built("resnet56", 32),
        "gpt": lambda: built("gpt", 8),
        "200 tiny layers": lambda: tiny_layers(200),
        "4 tiny layers": lambda: tiny_layers(4),
    }
    for name, build in models.items():
        seconds_of, rounds = trainer(build()), []
        seconds_of(3)
        for _ in range(1 if name in ("gpt2", "resnet56") else 5):
            with gradcost.watch(100) as w:
                watched = seconds_of(RECORDED[1] - 2)
            # The plain steps follow at once, on the same heap.
            plain = statistics.median(seconds_of(21)[1:])
            # A default run has only the samples from the first 30 steps.
            parts = watched[RECORDED[0] :], w.profile.time.samples_seconds[:11], watched[14:17]
            rounds.append([plain, *(statistics.median(part) / plain for part in parts)])
        plain, *ratios = map(statistics.median, zip(*rounds, strict=True))
        cells = " | ".join(f"{ratio:.2f}×" for ratio in ratios)
        print(f"| {name} | {plain * 1000:.1f} ms | {cells} |", flush=True)


def growth():
    print("\n| RSS after step | 100 | 250 | 500 | 750 | 1,000 |\n|---|--:|--:|--:|--:|--:|")
    for way in ("plain", "watched"):
        command = [sys.executable, "-m", "benchmarks.scripts", f"--{way}"]
        sizes = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        print(f"| {way} | {' | '.join(f'{size / 1e6:.1f} MB' for size in sizes)} |")


def resident_sizes():
    seconds_of, sizes = trainer(tiny_layers(200)), []
    for steps in (100, 150, 250, 250, 250):
        seconds_of(steps)
        sizes.append(psutil.Process().memory_info().rss)
    return sizes


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    if sys.argv[1:] == ["--plain"]:
        print(resident_sizes())
    elif sys.argv[1:] == ["--watched"]:
        with gradcost.watch():
            print(resident_sizes())
    else:
        for part in sys.argv[1:] or ["leaks", "overhead", "growth"]:
            {"leaks": leaks, "overhead": overhead, "growth": growth}[part]()
