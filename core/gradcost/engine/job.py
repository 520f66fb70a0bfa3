"""What a strategy is given in a job, and what it hands back."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

from gradcost.engine.measure.recorder.devices import Device
from gradcost.engine.models import Workload, build_workload
from gradcost.engine.training.additivity import Totals
from gradcost.engine.training.loop import Measurement, Progress, measure
from gradcost.engine.training.step import Step
from gradcost.engine.verify.compare import save
from gradcost.errors import GradcostError
from gradcost.profile import Check
from gradcost.spec import Spec
from gradcost.wire import Request

if TYPE_CHECKING:
    from gradcost.engine.ranks.group import RankGroup


@dataclass(frozen=True)
class Bench:
    request: Request
    device: Device
    progress: Progress
    # A pipeline's processes, if they were started before any op ran.
    ranks: "RankGroup | None" = None

    def measure(self, make_step: Callable[[Workload, Spec, torch.device], Step]) -> Measurement:
        """Build the model afresh, from its seed, and measure its step."""
        request, file = self.request, self.request.tensors_file

        def build() -> Step:
            return make_step(build_workload(request), request.spec, self.device.torch)

        saving = partial(save_results, file) if file else None
        return measure(build, self.device, request.spec.steps, self.progress, saving)

    def plain_cost(self) -> tuple[float, int]:
        """The plain step's seconds and step peak, for a strategy to state its own against."""
        gc.collect()
        request = self.request.model_copy(update={"tensors_file": None})
        plain = Bench(request, self.device, lambda text: self.progress(f"plain step: {text}"))
        measured = plain.measure(Step)
        return measured.time.step_seconds, measured.memory.step_peak_bytes


@dataclass(frozen=True, kw_only=True)
class Verdict:
    check: Check
    # The profile's field of that name.
    strategy: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    # It fails the job, which keeps its profile.
    error: GradcostError | None = None

    def with_totals(self, totals: Totals | None) -> Self:
        if totals is None:
            return self
        check = self.check.model_copy(update={"adds_up": totals.adds_up})
        return replace(self, check=check, notes=self.notes + totals.notes)


def save_results(file: Path, step: Step) -> None:
    save(step.results(), file)
