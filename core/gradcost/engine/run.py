"""Spec in, profile out."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from gradcost.engine import provenance
from gradcost.engine.estimate.profile import as_estimate, estimate_session
from gradcost.engine.estimate.session import EstimatedDevice
from gradcost.engine.job import Bench, Verdict
from gradcost.engine.measure.environment import describe, device_of
from gradcost.engine.measure.recorder.calls import Call
from gradcost.engine.models import import_libraries
from gradcost.engine.ranks.group import RankGroup
from gradcost.engine.techniques.checkpoint.job import run_checkpoint
from gradcost.engine.techniques.hbp import run_hbp
from gradcost.engine.techniques.pipeline.job.job import run_pipeline
from gradcost.engine.techniques.quantities import run_quantities
from gradcost.engine.training.additivity import on_few_samples
from gradcost.engine.training.loop import Figures, Measurement, Progress
from gradcost.engine.training.step import Step
from gradcost.profile import FORMAT, Check, Profile, Time
from gradcost.schema.job import Failure
from gradcost.system.printable import printable
from gradcost.system.redaction import redacted
from gradcost.wire import Request

_NO_CHECK = Check(
    passed=None, max_error=None, note="Plain autograd is what other strategies are held against."
)
_LEFT_IN_EVAL = (
    "The factory returned the model in eval mode, so dropout and batch statistics are off. "
    "Call model.train() in it to measure training."
)


@dataclass(frozen=True)
class Result:
    profile: Profile
    calls: list[Call]
    # Why the job fails although it has a profile.
    failure: Failure | None = None


def _run_plain(bench: Bench) -> tuple[Measurement, Verdict]:
    return bench.measure(Step), Verdict(check=_NO_CHECK, strategy={"kind": "plain"})


_STRATEGIES: dict[str, Callable[[Bench], tuple[Figures, Verdict]]] = {
    "plain": _run_plain,
    "checkpoint": run_checkpoint,
    "hbp": run_hbp,
    "quantities": run_quantities,
    "pipeline": run_pipeline,
}


def run(
    request: Request, progress: Progress = lambda _: None, ranks: RankGroup | None = None
) -> Result:
    spec = request.spec
    import_libraries(spec)
    torch.set_num_threads(spec.threads)
    if not spec.estimate:
        return _run(Bench(request, device_of(spec), progress, ranks))
    with estimate_session(spec) as device:
        return _run(Bench(request, device, progress, ranks))


def _run(bench: Bench) -> Result:
    request, device, spec = bench.request, bench.device, bench.request.spec
    measured, verdict = _STRATEGIES[spec.strategy.kind](bench)
    if spec.accumulate > 1 and spec.backward and not spec.estimate:
        assert isinstance(measured, Measurement)
        verdict = _with_slices_compared(bench, measured.step, verdict)
    left_in_eval = not (measured.is_training or spec.eval_mode) and spec.backward
    sites = (*measured.memory.at_peak_sites, *measured.memory.leak_sites)
    named = {function.source for function in measured.functions} | {site.source for site in sites}
    sources = sorted(filter(None, named))
    files = provenance.files_of(sources)
    profile = Profile(
        format=FORMAT,
        spec=spec.model_copy(update={"model": spec.model.model_copy(update=measured.resolved)}),
        environment=describe(spec, device),
        estimated=False,
        memory=measured.memory,
        time=Time(**dict(measured.time)),
        check=verdict.check,
        strategy=verdict.strategy,
        notes=verdict.notes + measured.notes + [_LEFT_IN_EVAL] * left_in_eval,
        functions=measured.functions,
        lines={
            source: redacted(line) for source, line in provenance.lines_of(sources, files).items()
        },
        files=provenance.proven(request.checkout, files) if request.checkout else {},
    )
    if isinstance(device, EstimatedDevice):
        return Result(as_estimate(profile, measured, device), [], _failure(verdict))
    return Result(profile, measured.calls, _failure(verdict))


def _with_slices_compared(bench: Bench, step: Step, verdict: Verdict) -> Verdict:
    bench.progress("checking that the slices add up")
    step.clear_gradients()
    return verdict.with_totals(on_few_samples(step.workload, step.slices))


def _failure(verdict: Verdict) -> Failure | None:
    if verdict.check.passed is False:
        message = f"{verdict.check.note} Do not train with this strategy on this model."
        return Failure(kind="check_failed", message=printable(message))
    return None if verdict.error is None else Failure.of(verdict.error)
