"""Say what a stage holds, in the model's own names."""

from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from gradcost.engine.techniques.pipeline.cutting import Cutting


@dataclass(frozen=True, kw_only=True)
class Outline:
    # The outermost modules that lie wholly in the stage, in order of running.
    modules: list[str]
    parameter_bytes: int


def outline(cutting: Cutting, stage: int, stages: int) -> Outline:
    parts = cutting.first[stage::stages]
    ops = cutting.programs.first.ops
    # A module that is called twice can lie in two stages.
    homes: dict[int, set[int]] = defaultdict(set)
    for part in cutting.first:
        for op in ops[part.start : part.stop]:
            for visit in op.visits:
                homes[visit.number].add(part.index)
    modules = [
        next((v.path for v in op.visits if v.path and len(homes[v.number]) == 1), None)
        for part in parts
        for op in ops[part.start : part.stop]
    ]
    held = cutting.state.read(cutting.held_by(stage, stages)).values()
    return Outline(
        modules=list(dict.fromkeys(filter(None, modules))),
        parameter_bytes=sum(
            t.numel() * t.element_size() for t in held if isinstance(t, nn.Parameter)
        ),
    )
