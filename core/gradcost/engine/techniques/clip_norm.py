"""`clip_norm`: clip by the norm of all gradients, once they are whole and unscaled."""

from gradcost.engine.measure.recorder import scope
from gradcost.engine.training.job import Part
from gradcost.engine.training.step import Step
from gradcost.errors import SpecError
from gradcost.spec.techniques.clip_norm import ClipNorm


class ClipNormPart(Part[ClipNorm]):
    def prepare(self, step: Step) -> None:
        step.reads_gradients = True

    def before_update(self, step: Step) -> None:
        parameters = [p for p in step.workload.modules().parameters() if p.grad is not None]
        if any(p.grad is not None and p.grad.is_sparse for p in parameters):
            raise SpecError(
                "clip_norm: torch cannot clip sparse gradients. Remove it, or make the model's "
                "embeddings dense."
            )
        with scope("clip", phase="optimizer"):
            if step.scaler is not None and step.optimizer is not None:
                step.scaler.unscale_(step.optimizer)
            step.ranks.clip(parameters, self.section.max_norm)
