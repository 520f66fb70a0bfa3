"""What the engine process works out before its stages start: cuts and forecasts."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from gradcost.engine.measure.recorder.storages import storages_of
from gradcost.engine.ops import estimating
from gradcost.engine.out_of_memory import unless_out_of_memory
from gradcost.engine.slicing.batch import Batch
from gradcost.engine.slicing.weights import Weights
from gradcost.engine.techniques.pipeline.cutting import Cutting, Programs
from gradcost.engine.techniques.pipeline.graph import balance
from gradcost.engine.techniques.pipeline.graph.part import routes_of
from gradcost.engine.techniques.pipeline.graph.survey import OpCost, survey
from gradcost.engine.techniques.pipeline.job.batch import Unsplit, modes_of
from gradcost.engine.techniques.pipeline.job.step import tensors_read
from gradcost.engine.techniques.pipeline.outline import Outline, outline
from gradcost.engine.techniques.pipeline.predict.dry_run import DryRun, dry_run_optimizer
from gradcost.engine.techniques.pipeline.predict.forecast import Forecast
from gradcost.engine.techniques.pipeline.runtime.losses import Losses
from gradcost.engine.techniques.pipeline.runtime.sums import serial_bytes
from gradcost.engine.techniques.pipeline.schedule import (
    Action,
    Tick,
    forward_only,
    in_flight,
    orders,
    ticks,
)
from gradcost.engine.techniques.pipeline.weights import on_device, weights_of
from gradcost.engine.training.job import Job, part_in
from gradcost.errors import SpecError
from gradcost.spec.techniques.pipeline import Pipeline


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The model on so many stages. It keeps none of the model alive."""

    strategy: Pipeline
    cuts: list[int]
    outlines: list[Outline]
    ticks: list[list[Tick]]
    tied: dict[str, tuple[int, ...]]
    samples: int
    # For each group of stages, the bytes that travel in turn to sum their tied gradients.
    tied_bytes: Counter[tuple[int, ...]]
    # Each stage's weights, buffers and tensors of the batch.
    held_bytes: list[int]
    # None if a part does not fit on the device.
    forecast: Forecast | None


class Planner:
    def __init__(self, job: Job) -> None:
        self._spec, self._device, device = job.spec, job.device, job.device.torch
        self.step = step = job.step()
        self.part, self.workload = part, workload = part_in(step, Unsplit), step.workload
        self.programs, self._pieces = Programs(workload.model), part.pieces(workload)
        self._modes = partial(modes_of, step)
        if isinstance(workload.loss, torch.nn.Module):
            workload.loss.to(device)
        batch, self.weights = Batch(on_device(workload, device)), Weights([1.0] * len(part.rows))
        with self._modes():
            self.programs.signatures([piece.inputs for piece in self._pieces], device)
            if self._spec.backward:
                self.weights = weights_of(batch, part.rows, self.programs.state, device)
        self._losses = Losses(batch.pieces(part.rows), self.weights.values)

    def has_room(self, stages: int) -> bool:
        parts = stages * self.part.section.parts_per_stage
        return parts <= len(self.programs.first.cut_points) + 1

    def layout(self, stages: int, microbatches: int | None = None) -> Layout:
        """By default with the job's micro-batches, or the fewest more that the schedule needs.

        Those that are added are of the same size.
        """
        asked = self.part.section
        count = microbatches or asked.enough_microbatches(stages)
        change: dict[str, Any] = {"stages": stages, "microbatches": count}
        if stages != asked.stages and isinstance(asked.balance, list):
            change["balance"] = "time"
        strategy = asked.model_copy(update=change)
        table = orders(strategy.schedule, stages, strategy.microbatches)
        table = table if self._spec.backward else forward_only(table)
        try:
            cutting = Cutting(self.programs, self._cuts(strategy, table))
        except SpecError as error:
            raise SpecError(f"strategy.{error}") from None
        routes = {
            route for key in self.programs.variants for route in routes_of(cutting.parts(key))
        }
        own_ticks = ticks(table, routes)
        sizes = [*map(len, self.part.rows)]
        samples = sum(sizes) + sizes[0] * (strategy.microbatches - len(sizes))
        tied_bytes = self._tied_bytes(cutting, stages)
        forecast = partial(self._forecast, cutting, strategy, own_ticks, tied_bytes)
        return Layout(
            strategy=strategy,
            cuts=cutting.cuts,
            outlines=[outline(cutting, stage, stages) for stage in range(stages)],
            ticks=own_ticks,
            tied=cutting.tied(stages),
            tied_bytes=tied_bytes,
            samples=samples,
            held_bytes=[
                self._held_bytes(cutting, stage, stages, samples / (sum(sizes) or 1))
                for stage in range(stages)
            ],
            forecast=None if estimating.is_on() else unless_out_of_memory(forecast),
        )

    @cached_property
    def _costs(self) -> list[OpCost]:
        programs, inputs = self.programs, self._pieces[0].inputs
        with self._modes():
            return survey(programs.first, programs.state, inputs, self._device.torch)

    def _cuts(self, strategy: Pipeline, table: list[list[Action]]) -> list[int]:
        program, parts = self.programs.first, strategy.stages * strategy.parts_per_stage
        if not isinstance(strategy.balance, str):
            return balance.cuts_by_name(program, self.workload.model, strategy.balance)
        balance.check_room(program, parts)
        is_recomputed = self._spec.backward and strategy.checkpoint != "never"
        if strategy.balance == "time":
            forwards = 2 if is_recomputed else 1
            return balance.cuts_by_time(program, self._costs, parts, self._device.torch, forwards)
        # Of a weight: itself, its gradient, and the optimizer's state.
        copies = 1 + self._spec.backward + self._spec.optimizer.states
        held = [1] * parts if is_recomputed else in_flight(table)
        return balance.cuts_by_size(program, self._costs, held, copies)

    def _held_bytes(self, cutting: Cutting, stage: int, stages: int, batches: float) -> int:
        def size(tensors: Any) -> int:
            return sum({s.address: s.bytes for t in tensors for s in storages_of(t)}.values())

        own = [*cutting.state.read(cutting.held_by(stage, stages)).values()]
        if stage == stages - 1 and isinstance(loss := self.workload.loss, torch.nn.Module):
            own += [*loss.parameters(), *loss.buffers()]
        return size(own) + round(
            batches * size(tensors_read(self.workload, cutting, stage, stages))
        )

    def _tied_bytes(self, cutting: Cutting, stages: int) -> Counter[tuple[int, ...]]:
        tied_bytes: Counter[tuple[int, ...]] = Counter()
        on_gpus = estimating.kind_of(self._device.torch) == "cuda"
        for name, holders in cutting.tied(stages).items() if self._spec.backward else ():
            weight = cutting.state.read([name])[name]
            tied_bytes[holders] += serial_bytes(
                weight.nbytes * weight.requires_grad, len(holders), on_gpus
            )
        return tied_bytes

    def _forecast(
        self,
        cutting: Cutting,
        strategy: Pipeline,
        own_ticks: list[list[Tick]],
        tied_bytes: Counter[tuple[int, ...]],
    ) -> Forecast:
        stages, state, device = strategy.stages, cutting.state, self._device
        finish = self._losses.finish if self._spec.backward else lambda *_: None
        with self._modes():
            dry_run = DryRun(cutting, strategy, device, [p.inputs for p in self._pieces], finish)
            parts = dry_run.run()
        held = [cutting.held_by(stage, stages) for stage in range(stages)]
        return Forecast(
            ticks=own_ticks,
            kinds=[dry_run.kind(index) for index in range(strategy.microbatches)],
            parts=parts,
            optimizers=[
                dry_run_optimizer(self._spec.optimizer, state.read(n), device) for n in held
            ],
            tied_bytes=tied_bytes,
            receives_early=device.torch.type == "cpu",
        )
