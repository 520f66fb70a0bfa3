"""From a question to its answer: search, run the best few, and say what came of it."""

from itertools import islice
from math import inf

from gradcost.fit.accelerate import accelerate_config
from gradcost.fit.batches import largest_batches
from gradcost.fit.ladder import solve_for_card
from gradcost.fit.numerics import change_of, doubts_about
from gradcost.fit.rows import candidate, cut_short, frontier_of, unknown
from gradcost.fit.search import Search
from gradcost.fit.shortfall import shortfall
from gradcost.fit.snippet import snippet_of
from gradcost.fit.trials import Runner, Trial, Trials
from gradcost.schema.answers import Fit
from gradcost.spec.fit import Question

_UNMEASURED = "The best candidate has not run, so its figures are predicted."
# So many more may run where those before them turn out not to fit.
_SPARE_RUNS = 3
# A machine's speed drifts by this much between two runs, so candidates this close run once more.
_CLOSE = 1.25


def solve(question: Question, runner: Runner) -> Fit:
    if question.spec.gpu is not None:
        return solve_for_card(question, runner)
    trials = Trials(question.spec, runner, may_run=question.runs > 0)
    budget = question.budget_bytes
    search, plain = Search(trials, budget, question.devices), trials.plain
    if question.max_batch:
        tried = list(largest_batches(trials, search, question.runs > 0)) or [plain]
    else:
        search.everything()
        tried = trials.every
    tried.sort(key=lambda trial: trial.cost if trial.predicted else inf)
    if not question.max_batch:
        _run_the_best(trials, tried, question)
    exact = [trial for trial in tried if not change_of(trial, trials)]
    best = _best([trial for trial in exact if trial.is_within(budget)], question.max_batch)
    assert plain.predicted is not None
    notes, device = [*trials.notes, *plain.predicted.notes], plain.predicted.environment.device
    least: dict[str, int] = {}
    # A search that was cut short does not know what the least budget is.
    if best is None and trials.out_of_time is None:
        least, why = shortfall(search, exact)
        notes = why + notes
    elif best is not None:
        unmeasured = [f"{_UNMEASURED} {best.error or ''}".strip()] * (best.measured is None)
        notes = unmeasured + doubts_about(best, trials) + notes
    notes = cut_short(trials, question, best) + unknown(trials) + notes
    frontier = frontier_of(exact)
    rows = {
        id(trial): candidate(trial, frontier, trials, budget, question.max_batch) for trial in tried
    }
    return Fit(
        fits=best is not None,
        budget_bytes=budget,
        best=rows[id(best)] if best else None,
        candidates=[row for row in rows.values() if not row.changes_numerics],
        alternatives=[row for row in rows.values() if row.changes_numerics],
        snippet=snippet_of(best.spec, device) if best else None,
        accelerate_config=accelerate_config(best.spec, device) if best else None,
        notes=notes,
        timed_out=trials.out_of_time is not None,
        **least,
    )


def _run_the_best(trials: Trials, ranked: list[Trial], question: Question) -> None:
    def is_eligible(trial: Trial) -> bool:
        """A run can show that it is not, and that others like it are not either."""
        return trial.is_within(question.budget_bytes) and not change_of(trial, trials)

    confirmed = 0
    for trial in islice(filter(is_eligible, ranked), question.runs + _SPARE_RUNS):
        if confirmed == question.runs or not trials.run(trial):
            break
        confirmed += is_eligible(trial)
    timed = [trial for trial in ranked if trial.measured and is_eligible(trial)]
    fastest = min((trial.fastest_seconds for trial in timed), default=inf)
    close = [trial for trial in timed if trial.fastest_seconds < _CLOSE * fastest]
    for trial in reversed(close) if len(close) > 1 else ():
        trials.run(trial, again=True)


def _best(within: list[Trial], by_batch: bool) -> Trial | None:
    def rank(trial: Trial) -> tuple[int, float, float]:
        return -(trial.spec.batch_size or 0) * by_batch, trial.fastest_seconds, trial.cost

    return min(within, key=rank, default=None)
