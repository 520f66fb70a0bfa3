"""`optimizer`: update the parameters after backward, or each as soon as its gradient is whole."""

import gc
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from gradcost.engine.measure.recorder import scope
from gradcost.engine.models.workload import initialise_lazy_layers
from gradcost.engine.ops import estimating
from gradcost.engine.out_of_memory import room_to_check, unless_out_of_memory
from gradcost.engine.training.job import Job, Measure, Outcome, Part
from gradcost.engine.training.step import Proceed, Step
from gradcost.engine.verify.compare import (
    GRADIENT,
    NO_ROOM_TO_CHECK,
    Results,
    differences,
    plain,
    tolerance_of,
    worst_of,
)
from gradcost.engine.verify.state import undisturbed
from gradcost.errors import CheckpointError, SpecError
from gradcost.profile import Check
from gradcost.spec import Optimizer, Plain

_AGREE = "The optimizer gets the gradients in backward that plain autograd has after it."
_READ_AGAIN = (
    "optimizer.in_backward: is true, but backward seems to read a weight after its update, as it "
    "does where the model also uses that weight detached. Remove it."
)
# In the words of autograd, and of a checkpoint plan.
_SIGNS_OF_A_WRITE = ("modified by an inplace operation", "changed in place")
_TWICE = (
    "optimizer.in_backward: is true, but a parameter gets two gradients in one backward pass, as a "
    "shared one does under a reentrant checkpoint. Remove it, or pass use_reentrant=False."
)


class Several(torch.optim.Optimizer):
    """Optimizers of different parameters, as one for the loss scaler and the ledger."""

    def __init__(self, members: list[torch.optim.Optimizer]) -> None:
        groups = [group for member in members for group in member.param_groups]
        super().__init__([{"params": group["params"]} for group in groups], {})
        self.members, self.state = members, defaultdict(dict)
        for member in members:
            member.state = self.state

    def step(self, closure: Any = None) -> Any:
        for member in self.members:
            member.step()


class OptimizerPart(Part[Optimizer]):
    def prepare(self, step: Step) -> None:
        weights = step.workload.modules().parameters()
        trained: list[Tensor] = [weight for weight in weights if weight.requires_grad]
        if not (trained or step.ranks.has_others):
            raise SpecError(
                f"optimizer: is {self.section.kind}, but no parameter is trained. Unfreeze a "
                "parameter, or set optimizer to none."
            )
        step.reads_gradients = True
        tables = tables_of(step.workload.model) if self.section.kind == "muon" else ()
        make = partial(make_optimizer, self.section, device=step.device, tables=tables)
        self._own = {p: make([p]) for p in trained} if self.section.in_backward else {}
        self._saved: dict[Tensor, Tensor] = {}
        if self._own:
            step.optimizer = _together(self._own.values())
        # Those of other processes are on the meta device.
        elif own := [parameter for parameter in trained if not parameter.is_meta]:
            step.optimizer = step.ranks.optimizer(make, own)

    def gradients(self, step: Step, proceed: Proceed) -> None:
        """The hooks last for one step, so that planning and checks leave the weights alone."""
        waiting = dict(self._own)

        def update(parameter: Tensor) -> None:
            if (optimizer := waiting.pop(parameter, None)) is None:
                raise SpecError(_TWICE)
            if step.is_saving and parameter.grad is not None:
                self._saved[parameter] = parameter.grad
            with scope("optimizer", phase="optimizer"):
                optimizer.step()
                parameter.grad = None
            # Fused and 8-bit kernels write unseen, and backward must not read the new weight.
            torch.autograd.graph.increment_version(parameter)

        with ExitStack() as hooks:
            for parameter in self._own:
                hooks.callback(parameter.register_post_accumulate_grad_hook(update).remove)
            try:
                proceed()
            except (RuntimeError, CheckpointError) as error:
                if len(waiting) < len(self._own) and any(
                    s in str(error) for s in _SIGNS_OF_A_WRITE
                ):
                    raise SpecError(f"{_READ_AGAIN} The error was: {error}") from error
                raise

    def update(self, step: Step, proceed: Proceed) -> None:
        self._saved.clear()
        if not self._own:
            proceed()

    def results(self, step: Step) -> dict[str, Tensor]:
        named = step.workload.model.named_parameters()
        return {f"grad/{name}": self._saved[p] for name, p in named if p in self._saved}

    def run(self, job: Job, proceed: Measure) -> Outcome:
        outcome = proceed(job)
        if estimating.is_on() or not self.section.in_backward:
            return outcome
        job.progress("checking the updates in backward against plain autograd")
        memory = outcome.figures.memory
        plain_bytes = getattr(outcome.summary, "plain_peak_bytes", None) or memory.step_peak_bytes
        needed_bytes = memory.resident_bytes + plain_bytes + 2 * memory.at_peak["parameters"]
        # The measured model has been trained, and two of them may not fit.
        outcome = replace(outcome, step=None)
        gc.collect()
        has_room = needed_bytes < room_to_check(job.device.torch, job.request)
        check = unless_out_of_memory(partial(_checked, job)) if has_room else None
        return outcome.with_check(check or NO_ROOM_TO_CHECK)


def _checked(job: Job) -> Check:
    """A model may read a weight again in backward, after the optimizer has changed it."""
    step = job.changed(strategy=Plain(), compile=False).step()
    with step.around_forward():
        initialise_lazy_layers(step.workload)
    named = [*step.workload.model.named_parameters()]

    def gradients(saved: Mapping[str, Tensor]) -> Results:
        return {f"{GRADIENT} of {k.removeprefix('grad/')}": plain(t) for k, t in saved.items()}

    def without_updates() -> Results:
        with undisturbed(step.workload.modules(), step.device):
            step.loss(step.slices[0]).backward()
        found = gradients({name: p.grad for name, p in named if p.grad is not None})
        step.workload.clear_gradients()
        return found

    expected, actual = without_updates(), Results()
    tolerance = tolerance_of(parameter.dtype for _, parameter in named)
    noise, noisiest = worst_of(differences(expected, without_updates()), floor=1)
    if noise > tolerance:
        note = f"Two plain steps differ, in {noisiest.name}, so there is nothing to compare with."
        return Check(passed=None, max_error=None, note=note)
    step(lambda saved: actual.update(gradients(saved)))
    share, found = worst_of(differences(expected, actual), floor=1)
    # A GPU's kernels may add in another order each time, also when two runs happen to agree.
    if share <= (tolerance if noise or step.device.type == "cuda" else 0):
        return Check(passed=True, max_error=found.finite_error, note=_AGREE)
    note = f"The step that updates in backward differs from the plain step in {found.words}."
    return Check(passed=False, max_error=found.finite_error, note=note)


def tables_of(model: nn.Module) -> set[Tensor]:
    """Embeddings and a language model's head, which are matrices that Muon is not meant for."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    kinds = (nn.Embedding, nn.EmbeddingBag)
    tables: list[Any] = [m for m in model.modules() if isinstance(m, kinds) or m is head]
    return {table.weight for table in tables}


def make_optimizer(
    section: Optimizer,
    parameters: Iterable[Tensor],
    device: torch.device,
    tables: Collection[Tensor] = (),
) -> torch.optim.Optimizer:
    matrices, rest = list[Tensor](), list[Tensor]()
    for p in parameters:
        is_muons = section.kind == "muon" and p.dim() == 2 and p not in tables
        (matrices if is_muons else rest).append(p)
    keywords = section.keywords(section.implementation_on(estimating.kind_of(device)))
    made = [resolve_name(section.path)(rest, **keywords)] if rest else []
    made += [torch.optim.Muon(matrices, lr=section.lr)] if matrices else []
    return _together(made)


def _together(optimizers: Iterable[torch.optim.Optimizer]) -> torch.optim.Optimizer:
    members = list(optimizers)
    if len(members) == 1:
        return members[0]
    return Several(members)
