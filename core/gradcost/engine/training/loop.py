"""The order of a job's steps: warm up, record until memory is steady, confirm, then time."""

import gc
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from gradcost.engine.measure.figures import Figures
from gradcost.engine.measure.recorder.devices import Device
from gradcost.engine.measure.tracker import StepKind, Tracker
from gradcost.engine.ops import estimating
from gradcost.engine.training.step import Step

# Memory that still grows in the last of this many steps after the warm-up is a leak.
_MOST_RECORDED_STEPS = 3

Progress = Callable[[str], None]
Save = Callable[[dict[str, Tensor]], None]


def measure(
    build: Callable[[], Step],
    device: Device,
    timed_steps: int,
    progress: Progress,
    save: Save | None,
) -> tuple[Figures, Step]:
    """`save` gets the results of the first step."""

    def run(kind: StepKind, save: Save | None = None) -> int:
        """Gives the bytes that the step left behind."""
        tracker.begin_step(kind)
        step(save)
        tracker.end_step()
        step.workload.clear_gradients()
        return tracker.settle()

    progress("building the model")
    with Tracker(device, boundary=__file__) as tracker:
        step = build()
        tracker.watch(step.owners())
        step.workload.clear_gradients()
        progress("warming up")
        for index in range(device.warm_up_steps):
            run("warm-up", None if index else save)
        for index in range(_MOST_RECORDED_STEPS):
            progress("memory grew: recording another step" if index else "recording a step")
            if not step.ranks.anywhere(run("recorded") > 0):
                break
        if not estimating.is_on():
            progress("confirming the peak without hooks")
            run("bare")
            for index in range(timed_steps):
                progress(f"timing step {index + 1} of {timed_steps}")
                gc.collect()
                step.ranks.line_up()
                run("timed")
    figures = tracker.figures()
    return replace(figures, notes=step.notes() + figures.notes), step
