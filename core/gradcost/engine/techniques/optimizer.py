"""`optimizer`: update the parameters with one of torch's."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gradcost.engine.ops import estimating
from gradcost.engine.training.job import Part
from gradcost.engine.training.step import Step
from gradcost.errors import SpecError
from gradcost.spec import Optimizer


class OptimizerPart(Part[Optimizer]):
    def prepare(self, step: Step) -> None:
        trained = [p for p in step.workload.modules().parameters() if p.requires_grad]
        if not (trained or step.ranks.has_others):
            raise SpecError(
                f"optimizer: is {self.section.kind}, but no parameter is trained. Use none."
            )
        step.reads_gradients = True
        # Those of other processes are on the meta device.
        if own := [parameter for parameter in trained if not parameter.is_meta]:
            step.optimizer = make_optimizer(self.section, own, step.device)


def make_optimizer(
    section: Optimizer, parameters: Iterable[Tensor], device: torch.device
) -> torch.optim.Optimizer:
    keywords = section.keywords(section.implementation_on(estimating.kind_of(device)))
    made: torch.optim.Optimizer = getattr(torch.optim, section.class_name)(parameters, **keywords)
    return made
