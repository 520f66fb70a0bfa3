"""What the queries over stored jobs give. `docs/reference/rest-api.md` defines every field."""

from datetime import datetime
from typing import Any, Literal

from gradcost.profile import Category, Environment, Omissible, Value
from gradcost.schema.experiment import experiment
from gradcost.spec.cards import Card

JobSort = Literal["created_at", "name", "peak_bytes", "step_seconds"]
Direction = Literal["desc", "asc"]
Grouping = Literal["module", "op", "line"]
Figure = Literal[
    "calls",
    "seconds",
    "self_seconds",
    "used_bytes",
    "self_used_bytes",
    "acquired_bytes",
    "self_acquired_bytes",
    "at_peak_bytes",
    "self_at_peak_bytes",
]
Trend = Literal["first", "unchanged", "improved", "regressed", "spec_changed"]

# The field of a function that each grouping goes by.
GROUP_FIELDS: dict[Grouping, str] = {"module": "module", "op": "name", "line": "source"}
# The figures that leave a function's children out, so that any set of rows can be summed.
SUMMED = ("calls", "self_seconds", "self_used_bytes", "self_acquired_bytes", "self_at_peak_bytes")


class FunctionGroup(Value):
    """All the functions with one module, name or source line."""

    key: str | None
    functions: int
    calls: int
    self_seconds: float | None
    self_used_bytes: int
    self_acquired_bytes: int
    self_at_peak_bytes: int


class FunctionsInJob(Value):
    """The chosen functions of one job, summed. The figures are None if it has none of them."""

    job_id: str
    name: str
    created_at: datetime
    commit: str | None
    functions: int
    calls: int | None
    self_seconds: float | None
    self_used_bytes: int | None
    self_acquired_bytes: int | None
    self_at_peak_bytes: int | None
    # For a module or a line, with the weights, buffers and optimizer state that it holds.
    at_peak_bytes: int | None = None
    estimated: bool = False


class ModuleTotal(Value):
    """A module's share of the peak, its weights included, and of the recorded step's time."""

    # The model itself is "", and None is all that lies outside it.
    module: str | None
    parent: str | None
    class_name: str | None
    at_peak_bytes: int
    self_at_peak_bytes: int
    # An estimate has FLOPs in place of times.
    seconds: float | None
    self_seconds: float | None
    self_flops: int | None
    at_peak: dict[Category, int]


class Point(Value):
    """One job in the history of its name."""

    job_id: str
    at: datetime
    repository: str | None
    branch: str | None
    commit: str | None
    dirty: bool
    # A key of the history's `environments`.
    environment: str
    estimated: bool
    simulated: bool
    peak_bytes: int
    leak_bytes_per_step: int
    step_seconds: float | None
    previous_job_id: str | None
    peak_change_bytes: int | None
    trend: Trend
    uploaded: bool = False
    # A branch's first point is held against another branch's.
    previous_branch: str | None = None
    # With the trend `spec_changed`: how its spec differs from the previous job's.
    spec_change: str | None = None
    # Of the module, function or line that is followed.
    followed_at_peak_bytes: int | None = None
    followed_change_bytes: int | None = None
    followed_seconds: float | None = None


class History(Value):
    items: list[Point]
    next: str | None
    environments: dict[str, Environment]


class Series(Value):
    """A name that has a history."""

    name: str
    jobs: int
    last_at: datetime


class Names(Value):
    items: list[Series]
    models: list[str]


class FrontierItem(Value):
    """One of several jobs that are compared by peak and time."""

    job_id: str
    name: str
    status: str
    error_kind: str | None
    # What it is doing, or why it waits.
    progress: str | None = None
    model: str
    strategy: str
    batch_size: int | None
    # None for a script, which chooses them itself.
    precision: str | None
    optimizer: str | None
    environment: str | None
    estimated: bool
    simulated: bool
    peak_bytes: int | None
    step_seconds: float | None
    samples_per_second: float | None
    # No other job is as good in both and better in one.
    on_frontier: bool = False
    uploaded: bool = False
    # What sets it apart from the other items, or else its name.
    title: str = ""
    # It ran out of memory at `peak_bytes`, so its peak would have been higher.
    cut_short: bool = False


class Frontier(Value):
    # What time was compared by.
    per: Literal["step", "sample"]
    items: list[FrontierItem]
    notes: list[str]


class Sweep(Frontier):
    """A group of jobs, as one table."""

    id: str
    name: str
    owner: str | None
    created_at: datetime
    finished: bool


class Candidate(Value):
    """One way to run the step."""

    title: str
    spec: dict[str, Any]
    devices: int
    # Predicted. The cost is of one sample, against the plain step's.
    peak_bytes: int | None
    relative_cost: float | None
    # Where it really ran.
    measured_peak_bytes: int | None = None
    step_seconds: float | None = None
    simulated: bool = False
    fits: bool
    on_frontier: bool = False
    # How its results differ from the spec's own step, if they do.
    changes_numerics: str | None = None
    # Why it has no prediction, or did not run.
    error: str | None = None
    # With a card, as in its profile. A card of the user's own may have no rates, and so no time.
    needed_bytes: Omissible[int] = None
    too_close_to_call: Omissible[bool] = None
    predicted_step_seconds: Omissible[float] = None

    @property
    def experiment(self) -> dict[str, Any]:
        """Its spec, as a job that joins no history of the spec that was fitted."""
        return experiment(self.spec, self.title)


class Rung(Value):
    """The fastest way on a card that gives up no more of the numerics than this."""

    name: str
    title: str
    # None if that is not known.
    fits: bool | None
    changes_numerics: str | None
    # The fastest that fits, or else the smallest. None if the rung needed no estimate.
    way: Candidate | None
    # Where the context, the weights, the gradients and the optimizer's state alone are too large.
    least_bytes: int | None
    snippet: str | None
    accelerate_config: str | None
    notes: list[str]


class Fit(Value):
    fits: bool
    budget_bytes: int
    best: Candidate | None
    # By predicted cost. Those that change the numerics are `alternatives`, and never the best.
    candidates: list[Candidate]
    alternatives: list[Candidate]
    snippet: str | None
    # Where the best is data-parallel: the same for `accelerate launch`, as YAML.
    accelerate_config: str | None = None
    # Where nothing fits. With a card, `least_devices` is always that of `full_training`.
    least_budget_bytes: int | None = None
    least_devices: int | None = None
    notes: list[str]
    # The time limit ended the search, so a better way may be missing.
    timed_out: bool = False
    # With a card: its name, the rungs, and the spec's own numerics on the fewest cards.
    gpu: Omissible[str] = None
    ladder: Omissible[list[Rung]] = None
    full_training: Omissible[Rung] = None

    @property
    def first_rung(self) -> Rung | None:
        """The first that fits."""
        return next((rung for rung in self.ladder or () if rung.fits), None)


class Cards(Value):
    items: list[Card]
