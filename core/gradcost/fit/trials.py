"""Predict or run one variation of a spec, each only once."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from gradcost.errors import EstimateError, JobFailedError, SpecError
from gradcost.launch import Outcome
from gradcost.launch.clock import OutOfTimeError
from gradcost.launch.memory import default_limit_bytes
from gradcost.profile import Profile
from gradcost.schema.experiment import off_its_branch
from gradcost.spec import Spec, parse_spec
from gradcost.spec.techniques import devices_of, strategy_title
from gradcost.spec.techniques.base import Changes
from gradcost.units import format_bytes

# Sees a spec through, after a word on what it is for.
Runner = Callable[[Spec, str], Outcome]


_REFUSALS = ("invalid_spec", "pipeline_error", "checkpoint_error")


@dataclass(eq=False)
class Trial:
    spec: Spec
    predicted: Profile | None = None
    measured: Profile | None = None
    # The last thing that went wrong, and whether that rules it out.
    error: str | None = None
    has_failed: bool = False
    # The model cannot be run so, whatever the budget.
    is_refused: bool = False
    # Others only steered the search.
    is_listed: bool = False
    has_other_optimizer: bool = False
    # Where its figures are scaled up from an estimate of so many of its slices.
    estimated_slices: int | None = None

    @property
    def devices(self) -> int:
        return devices_of(vars(self.spec))

    @property
    def is_too_close(self) -> bool | None:
        gpu = self.predicted.memory.gpu if self.predicted else None
        return gpu.too_close_to_call if gpu else None

    @property
    def needed_bytes(self) -> int | None:
        return self.predicted.memory.needed_bytes if self.predicted else None

    @property
    def peak_bytes(self) -> int | None:
        profile = self.measured or self.predicted
        return profile.memory.peak_bytes if profile else None

    @property
    def resident_bytes(self) -> int:
        return self.predicted.memory.resident_bytes if self.predicted else 0

    @property
    def cost(self) -> float:
        """Of one sample."""
        assert self.predicted is not None
        work, time = self.predicted.work, self.predicted.time
        cost = time.predicted_step_seconds or (work.relative_cost if work else time.step_seconds)
        return (cost or 0) / (self.spec.batch_size or 1)

    @property
    def fastest_seconds(self) -> float:
        """Of its steps. What disturbs a step only ever slows it."""
        return min(self.measured.time.samples_seconds) if self.measured else inf

    @property
    def title(self) -> str:
        spec = self.spec
        words = [strategy_title(spec.model_dump(mode="json"))]
        words += [spec.optimizer.kind] * self.has_other_optimizer
        words += [f"{how} optimizer" for how in [spec.optimizer.implementation] if how]
        return ", ".join(words)

    def is_within(self, budget_bytes: int) -> bool:
        """And within its card, if it has one."""
        if self.predicted and self.predicted.memory.fits_gpu is False:
            return False
        return not self.has_failed and (self.peak_bytes or budget_bytes + 1) <= budget_bytes


class Trials:
    def __init__(
        self, spec: Spec, runner: Runner, may_run: bool = True, first: Changes | None = None
    ) -> None:
        """Without `may_run`, a model that cannot be estimated is refused, and not run.

        `first` makes the plain step smaller, where it is too large even to estimate.
        """
        self.notes: list[str] = []
        # Those whose peak is not known.
        self.failed: list[Trial] = []
        # Once it is set, only what has been tried is known, so every search winds down by itself.
        self.out_of_time: OutOfTimeError | None = None
        self._runner, self._may_run = runner, may_run
        own = {"strategy": "plain", "accumulate": 1, "estimate": False, "memory_limit": None}
        name = None if spec.has_default_name else spec.name
        # A candidate that is run as a job must not pass for a commit of the spec's own history.
        self._base = off_its_branch(spec.model_dump(mode="json")) | own | {"name": name}
        self._tried: dict[str, Trial] = {}
        self._asked: dict[str, Trial | None] = {}
        self._estimates = True
        self.spec = parse_spec(self._base)
        self.plain = self._first(first or {})

    @property
    def every(self) -> list[Trial]:
        return [trial for trial in self._tried.values() if trial.is_listed]

    def predict(self, changes: Changes, keep: bool = True) -> Trial | None:
        """None if no spec can say this, as with more slices than samples, or if time is up."""
        if (trial := self.attempt(changes)) is None:
            return None
        trial.is_listed |= keep or trial in self.failed
        return None if trial.is_refused else trial

    def attempt(self, changes: Changes) -> Trial | None:
        """As `predict`, but it lists nothing, and also gives a trial that the model refuses."""
        if (asked := repr(changes)) not in self._asked and self.out_of_time is None:
            self._asked[asked] = self._trial_of(changes)
        return self._asked.get(asked)

    def spec_of(self, changes: Changes) -> Spec | None:
        try:
            return parse_spec(self._base | changes)
        except SpecError:
            return None

    def _trial_of(self, changes: Changes) -> Trial | None:
        if (spec := self.spec_of(changes)) is None:
            return None
        if (trial := self._tried.get(key := self._key(spec))) is None:
            is_other = spec.optimizer.kind != self.spec.optimizer.kind
            trial = Trial(spec, has_other_optimizer=is_other)
            try:
                self._predict(trial)
            except OutOfTimeError as error:
                self.out_of_time = error
                return None
            except JobFailedError as error:
                trial.error, trial.has_failed = str(error), True
                trial.is_refused = error.kind in _REFUSALS
                self.failed += [trial] * (not trial.is_refused)
            self._tried[key] = trial
        return trial

    def run(self, trial: Trial, again: bool = False) -> bool:
        """False if this machine cannot, which says nothing against the trial."""
        if trial.measured is not None and not again:
            return True
        try:
            self._check_room(trial)
            outcome = self._runner(trial.spec, f"running {trial.title}")
        except OutOfTimeError as error:
            self.out_of_time = error
            return False
        except JobFailedError as error:
            trial.error = f"It did not run here. {error}"
            trial.has_failed = error.kind not in ("out_of_memory", "unmeasurable", "timeout")
            return trial.has_failed
        is_faster = min(outcome.profile.time.samples_seconds) < trial.fastest_seconds
        # A pipeline's cuts may move from run to run, and then its higher peak counts.
        if is_faster or outcome.profile.memory.peak_bytes > (trial.peak_bytes or 0):
            trial.measured = outcome.profile
        if outcome.failure is not None:
            trial.error, trial.has_failed = outcome.failure.message, True
        return True

    def _check_room(self, trial: Trial) -> None:
        """Spares the machine a run that would fill it."""
        assert trial.predicted is not None
        needed = trial.predicted.memory.peak_bytes * (trial.spec.ranks or 1)
        if trial.predicted.environment.device == "cpu" and needed > (room := default_limit_bytes()):
            message = f"It needs {format_bytes(needed)}, and a job may take {format_bytes(room)}."
            raise JobFailedError(message, "out_of_memory")

    def _first(self, changes: Changes) -> Trial:
        """Its errors are the user's own, and end the fit."""
        trial = Trial(parse_spec(self._base | changes), is_listed=True)
        try:
            self._predict(trial)
        except OutOfTimeError as error:
            raise _too_soon(error) from None
        except JobFailedError as error:
            if error.kind != "not_estimable" or not self._may_run:
                raise
            self._estimates = False
            try:
                self._predict(trial)
            except OutOfTimeError as late:
                raise _too_soon(late) from None
            except JobFailedError:
                raise error from None
            cause = str(error).partition(EstimateError.WAY_OUT)[0].rstrip(". ")
            self.notes.append(f"Every candidate really ran, as none can be estimated. {cause}.")
        assert trial.predicted is not None
        self._device = trial.predicted.environment.device
        self._tried[self._key(trial.spec)] = trial
        return trial

    def _key(self, spec: Spec) -> str:
        """To name the default implementation changes nothing."""
        how = {"implementation": spec.optimizer.implementation_on(self._device)}
        return spec.model_copy(
            update={"optimizer": spec.optimizer.model_copy(update=how)}
        ).model_dump_json()

    def _predict(self, trial: Trial) -> None:
        spec = trial.spec.model_copy(update={"estimate": self._estimates})
        outcome = self._runner(spec, f"predicting {trial.title}, batch {spec.batch_size or 1}")
        trial.predicted = outcome.profile
        trial.measured = None if self._estimates else outcome.profile
        # Over its budget, a plan still tells the lowest peak.
        trial.has_failed = outcome.failure is not None
        if outcome.failure is not None and outcome.failure.kind != "over_budget":
            trial.error = outcome.failure.message


def _too_soon(error: OutOfTimeError) -> JobFailedError:
    return JobFailedError(
        f"The fit reached its limit of {error.limit_seconds:g} s before it had the peak of the "
        f"plain step, where its search begins. Raise {error.setting}.",
        error.kind,
    )
