"""Run other versions of a launch's spec."""

from dataclasses import replace

from gradcost.errors import GradcostError, JobFailedError
from gradcost.launch.clock import OutOfTimeError
from gradcost.launch.server import ForkServer
from gradcost.launch.supervise import Launch, Outcome, supervise
from gradcost.schema.job import Failure
from gradcost.spec import Spec
from gradcost.spec.techniques import can_estimate
from gradcost.units import format_bytes


def measure_or_estimate(server: ForkServer, launch: Launch) -> Outcome:
    """A job that runs out of memory fails with the estimate of what it needed as its profile."""
    try:
        return supervise(server, launch)
    except JobFailedError as error:
        spec = launch.spec
        is_estimable = (
            not spec.estimate and spec.model.kind != "script" and can_estimate(vars(spec))
        )
        if error.kind != "out_of_memory" or not is_estimable:
            raise
        failure = Failure.of(error)
    variant = spec.model_copy(update={"estimate": True})
    try:
        estimate = run_variant(server, replace(launch, tensors_file=None), variant, "estimating")
    except GradcostError as error:
        late = " The time limit passed before its peak could be estimated."
        message = failure.message + late * isinstance(error, OutOfTimeError)
        raise failure.model_copy(update={"message": message}).as_error() from None
    needed = f"By an estimate, its peak is {format_bytes(estimate.profile.memory.peak_bytes)}."
    message = f"{needed} {failure.message} `gradcost fit` searches for settings that fit."
    return replace(estimate, failure=failure.model_copy(update={"message": message}))


def run_variant(server: ForkServer, launch: Launch, spec: Spec, purpose: str) -> Outcome:
    return supervise(server, replace(launch, spec=spec, tick=lambda _: launch.tick(purpose)))
