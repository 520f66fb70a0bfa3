"""The first lines of the terminal's report: what ran, its peak, its time and its leak."""

import shlex

from gradcost.profile import Profile
from gradcost.report.cards import verdict_of
from gradcost.report.growth import grows_elsewhere, growths
from gradcost.report.peak import failed_request_sentence, fullest_rank, varying_peaks
from gradcost.report.prediction import predicted_time
from gradcost.report.table import inert, shortened
from gradcost.report.totals import by_activity
from gradcost.spec import ScriptModel
from gradcost.units import format_bytes, format_flops, format_seconds

_LONGEST_COMMAND = 1000


def headline_text(profile: Profile) -> str:
    sections = {
        "Peak": _peak(profile),
        "GPU": _gpu(profile),
        "Step": [*(_predicted(profile) or [_step(profile)]), _compiling(profile)],
        "Wall": [_wall(profile)],
        "Leak": _leak(profile),
        "CUDA": [_cuda(profile)],
    }
    lines = [*_setup(profile), ""]
    for word, own in sections.items():
        lines += [f"{'' if i else word:6}{line}" for i, line in enumerate(filter(None, own))]
    return "\n".join(map(inert, lines))


def precision_words(profile: Profile) -> str:
    """The spec's precision, unless the weights have other dtypes than it implies."""
    precision, dtypes = profile.spec.precision, profile.weight_dtypes
    is_mixed = precision.startswith("amp-")
    if dtypes is None or dtypes == ["fp32" if is_mixed else precision]:
        return precision
    weights = f"{' and '.join(dtypes)} weights" if dtypes else ""
    return ", ".join(filter(None, [precision * is_mixed, weights]))


def _setup(profile: Profile) -> list[str]:
    spec, environment = profile.spec, profile.environment
    where = f"{environment.device} ({environment.device_name}), torch {environment.torch}"
    if isinstance(spec.model, ScriptModel):
        command = shortened(shlex.join(spec.model.command), _LONGEST_COMMAND)
        return [f"{spec.name}: {where}", f"$ {command}"]
    setup = [
        spec.strategy.kind if spec.backward else "forward only",
        spec.batch_size and f"batch {spec.batch_size}",
        precision_words(profile),
        *(" ".join(other.words) for other in spec.techniques if other is not spec.strategy),
        spec.optimizer.kind != "none" and spec.optimizer.kind,
        where,
    ]
    return [f"{spec.name}: {', '.join(str(part) for part in setup if part)}"]


def _peak(profile: Profile) -> list[str]:
    memory = profile.memory
    peak, phase = format_bytes(memory.peak_bytes), f"in the {memory.peak_phase} phase"
    if request := memory.failed_request:
        code = shortened(profile.lines.get(request.source or "", ""))
        lines = [
            f"{peak} was alive when memory ran out, {phase}",
            failed_request_sentence(memory),
            code and f"  {code}",
        ]
    else:
        phases = (f"{p} {format_bytes(n)}" for p, n in (memory.peak_by_phase or {}).items())
        by_phase = ", ".join(phases)
        lines = [
            f"{peak}{', estimated,' * profile.estimated} {phase}: "
            f"{format_bytes(memory.resident_bytes)} resident + "
            f"{format_bytes(memory.step_peak_bytes)} for the step",
            by_phase and f"By phase: {by_phase}",
            varying_peaks(memory),
        ]
    if profile.ranks and not profile.estimated:
        rank, count = fullest_rank(profile), len(profile.ranks)
        lines.append(f"These figures are for rank {rank}, the fullest of {count} ranks")
    return lines


def _gpu(profile: Profile) -> list[str]:
    if (verdict := verdict_of(profile)) is None:
        return []
    return [f"{verdict.words} on {verdict.card}: it {verdict.needs}", *verdict.details]


def _predicted(profile: Profile) -> list[str]:
    if profile.work is None or (time := predicted_time(profile)) is None:
        return []
    phases = (f"{phase} ~{format_seconds(seconds)}" for phase, seconds in time.by_phase.items())
    return [
        f"~{format_seconds(time.seconds)}, predicted. {time.error}",
        f"By phase: {', '.join(phases)}",
        f"{format_flops(profile.work.flops)}; {time.causes}",
    ]


def _step(profile: Profile) -> str:
    if profile.work is not None:
        way_out = "give the card's rates" if profile.spec.gpu else "name a card with --gpu"
        return f"{format_flops(profile.work.flops)}. To predict the time, {way_out}"
    time = profile.time
    if time.step_seconds is None or not time.samples_seconds:
        return "no step was timed"
    spread = " to ".join(format_seconds(pick(time.samples_seconds)) for pick in (min, max))
    return (
        f"{format_seconds(time.step_seconds)}, "
        f"{'simulated, ' * time.simulated}the median of {len(time.samples_seconds)} ({spread})"
    )


def _compiling(profile: Profile) -> str:
    seconds = profile.time.compile_seconds
    return "" if seconds is None else f"Compiling took {format_seconds(seconds)}, before the steps"


def _wall(profile: Profile) -> str:
    shares = ", ".join(
        f"{'<1%' if share < 0.005 else format(share, '.0%')} {activity}"
        for activity, share in by_activity(profile.time).items()
    )
    recorded = format_seconds(profile.time.recorded_seconds)
    return shares and f"{shares}, of the recorded step's {recorded}"


def _leak(profile: Profile) -> list[str]:
    lines = [
        f"{format_bytes(growth.bytes_per_step)} a step {growth.place}".rstrip()
        for growth in growths(profile.memory)
        if growth.bytes_per_step
    ]
    if ranks := grows_elsewhere(profile):
        return [f"in {ranks}, but not in the fullest rank"]
    # A run that was cut short has not shown that it has none.
    return lines or ["0 B a step"] * (profile.memory.failed_request is None)


def _cuda(profile: Profile) -> str:
    requested, reserved = profile.memory.requested_peak_bytes, profile.memory.reserved_peak_bytes
    if requested is None or reserved is None:
        return ""
    return f"{format_bytes(requested)} requested, {format_bytes(reserved)} reserved"
