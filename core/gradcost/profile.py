"""What a run measured. `docs/reference/profile.md` defines every number."""

import os
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field

from gradcost.spec import Spec

FORMAT = 1

Kind = Literal["module", "autograd", "op", "scope"]
# Only a loop of the user's own has the last two, and a data-parallel job the last.
Phase = Literal[
    "forward", "backward", "recompute", "curvature", "optimizer", "data", "communication"
]
Activity = Literal["compute", "data", "communication", "compile", "python"]
# What a card does during a predicted step: it computes, or waits for the host or for other cards.
Cause = Literal["kernels", "launches", "communication"]
# Under zero-bubble, `backward` gives the gradients of a part's inputs, and `weights` the rest.
Task = Literal["forward", "recompute", "backward", "weights", "optimizer"]
Category = Literal[
    "parameters", "buffers", "inputs", "gradients", "optimizer", "activations", "temporary",
    "other", "communication",
]  # fmt: skip

# Those that every profile has. Only a step of several ranks has the last.
CATEGORIES: tuple[Category, ...] = get_args(Category)[:-1]

T = TypeVar("T")
# Left out where it is None, so that a profile from before the field is given out as it was stored.
Omissible = Annotated[T | None, Field(exclude_if=lambda value: value is None)]


class Value(BaseModel):
    """Frozen, and deaf to unknown fields, so that a client can read a newer service's replies."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class Function(Value):
    """All the calls of one thing, from one place in the call tree."""

    id: int
    parent: int | None
    depth: int
    kind: Kind
    name: str
    module: str | None
    source: str | None
    phase: Phase
    calls: int
    seconds: float | None
    self_seconds: float | None
    used_bytes: int
    self_used_bytes: int
    acquired_bytes: int
    self_acquired_bytes: int
    at_peak_bytes: int
    self_at_peak_bytes: int


class Site(Value):
    """Live bytes of one category, and where they were allocated."""

    category: Category
    module: str | None
    source: str | None
    function: str | None
    bytes: int
    # Of a leak: the list, attribute or graph that keeps it alive.
    holder: Omissible[str] = None


class Moment(Value):
    """A point on the timeline of live bytes."""

    seconds: float | None
    phase: Phase
    live_bytes: int
    by_category: dict[Category, int]


class FailedRequest(Value):
    """The allocation at which a step ran out of memory."""

    # None unless torch's own error ended the step.
    bytes: int | None
    source: str | None
    # Counted from 1. The first step includes the script's set-up.
    step: int


class GpuMemory(Value):
    """How an estimate's `needed_bytes` come about, and how sure its verdict is."""

    card_bytes: int
    # As `torch.cuda.max_memory_allocated` counts it: with the ends of blocks that were not split.
    allocated_peak_bytes: int
    # Outside torch's allocator: the CUDA context, and NCCL's buffers.
    context_bytes: int
    communication_bytes: int
    # For what an estimate does not see. With the two above and the reserved peak, `needed_bytes`.
    margin_bytes: int
    # How often the full card made the allocator release its cache and try again.
    retries: int
    expandable_segments: bool
    # What `needed_bytes` would be with expandable segments.
    expandable_needed_bytes: int
    too_close_to_call: bool


class Memory(Value):
    peak_bytes: int
    resident_bytes: int
    step_peak_bytes: int
    requested_peak_bytes: int | None
    reserved_peak_bytes: int | None
    peak_phase: Phase
    at_peak: dict[Category, int]
    at_peak_sites: list[Site]
    timeline: list[Moment]
    leak_bytes_per_step: int
    leak_sites: list[Site]
    resident_samples_bytes: list[int]
    peak_by_phase: Omissible[dict[Phase, int]] = None
    peak_samples_bytes: Omissible[list[int]] = None
    garbage_bytes_per_step: Omissible[int] = None
    garbage_sites: Omissible[list[Site]] = None
    host_leak_bytes_per_step: Omissible[int] = None
    host_leak_sites: Omissible[list[Site]] = None
    # With it, the peak's figures are of the moment at which it failed.
    failed_request: Omissible[FailedRequest] = None
    # With `gpu`: what the card must have, its context included, and whether it has.
    needed_bytes: Omissible[int] = None
    fits_gpu: Omissible[bool] = None
    gpu: Omissible[GpuMemory] = None

    @property
    def highest_bytes(self) -> int:
        """A step that was not recorded can have had a higher peak than `peak_bytes`."""
        return max([self.peak_bytes, *(self.peak_samples_bytes or ())])


class Rank(Value):
    """One of several data-parallel processes."""

    rank: int
    memory: Memory
    # Of an estimate: what it sends in one step, if the collectives go around a ring.
    sent_bytes: Omissible[int] = None


class TimePrediction(Value):
    """How sure `predicted_step_seconds` is, and where it goes."""

    # As a share of the real time, on published runs of this kind.
    mean_error: float
    # Each of these two sums to the step.
    seconds_by_cause: dict[Cause, float]
    seconds_by_phase: dict[Phase, float]
    # Without a module's children.
    seconds_by_module: dict[str, float]


class Time(Value):
    """An estimate has no measured time: not here, and nowhere else in its profile."""

    step_seconds: float | None
    samples_seconds: list[float]
    recorded_seconds: float | None
    # True for a pipeline with more stages than the machine has devices.
    simulated: bool = False
    # They sum to `recorded_seconds`.
    wall_seconds: Omissible[dict[Activity, float]] = None
    # Of a job with `compile`: spent before the steps, and no part of any of them.
    compile_seconds: Omissible[float] = None
    # Of an estimate for a card.
    predicted_step_seconds: Omissible[float] = None
    prediction: Omissible[TimePrediction] = None


class Work(Value):
    """What an estimate has in place of times."""

    flops: int
    flops_by_phase: dict[Phase, int]
    flops_by_module: dict[str, int]
    # From the ops' shapes. It only has a meaning beside another estimate's for the same device.
    relative_cost: float
    # What slices of the batch have to know. A pipeline's estimate does not tell.
    has_batch_statistics: bool | None = None
    sums_loss: bool | None = None


class Environment(Value):
    gradcost: str
    python: str
    torch: str
    libraries: dict[str, str]
    platform: str
    device: str
    device_name: str
    cpu_capability: str
    cuda: str | None
    threads: int
    optimizer_implementation: str | None


class Check(Value):
    passed: bool | None
    max_error: float | None
    note: str | None
    # Whether the losses of the batch's slices add up to the whole's, where they were compared.
    adds_up: Annotated[bool | None, Field(exclude_if=lambda adds_up: adds_up is None)] = None


class ModulePlan(Value):
    """What a checkpoint plan does with the values that one module's own ops make."""

    module: str | None
    kept_bytes: int | None
    dropped_bytes: int | None
    recomputed_ops: int | None
    # Of a compiled region: the share of its activations that it may keep.
    share: Omissible[float] = None


class CheckpointSummary(Value):
    """A profile's `strategy` under checkpointing. Its peaks are step peaks."""

    kind: Literal["checkpoint"] = "checkpoint"
    method: Literal["ops", "blocks", "compile"]
    policy: str | None
    step_budget_bytes: int | None
    plain_peak_bytes: int | None
    predicted_peak_bytes: int | None
    measured_peak_bytes: int
    forward_ops: int | None
    recomputed_ops: int | None
    extra_forwards: float | None
    modules: list[ModulePlan]
    notes: list[str]


class BlockSummary(Value):
    """The curvature block of one parameter."""

    parameter: str
    module: str
    # The block is a square of this side.
    size: int
    form: Literal["kronecker", "dense", "operator", "zero"]
    sub_blocks: int
    # All that it keeps alive. Blocks share factors and graphs, so these do not add up.
    bytes: int


HbpMethod = Literal["recursion", "exact"]


class HbpSummary(Value):
    """A profile's `strategy` under Hessian backpropagation."""

    kind: Literal["hbp"] = "hbp"
    blocks: list[BlockSummary]
    blocks_bytes: int
    plain_step_seconds: float
    plain_step_peak_bytes: int
    time_multiple: float
    peak_multiple: float
    # Before each Newton step of the job, warm-up included. None without `newton`.
    losses: list[float] | None
    # Which blocks they are, and why. Older profiles have neither.
    method: HbpMethod | None = None
    reason: str | None = None


class ParameterPath(Value):
    """How one parameter got its quantities."""

    parameter: str
    # The rules that it took, joined by `+`, or `general` or `unused`.
    path: str
    # Why a Kronecker quantity leaves it out.
    skipped: str | None


class QuantitiesSummary(Value):
    """A profile's `strategy` under `quantities`. The plain figures are None if that did not fit."""

    kind: Literal["quantities"] = "quantities"
    parameters: list[ParameterPath]
    slice_size: int
    backward_passes: int
    results_bytes: int
    step_budget_bytes: int | None
    plain_step_seconds: float | None
    plain_step_peak_bytes: int | None
    time_multiple: float | None
    peak_multiple: float | None


class Lap(Value):
    """One task of a pipeline stage. The optimizer's has no part and no micro-batch."""

    stage: int
    task: Task
    part: int | None
    microbatch: int | None
    start_seconds: float
    end_seconds: float


class Link(Value):
    """What a transfer between two stages costs."""

    latency_seconds: float
    bytes_per_second: float


class StageSummary(Value):
    index: int
    modules: list[str]
    parameter_bytes: int
    memory: Memory
    functions: list[Function]
    busy_seconds: float | None
    idle_seconds: float | None
    sent_bytes: int


class PredictedStage(Value):
    modules: list[str]
    peak_bytes: int
    busy_seconds: float


class Prediction(Value):
    """A simulated step on so many devices."""

    devices: int
    # Larger than the job's where the schedule needs more micro-batches.
    batch_size: int
    microbatches: int
    step_seconds: float
    samples_per_second: float
    bubble: float
    peak_bytes: int
    stages: list[PredictedStage]


class PipelineSummary(Value):
    """A profile's `strategy` under `pipeline`."""

    kind: Literal["pipeline"] = "pipeline"
    schedule: str
    microbatches: int
    simulated: bool
    bubble: float | None
    samples_per_second: float | None
    stages: list[StageSummary]
    # Each weight that several stages hold, and those stages.
    tied: dict[str, list[int]]
    timeline: list[Lap]
    link: Link | None
    predictions: list[Prediction]


class Advice(Value):
    """One thing to try."""

    message: str
    # Fields to merge into the spec. Empty where it is the user's own code that has to change.
    change: dict[str, Any]
    # By how much `peak_bytes` would fall.
    bytes: int


class Profile(Value):
    format: int
    spec: Spec
    environment: Environment
    estimated: bool
    memory: Memory
    time: Time
    work: Annotated[Work | None, Field(exclude_if=lambda work: work is None)] = None
    check: Check
    strategy: dict[str, Any]
    notes: list[str]
    functions: list[Function]
    # The text of each `source`.
    lines: dict[str, str] = {}
    # Of a job on a commit: the path in the repository of each source file that is the commit's.
    files: dict[str, str] = {}
    # The top level has the fullest.
    ranks: Omissible[list[Rank]] = None
    # Of the weights as they ran, such as `bf16` or `nf4`. The one with the most bytes is first.
    weight_dtypes: Omissible[list[str]] = None
    advice: Omissible[list[Advice]] = None

    def save(self, file: str | os.PathLike[str]) -> None:
        """As JSON, or as a page if the name ends in `.html`."""
        path = Path(file)
        if path.suffix.lower() in (".html", ".htm"):
            # By name, because the reports are built on this module.
            text = import_module("gradcost.report.html.standalone").standalone_page(self)
        else:
            text = self.model_dump_json()
        path.write_text(text, encoding="utf-8", errors="replace")

    def __str__(self) -> str:
        # The default would print every function.
        return f"Profile({self.spec.name!r}, peak_bytes={self.memory.peak_bytes}, ...)"

    __repr__ = __str__
