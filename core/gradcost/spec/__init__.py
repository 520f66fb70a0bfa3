"""What a job asks for. Reading a file is in `gradcost.spec.reader`, which needs PyYAML."""

from gradcost.spec.models import (
    HfModel,
    LayersModel,
    PythonModel,
    ScriptModel,
    TimmModel,
    TorchvisionModel,
    ZooModel,
)
from gradcost.spec.root import Spec, parse_spec
from gradcost.spec.techniques.checkpoint import Plain
from gradcost.spec.techniques.optimizer import Optimizer

__all__ = [
    "HfModel",
    "LayersModel",
    "Optimizer",
    "Plain",
    "PythonModel",
    "ScriptModel",
    "Spec",
    "TimmModel",
    "TorchvisionModel",
    "ZooModel",
    "parse_spec",
]
