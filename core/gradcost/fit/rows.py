"""Turn trials into the rows and the notes of an answer."""

from collections import defaultdict

from gradcost.delta.frontier import unbeaten
from gradcost.fit.numerics import change_of
from gradcost.fit.trials import Trial, Trials
from gradcost.schema.answers import Candidate
from gradcost.spec.fit import Question

Frontier = set[tuple[int, float]]


def frontier_of(exact: list[Trial]) -> Frontier:
    return unbeaten((t.predicted.memory.peak_bytes, t.cost) for t in exact if t.predicted)


def candidate(
    trial: Trial, frontier: Frontier, trials: Trials, budget_bytes: int, by_batch: bool
) -> Candidate:
    predicted, measured, plain = trial.predicted, trial.measured, trials.plain
    is_unbeaten = predicted is not None and (predicted.memory.peak_bytes, trial.cost) in frontier
    change = change_of(trial, trials)
    extras: list[str] = [trial.spec.precision] * (trial.spec.precision != trials.spec.precision)
    extras += [f"batch {trial.spec.batch_size}"] * (
        by_batch or trial.spec.batch_size != trials.spec.batch_size
    )
    return Candidate(
        title=", ".join([trial.title, *extras]),
        spec=trial.spec.model_dump(mode="json"),
        devices=trial.devices,
        peak_bytes=predicted.memory.peak_bytes if predicted else None,
        relative_cost=trial.cost / plain.cost if predicted and plain.cost else None,
        measured_peak_bytes=measured.memory.peak_bytes if measured else None,
        step_seconds=measured.time.step_seconds if measured else None,
        simulated=bool(measured and measured.time.simulated),
        fits=trial.is_within(budget_bytes),
        on_frontier=is_unbeaten and not (change or by_batch),
        changes_numerics=change,
        error=trial.error,
        needed_bytes=trial.needed_bytes,
        too_close_to_call=trial.is_too_close,
        predicted_step_seconds=predicted.time.predicted_step_seconds if predicted else None,
    )


def cut_short(trials: Trials, question: Question, best: Trial | None) -> list[str]:
    if (error := trials.out_of_time) is None:
        return []
    better = "a larger batch" if question.max_batch else "a faster way"
    return [
        f"The fit stopped at its time limit of {error.limit_seconds:g} s, and this is what it had "
        f"found by then. With more time it may find {better if best else 'a way'} that fits. "
        f"Raise {error.setting}."
    ]


def unknown(trials: Trials) -> list[str]:
    titles = defaultdict(list)
    for trial in trials.failed:
        titles[trial.error].append(
            trial.title
            + f", batch {trial.spec.batch_size}" * (trial.spec.batch_size != trials.spec.batch_size)
        )
    return [
        f"These could not be estimated, and may fit: {_some_of(own)}. {error}"
        for error, own in titles.items()
    ]


def _some_of(titles: list[str], most: int = 4) -> str:
    distinct = list(dict.fromkeys(titles))
    rest = len(distinct) - most
    return "; ".join(distinct[:most] + [f"and {rest} more"] * (rest > 0))
