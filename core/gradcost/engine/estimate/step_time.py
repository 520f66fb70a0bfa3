"""Predict the time of an estimate's step on its card."""

from collections.abc import Iterator
from functools import cache, partial

from gradcost.engine.estimate.playback import Launch, Played, launches_of, play
from gradcost.engine.measure.recorder.calls import Call
from gradcost.engine.ops.gpu_seconds import FITTED, chip_of, has_rates, kernel_seconds
from gradcost.engine.ops.gpu_work import COLLECTIVE
from gradcost.profile import Profile, Time, TimePrediction
from gradcost.spec.cards import Card
from gradcost.spec.techniques.data_parallel import GPUS_OF_A_MACHINE

NO_TIME = Time(step_seconds=None, samples_seconds=[], recorded_seconds=None)
# The mean errors that benchmarks/step_times.py gives, on rows that were left out of the fit. The
# first is for float32 on one card whose kernels were measured.
FLOAT32_ERROR, USUAL_ERROR = 0.06, 0.13
_NO_RATES = (
    "No time is predicted, because the card's rates are not known. Add them to gpu, as in "
    "bandwidth: 900GB/s and flops: {fp32: 30e12, bf16: 120e12}."
)
_NO_RATE = (
    "The card has no rate for {}, so the predicted time uses its float32 rate, or else its "
    "lowest. Add the rate to gpu.flops if you know it."
)
_NO_LINK = (
    "The predicted time assumes that the cards are linked by PCIe 4. For another link, set "
    "gpu.interconnect to its rate."
)
_ONE_MACHINE = (
    "The predicted time assumes that all {} cards are linked as fast as those of one machine. For "
    "a slower network, set gpu.interconnect to its rate."
)
_HOST_BOUND = (
    "The card waits for Python for much of this step. So its time depends on the host's processor, "
    "and may be half or twice what is predicted."
)
_MUCH_WAITING = 0.25


def predicted_time(profile: Profile, calls: list[Call], card: Card) -> tuple[Time, list[str]]:
    """With its notes. The profile's own time is still that of the estimate's clock."""
    if not has_rates(card):
        return NO_TIME, [_NO_RATES]
    launches = list(launches_of(calls))
    played = play(launches, cache(partial(kernel_seconds, card=card)), FITTED)
    if profile.strategy["kind"] == "pipeline":
        played = _side_by_side(played, profile, sum(call.self_cost_seconds for call in calls))
    dtypes = {launch.kernel.dtype for launch in launches if launch.kernel.flops}
    notes = [*_doubts(launches, dtypes, card)]
    if played.by_cause.get("launches", 0) > _MUCH_WAITING * played.seconds:
        notes.append(_HOST_BOUND)
    is_plain = dtypes == {"fp32"} and not notes and "communication" not in played.by_cause
    is_plain &= chip_of(card) in FITTED.paces
    prediction = TimePrediction(
        mean_error=FLOAT32_ERROR if is_plain else USUAL_ERROR,
        seconds_by_cause=played.by_cause,
        seconds_by_phase=played.by_phase,
        seconds_by_module=played.by_module,
    )
    changes = {"predicted_step_seconds": played.seconds, "prediction": prediction}
    return NO_TIME.model_copy(update=changes), notes


def _doubts(launches: list[Launch], dtypes: set[str], card: Card) -> Iterator[str]:
    # A card without TF32 really computes in float32.
    for dtype in sorted(dtypes - {"tf32", *card.flops_per_second}):
        yield _NO_RATE.format(dtype)
    kernels = (launch.kernel for launch in launches)
    ranks = max((k.sizes[0] for k in kernels if k.family.startswith(COLLECTIVE)), default=1)
    if ranks > 1 and card.interconnect_bytes_per_second is None:
        yield _NO_LINK
    if ranks > GPUS_OF_A_MACHINE:
        yield _ONE_MACHINE.format(ranks)


def _side_by_side(stages: Played, profile: Profile, clocked_seconds: float) -> Played:
    """The mean stage of a pipeline, from all its stages one after another.

    The schedule was played on the estimate's clock, which does not let the host run ahead. What
    that step has beyond a stage's own work is its wait for the other stages.
    """
    count = len(profile.strategy["stages"])
    seconds = (profile.time.step_seconds or 0) * stages.seconds / (clocked_seconds or 1)
    mean = Played(
        by_cause={cause: own / count for cause, own in stages.by_cause.items()},
        by_phase={phase: own / count for phase, own in stages.by_phase.items()},
        by_module=stages.by_module,
        seconds=stages.seconds / count,
    )
    mean.add(seconds - mean.seconds, "communication")
    return mean
