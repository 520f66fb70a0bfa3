"""Run the passes that some quantities need on each slice, and sum what they give."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from math import prod
from typing import cast

import torch
from torch import Tensor

from gradcost.engine.curvature.blocks.base import Subject
from gradcost.engine.curvature.graph.network import Edge, edge_of
from gradcost.engine.curvature.graph.private import shape_of
from gradcost.engine.curvature.memory import require_memory
from gradcost.engine.curvature.pace import paced
from gradcost.engine.curvature.samples import perceptron
from gradcost.engine.curvature.samples.factors import Factors, factor_entries
from gradcost.engine.curvature.samples.piece import Piece
from gradcost.engine.curvature.samples.roots import Draws
from gradcost.engine.curvature.samples.sums import Place, Sum
from gradcost.engine.curvature.samples.sweep import Sinks
from gradcost.engine.curvature.samples.table import HESSIANS, KRONECKERS, TABLE, Feed
from gradcost.engine.measure.recorder import scope, span_for_module
from gradcost.spec.techniques.curvature import Quantities, Quantity

Values = dict[Quantity, dict[str, Tensor | list[Tensor]]]

_PASSES = "backward passes"


def result_bytes(piece: Piece, names: Sequence[Quantity], samples: int) -> dict[str, int]:
    subjects = [Subject.of(name, p) for name, p in piece.network.parameters.items()]
    columns = piece.root.count(is_square=True) if piece.root else 0
    sizes: dict[str, int] = {}
    for name in names:
        if kept := TABLE[name].kept:
            entries = (prod(kept.result_shape(s.shape, samples, columns)) for s in subjects)
            sizes[name] = sum(e * s.dtype.itemsize for e, s in zip(entries, subjects, strict=True))
    if factored := [name for name in names if name in KRONECKERS]:
        total = factor_entries(piece.network, piece.routes, len(factored))
        sizes[factored[0]] = total * max(subject.dtype.itemsize for subject in subjects)
    return sizes


class Gathering:
    def __init__(self, first: Piece, request: Quantities, samples: int, seed: int) -> None:
        self._names, self._draws, self._seed = request.names, request.mc_samples, seed
        sizes = result_bytes(first, self._names, samples)
        what = f"The largest result is {max(sizes, key=sizes.__getitem__)}."
        way_out = "Use a smaller batch, freeze some parameters, or ask for a summed quantity."
        require_memory(sum(sizes.values()), first.network.device, what, way_out)
        columns, tile = first.root.count(is_square=True) if first.root else 0, first.sweep.tile
        self._sums: dict[Quantity, dict[str, Sum]] = {
            name: {
                key: kept(Subject.of(key, parameter), samples, columns, tile)
                for key, parameter in first.network.parameters.items()
            }
            for name in self._names
            if (kept := TABLE[name].kept)
        }
        self.factors = Factors(samples, tile)
        self._has_factors = any(name in KRONECKERS for name in self._names)
        self.paths = {name: first.routes.path(name) for name in first.network.parameters}
        self.passes = 0

    def add(self, piece: Piece, start: int, weight: float) -> None:
        """`weight` multiplies the slice's loss."""
        at = Place(start)
        if self._has_factors:
            self.factors.begin_slice(piece.network, piece.routes, piece.samples)
        if weight and (names := self._fed_by("gradient")):
            with scope("backward", phase="backward"):
                self._first_order(piece, names, at, weight)
        with scope("quantities", phase="curvature"):
            if weight:
                self._second_order(piece, at, weight)
            for sums in self._sums.values():
                for name, kept in sums.items():
                    with span_for_module("sum up", name.rpartition(".")[0], "curvature"):
                        kept.end_slice()
            if self._has_factors:
                self.factors.end_slice(piece.network, piece.routes)

    def values(self) -> Values:
        values: Values = {}
        for name in self._names:
            if name in KRONECKERS:
                values[name] = {**self.factors.result(name)}
            else:
                values[name] = {key: kept.result() for key, kept in self._sums[name].items()}
        return values

    def _first_order(self, piece: Piece, names: list[Quantity], at: Place, weight: float) -> None:
        evaluation, loss = piece.evaluation, piece.evaluation.loss
        if evaluation.inlets == piece.network.outputs:
            starts = {edge_of(loss): torch.full_like(loss, weight)}
        else:
            starts = {edge: g * weight for edge, g in evaluation.output_gradients().items()}
        # Alone, the gradient is quickest from autograd. Beside others, it sums their tiles.
        is_alone = names == ["grad"]
        leaves = {Edge(node, 0): name for node, name in piece.network.leaves.items() if is_alone}
        sinks = {} if is_alone else self._sinks(names)
        is_last = len(names) == len(self._names)
        found = piece.sweep.run(starts, sinks, at, also=list(leaves), is_last=is_last)
        while found:
            leaf, gradient = found.popitem()
            if gradient is not None:
                self._sums["grad"][leaves[leaf]].add(gradient[None], at)
        self.passes += 1

    def _second_order(self, piece: Piece, at: Place, weight: float) -> None:
        root, own = piece.root, piece.own
        if root is None:
            return
        if own is not None:
            sinks = self._sinks(name for name in self._names if name in HESSIANS)
            own.add(cast(perceptron.Sinks, sinks), at, weight)
            self.passes += own.passes()
        is_done = HESSIANS if own and own.is_by_entries else ()
        if names := [name for name in self._fed_by("exact") if name not in is_done]:
            is_square = "sqrt_ggn" in names
            numbered, count = root.exact(weight, is_square), root.count(is_square)
            is_diagonal = not {"sqrt_ggn", "kflr"} & set(names)
            if piece.perceptron and is_diagonal and [root.edge] == piece.network.outputs:
                self._run_together(piece, names, at, (column for _, column in numbered), count)
            else:
                self._run(piece, names, at, paced(numbered, count, _PASSES))
        if names := self._fed_by("sampled"):
            columns = root.sampled(weight, Draws(self._seed, self._draws, at.start))
            self._run(piece, names, at, paced(enumerate(columns), self._draws, _PASSES))

    def _run(
        self, piece: Piece, names: list[Quantity], at: Place, columns: Iterable[tuple[int, Tensor]]
    ) -> None:
        assert piece.root is not None
        sinks, factored = self._sinks(names), [name for name in names if name in KRONECKERS]
        watcher = partial(self.factors.add_slopes, factored, piece.layout) if factored else None
        for index, column in columns:
            piece.sweep.run(
                {piece.root.edge: column}, sinks, at._replace(column=index), watcher=watcher
            )
            self.passes += 1

    def _run_together(
        self, piece: Piece, names: list[Quantity], at: Place, columns: Iterator[Tensor], total: int
    ) -> None:
        assert piece.perceptron is not None
        count = max(1, piece.sweep.tile // shape_of(piece.network.outputs[0]).numel())
        groups = iter(lambda: list(islice(columns, count)), [])
        for some in paced(groups, -(-total // count), f"groups of {_PASSES}"):
            sinks = cast(perceptron.Sinks, self._sinks(names))
            piece.perceptron.add(torch.stack(some, 1), {}, sinks, at)
            self.passes += len(some)

    def _fed_by(self, feed: Feed) -> list[Quantity]:
        return [name for name in self._names if TABLE[name].feed == feed]

    def _sinks(self, names: Iterable[Quantity]) -> Sinks:
        sums = [self._sums[name] for name in names if name in self._sums]
        return {key: [by_parameter[key] for by_parameter in sums] for key in self.paths}
