"""Export a model on fake tensors, so that it takes no memory and none of its weights need exist.

The weights go in as inputs of a wrapper. That keeps a tied weight one value, and lets a process
that has given up the other stages' weights export again for another shape or mode.
"""

import io
import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.fx.traceback import preserve_node_meta

from gradcost.engine.measure.recorder.sources import is_users
from gradcost.engine.models import Workload
from gradcost.engine.ops import estimating
from gradcost.engine.techniques.pipeline.graph.convert import Converter
from gradcost.engine.techniques.pipeline.graph.export_guard import ExportGuard, NotExportableError
from gradcost.engine.techniques.pipeline.graph.program import Program
from gradcost.engine.techniques.pipeline.nests import Nest, take_apart
from gradcost.engine.techniques.pipeline.private import FakeTensorMode
from gradcost.engine.techniques.pipeline.state import State, like

_OWN_CHECKPOINTS = (
    "The model's own calls of torch.utils.checkpoint do not survive export, so their activations "
    "are kept. Set the pipeline's checkpoint to always instead."
)


class _Wrapper(nn.Module):
    def __init__(self, state: State, inputs: Nest) -> None:
        super().__init__()
        self.run = _Run(state, inputs)

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return self.run(tensors)


class _Run:
    """No module, so that export neither finds the model nor undoes what is noted here."""

    def __init__(self, state: State, inputs: Nest) -> None:
        self.guard = ExportGuard(state.model, __file__)
        self.output: Nest | None = None
        self.assigned: list[str] = []
        self._state, self._inputs = state, inputs

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        given = dict(zip(self._state.slots, tensors, strict=False))
        held = dict(given)
        workload = Workload(model=self._state.model, inputs=None)
        workload = replace(workload, inputs=self._inputs.filled(tensors[len(given) :]))
        with self.guard.watching(), self._state.swapped(held):
            output = workload.forward()
        self.output, outputs = take_apart(output)
        self.assigned = [
            name for name, new in held.items() if new is not given[name] and isinstance(new, Tensor)
        ]
        stored, self.guard.stored = self.guard.stored, {}
        results = [held[name] for name in self.assigned] + [*stored.values()]
        self.assigned += stored
        return outputs + results


def exported(state: State, inputs: object, device: torch.device) -> Program:
    """Under the caller's grad mode and autocast. Raises `NotExportableError` with the cause."""
    nest, tensors = take_apart(inputs)
    wrapper = _Wrapper(state, nest)
    try:
        with estimating.suspended(), _quiet(), preserve_node_meta():
            fakes = _fakes([*state.read().values(), *tensors], device)
            graph = torch.export.export(wrapper, (fakes,), strict=False)
    except NotExportableError:
        raise
    except Exception as error:
        raise NotExportableError(_cause(error)) from error
    finally:
        torch.clear_autocast_cache()
    run = wrapper.run
    assert run.output is not None
    program = Converter(run.guard.places, device).program(graph, state, run.output, run.assigned)
    return replace(program, notes=(_OWN_CHECKPOINTS,) * run.guard.saw_checkpoint)


def _fakes(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    with FakeTensorMode():
        return [
            like(t, torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device))
            for t in tensors
        ]


@contextmanager
def _quiet() -> Iterator[None]:
    """A failing export prints its whole graph, and a good one warns about the wrapper."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _cause(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if is_users(frame.filename)]
    where = ""
    if users:
        where = f" (at {Path(users[-1].filename).name}:{users[-1].lineno}: {users[-1].line})"
    if "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
        return f"its Python code depends on the values in a tensor{where}"
    reason = str(error).strip().partition("\n")[0][:300]
    return f"it raised {type(error).__name__}: {reason}{where}"
