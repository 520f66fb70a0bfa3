"""The built-in models. Each is an ordinary python factory."""

from collections.abc import Callable
from typing import Any

from gradcost.engine.models.seeding import seed_everything
from gradcost.engine.models.workload import Workload
from gradcost.engine.models.zoo import gpt, resnet, small, unet
from gradcost.spec import ZooModel
from gradcost.wire import Request

FACTORIES: dict[str, Callable[..., dict[str, Any]]] = {
    "chain": small.chain,
    "cifar_3c3d": small.cifar_3c3d,
    "deep_mlp": small.deep_mlp,
    "gpt": gpt.gpt,
    "gpt2": gpt.gpt2,
    "resnet56": resnet.resnet56,
    "resnet101": resnet.resnet101,
    "sigmoid_mlp": small.sigmoid_mlp,
    "unet": unet.unet,
}


def build(section: ZooModel, request: Request) -> Workload:
    batch = {} if section.name == "chain" else {"batch_size": request.spec.batch_size}
    seed_everything(request.spec.seed)
    return Workload.from_factory(FACTORIES[section.name](**batch, **section.args))
