"""From a question with a card to its ladder."""

from collections.abc import Iterator
from math import inf

from gradcost.errors import JobFailedError
from gradcost.fit.accelerate import accelerate_config
from gradcost.fit.ladder.climb import Found, climb, full_training
from gradcost.fit.ladder.estimates import Estimates
from gradcost.fit.numerics import change_of, doubts_about, mixes_samples
from gradcost.fit.rows import candidate, cut_short, frontier_of, unknown
from gradcost.fit.snippet import snippet_of
from gradcost.fit.trials import Runner, Trial, Trials
from gradcost.report.cards import optimizer_notes
from gradcost.schema.answers import Candidate, Fit, Rung
from gradcost.spec import Spec, parse_spec
from gradcost.spec.fit import Question
from gradcost.spec.techniques.precision import Precision

_ADAMW = "The spec names no optimizer, so this is for AdamW."
_NO_RATES = (
    "No time is predicted, so the candidates are ranked by their ops' FLOPs and bytes. "
    "To rank them by time, give the card's flops and bandwidth."
)
_EXPANDED = "It fits only with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
_SCALED = "These figures are scaled up from an estimate of {} of the {} slices."


def solve_for_card(question: Question, runner: Runner) -> Fit:
    spec, card = question.spec, question.spec.card
    assert card is not None
    devices = max(question.devices, spec.data_parallel.devices if spec.data_parallel else 1)
    trials = _trials(spec, runner)
    estimates = Estimates(trials, card, question.budget)
    found = [*climb(estimates, question, devices)]
    is_whole = question.rung is None and not question.max_batch
    full = full_training(estimates, found[0], devices) if is_whole else None
    tried = [*dict.fromkeys(trial for own in found for trial in own.tried if not trial.is_refused)]
    tried.sort(key=lambda trial: trial.cost if trial.predicted else inf)
    frontier = frontier_of([trial for trial in tried if not change_of(trial, trials)])

    def row(trial: Trial) -> Candidate:
        return candidate(trial, frontier, trials, estimates.budget_bytes, question.max_batch)

    def rung(own: Found) -> Rung:
        return _rung(own, row(own.shown) if own.shown else None, estimates)

    ladder, rows = [*map(rung, found)], [*map(row, tried)]
    exact = next((own for own in ladder if own.name == "exact" and own.fits), None)
    fitting = next((own.shown for own in found if estimates.fits(own.shown)), None)
    return Fit(
        fits=exact is not None,
        budget_bytes=estimates.budget_bytes,
        best=exact and exact.way,
        candidates=[own for own in rows if not own.changes_numerics],
        alternatives=[own for own in rows if own.changes_numerics],
        snippet=exact and exact.snippet,
        accelerate_config=exact and exact.accelerate_config,
        least_devices=full.shown.devices
        if full and estimates.fits(full.shown) and full.shown
        else None,
        notes=[*cut_short(trials, question, fitting), *unknown(trials), *_notes(spec, trials)],
        timed_out=trials.out_of_time is not None,
        gpu=card.name,
        ladder=ladder,
        full_training=full and rung(full),
    )


def _trials(spec: Spec, runner: Runner) -> Trials:
    """The plain step is on one card, and with the optimizer's smallest and fastest form."""
    document = spec.model_dump(mode="json", exclude={"data_parallel"})
    # A factory may bring an optimizer of its own.
    if spec.optimizer.kind == "none" and spec.backward and spec.model.kind != "python":
        document["optimizer"] = {"kind": "adamw"}
    own = parse_spec(document)
    if own.optimizer.has_fused:
        fused = {"optimizer": document["optimizer"] | {"implementation": "fused"}}
        try:
            return _begun(parse_spec(document | fused), runner)
        except JobFailedError as error:
            # It takes no sparse or complex weights.
            if error.kind != "model_error":
                raise
    return _begun(own, runner)


def _begun(spec: Spec, runner: Runner) -> Trials:
    """In float32, the attention scores of long sequences can outgrow even the address space."""
    try:
        return Trials(spec, runner, may_run=False)
    except JobFailedError as error:
        is_vast = error.kind == "not_estimable" and "take no memory" in str(error)
        if not (is_vast and spec.batch_size and spec.card):
            raise
    # The size of weights that are not all cast would say nothing of their size in float32.
    is_cast = not (spec.lora or spec.quantize or Precision.of(spec.precision).cast)
    half = {"precision": "bf16" if spec.card.has_bf16 else "fp16"} if is_cast else {}
    return Trials(spec, runner, may_run=False, first={"batch_size": 1, **half})


def _rung(found: Found, way: Candidate | None, estimates: Estimates) -> Rung:
    trial, trials = found.shown, estimates.trials
    fits: bool | None = estimates.fits(trial)
    is_open = any(own.predicted is None and not own.is_refused for own in found.tried)
    has_figures = trial is not None and trial.predicted is not None
    if not (fits or found.least_bytes) and (is_open or trials.out_of_time or not has_figures):
        fits = None
    notes = []
    if fits and trial and trial.predicted and trials.plain.predicted:
        notes = [note for note in trial.predicted.notes if note not in trials.plain.predicted.notes]
        if trial.spec.accumulate > 1 and not mixes_samples(trials):
            notes += doubts_about(trial, trials, "This row")
        notes += [_EXPANDED] * (trial.spec.expandable_segments > trials.spec.expandable_segments)
    if trial and trial.estimated_slices:
        notes.append(_SCALED.format(trial.estimated_slices, trial.spec.accumulate))
    own = trial.spec if trial else trials.spec_of(found.setting.changes)
    return Rung(
        name=found.setting.name,
        title=found.setting.title,
        fits=fits,
        changes_numerics=own and change_of(trial or Trial(own), trials),
        way=way,
        least_bytes=found.least_bytes,
        snippet=snippet_of(trial.spec, "cuda") if trial and fits else None,
        accelerate_config=accelerate_config(trial.spec, "cuda") if trial and fits else None,
        notes=notes,
    )


def _notes(asked: Spec, trials: Trials) -> Iterator[str]:
    spec, plain = trials.spec, trials.plain.predicted
    assert plain is not None
    if spec.optimizer.kind != asked.optimizer.kind:
        yield _ADAMW
    yield from optimizer_notes(plain)
    if plain.time.predicted_step_seconds is None:
        yield _NO_RATES
    yield from plain.notes
