"""A fit's winner beside an exhaustive run, and its largest batch beside torch.utils.checkpoint's.

python -m benchmarks.fit [winners] [batches]
"""

import sys
import time
from functools import cache, partial

from benchmarks.checkpoint_peers import Steps
from benchmarks.yardstick import cpu_seconds, step_peak_bytes
from gradcost import plan_checkpoints
from gradcost.engine.measure.recorder.devices import Cpu
from gradcost.engine.models import build_workload
from gradcost.engine.techniques.table import PARTS
from gradcost.engine.training.job import Job
from gradcost.fit import solve
from gradcost.fit.batches import largest
from gradcost.launch import ForkServer, Launch
from gradcost.launch.environment import callers_environment
from gradcost.launch.variants import run_variant
from gradcost.spec import Spec, parse_spec
from gradcost.spec.fit import Question
from gradcost.spec.techniques import strategy_title
from gradcost.wire import Request

BATCHES = {"gpt2": 4, "resnet56": 32, "unet": 4}
SHARES = (0.75, 0.5, 0.3)


def spec_of(name, **fields):
    own = {"model": {"kind": "zoo", "name": name}, "batch_size": BATCHES[name], "device": "cpu"}
    return parse_spec(own | fields)


def every_way(spec, room_bytes, has_batch_norm):
    """All that leaves the numerics alone, but for optimizers, which are tried on the plain step."""
    fused = {"optimizer": {"kind": "adamw", "implementation": "fused"}}
    ways = [{"optimizer": {"kind": "adamw", "implementation": how}} for how in ("loop", "foreach")]
    ways += [fused | {"strategy": {"kind": "checkpoint", "policy": p}} for p in ("memory", "speed")]
    for slices in [1] if has_batch_norm else range(1, spec.batch_size + 1):
        for strategy in ("plain", {"kind": "checkpoint", "step_budget": room_bytes}):
            ways.append(fused | {"accumulate": slices, "strategy": strategy})
    return [parse_spec(spec.model_dump(mode="json") | way | {"name": None}) for way in ways]


def step_of(spec):
    """As a job runs it, but in this process, so that the ways can be timed in turns."""
    job = Job(Request(spec=spec), Cpu(), PARTS)
    step = job.step()
    if spec.strategy.kind == "checkpoint":
        aim = spec.strategy.model_dump(exclude={"kind"}) | {"accumulate": spec.accumulate}
        aim["optimizer_in_backward"] = spec.optimizer.in_backward
        plan = plan_checkpoints(step.workload.model, partial(step.loss, step.slices[0]), **aim)
        step = job.planned(spec.strategy, plan.instructions).step()
    return lambda: (step.workload.clear_gradients(), step())


def winners(runner):
    """Which ways fit is settled by their estimates, and the winner's peak by its own run."""

    @cache
    def estimated(text):
        spec = Spec.model_validate_json(text).model_copy(update={"estimate": True})
        return runner(spec, "").profile

    for name in BATCHES:
        spec = spec_of(name, optimizer="adamw")
        plain = estimated(spec.model_dump_json())
        has_batch_norm = any("batch_norm" in function.name for function in plain.functions)
        for share in SHARES:
            budget, start = int(share * plain.memory.peak_bytes), time.monotonic()
            best = solve(Question(spec=spec, budget=budget), runner).best
            took = time.monotonic() - start
            ways = every_way(spec, budget - plain.memory.resident_bytes, has_batch_norm)
            ways = [w for w in ways if estimated(w.model_dump_json()).memory.peak_bytes <= budget]
            if best is None:
                print(
                    f"{name} at {share:.0%}: nothing fits; {len(ways)} of all ways do", flush=True
                )
                continue
            own = parse_spec(best.spec)
            contenders = [own, *(way for way in ways if way != own)]
            seconds = cpu_seconds(*map(step_of, contenders))
            fastest = strategy_title(contenders[seconds.index(min(seconds))].model_dump())
            print(
                f"{name} at {share:.0%}: {best.title}; {best.measured_peak_bytes / budget:.4f} of "
                f"the budget, {seconds[0] / min(seconds):.2f}x the best of {len(seconds)} that "
                f"fit ({fastest}); found in {took:.0f} s",
                flush=True,
            )


def peer_peak_bytes(name, size):
    workload = build_workload(Request(spec=spec_of(name, batch_size=size)))
    held = [*workload.model.parameters(), *workload.model.buffers(), *workload.tensors()]
    step = Steps(name, workload).by_block()
    step()
    return sum(tensor.nbytes for tensor in held) + step_peak_bytes(step)


def batches(runner):
    for name in BATCHES:
        spec = spec_of(name, steps=1)
        budget = runner(spec, "").profile.memory.peak_bytes
        fit = solve(Question(spec=spec, budget=budget, max_batch=True), runner)
        ours = fit.best.spec["batch_size"]
        theirs = largest(partial(peer_peak_bytes, name), BATCHES[name], budget)
        print(
            f"{name} in {budget / 1e6:.0f} MB: a batch of {ours}, at "
            f"{fit.best.measured_peak_bytes / budget:.4f} of it, "
            f"against {theirs}: {ours / theirs:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    with ForkServer(callers_environment(), preload=True) as server:
        launch = Launch(spec=spec_of("gpt2"), tick=lambda _: None, output=lambda _: None)
        for part in sys.argv[1:] or ("winners", "batches"):
            {"winners": winners, "batches": batches}[part](partial(run_variant, server, launch))
