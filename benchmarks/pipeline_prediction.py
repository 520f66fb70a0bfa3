"""Predictions against what happens: python -m benchmarks.pipeline_prediction [SECTION]...

The sections are sleeping, deep_mlp, peaks and published.
"""

import statistics
import sys
import time
from contextlib import closing
from functools import partial

import torch
from torch import nn

from benchmarks.pipeline import SCHEDULES, ours, wall_rounds
from benchmarks.ranks import Ranks, start_fork_server
from gradcost.engine.measure.recorder.devices import Cpu
from gradcost.engine.models import Workload
from gradcost.engine.run import run
from gradcost.engine.techniques.pipeline.job.planning import Planner
from gradcost.engine.techniques.table import PARTS
from gradcost.engine.training.job import Job
from gradcost.profile import PipelineSummary
from gradcost.spec import parse_spec
from gradcost.wire import Request

# From torchgpipe's benchmark on Tesla P40s (Kim et al., 2020): the speed-up over no pipeline, the
# micro-batches, and the modules of the zoo's model before which its layer counts cut.
PUBLISHED = {
    1: (0.853, 2, []),
    2: (1.414, 1667, ["13"]),
    4: (2.774, 256, ["4.body.6", "13", "24.body.2"]),
    8: (4.294, 150, ["3", "5", "8", "12", "16", "22", "28"]),
}


class Nap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seconds):
        time.sleep(seconds)
        ctx.seconds = seconds
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(2 * ctx.seconds)
        return gradient, None


class Sleeper(nn.Linear):
    def forward(self, x):
        return Nap.apply(super().forward(x), self.seconds)


def sleepers():
    """Sleeping takes no core, so two cores can run eight stages at full speed."""
    layers = [Sleeper(8, 8) for _ in range(16)]
    for index, layer in enumerate(layers):
        layer.seconds = 0.006 + 0.002 * (index * 7 % 5)
    x, y = torch.randn(2, 8, 8)
    return {"model": nn.Sequential(*layers), "inputs": x, "target": y, "loss": nn.MSELoss()}


def request(model, top=None, **strategy):
    strategy = {"kind": "pipeline", "microbatches": 8, "predict": [], **strategy}
    return Request(
        spec=parse_spec({"model": model, "device": "cpu", "strategy": strategy, **(top or {})})
    )


def job(*args, **strategy):
    profile = run(request(*args, **strategy)).profile
    summary = PipelineSummary.model_validate(profile.strategy)
    return profile, summary, {prediction.devices: prediction for prediction in summary.predictions}


def _sleeping_seconds(schedule, names):
    # A job finds the weights once. `step` would run this model in each step to find them again,
    # because it cannot be exported.
    step = partial(ours(Workload(**sleepers()), 8, schedule, names), weights=[1 / 8] * 8)
    return statistics.median(wall_rounds({"": step}, 3)[""])


def sleeping():
    print("Sleeping stages, as a job on 2 predicts them, against real runs:")
    model = {"kind": "python", "factory": "benchmarks.pipeline_prediction:sleepers"}
    for schedule in SCHEDULES:
        for count, prediction in job(model, {"steps": 1}, schedule=schedule, predict=[4, 8])[
            2
        ].items():
            home = {int(name): i for i, s in enumerate(prediction.stages) for name in s.modules}
            names = [str(layer) for layer in range(1, 16) if home[layer] != home[layer - 1]]
            with closing(Ranks(count)) as ranks:
                real = ranks.run(_sleeping_seconds, schedule, names)[0]
            error = prediction.step_seconds / real - 1
            print(f"  {schedule} on {count}: {real:.3f} s, off by {error:+.1%}", flush=True)


def deep_mlp():
    errors = []
    for _ in range(7):
        profile, _, predictions = job(
            {"kind": "zoo", "name": "deep_mlp"}, {"batch_size": 1024, "steps": 9}
        )
        errors.append(predictions[2].step_seconds / profile.time.step_seconds - 1)
    print("deep_mlp on 2, in seven jobs, is off by", *(f"{error:+.0%}" for error in sorted(errors)))


def peaks():
    print("Stage peaks on 4, as a job on 2 predicts them, against a job on 4. The worst stage:")
    cases = [
        ("gpt2", {"seq_len": 64}, {}),
        ("gpt2", {"seq_len": 64}, {"schedule": "zero-bubble"}),
        ("resnet56", {}, {"schedule": "gpipe", "checkpoint": "except_last"}),
        ("unet", {"size": 64}, {}),
        ("unet", {"size": 64}, {"schedule": "interleaved"}),
    ]
    for name, args, strategy in cases:
        given = (
            {"kind": "zoo", "name": name, "args": args},
            {"batch_size": 20, "steps": 1, "optimizer": "adamw"},
        )
        predicted = job(*given, balance="size", predict=[4], **strategy)[2][4].stages
        measured = job(*given, balance="size", stages=4, **strategy)[1].stages
        errors = [
            a.peak_bytes / b.memory.peak_bytes - 1 for a, b in zip(predicted, measured, strict=True)
        ]
        print(f"  {name} {strategy}: {max(errors, key=abs):+.3%}", flush=True)


def published():
    """Micro-batches of 4 stand for theirs of 15 to 110. Nothing is known of their link."""

    def speed_up(stages, microbatches, names):
        """No pipeline is the same parts, one after another, with nothing recomputed."""
        strategy = {"schedule": "gpipe", "microbatches": 1, "checkpoint": "except_last"}
        asked = request(
            {"kind": "zoo", "name": "resnet101"}, {"batch_size": 4}, balance=names, **strategy
        )
        forecast = Planner(Job(asked, Cpu(), PARTS)).layout(stages, microbatches).forecast
        costs = [cost.seconds for part in forecast.parts for cost in part.values()]
        plain = sum(own["forward"] + own["backward"] for own in costs) / len(forecast.parts[0])
        return microbatches * plain / forecast.timeline(None)[0]

    print("ResNet-101, predicted from this CPU's costs, against torchgpipe's published speed-ups:")
    errors = []
    for count, (theirs, microbatches, names) in PUBLISHED.items():
        predicted = speed_up(count, microbatches, names)
        errors.append(abs(predicted / theirs - 1))
        print(f"  {count}: {predicted:.2f} against {theirs}", flush=True)
    print(f"  mean error {statistics.mean(errors):.1%}")


if __name__ == "__main__":
    from benchmarks import pipeline_prediction

    start_fork_server()
    torch.set_num_threads(1)
    for section in sys.argv[1:] or ("sleeping", "deep_mlp", "peaks", "published"):
        getattr(pipeline_prediction, section)()
