"""Where every byte and millisecond of a PyTorch training step goes.

Names other than the errors load on first use, so that importing gradcost does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gradcost.errors import (
    BudgetError,
    BudgetWarning,
    CheckpointError,
    ChunkedLossError,
    ChunkedLossWarning,
    CurvatureError,
    GradcostError,
    JobFailedError,
    MissingExtraError,
    PipelineError,
    RecordingError,
    ServiceError,
    SlicingWarning,
    SpecError,
    UnsupportedTorchError,
)

if TYPE_CHECKING:
    from gradcost.client import Client
    from gradcost.delta import Delta, compare
    from gradcost.engine.compiling import compile_model
    from gradcost.engine.curvature import Block, Blocks, NewtonCG, QuantityResults, hbp, quantities
    from gradcost.engine.measure.recorder import Recording, memory_report, record, scope
    from gradcost.engine.measure.watch import Watch, step, watch
    from gradcost.engine.slicing.microbatches import Microbatch, microbatches
    from gradcost.engine.techniques.checkpoint import (
        AutoCheckpoint,
        CheckpointPlan,
        auto_checkpoint,
        plan_checkpoints,
    )
    from gradcost.engine.techniques.chunked_loss import ChunkedLoss, chunked_loss
    from gradcost.engine.techniques.data_parallel import shard
    from gradcost.engine.techniques.pipeline import Pipeline, Stage, split
    from gradcost.engine.techniques.quantize import quantize
    from gradcost.profile import Profile
    from gradcost.spec import Spec
    from gradcost.spec.reader import read_spec

__version__ = "0.1.0"

__all__ = [
    "AutoCheckpoint",
    "Block",
    "Blocks",
    "BudgetError",
    "BudgetWarning",
    "CheckpointError",
    "CheckpointPlan",
    "ChunkedLoss",
    "ChunkedLossError",
    "ChunkedLossWarning",
    "Client",
    "CurvatureError",
    "Delta",
    "GradcostError",
    "JobFailedError",
    "Microbatch",
    "MissingExtraError",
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
    "UnsupportedTorchError",
    "Watch",
    "auto_checkpoint",
    "chunked_loss",
    "compare",
    "compile_model",
    "hbp",
    "memory_report",
    "microbatches",
    "plan_checkpoints",
    "quantities",
    "quantize",
    "read_spec",
    "record",
    "scope",
    "shard",
    "split",
    "step",
    "watch",
]

_MODULES = {
    "client": ["Client"],
    "delta": ["Delta", "compare"],
    "engine.compiling": ["compile_model"],
    "engine.curvature": ["Block", "Blocks", "NewtonCG", "QuantityResults", "hbp", "quantities"],
    "engine.measure.recorder": ["Recording", "memory_report", "record", "scope"],
    "engine.measure.watch": ["Watch", "step", "watch"],
    "engine.slicing.microbatches": ["Microbatch", "microbatches"],
    "engine.techniques.checkpoint": [
        "AutoCheckpoint",
        "CheckpointPlan",
        "auto_checkpoint",
        "plan_checkpoints",
    ],
    "engine.techniques.chunked_loss": ["ChunkedLoss", "chunked_loss"],
    "engine.techniques.data_parallel": ["shard"],
    "engine.techniques.pipeline": ["Pipeline", "Stage", "split"],
    "engine.techniques.quantize": ["quantize"],
    "profile": ["Profile"],
    "spec": ["Spec"],
    "spec.reader": ["read_spec"],
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            value = globals()[name] = getattr(import_module(f"gradcost.{module}"), name)
            return value
    raise AttributeError(f"module 'gradcost' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
