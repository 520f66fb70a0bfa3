"""`data_parallel`: each device takes a share of the batch, and they average their gradients."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from gradcost.spec.names import RefusalError
from gradcost.spec.section import Count, Number
from gradcost.spec.techniques.accumulation import too_many_slices
from gradcost.spec.techniques.base import (
    Changes,
    Fields,
    Search,
    Snippet,
    Technique,
    Tried,
    Way,
    needs_backward,
)
from gradcost.spec.techniques.checkpoint import BLOCKS, Checkpoint, Plain
from gradcost.spec.techniques.precision import Precision

Kind = Literal["ddp", "zero1", "zero2", "fsdp"]

MOST_RANKS = 64
MOST_DEVICES = 65_536
# More than these are taken to lie in several machines.
GPUS_OF_A_MACHINE = 8
# From the least communication to the least memory.
_KINDS: tuple[Kind, ...] = ("ddp", "zero1", "zero2", "fsdp")
_UNUSED = "# If some parameters get no gradient in a step, add find_unused_parameters=True."
_STRATEGIES = ("plain", "checkpoint")


class DataParallel(Technique):
    name = "data_parallel"
    is_estimated_alone = True

    kind: Kind = "ddp"
    devices: Annotated[Count, Field(le=MOST_DEVICES)] = 2
    # By default a forward pass of each rank's share decides.
    find_unused_parameters: bool | None = None
    # For which no rank may fail to finish a step. It is torch's own for gloo.
    timeout_seconds: Annotated[Number, Field(gt=0)] = 1800

    @property
    def ranks(self) -> int:
        return self.devices

    @property
    def slices(self) -> int:
        return self.devices

    @property
    def shards_weights(self) -> bool:
        return self.kind in ("zero2", "fsdp")

    @property
    def words(self) -> list[str]:
        return [f"{self.kind} on {self.devices}"]

    def conflicts(self, spec: Fields) -> Iterator[RefusalError]:
        yield from needs_backward(spec, self.kind, "data_parallel")
        if self.devices > MOST_RANKS and not spec.estimate:
            yield RefusalError(
                f"is {self.devices}, but a job starts {MOST_RANKS} ranks at most. "
                "Add estimate: true, which can predict any number of devices.",
                "data_parallel",
                "devices",
            )
        yield from too_many_slices(self.devices, spec, "data_parallel", "devices")
        if spec.batch_size and spec.accumulate > (share := spec.batch_size // self.devices):
            yield RefusalError(
                f"is {spec.accumulate}, but a rank's share of the batch has {share} samples. "
                f"Use {share} or fewer, or a larger batch_size.",
                "accumulate",
            )
        for reason in self._obstacles(spec):
            yield RefusalError(f"is {self.kind}, but {reason}", "data_parallel")

    def _obstacles(self, spec: Fields) -> Iterator[str]:
        optimizer = spec.optimizer
        if spec.strategy.kind not in _STRATEGIES:
            yield f"the strategy is {spec.strategy.kind}. Use plain or checkpoint."
        if optimizer.in_backward:
            yield (
                "optimizer.in_backward would update before the ranks have averaged their "
                "gradients. Remove one of the two."
            )
        if self.shards_weights and spec.quantize:
            yield "torch's fully_shard cannot shard quantised weights. Use ddp or zero1."
        if self.shards_weights and optimizer.kind in ("adamw-8bit", "adafactor"):
            yield f"{optimizer.kind} cannot update sharded weights. Use ddp or zero1, or adamw."
        if self.kind != "ddp" and optimizer.kind == "muon":
            yield "muon needs each matrix and its state whole, on every rank. Use ddp."

    def remedies(self, spec: Fields) -> list[str]:
        return ["more devices" if self.kind == "fsdp" else "data_parallel.kind fsdp"]

    def write(self, code: Snippet) -> None:
        backend, place = ("nccl", "cuda") if code.device == "cuda" else ("gloo", "cpu")
        lines = [
            f"# Start it with: torchrun --nproc-per-node {self.devices} train.py",
            "# Each rank passes its own share of the batch. The ranks' gradients are averaged, so",
            "# where their numbers of labels differ, scale each loss by its number over the mean.",
            *["torch.cuda.set_device(torch.distributed.get_node_local_rank())"] * (place == "cuda"),
            f'torch.distributed.init_process_group("{backend}")',
        ]
        # A plan for a sharded model is made on its shards, and one for DDP on the bare model.
        at = next((n for n, line in enumerate(code.setup) if line.startswith("plan =")), None)
        before, after = code.setup[:at], [] if at is None else code.setup[at:]
        if self.shards_weights:
            code.setup = [*lines, *before, f"gradcost.shard(model{self._options(code)})", *after]
            return
        unused = ", find_unused_parameters=True" * bool(self.find_unused_parameters)
        wrapping = f"model = torch.nn.parallel.DistributedDataParallel(model{unused})"
        hint = [_UNUSED] * (self.find_unused_parameters is None)
        moving = ["model.cuda()"] * (place == "cuda")
        code.setup = [*lines, *before, *moving, *after, *hint, wrapping]
        if code.loop:
            code.imports.append("contextlib")
            code.loop = "for piece in (pieces := slices(batch)):"
            code.around.append(
                "contextlib.nullcontext() if piece is pieces[-1] else model.no_sync()"
            )
        if self.kind == "zero1" and code.spec.optimizer.kind != "none":
            code.imports.append("torch.distributed.optim")
            code.optimizer = "torch.distributed.optim.ZeroRedundancyOptimizer({1}, {0}, {2})"

    def _options(self, code: Snippet) -> str:
        options = ", reshard_after_forward=False" * (self.kind == "zero2")
        if dtype := Precision.of(code.spec.precision).autocast:
            code.imports.append("torch.distributed.fsdp")
            policy = f"torch.distributed.fsdp.MixedPrecisionPolicy(torch.{dtype}, torch.float32)"
            options += f", mp_policy={policy}"
        return options

    @classmethod
    def candidates(cls, search: Search, starts: list[Changes]) -> list[Changes]:
        """The kind that sends least and fits. If none does, `fsdp` goes on to slices and plans."""
        if (devices := _usable(search, search.devices)) < 2:
            return starts
        left_open = []
        for start in filter(search.is_exact, starts):
            kinds = useful_kinds(search.spec)
            # No kind but the last holds less than all the weights.
            kinds = kinds[-1:] if search.weight_bytes > search.budget_bytes else kinds
            if not any(search.fits(start | on_devices(kind, devices)) for kind in kinds):
                left_open.append(start | on_devices("fsdp", devices))
        return [*starts, *(start for start in left_open if search.fits(start) is False)]

    @classmethod
    def ways_to_grow(cls, search: Search) -> Iterator[Way]:
        def sharded(way: Way, start: Changes, is_final: bool) -> Tried | None:
            devices = min(search.devices, start["batch_size"])
            return way(start | on_devices("fsdp", devices), is_final)

        for way in (*Plain.ways_to_grow(search), *Checkpoint.ways_to_grow(search)):
            yield from [partial(sharded, way)] * (search.devices > 1)

    @classmethod
    def smallest_on(cls, search: Search, devices: int) -> Changes | None:
        if _usable(search, devices) < devices:
            return None
        return on_devices("fsdp", devices) | BLOCKS


def useful_kinds(spec: Fields) -> list[Kind]:
    """`zero1` shards only the optimizer's state, so without any it saves nothing."""
    return [kind for kind in _KINDS if kind != "zero1" or spec.optimizer.states]


def on_devices(kind: Kind, devices: int) -> Changes:
    return {"data_parallel": {"kind": kind, "devices": devices}}


def _usable(search: Search, devices: int) -> int:
    """Each takes a sample at least."""
    return min(devices, search.spec.batch_size or devices) if search.spec.backward else 0


def _short_form(given: object) -> object:
    if given is None or isinstance(given, Mapping | DataParallel):
        return given
    if isinstance(given, bool):
        return {} if given else None
    return {"devices" if isinstance(given, int) else "kind": given}


OptionalDataParallel = Annotated[
    DataParallel | None,
    BeforeValidator(_short_form, json_schema_input_type=DataParallel | Kind | int | None),
]
