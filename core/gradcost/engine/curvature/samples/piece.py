"""One slice of the batch: its forward pass, and what is known about its graph."""

from collections.abc import Collection

from torch import Tensor

from gradcost.engine.curvature.evaluation import evaluate
from gradcost.engine.curvature.forward import plain_arithmetic
from gradcost.engine.curvature.graph import probes
from gradcost.engine.curvature.graph.private import shape_of
from gradcost.engine.curvature.samples.hessians import OwnCurvature
from gradcost.engine.curvature.samples.layout import Layout, UnclearError
from gradcost.engine.curvature.samples.perceptron import Perceptron
from gradcost.engine.curvature.samples.roots import root_of
from gradcost.engine.curvature.samples.routes import Routes
from gradcost.engine.curvature.samples.slicing import coupled
from gradcost.engine.curvature.samples.sweep import Sweep
from gradcost.engine.curvature.samples.table import HESSIANS, TABLE
from gradcost.engine.measure.recorder import scope
from gradcost.engine.models.workload import Workload
from gradcost.errors import CurvatureError
from gradcost.spec.techniques.curvature import Quantity

# More backward passes than this would take days on a model that has so many outputs.
MOST_PASSES = 100_000


class OneByOneError(Exception):
    """The samples have to be taken one at a time. The message says where that showed."""


class Piece:
    def __init__(
        self, workload: Workload, samples: int, names: Collection[Quantity], tile: int
    ) -> None:
        self.samples = samples
        is_twice = any(name in (*HESSIANS, "kfra") for name in names)
        self.evaluation = evaluate(workload, cut=True, fuses_attention=not is_twice)
        self.network = self.evaluation.network
        with plain_arithmetic(self.network.device), scope("quantities", phase="curvature"):
            self.root = root_of(self.evaluation, self.samples)
            self._require_known_loss(names)
            try:
                self.layout = self._layout(workload.loss is None)
                self.routes = Routes(self.network, self.layout)
            except UnclearError as error:
                raise OneByOneError(f"{self.network.title(error.node)},") from None
            self.sweep = Sweep(self.network, self.layout, self.routes, tile)
            is_exact = any(TABLE[name].feed == "exact" for name in names)
            self.perceptron = Perceptron.of(self.sweep) if is_exact else None
            self.own = None
            if any(name in HESSIANS for name in names):
                self.own = OwnCurvature(self.evaluation, self.sweep, self.perceptron)
        self._require_few_passes(names)
        is_by_entries = self.own is not None and self.own.is_by_entries
        if "batch_diag_hessian" in names and is_by_entries and samples > 1:
            raise OneByOneError("The model")

    def _layout(self, has_own_loss: bool) -> Layout:
        samples, network = self.samples, self.network
        if samples == 1:
            return Layout(network, 1)
        for shape in map(shape_of, network.outputs):
            is_first = shape[:1] == (samples,) or (0 < len(shape) <= 2 and shape[0] % samples == 0)
            if not is_first and not has_own_loss:
                raise CurvatureError(
                    f"The batch has {samples} samples, but the model's output has the shape "
                    f"{tuple(shape)}. Put the batch on the first axis of the input and the output."
                )
            if not is_first or len(network.outputs) > 1:
                raise OneByOneError("The model")
        if self.root is None:
            self._require_sum_over_samples()
        elif not self.root.keeps_samples_first():
            raise OneByOneError("The model")
        layout = Layout(network, samples)
        if has_own_loss:
            # What its loss reads was taken to have the batch first. Its outputs must agree.
            returned = (e for e in self.evaluation.returned if shape_of(e)[:1] == (samples,))
            if set(map(layout.outer, returned)) - {None} != {1}:
                raise OneByOneError("The model")
        return layout

    def _require_sum_over_samples(self) -> None:
        hessian = self.evaluation.hessian
        vector = probes.noise(self.network.outputs[0], self.network.device)

        def times(tangent: Tensor) -> Tensor:
            assert hessian is not None
            return hessian.multiply([tangent.reshape(vector.shape)])[0]

        try:
            is_sum = probes.keeps_apart(times, vector, self.samples)
        except RuntimeError:  # It has no second derivative, so its slices have to show it.
            raise OneByOneError("The model") from None
        if not is_sum:
            raise coupled("The loss")

    def _require_known_loss(self, names: Collection[Quantity]) -> None:
        for name in names if self.root is None else ():
            if TABLE[name].feed != "gradient":
                raise CurvatureError(
                    f"{name} needs the loss's Hessian, which is known for one cross-entropy, "
                    "squared error (mse_loss) or binary cross-entropy with logits, and this loss "
                    "is none of them. Use one of those, or gradcost.hbp, which takes any loss."
                )

    def _require_few_passes(self, names: Collection[Quantity]) -> None:
        for name in (name for name in names if TABLE[name].feed == "exact"):
            assert self.root is not None
            passes = self.root.count(is_square=False)
            passes += self.own.passes() if self.own and name in HESSIANS else 0
            if passes > MOST_PASSES:
                raise CurvatureError(
                    f"{name} needs {passes:,} backward passes on this model, and more than "
                    f"{MOST_PASSES:,} are refused. Use the Monte Carlo "
                    f"{'kfac' if name == 'kflr' else 'diag_ggn_mc'}, which needs mc_samples."
                )
