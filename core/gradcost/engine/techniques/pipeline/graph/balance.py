"""Choose the cuts: by cost, or at the modules that the user names."""

from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from gradcost.engine.ops import estimating
from gradcost.engine.techniques.pipeline.graph.program import Program
from gradcost.engine.techniques.pipeline.graph.survey import OpCost
from gradcost.errors import PipelineError, SpecError
from gradcost.spec.names import advice

_MOST_CANDIDATES = 1000
# The largest load may be this much over the least possible, for cuts that send less.
_SLACK = 1.02
# Only to weigh a cut's bytes against time: loopback between processes, and PCIe.
_BYTES_PER_SECOND = {"cpu": 2e9, "cuda": 2e10}


def cuts_by_time(
    program: Program, costs: Sequence[OpCost], parts: int, device: torch.device, forwards: int = 1
) -> list[int]:
    """`forwards` is two where the parts are recomputed."""
    loads = [forwards * cost.forward_seconds + cost.backward_seconds for cost in costs]
    speed = _BYTES_PER_SECOND[device.type]
    tolls = {at: size / speed for at, size in program.cut_points.items()}
    return _balanced(program, [loads] * parts, tolls)


def cuts_by_size(
    program: Program, costs: Sequence[OpCost], in_flight: Sequence[int], weight_copies: int = 2
) -> list[int]:
    """Each part holds the activations of `in_flight` micro-batches at once."""
    loads = [
        [c.trained_bytes * weight_copies + c.frozen_bytes + c.saved_bytes * count for c in costs]
        for count in in_flight
    ]
    return _balanced(program, loads, program.cut_points)


@estimating.suspended()
def _balanced(
    program: Program, loads: Sequence[Sequence[float]], tolls: Mapping[int, float]
) -> list[int]:
    """Find the least possible largest load, and then the most even cuts that keep near it."""
    check_room(program, len(loads))
    points = [0, *_candidates(program), len(program.ops)]
    toll = torch.tensor([tolls.get(at, 0) for at in points], dtype=torch.float64, device="cpu")
    # Item [i, j] of a table is the part's load if it runs from point i to point j.
    tables = [_table(load, points, toll) for load in loads]
    least = tables[0][0]
    for table in tables[1:]:
        least = torch.maximum(least[:, None], table).amin(0)
    most = max(float(least[-1]), 1e-30) * _SLACK
    nuisance = toll / most + toll.new_tensor([0.002 * _depth(program, at) for at in points])
    scores = [torch.where(t <= most, (t / most) ** 2 + nuisance, torch.inf) for t in tables]
    best, origins = scores[0][0], []
    for score in scores[1:]:
        best, origin = (best[:, None] + score).min(0)
        origins.append(origin)
    chosen = [len(points) - 1]
    for origin in reversed(origins):
        chosen.append(int(origin[chosen[-1]]))
    return [points[index] for index in reversed(chosen[1:])]


def _table(load: Sequence[float], points: list[int], toll: Tensor) -> Tensor:
    before = toll.new_tensor(list(accumulate(load, initial=0)))[points]
    table = (before + toll)[None, :] - (before - toll)[:, None]
    return table.masked_fill(torch.ones_like(table, dtype=torch.bool).tril(), torch.inf)


def _candidates(program: Program) -> list[int]:
    points = sorted(program.cut_points)
    width = -(-len(points) // _MOST_CANDIDATES) or 1
    runs = (points[start : start + width] for start in range(0, len(points), width))
    return [min(run, key=lambda at: (program.cut_points[at], _depth(program, at))) for run in runs]


def _depth(program: Program, at: int) -> int:
    """How many modules a cut there goes through."""
    if not 0 < at < len(program.ops):
        return 0
    pairs = zip(program.ops[at - 1].visits, program.ops[at].visits, strict=False)
    return sum(before == after for before, after in pairs)


def check_room(program: Program, parts: int) -> None:
    most = len(program.cut_points) + 1
    if parts > most:
        why = ""
        if program.export_error:
            why = f" It is cut only between its children, because {program.export_error}."
        raise SpecError(
            f"stages: the model would be cut into {parts} parts, but it has {most - 1} cut "
            f"points, which give {most} at most. Use fewer stages.{why}"
        )


def cuts_by_name(program: Program, model: nn.Module, names: Sequence[str]) -> list[int]:
    known = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
    cuts = []
    for index, name in enumerate(names):
        if name not in known:
            raise SpecError(
                f"balance[{index}]: the model has no module {name!r}. {advice(name, known)}"
            )
        at = _first_op(program, name)
        if at not in program.cut_points:
            raise SpecError(f"balance[{index}]: {_why_not(program, name, at)} Name another module.")
        cuts.append(at)
    for (first, one), (second, other) in pairwise(sorted(zip(cuts, names, strict=True))):
        if first == second:
            raise SpecError(f"balance: {one} and {other} start at the same op. Remove one.")
    return sorted(cuts)


def _first_op(program: Program, name: str) -> int | None:
    for position, op in enumerate(program.ops):
        if any(f"{visit.path}.".startswith(f"{name}.") for visit in op.visits):
            return position
    return None


def _why_not(program: Program, name: str, at: int | None) -> str:
    if at is None and program.export_error:
        return f"{name} lies inside a child, which cannot be cut because {program.export_error}."
    if at is None:
        return f"{name} runs no op."
    if at == 0:
        return f"{name} runs first, so a cut before it would leave a stage empty."
    return (
        f"a cut before {name} would part the users of a buffer or of memory that is changed in "
        "place, or would be crossed by a value whose shape depends on data."
    )


def carried_over(cuts: Sequence[int], old: Program, new: Program) -> list[int]:
    """The same cuts in the program of another shape or mode, whose ops may differ a little."""
    ours, theirs = ([(op.module, op.source, str(op.target)) for op in p.ops] for p in (old, new))
    blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    carried: list[int] = []
    for cut in cuts:
        block = next(block for block in blocks if block.a + block.size > cut)
        wanted = block.b + max(0, cut - block.a)
        free = [at for at in new.cut_points if at > max(carried, default=0)]
        if not free:
            raise PipelineError(
                "With this input or mode the model has too few cut points. Split it again with it."
            )
        carried.append(min(free, key=lambda at: abs(at - wanted)))
    return carried
