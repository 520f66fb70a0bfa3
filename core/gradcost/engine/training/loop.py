"""The order of a job's steps: warm up, record until memory is steady, confirm, then time.

Further steps are recorded if those leave a question open.
"""

import gc
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from gradcost.engine.measure import schedule
from gradcost.engine.measure.advice import gets_advice
from gradcost.engine.measure.figures import Figures
from gradcost.engine.measure.history import History
from gradcost.engine.measure.recorder.devices import Device
from gradcost.engine.measure.tracker import StepKind, Tracker
from gradcost.engine.ops import estimating
from gradcost.engine.training.step import Step

# A cache gets this many steps to fill before the peak is confirmed.
_MOST_RECORDED_STEPS = 3
# To find the line of what the timed steps left. A leak in every tenth step shows twice.
_MOST_FURTHER_STEPS = 21
_STEPS_THAT_DIFFER = 12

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
        has_census = kind != "timed" or schedule.has_census(history.steps, last)
        return tracker.settle() if has_census else 0

    progress("building the model")
    with Tracker(device, boundary=__file__) as tracker:
        history, last = tracker.history, None
        step = build()
        tracker.watch(step.owners())
        step.workload.clear_gradients()
        progress("warming up")
        for index in range(max(own.warm_up_steps for own in (device, *step.plugins))):
            run("warm-up", None if index else save)
        for index in range(_MOST_RECORDED_STEPS):
            progress("memory grew: recording another step" if index else "recording a step")
            if not step.ranks.anywhere(run("recorded") > 0):
                break
        if not estimating.is_on():
            progress("confirming the peak without hooks")
            run("bare")
            last = history.steps + timed_steps
            for index in range(timed_steps):
                progress(f"timing step {index + 1} of {timed_steps}")
                gc.collect()
                step.ranks.line_up()
                run("timed")
            for index in range(0 if step.ranks.has_others else _MOST_FURTHER_STEPS):
                lacks_a_line = history.lacks_a_line or history.host.lacks_a_line
                if not (lacks_a_line or _needs_more_peaks(history, index)):
                    break
                progress("recording further steps, since they differ or grow")
                run("recorded")
    figures = tracker.figures(with_savings=gets_advice(step.spec))
    return replace(figures, notes=step.notes() + figures.notes), step


def _needs_more_peaks(history: History, further_steps: int) -> bool:
    """One more step tells a model that varies from one that takes another path without hooks."""
    peaks, bare = history.step_peaks_bytes, history.bare_number
    assert bare is not None
    # Two steps of random depth may well have one peak.
    if len(history.routes) > 1:
        return further_steps < _STEPS_THAT_DIFFER
    if not further_steps:
        return peaks[bare] != peaks[bare - 1] or len(set(peaks.values())) > 2
    return further_steps < _STEPS_THAT_DIFFER and len({peaks[n] for n in peaks if n != bare}) > 1
