"""Choose the kind of blocks that trains a model, where the user has not chosen."""

from contextlib import suppress

from gradcost.engine.curvature.backprop import ASKED_FOR, IS_A_CHAIN
from gradcost.engine.curvature.evaluation import Evaluation
from gradcost.engine.curvature.forward import plain_arithmetic
from gradcost.engine.curvature.graph.region import curved_activations
from gradcost.engine.curvature.recursion.chain import NoRecursionError
from gradcost.engine.curvature.recursion.run import Recursion
from gradcost.errors import CurvatureError
from gradcost.spec.techniques.curvature import Curvature

_FLAGS = {"average_input_jacobian", "average_parameter_jacobian"}


def flags_that_train(evaluation: Evaluation, asked: Curvature) -> tuple[Curvature, str]:
    """And the reason for the recursion or for exact blocks.

    Mode abs crosses the plateaus of saturated units several times as fast as ggn. A mean Jacobian
    sees only the mean sample, so it is taken only where H would be too large without it.
    """
    given, network = asked.model_fields_set, evaluation.network
    chosen: dict[str, object] = {}
    with plain_arithmetic(network.device):
        if "mode" not in given and not network.complex_node():
            with suppress(CurvatureError):
                curved_activations(network, network.order, "abs")
                chosen["mode"] = "abs"
        if asked.exact:
            return asked.model_copy(update=chosen), ASKED_FOR
        is_free = asked.fallback and not given & _FLAGS
        try:
            recursion = Recursion(evaluation, asked.model_copy(update=chosen), with_spans=False)
        except NoRecursionError as error:
            if not is_free:
                raise
            return asked.model_copy(update=chosen | {"exact": True}), error.cause
    flags = {
        "average_parameter_jacobian": False,
        "average_input_jacobian": not recursion.is_small(),
    }
    chosen |= {flag: value for flag, value in flags.items() if flag not in given}
    return asked.model_copy(update=chosen), IS_A_CHAIN if is_free else ASKED_FOR
