"""Where every byte and millisecond of a PyTorch training step goes.

Names load on first use, so that importing gradcost does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradcost.client import Client
    from gradcost.delta import Delta, compare
    from gradcost.engine.curvature import Block, Blocks, NewtonCG, QuantityResults, hbp, quantities
    from gradcost.engine.measure.recorder import Recording, memory_report, record, scope
    from gradcost.engine.slicing.microbatches import Microbatch, microbatches
    from gradcost.engine.techniques.checkpoint import CheckpointPlan, plan_checkpoints
    from gradcost.engine.techniques.pipeline import Pipeline, Stage, split
    from gradcost.errors import (
        BudgetError,
        CheckpointError,
        CurvatureError,
        GradcostError,
        JobFailedError,
        PipelineError,
        RecordingError,
        ServiceError,
        SlicingWarning,
        SpecError,
    )
    from gradcost.profile import Profile
    from gradcost.spec import Spec
    from gradcost.spec.reader import read_spec

__version__ = "0.1.0"

__all__ = [
    "Block",
    "Blocks",
    "BudgetError",
    "CheckpointError",
    "CheckpointPlan",
    "Client",
    "CurvatureError",
    "Delta",
    "GradcostError",
    "JobFailedError",
    "Microbatch",
    "NewtonCG",
    "Pipeline",
    "PipelineError",
    "Profile",
    "QuantityResults",
    "Recording",
    "RecordingError",
    "ServiceError",
    "SlicingWarning",
    "Spec",
    "SpecError",
    "Stage",
    "compare",
    "hbp",
    "memory_report",
    "microbatches",
    "plan_checkpoints",
    "quantities",
    "read_spec",
    "record",
    "scope",
    "split",
]

_HOMES = {
    "Block": "engine.curvature",
    "Blocks": "engine.curvature",
    "BudgetError": "errors",
    "CheckpointError": "errors",
    "CheckpointPlan": "engine.techniques.checkpoint",
    "Client": "client",
    "CurvatureError": "errors",
    "Delta": "delta",
    "GradcostError": "errors",
    "JobFailedError": "errors",
    "Microbatch": "engine.slicing.microbatches",
    "NewtonCG": "engine.curvature",
    "Pipeline": "engine.techniques.pipeline",
    "PipelineError": "errors",
    "Profile": "profile",
    "QuantityResults": "engine.curvature",
    "Recording": "engine.measure.recorder",
    "RecordingError": "errors",
    "ServiceError": "errors",
    "SlicingWarning": "errors",
    "Spec": "spec",
    "SpecError": "errors",
    "Stage": "engine.techniques.pipeline",
    "compare": "delta",
    "hbp": "engine.curvature",
    "memory_report": "engine.measure.recorder",
    "microbatches": "engine.slicing.microbatches",
    "plan_checkpoints": "engine.techniques.checkpoint",
    "quantities": "engine.curvature",
    "read_spec": "spec.reader",
    "record": "engine.measure.recorder",
    "scope": "engine.measure.recorder",
    "split": "engine.techniques.pipeline",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradcost' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"gradcost.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
