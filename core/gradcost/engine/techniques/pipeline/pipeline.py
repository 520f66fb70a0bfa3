"""`gradcost.Pipeline`: train the stages of a split, one process for each device."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, distributed, nn

from gradcost.engine.models import Workload
from gradcost.engine.slicing.batch import Batch
from gradcost.engine.slicing.reading import Tapes
from gradcost.engine.techniques.pipeline.cutting import Cutting, as_called
from gradcost.engine.techniques.pipeline.graph.attributes import digest_of
from gradcost.engine.techniques.pipeline.nests import take_apart
from gradcost.engine.techniques.pipeline.runtime.backend import GPU, is_nccl, take_device
from gradcost.engine.techniques.pipeline.runtime.clipping import clip_over_stages
from gradcost.engine.techniques.pipeline.runtime.losses import Losses
from gradcost.engine.techniques.pipeline.runtime.runner import Runner
from gradcost.engine.techniques.pipeline.stages import Stage
from gradcost.engine.techniques.pipeline.weights import on_device, weights_of
from gradcost.errors import PipelineError, SlicingWarning, SpecError
from gradcost.spec.names import RefusalError
from gradcost.spec.root import parse_section
from gradcost.spec.techniques.pipeline import Flow


class Pipeline:
    """Every rank of the process group makes one, from the same stages, and calls it alike.

        stages = gradcost.split(model, x[:4], stages=world_size)
        pipeline = gradcost.Pipeline(stages, loss_fn, microbatches=8)
        optimizer = torch.optim.AdamW(pipeline.parameters())
        loss = pipeline.step(x, y)              # on the last rank; None on the others

    This rank's parameters move to `device`. The model's others move to the meta device, which
    frees them. The interleaved schedule takes two stages for each rank.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        *,
        microbatches: int = 4,
        schedule: str = "1f1b",
        checkpoint: str = "never",
        deferred_batch_norm: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        fields = {"microbatches": microbatches, "schedule": schedule, "checkpoint": checkpoint}
        self._flow = parse_section(Flow, fields | {"deferred_batch_norm": deferred_batch_norm})
        cutting = _checked(stages, self._flow)
        self.device = take_device(torch.device(device or (GPU if is_nccl(GPU) else "cpu")))
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
        self.stages = list(stages[rank::ranks])
        self.is_last = self.stages[-1] is stages[-1]
        self._workload = Workload(model=cutting.state.model, inputs=None, loss=loss_fn)
        self._cutting = cutting
        example = Batch(Workload(model=cutting.state.model, inputs=stages[0].example))
        self._is_cut = [t.shape[:1] == (example.size,) for t in take_apart(example.whole.inputs)[1]]
        self._tapes: tuple[object, Tapes] = None, {}
        _check_agreement(cutting, self._flow)
        cutting.keep(rank, ranks, self.device)
        self._runner = Runner(cutting, self.device)

    def parameters(self) -> Iterator[nn.Parameter]:
        """This rank's. Each holder of a tied weight gets its whole gradient, and updates it."""
        return nn.ModuleList(self.stages).parameters()

    def state_dict(self) -> dict[str, Any]:
        """This rank's share of the model's, under the same keys."""
        return {key: value for stage in self.stages for key, value in stage.state_dict().items()}

    def step(
        self, inputs: Any, target: Any = None, weights: Sequence[float] | None = None
    ) -> Tensor | None:
        """Add the batch's gradients to `.grad`, and return its loss on the last rank.

        Every rank passes the whole batch, though only the last reads `target`. Under `no_grad`
        only the loss is computed. `weights` multiply the micro-batches' losses, in place of the
        ones that gradcost would find.
        """
        flow, batch, rows = self._sliced(inputs, target if self.is_last else None)
        if weights is not None and len(weights) != len(rows):
            raise SpecError(f"weights: has {len(weights)} numbers for {len(rows)} micro-batches.")
        losses = Losses(pieces := batch.pieces(rows), () if weights is None else weights)

        def weigh() -> None:
            if self.is_last and weights is None:
                found = weights_of(batch, rows, self._cutting.state, self.device, self._known())
                losses.weights = found.values
                for note in found.notes:
                    warnings.warn(
                        f"{note} Or pass `weights` to step.", SlicingWarning, stacklevel=4
                    )

        microbatches = [piece.inputs for piece in pieces]
        self._runner.run(flow, microbatches, losses.finish, losses.collect, meanwhile=weigh)
        return losses.total

    def outputs(self, inputs: Any) -> list[Any] | None:
        """The model's output on each micro-batch, on the last rank. No gradients are taken."""
        outputs: list[Any] = []
        flow, batch, rows = self._sliced(inputs, None)
        microbatches = [piece.inputs for piece in batch.pieces(rows)]
        with torch.no_grad():
            self._runner.run(
                flow, microbatches, lambda _, out: out, lambda _, out: outputs.append(out)
            )
        return outputs if self.is_last else None

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """As torch's function would on the whole model. Returns the norm before clipping."""
        return clip_over_stages(self._cutting, [*self.parameters()], max_norm, self.device)

    def _sliced(self, inputs: Any, target: Any) -> tuple[Flow, Batch, list[range]]:
        inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
        whole = replace(
            self._workload, inputs=as_called(self._workload.model, inputs), target=target
        )
        tensors = take_apart(inputs)[1]
        # A mask may be as long as the batch by chance, but hardly as long as the example too.
        pairs = zip(tensors, self._is_cut, strict=True) if len(tensors) == len(self._is_cut) else ()
        batch = Batch(
            on_device(whole, self.device), shared=[t for t, is_cut in pairs if not is_cut]
        )
        batch.require_no_history(PipelineError)
        flow = _fitted(self._flow, batch.size)
        return flow, batch, batch.split(flow.microbatches, "microbatches")

    def _known(self) -> Tapes | None:
        """An exported model runs the same ops while its setting stays, and so do torch's losses."""
        programs, loss = self._cutting.programs, self._workload.loss
        is_stock = isinstance(loss, nn.Module) and type(loss).__module__ == "torch.nn.modules.loss"
        if programs.first.export_error or not (loss is None or is_stock):
            return None
        modules = [*self._workload.modules()[1:].modules()]
        buffers = [id(buffer) for buffer in self._workload.modules().buffers()]
        setting = self._runner.signatures[0][:2], digest_of(modules), buffers
        if setting != self._tapes[0]:
            self._tapes = setting, {}
        return self._tapes[1]


def _fitted(flow: Flow, samples: int) -> Flow:
    """An epoch's last batch may have fewer samples than there are micro-batches."""
    ranks = distributed.get_world_size()
    for count in range(min(samples, flow.microbatches), 0, -1):
        fewer = flow.model_copy(update={"microbatches": count})
        if fewer.enough_microbatches(ranks) == count:
            return fewer
    if flow.parts_per_stage > 1 or not samples:
        return flow
    return flow.model_copy(update={"microbatches": samples, "schedule": "gpipe"})


def _checked(stages: Sequence[Stage], flow: Flow) -> Cutting:
    if not (distributed.is_available() and distributed.is_initialized()):
        raise PipelineError(
            "A pipeline runs in a process group. Start it with torchrun, and call "
            "torch.distributed.init_process_group first."
        )
    cutting = getattr(next(iter(stages), None), "cutting", None)
    own = [(getattr(s, "cutting", None), getattr(s, "index", None)) for s in stages]
    if not isinstance(cutting, Cutting) or own != [(cutting, p.index) for p in cutting.first]:
        raise PipelineError("Pass all the stages that one call of gradcost.split returned.")
    ranks = distributed.get_world_size()
    if len(stages) != ranks * flow.parts_per_stage:
        raise SpecError(
            f"stages: there are {len(stages)}, but the {flow.schedule} schedule on {ranks} "
            f"processes needs {ranks * flow.parts_per_stage}. Split the model into that many, or "
            "start another number of processes."
        )
    try:
        flow.check_stages(ranks)
    except RefusalError as error:
        raise SpecError(f"microbatches: {error}") from None
    return cutting


def _check_agreement(cutting: Cutting, flow: Flow) -> None:
    """Also NCCL's first call, which has to be one that all ranks make."""
    tied = cutting.state.read(cutting.tied(distributed.get_world_size()))
    sums = [
        None if w.is_meta else float(w.detach().sum(dtype=torch.float64)) for w in tied.values()
    ]
    views: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(
        views, (cutting.cuts, len(cutting.programs.first.ops), flow, sums)
    )
    if any(view[:3] != views[0][:3] for view in views):
        raise PipelineError(
            "The ranks differ in their cuts or in their settings. Split the same model on each, "
            "after init_process_group, and pass the same keywords."
        )
    for name, *seen in zip(tied, *(view[3] for view in views), strict=True):
        found = [total for total in seen if total is not None]
        if max(found) - min(found) > 1e-9 * (1 + abs(found[0])):
            raise PipelineError(
                f"The tied weight {name} differs between the ranks. Build the model from the same "
                "seed on each, or load the same weights."
            )
