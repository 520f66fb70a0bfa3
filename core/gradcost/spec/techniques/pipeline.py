"""The strategy `pipeline`: stages of the model on several devices."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from gradcost.spec.names import RefusalError, brief, module_names, spelled
from gradcost.spec.section import Count, Section
from gradcost.spec.techniques.accumulation import MOST_SLICES, too_many_slices
from gradcost.spec.techniques.base import Changes, Fields, Search, Snippet, Technique, Tried, Way
from gradcost.spec.techniques.precision import Precision

Schedule = Literal["1f1b", "gpipe", "interleaved", "zero-bubble"]

MOST_STAGES = 64
# For `fit`, each is a balance and a checkpoint mode, from the fastest to the smallest.
_SETTINGS = [("time", "never"), ("size", "never"), ("size", "except_last"), ("size", "always")]
_MICROBATCHES_A_STAGE = 4

Stages = Annotated[Count, Field(le=MOST_STAGES)]


class Cuts(Section):
    """Where a model is cut: into so many stages, or before these modules."""

    stages: Stages = 2
    balance: Literal["time", "size"] | list[str] = "time"

    @classmethod
    def _respelled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        balance = fields.get("balance")
        if isinstance(balance, list | tuple):
            fields["balance"] = names = module_names(balance, "balance")
            for place, name in enumerate(names):
                if not isinstance(name, str):
                    raise RefusalError(
                        f"should name a module, but is {brief(name)}.", "balance", place
                    )
        elif balance is not None:
            try:
                fields["balance"] = spelled(balance, ("time", "size"), "value")
            except RefusalError as error:
                raise RefusalError(
                    f"{error} Or list the modules to cut before.", "balance"
                ) from None
        return fields

    @property
    def parts_per_stage(self) -> int:
        return 1

    @model_validator(mode="after")
    def _check_cuts(self) -> Self:
        if isinstance(self.balance, list):
            count, each = len(self.balance), self.parts_per_stage
            if "stages" not in self.model_fields_set and count >= each - 1:
                # Through `__dict__`, because the instance is already frozen.
                self.__dict__["stages"] = (count + 1) // each
            if count != (needed := self.stages * each - 1):
                parts = f" of {each} parts each" if each > 1 else ""
                raise RefusalError(
                    f"names {count} modules to cut before, but {self.stages} stages{parts} "
                    f"need {needed}.",
                    "balance",
                )
        return self


class Flow(Section):
    """How a batch goes through the stages."""

    microbatches: Annotated[Count, Field(le=10_000)] = 4
    schedule: Schedule = "1f1b"
    checkpoint: Literal["never", "except_last", "always"] = "never"
    deferred_batch_norm: bool = False

    @property
    def parts_per_stage(self) -> int:
        return 2 if self.schedule == "interleaved" else 1

    def enough_microbatches(self, stages: int) -> int:
        """The least number from `microbatches` up with which the schedule can run."""
        count = self.microbatches if self.schedule == "gpipe" else max(self.microbatches, stages)
        # These two take the micro-batches in rounds of one length.
        while self.schedule in ("interleaved", "zero-bubble") and count % (count // stages):
            count += 1
        return count

    def check_stages(self, stages: int) -> None:
        if (enough := self.enough_microbatches(stages)) != self.microbatches:
            need = f"at least one for each of the {stages} stages"
            if self.microbatches > stages:
                need = f"{self.microbatches // stages} rounds of one length on {stages} stages"
            raise RefusalError(
                f"is {self.microbatches}, but the {self.schedule} schedule needs {need}. "
                f"Use {enough}, or the gpipe schedule.",
                "microbatches",
            )

    def is_recomputed(self, microbatch: int) -> bool:
        is_last = microbatch == self.microbatches - 1
        return self.checkpoint == "always" or (self.checkpoint == "except_last" and not is_last)


class Pipeline(Technique, Flow, Cuts):
    """Cut the model into stages, one for each device, and feed them the batch in slices."""

    name = "pipeline"

    kind: Literal["pipeline"] = "pipeline"
    # The device counts to simulate, beside the job's own.
    predict: Annotated[list[Stages], Field(max_length=16)] = [1, 2, 4, 8]

    @model_validator(mode="after")
    def _check_flow(self) -> Self:
        self.check_stages(self.stages)
        return self

    @property
    def ranks(self) -> int:
        return self.stages

    @property
    def slices(self) -> int:
        return self.microbatches

    @property
    def words(self) -> list[str]:
        words = [f"{self.stages}×{self.microbatches}", self.schedule]
        words += [f"checkpoint {self.checkpoint}"] * (self.checkpoint != "never")
        if isinstance(self.balance, list):
            return [*words, "before", *self.balance]
        return words + ["by size"] * (self.balance == "size")

    @property
    def unsteadiness(self) -> str | None:
        reason = "is cut by time, so its bytes can differ from run to run. Balance it by size."
        return reason if self.balance == "time" else None

    def conflicts(self, spec: Fields) -> Iterator[RefusalError]:
        if spec.accumulate > 1:
            yield RefusalError(
                f"is {spec.accumulate}, but a pipeline slices the batch itself. "
                "Remove it, and set strategy.microbatches.",
                "accumulate",
            )
        yield from too_many_slices(self.microbatches, spec, "strategy", "microbatches")
        if Precision.of(spec.precision).scales_loss(spec):
            yield RefusalError(
                f"is {spec.precision}, which needs one loss scale for the whole model, but the "
                "stages of the strategy pipeline cannot share one. Use amp-bf16.",
                "precision",
            )

    def remedies(self, spec: Fields) -> list[str]:
        return ["more stages, more micro-batches or strategy.checkpoint"]

    def write(self, code: Snippet) -> None:
        cuts = f"stages={self.stages * self.parts_per_stage}, balance={json.dumps(self.balance)}"
        options = f'microbatches={self.microbatches}, schedule="{self.schedule}"'
        options += f', checkpoint="{self.checkpoint}"' * (self.checkpoint != "never")
        on_gpus = code.device == "cuda"
        place = 'f"cuda:{torch.distributed.get_node_local_rank()}"' if on_gpus else '"cpu"'
        example = f"x[: -(-len(x) // {self.microbatches})]"
        code.setup += [
            f"# Start it with: torchrun --nproc-per-node {self.stages} train.py",
            f"device = {place}",
            *["torch.cuda.set_device(device)"] * on_gpus,
            f'torch.distributed.init_process_group("{"nccl" if on_gpus else "gloo"}")',
            f"stages = gradcost.split(model, {example}, {cuts}, device=device)",
            f"pipeline = gradcost.Pipeline(stages, loss_fn, device=device, {options})",
        ]
        code.yours = "`model`, its input `x`, the target `y` and `loss_fn(output, y)`"
        code.arguments, code.owner, code.clip = "x, y", "pipeline", "pipeline.clip_grad_norm_({})"
        code.forward, code.backward = "pipeline.step(x, y)", []

    @classmethod
    def candidates(cls, search: Search, starts: list[Changes]) -> list[Changes]:
        for start in starts:
            for stages in _stage_counts(search.devices):
                _try_settings(search, start, stages)
        return starts

    @classmethod
    def ways_to_grow(cls, search: Search) -> Iterator[Way]:
        def way(stages: int, checkpoint: str, start: Changes, is_final: bool) -> Tried | None:
            count = min(start["batch_size"], _MICROBATCHES_A_STAGE * stages)
            return search.predict(start | _changes(stages, count, "size", checkpoint), is_final)

        for stages in _stage_counts(search.devices):
            yield from (partial(way, stages, checkpoint) for checkpoint in ("never", "always"))

    @classmethod
    def smallest_on(cls, search: Search, devices: int) -> Changes:
        return _changes(
            devices, min(search.spec.batch_size or devices, MOST_SLICES), *_SETTINGS[-1]
        )


def _try_settings(search: Search, start: Changes, stages: int) -> None:
    samples = search.spec.batch_size or _MICROBATCHES_A_STAGE * stages
    usual = min(samples, _MICROBATCHES_A_STAGE * stages)
    settings = [(usual, *own) for own in _SETTINGS] + [(min(samples, MOST_SLICES), *_SETTINGS[-1])]
    is_hopeless = search.fixed_bytes / stages > search.budget_bytes
    for setting in settings[-1:] if is_hopeless else settings:
        fits = search.fits(start | _changes(stages, *setting))
        for schedule in ("zero-bubble", "interleaved") if fits else ():
            search.predict(start | _changes(stages, *setting, schedule))
        if fits is not False:
            return


def _changes(stages: int, count: int, balance: str, checkpoint: str, schedule: str = "") -> Changes:
    # gpipe has the bubble of 1f1b and needs more memory, but takes any number.
    schedule = schedule or ("1f1b" if count >= stages else "gpipe")
    cuts = {"kind": "pipeline", "stages": stages, "balance": balance, "predict": []}
    return {
        "strategy": cuts | {"microbatches": count, "schedule": schedule, "checkpoint": checkpoint}
    }


def _stage_counts(devices: int) -> Iterator[int]:
    yield from (2**power for power in range(1, (devices - 1).bit_length()))
    yield from [devices] * (devices > 1)
