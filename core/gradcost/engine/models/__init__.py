"""Build the workload that a spec describes."""

from collections.abc import Callable
from typing import Any

from gradcost.engine.models import factory, hf, layers, vision, zoo
from gradcost.engine.models.extras import LIBRARIES, import_extra
from gradcost.engine.models.workload import Workload
from gradcost.spec import Spec, ZooModel
from gradcost.wire import Request

__all__ = ["Workload", "build_workload", "import_libraries"]

# Each takes the request's model, then the request.
_BUILDERS: dict[str, Callable[[Any, Request], Workload]] = {
    "layers": layers.build,
    "zoo": zoo.build,
    "hf": hf.build,
    "timm": vision.build_timm,
    "torchvision": vision.build_torchvision,
    "python": factory.build,
}


def import_libraries(spec: Spec) -> None:
    """Import what the model needs before measuring starts, whether or not it was preloaded."""
    is_gpt2 = isinstance(spec.model, ZooModel) and spec.model.name == "gpt2"
    # A library's kind and its extra have one name.
    extra = "hf" if is_gpt2 else spec.model.kind
    if extra in LIBRARIES:
        import_extra(extra)


def build_workload(request: Request) -> Workload:
    model = request.spec.model
    return _BUILDERS[model.kind](model, request)
