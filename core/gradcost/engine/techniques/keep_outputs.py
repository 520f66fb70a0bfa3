"""`keep_outputs`: hold each output until the next forward pass has ended."""

from dataclasses import replace

from gradcost.engine.models.workload import tensors_in
from gradcost.engine.training.job import Part
from gradcost.engine.training.step import Step
from gradcost.spec.techniques.keep_outputs import KeepOutputs


class KeepOutputsPart(Part[KeepOutputs]):
    def prepare(self, step: Step) -> None:
        self._detaches = any(plugin.retains_graph for plugin in step.plugins)
        step.workload = replace(step.workload, observers=(*step.workload.observers, self._keep))

    def _keep(self, output: object) -> None:
        self._output = [t.detach() for t in tensors_in(output)] if self._detaches else output
