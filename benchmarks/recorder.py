"""The recorder beside its peers: python -m benchmarks.recorder

Times are the best CPU time of several rounds in which all contenders take turns, on one thread.
"""

import gc
import json
import os
import subprocess
import sys

import psutil
import torch
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker

import gradcost
from benchmarks import yardstick
from gradcost.engine.models.workload import Workload
from gradcost.engine.models.zoo import FACTORIES
from gradcost.engine.models.zoo.parts import classifier
from gradcost.engine.run import run
from gradcost.wire import Request

LSTM = {"input_size": 128, "hidden_size": 256, "num_layers": 2, "batch_first": True}


def tiny_layers(count):
    layers = [layer for _ in range(count // 2) for layer in (nn.Linear(16, 16), nn.Tanh())]
    return Workload(**classifier(nn.Sequential(*layers), (4, 16), 16))


def lstm():
    x, y = torch.randn(32, 100, 128), torch.randn(32, 100, 256)
    return Workload(
        model=nn.LSTM(**LSTM), inputs=x, target=y, loss=lambda out, y: nn.MSELoss()(out[0], y)
    )


class Contenders:
    """Each runs one step and ends with its table of costs in hand."""

    def __init__(self, workload):
        self.workload, self.parameters = workload, list(workload.model.parameters())
        self.plain()

    def step(self):
        self.workload.loss_of(self.workload.forward()).backward()

    def clear(self):
        for parameter in self.parameters:
            parameter.grad = None

    def plain(self):
        self.step()
        self.clear()

    def gradcost(self):
        with gradcost.record(self.workload.model) as recording:
            self.step()
        self.clear()
        return recording.functions, recording.at_peak_sites, recording.step_peak_bytes

    def profiler(self):
        with torch.profiler.profile(profile_memory=True) as profiler:
            self.step()
        self.clear()
        return profiler.key_averages()

    def mem_tracker(self):
        tracker = MemTracker()
        tracker.track_external(self.workload.model)
        with tracker:
            self.step()
        self.clear()
        return tracker.get_tracker_snapshot("peak")


def exactness():
    print(
        "| Step peak, bytes | Yardstick | `record` is off by | A job is off by |\n|---|---|---|---|"
    )
    layers = {"kind": "layers", "layers": [{"type": "LSTM", **LSTM}], "input_shape": [100, 128]}
    cases = [
        (name, Workload(**FACTORIES[name](size)), {"model": {"kind": "zoo", "name": name}}, size)
        for name, size in (("gpt2", 4), ("resnet56", 32), ("unet", 4))
    ]
    cases.append(("LSTM", lstm(), {"model": layers, "loss": "mse"}, 32))
    for name, workload, fields, size in cases:
        contenders = Contenders(workload)
        recorded = contenders.gradcost()[2]
        expected = yardstick.step_peak_bytes(contenders.step)
        spec = {**fields, "batch_size": size, "device": "cpu", "steps": 1}
        job = run(Request(spec=spec)).profile.memory.step_peak_bytes
        print(f"| {name} | {expected:,} | {recorded - expected} | {job - expected} |")


def overhead():
    print("\n| Against a plain step | Plain | gradcost | torch.profiler | MemTracker |")
    print("|---|---|---|---|---|")
    for name, workload, rounds in (
        ("gpt2", Workload(**FACTORIES["gpt2"]()), 10),
        ("resnet56", Workload(**FACTORIES["resnet56"]()), 10),
        ("200 tiny layers", tiny_layers(200), 30),
    ):
        c = Contenders(workload)
        steps = (c.plain, c.gradcost, c.profiler, c.mem_tracker)
        plain, ours, *peers = yardstick.cpu_seconds(*steps, rounds=rounds)
        theirs = " | ".join(f"{peer / plain:.2f}× ({peer / ours:.2f}× ours)" for peer in peers)
        print(f"| {name} | {plain * 1000:.1f} ms | {ours / plain:.2f}× | {theirs} |")


def growth():
    small, large = (Contenders(tiny_layers(count)) for count in (500, 5000))
    # Ten small steps make one sample, so that both samples are as likely to meet a disturbance.
    ten_small, one_large = yardstick.cpu_seconds(
        lambda: [bool(small.gradcost()) for _ in range(10)], large.gradcost, rounds=8
    )
    command = [sys.executable, "-m", "benchmarks.recorder"]
    grown = [json.loads(subprocess.check_output([*command, str(n)])) for n in (500, 5000)]
    print("\n| Recording | 500 layers | 5,000 layers | Ratio |\n|---|---|---|---|")
    print(
        f"| Time | {ten_small / 10:.2f} s | {one_large:.2f} s | {10 * one_large / ten_small:.1f}× |"
    )
    sizes = " | ".join(f"{count / 1e6:.0f} MB" for count in grown)
    print(f"| Growth of peak RSS | {sizes} | {grown[1] / grown[0]:.1f}× |")


def grown_rss_bytes(layers):
    """In a process of its own, on Linux."""
    Contenders(tiny_layers(2)).gradcost()
    contenders = Contenders(tiny_layers(layers))
    gc.collect()
    with open("/proc/self/clear_refs", "w") as high_water_mark:
        high_water_mark.write("5")
    before = psutil.Process().memory_info().rss
    contenders.gradcost()
    with open("/proc/self/status") as status:
        peak_kb = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return peak_kb * 1024 - before


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    torch.set_num_threads(1)
    if sys.argv[1:]:
        print(grown_rss_bytes(int(sys.argv[1])))
    else:
        exactness(), overhead(), growth()
