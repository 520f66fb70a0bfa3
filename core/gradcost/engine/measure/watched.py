"""The profile of a loop that was watched."""

import statistics
import traceback
from collections.abc import Iterator
from dataclasses import replace

from gradcost.engine.measure.figures import Figures, figures_of
from gradcost.engine.measure.history import NOTABLE, History, TrackedStep
from gradcost.engine.measure.recorder.sources import is_users
from gradcost.engine.measure.watcher import Watcher
from gradcost.engine.ops import estimating
from gradcost.engine.out_of_memory import requested_bytes
from gradcost.errors import RecordingError
from gradcost.profile import FailedRequest, Profile
from gradcost.units import format_bytes, format_seconds
from gradcost.wire import NO_STEP

OTHER_THREAD = (
    "The loop ran on another Python thread, which torch's profiler does not follow. "
    "Put gradcost.watch around the loop, inside that thread."
)
_NOTABLE_SHARE = 0.25
LEAST_STEPS_FOR_LEAKS = 3


def watched_figures(watcher: Watcher, error: BaseException | None = None) -> Figures:
    """`error` is what ended the loop."""
    history = watcher.tracker.history
    step = watcher.rest if watcher.ran_out else history.largest or history.first
    if step is None or not (history.steps or watcher.ran_out):
        raise RecordingError(
            OTHER_THREAD if watcher.saw_other_thread else f"No step ended. {NO_STEP}"
        )
    figures = figures_of(step, history, watcher.owners)
    if watcher.ran_out:
        return _at_failure(figures, watcher, step, error)
    notes = [*_coverage(watcher, step), *_outside_steps(history, step, watcher.rest)]
    if not figures.time.samples_seconds:
        samples = list(history.recorded_seconds) or [step.analysis.wall_ns / 1e9]
        changes = {"samples_seconds": samples, "step_seconds": statistics.median(samples)}
        figures = replace(figures, time=figures.time.model_copy(update=changes))
        notes += [
            "Every step was recorded, which slows it, so the step time is too long. Watch more "
            "steps, so that some run unrecorded and are timed."
        ]
    return replace(figures, notes=notes + figures.notes)


def failure_text(profile: Profile) -> str:
    memory = profile.memory
    request = memory.failed_request
    assert request is not None
    size = "" if request.bytes is None else f" for {format_bytes(request.bytes)}"
    where = f" at {request.source}" if request.source else ""
    largest = sorted(memory.at_peak.items(), key=lambda item: -item[1])[:3]
    parts = ", ".join(f"{format_bytes(count)} {category}" for category, count in largest if count)
    return (
        f"Memory ran out in step {request.step}, on a request{size}{where}. "
        f"Alive then: {format_bytes(memory.peak_bytes)}{f' ({parts})' if parts else ''}."
    )


def _coverage(watcher: Watcher, step: TrackedStep) -> Iterator[str]:
    history = watcher.tracker.history
    if history.largest is None:
        yield (
            "The loop ended within its warm-up. The figures include all that came before the "
            "first step, and may lack the optimizer's state. Run more steps to measure a steady "
            "one."
        )
    if history.steps < LEAST_STEPS_FOR_LEAKS:
        yield (
            "Too few steps were watched to tell a memory leak from a warm-up. That takes at least "
            f"{LEAST_STEPS_FOR_LEAKS} steps."
        )
    if history.partial:
        yield (
            f"Only a part of step {min(history.partial)} was recorded. It had too many calls, as a "
            "long evaluation has, or it used the profiler itself. The rest may have a higher peak."
        )
    if history.largest and history.has_missed_a_peak:
        number = max(history.peaks_bytes, key=history.peaks_bytes.__getitem__)
        yield (
            f"Step {number} reached {format_bytes(history.peaks_bytes[number])}, but it was timed "
            "and not recorded, so its lines are not known. The last step is always recorded, so "
            f"run again with --steps {number}, or with steps={number} in gradcost.watch."
        )
    known = len(history.peaks_bytes) + watcher.tracker.device.warm_up_steps
    if known < history.steps and len(set(history.step_peaks_bytes.values())) > 1:
        yield (
            f"The peaks of {history.steps - known} of the {history.steps} steps are not known, "
            "because those steps were only timed. One of them may have been larger."
        )
    if watcher.boundaries.is_uneven:
        yield (
            "The loop has several optimizers. One's update ends each step, and another updates "
            "only in some of them, so the steps do not all do the same work."
        )
    if step.analysis.unreported_input_bytes > (NOTABLE - 1) * step.peak_bytes:
        yield (
            f"The model is given {format_bytes(step.analysis.unreported_input_bytes)} that NumPy "
            "or another thread allocated during the step. The peak may lack those bytes."
        )
    if step.foreign_bytes > _NOTABLE_SHARE * step.peak_bytes:
        yield (
            f"{format_bytes(step.foreign_bytes)} of `other` are NumPy arrays or mapped files that "
            "tensors refer to. A mapped file takes memory only where it is read."
        )
    if history.failures:
        yield f"A request for memory failed in step {min(history.failures)}, and the loop went on."


def _outside_steps(history: History, step: TrackedStep, rest: TrackedStep | None) -> Iterator[str]:
    others = {
        "The set-up and the warm-up": history.warm_up_peak_bytes,
        "What ran after the last step": rest.peak_bytes if rest else 0,
    }
    for what, peak_bytes in others.items():
        if peak_bytes > NOTABLE * step.peak_bytes:
            yield f"{what} reached {format_bytes(peak_bytes)}, which is more than any step's peak."
    share = history.data_seconds / (sum(history.recorded_seconds) or 1)
    if share >= _NOTABLE_SHARE and not estimating.is_on():
        yield f"Over all recorded steps, {share:.0%} of the time went to waiting for data."
    if seconds := history.warm_up_compile_seconds:
        yield f"Compiling took {format_seconds(seconds)} in the warm-up."


def _at_failure(
    figures: Figures, watcher: Watcher, step: TrackedStep, error: BaseException | None
) -> Figures:
    failed = step.analysis.failed
    source = failed.place.source if failed else None
    for frame, line in traceback.walk_tb(error.__traceback__) if error and not source else ():
        if is_users(frame.f_code.co_filename):
            source = watcher.tracker.sources.of_file(frame.f_code.co_filename, line)
    request = FailedRequest(bytes=requested_bytes(error), source=source, step=step.number)
    notes = figures.notes
    if watcher.failed_unrecorded:
        notes = [
            "The step that ran out of memory was being timed and not recorded. Its own tensors "
            "were counted afterwards, as `other`, and most have no source line.",
            *notes,
        ]
    memory = figures.memory.model_copy(update={"failed_request": request})
    return replace(figures, memory=memory, notes=notes)
