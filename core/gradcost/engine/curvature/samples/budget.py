"""Choose how many samples to take at once, so that a call stays within a budget.

A profiler may be running around the call, and torch allows only one. So one sample is tried under
a dispatch mode that follows its tensors, and what no dispatcher sees gets a generous allowance.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcost.engine.curvature.forward import device_of, plain_arithmetic, same_forward
from gradcost.engine.curvature.graph.network import Edge
from gradcost.engine.curvature.graph.private import shape_of
from gradcost.engine.curvature.recursion.hessians import TILE
from gradcost.engine.curvature.samples.factors import recursion_for_kfra
from gradcost.engine.curvature.samples.gather import result_bytes
from gradcost.engine.curvature.samples.independence import failures_explained
from gradcost.engine.curvature.samples.piece import Piece
from gradcost.engine.curvature.samples.slicing import picked, samples_in
from gradcost.engine.curvature.samples.sums import Place
from gradcost.engine.curvature.samples.table import TABLE
from gradcost.engine.curvature.samples.terms import inputs_of, is_weight
from gradcost.engine.measure.recorder.devices import allocated_bytes
from gradcost.engine.models.workload import Workload
from gradcost.engine.ops.eager_mode import EagerMode
from gradcost.engine.ops.private import tree_leaves
from gradcost.errors import BudgetError
from gradcost.spec.techniques.budget import budget_bytes
from gradcost.spec.techniques.curvature import Quantities, Quantity
from gradcost.units import format_bytes, format_least_bytes

# Entries of per-sample gradients at a time: what a CPU's cache holds, and what keeps a GPU busy.
_TILE_ENTRIES = {"cpu": 2**18, "cuda": 2**24}
# Tiles and their temporaries take up to so many tiles' room.
_TILES = 6


class Slicing(NamedTuple):
    size: int
    tile: int


class Needs(NamedTuple):
    fixed_bytes: int
    sample_bytes: int
    plain_peak_bytes: int

    def peak_bytes(self, samples: int, tile: int) -> int:
        return self.fixed_bytes + samples * self.sample_bytes + _TILES * tile * 8

    def largest_slicing(self, budget: int, whole: Slicing) -> Slicing:
        """Its size is below 1 if no sample fits. At most an eighth of the budget goes to tiles."""
        tile = max(1, min(whole.tile, budget // (8 * _TILES * 8)))
        size = (budget - self.peak_bytes(0, tile)) // self.sample_bytes
        return Slicing(min(size, whole.size), tile)


def unsliced(workload: Workload) -> Slicing:
    tile = _TILE_ENTRIES.get(device_of(workload.model).type, _TILE_ENTRIES["cpu"])
    return Slicing(samples_in(workload), tile)


def slicing_for(workload: Workload, request: Quantities) -> Slicing:
    whole = unsliced(workload)
    if request.step_budget is None:
        return whole
    needs = needs_of(workload, request.names)
    budget = budget_bytes(request.step_budget, needs.plain_peak_bytes)
    slicing, least = needs.largest_slicing(budget, whole), least_size(whole, request)
    if slicing.size < least:
        lowest = needs.peak_bytes(least, 0) * 8 // 7 + 512
        how = "kfra takes the batch in one piece, which" if least > 1 else "One sample at a time"
        raise BudgetError(
            f"step_budget is {format_bytes(budget)}. {how} may need {format_least_bytes(lowest)} "
            f"({lowest:,} bytes), with the results. Use that much, or ask for less.",
            lowest,
        )
    return slicing


def least_size(whole: Slicing, request: Quantities) -> int:
    return whole.size if "kfra" in request.names else 1


def needs_of(workload: Workload, names: list[Quantity]) -> Needs:
    samples = samples_in(workload)
    with failures_explained(), same_forward(workload.model), _LiveBytes() as seen:
        piece = Piece(picked(workload, range(1)), 1, names, tile=1)
        with plain_arithmetic(piece.network.device):
            piece.sweep.run(piece.evaluation.output_gradients(), {}, Place(0))
    parameters = piece.network.parameters
    width = max(4, *(parameter.element_size() for parameter in parameters.values()))
    model_bytes = width * sum(parameter.numel() for parameter in parameters.values())
    output_bytes = width * sum(shape_of(edge).numel() for edge in piece.network.outputs)
    # A kernel's workspace, a rule's temporaries and the slopes that wait for a tied weight.
    sample_bytes = seen.peak_bytes + 2 * seen.largest_op_bytes
    # A Linear layer's squared slopes wait for the end of the slice, for each quantity.
    sample_bytes += len(names) * width * _linear_outputs(piece)
    fixed_bytes = sum(result_bytes(piece, names, samples).values())
    fixed_bytes += 4 * width * _largest_rows(piece)
    fixed_bytes += model_bytes * (("variance" in names) + (names == ["grad"]))
    fixed_bytes += width * sum(parameters[name].numel() for name in piece.routes.general)
    fixed_bytes += sum(buffer.nbytes for buffer in workload.model.buffers())
    sample_bytes += 3 * width * _linear_outputs(piece) * bool(piece.perceptron)
    if any(TABLE[name].feed != "gradient" for name in names):
        sample_bytes += 6 * output_bytes
    if piece.own:
        sample_bytes += seen.peak_bytes * (3 if piece.own.is_by_entries else 2)
        fixed_bytes += 2 * model_bytes
    # A kernel may lay a filter out anew, also one that is frozen.
    filters = (p.nbytes for p in workload.model.parameters() if p.dim() > 2)
    fixed_bytes += 2 * max(filters, default=0)
    if "kfra" in names:
        matrices_bytes = recursion_for_kfra(piece.evaluation).needed_bytes
        # A convolution unfolds the rows that it is given, a tile of them at a time.
        fixed_bytes += 2 * matrices_bytes + min(16 * matrices_bytes, 3 * width * TILE)
    return Needs(fixed_bytes, sample_bytes, model_bytes + samples * seen.peak_bytes)


def _linear_outputs(piece: Piece) -> int:
    nodes = {
        tap.node for taps in piece.routes.taps.values() for tap in taps if tap.rule == "linear"
    }
    return sum(shape_of(Edge(node, 0))[1] for node in nodes)


def _largest_rows(piece: Piece) -> int:
    """A tile holds at least one sample's gradient of a parameter, or its patches."""
    largest = 0
    for name, parameter in piece.network.parameters.items():
        tap, entries = piece.routes.only_tap(name), parameter.numel()
        if tap and is_weight(tap.node, tap.place):
            inputs, output = inputs_of(tap.node), shape_of(Edge(tap.node, 0))
            if tap.rule == "convolution":
                kernel = parameter.shape[2:].numel()
                entries = max(
                    entries, kernel * max(inputs.shape[1] * output[2:].numel(), inputs.numel())
                )
            elif len(inputs) == 1 and tap.keeps_shape:
                entries = max(parameter.shape)
        largest = max(largest, entries)
    return largest


class _LiveBytes(EagerMode):
    """Counts the storages that ops make, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = self.largest_op_bytes = 0
        self._live: dict[int, tuple[int, object]] = {}
        self._live_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        read, made = _storages((args, kwargs)), _storages(result)
        for key in made.keys() - read.keys() - self._live.keys():
            size = allocated_bytes(made[key].nbytes(), made[key].device)
            self._live[key] = size, weakref.ref(made[key], lambda _, key=key: self._free(key))  # type: ignore[misc]
            self._live_bytes += size
        touched = sum(self._live[key][0] for key in read | made if key in self._live)
        self.largest_op_bytes = max(self.largest_op_bytes, touched)
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
        return result

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)  # type: ignore[no-untyped-call]
        self._live.clear()

    def _free(self, key: int) -> None:
        self._live_bytes -= self._live.pop(key, (0, None))[0]


def _storages(nest: object) -> dict[int, torch.UntypedStorage]:
    tensors = (t for t in tree_leaves(nest) if isinstance(t, Tensor) and t.layout is torch.strided)
    return {id(storage): storage for storage in map(Tensor.untyped_storage, tensors)}
