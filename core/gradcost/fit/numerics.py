"""Which ways to run a step give other results than the spec's own."""

from gradcost.fit.trials import Trial, Trials

_UNCHECKED = (
    "{} needs the slices' gradients to add up to the whole batch's, which no run has confirmed. "
    "The code checks that on a few samples in the first step, and warns if they do not."
)
_LARGER = "The batch is larger, so that each card has a sample."


def change_of(trial: Trial, trials: Trials) -> str | None:
    changes = (technique.changed_numerics(trials.spec) for technique in trial.spec.techniques)
    is_larger = trial.spec.gpu and trial.devices > (trials.spec.batch_size or trial.devices)
    words = [*changes, _LARGER if is_larger else None]
    # A rung can be the answer, so it has all its reasons.
    if _is_sliced(trial) and (trial.spec.gpu or not any(words)):
        words.append(mixes_samples(trials))
    return " ".join(filter(None, words)) or None


def mixes_samples(trials: Trials) -> str | None:
    """Why slices give other results than the whole batch, if they do."""
    if _has_batch_statistics(trials.plain):
        return "BatchNorm takes its statistics from each slice of the batch."
    if False in _findings(trials):
        return "The losses of the batch's slices do not add up to the whole batch's."
    return None


def doubts_about(trial: Trial, trials: Trials, subject: str = "The best candidate") -> list[str]:
    is_open = _is_sliced(trial) and trial.spec.backward and True not in _findings(trials)
    return [_UNCHECKED.format(subject)] if is_open else []


def _is_sliced(trial: Trial) -> bool:
    return any(technique.slices > 1 for technique in trial.spec.techniques)


def _findings(trials: Trials) -> set[bool | None]:
    """All slices are weighted by one mechanism, so what a run finds holds for the others."""
    profiles = (trial.measured or trial.predicted for trial in trials.every)
    return {profile.check.adds_up for profile in profiles if profile}


def _has_batch_statistics(plain: Trial) -> bool:
    assert plain.predicted is not None
    if work := plain.predicted.work:
        return bool(work.has_batch_statistics)
    names = {function.name for function in plain.predicted.functions}
    return "aten::batch_norm" in names and not plain.spec.eval_mode
