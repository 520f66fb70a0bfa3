"""A finished plan: what the user puts in a training loop, and saves."""

import json
import os
import threading
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import Field, NonNegativeInt
from torch import nn

from gradcost.engine.compiling.regions import Shares
from gradcost.engine.measure.recorder.devices import device_for
from gradcost.engine.techniques.checkpoint.blocks import checkpointed, switched_on
from gradcost.engine.techniques.checkpoint.heap import Heap
from gradcost.engine.techniques.checkpoint.runtime.lean import tape_for
from gradcost.engine.techniques.checkpoint.runtime.tape import OUTSIDE, Choices
from gradcost.errors import CheckpointError
from gradcost.profile import CheckpointSummary, Value
from gradcost.report.strategies.checkpoint import plan_text

FORMAT = 1

_entered = threading.local()


class Instructions(Value):
    """All that the runtime needs. It names modules by path, so it fits any copy of the model."""

    # By module and op, for each call in turn: how often it is dropped, and how long it is put off.
    ops: dict[str, dict[str, list[tuple[NonNegativeInt, NonNegativeInt]]]] = {}
    stretch_bytes: Annotated[int, Field(ge=0)] | None = None
    blocks: list[str] = []
    # Modules of Hugging Face's whose own `gradient_checkpointing` is turned on.
    switches: Annotated[list[str], Field(exclude_if=lambda paths: not paths)] = []
    # Modules of which nothing is dropped, and in which the tape is off.
    quiet: Annotated[list[str], Field(exclude_if=lambda paths: not paths)] = []
    # Those of them that save for backward what another module has dropped.
    saving: Annotated[list[str], Field(exclude_if=lambda paths: not paths)] = []

    # Of a compiled model: the share of its activations that each region may keep.
    shares: Annotated[
        dict[str, Annotated[float, Field(ge=0, le=1)]], Field(exclude_if=lambda shares: not shares)
    ] = {}

    def choices(self) -> Choices:
        quiet = {path: sum(map(len, self.ops.get(path, {}).values())) for path in self.quiet}
        taped = ((path, ops) for path, ops in self.ops.items() if path not in quiet)
        by_key = {(path, op): calls for path, ops in taped for op, calls in ops.items()}
        return Choices(by_key, self.stretch_bytes, quiet or None, frozenset(self.saving))


class Follower:
    """Applies instructions to one model."""

    def __init__(self, instructions: Instructions, model: nn.Module) -> None:
        modules = dict(model.named_modules())
        named = instructions.ops, instructions.blocks, instructions.switches, instructions.shares
        for path in chain(*named):
            if path not in modules and path != OUTSIDE:
                raise CheckpointError(
                    f"The plan names the module {path!r}, which this {type(model).__name__} lacks. "
                    "Pass the model that was planned for, without a wrapper, or plan again."
                )
        self._paths = {module: path for path, module in modules.items()}
        self._blocks = [modules[path] for path in instructions.blocks]
        self._switches = [modules[path] for path in instructions.switches]
        self._choices = instructions.choices()
        shares = {modules[path]: share for path, share in instructions.shares.items()}
        self._shares = Shares(model, shares) if shares else None

    def __call__(self) -> AbstractContextManager[object]:
        """The context for one forward pass."""
        if not torch.is_grad_enabled():
            return nullcontext()
        if self._shares:
            return self._shares.applied()
        if self._choices.ops:
            return tape_for(self._choices, self._paths).running()
        return switched_on(self._switches) if self._switches else checkpointed(self._blocks)


class CheckpointPlan:
    """What `plan_checkpoints` returns. Compute the loss inside it, and call backward after it.

    with plan:
        loss = loss_fn(model(x), y)
    loss.backward()
    """

    def __init__(
        self, instructions: Instructions, summary: CheckpointSummary, model: nn.Module
    ) -> None:
        self.instructions = instructions
        self.summary = summary
        self._follower = Follower(instructions, model)

    def __enter__(self) -> Self:
        if getattr(_entered, "context", None) is not None:
            raise CheckpointError("A plan is already in force. Use one `with plan:` at a time.")
        context = self._follower()
        context.__enter__()
        _entered.context = context
        return self

    def __exit__(self, *error: Any) -> None:
        context, _entered.context = _entered.context, None
        context.__exit__(*error)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON. It holds no weights."""
        document = {
            "format": FORMAT,
            "summary": self.summary.model_dump(),
            "instructions": self.instructions.model_dump(),
        }
        Path(path).write_text(json.dumps(document), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: nn.Module) -> Self:
        """Read a saved plan, for `model`."""
        try:
            document = json.loads(Path(path).read_bytes())
            if document["format"] != FORMAT:
                raise CheckpointError(
                    f"{path} has the format {document['format']!r}, and this gradcost reads "
                    f"{FORMAT}. Upgrade gradcost, or plan again."
                )
            instructions = Instructions.model_validate(document["instructions"])
            summary = CheckpointSummary.model_validate(document["summary"])
        except (ValueError, KeyError, TypeError):
            raise CheckpointError(
                f"{path} is no checkpoint plan. Name a file that plan.save() wrote."
            ) from None
        Heap(device_of(model)).expect(summary.plain_peak_bytes or summary.measured_peak_bytes)
        return cls(instructions, summary, model)

    def __str__(self) -> str:
        return plan_text(self.summary)

    def __repr__(self) -> str:
        return f"CheckpointPlan(measured_peak_bytes={self.summary.measured_peak_bytes}, ...)"


def device_of(model: nn.Module) -> torch.device:
    devices = {tensor.device for tensor in chain(model.parameters(), model.buffers())}
    # Beside a GPU, the host's memory is not what runs out.
    devices = devices - {torch.device("cpu")} or devices
    if len(devices) > 1:
        names = ", ".join(sorted(map(str, devices)))
        raise CheckpointError(
            f"The model lies on {names}, and a plan is for one device. Move the model to one, or "
            "plan each part by itself."
        )
    default = "cuda" if torch.cuda.is_initialized() else "cpu"
    return device_for(devices.pop() if devices else default).torch
