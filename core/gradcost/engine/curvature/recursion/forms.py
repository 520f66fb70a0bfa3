"""Choose the form of H at each layer, from the shapes alone."""

from typing import Literal

from gradcost.engine.curvature.recursion.layer import MOST_DENSE, Layer

Form = Literal["matrix", "factor", "products"]

# On the way to a layer that needs the matrix, one that is so many times as wide is still cheap.
_MOST_WIDER = 4


def forms_of(layers: list[Layer], averages_inputs: bool) -> list[Form]:
    """Of H as it arrives at each layer, the last layer first.

    Without the mean Jacobian, every activation multiplies the rank of a factor, and the cost of
    a product, by the number of samples. So only a matrix can hold that H.
    """
    is_cheap = _cheap_matrices(layers)
    if not averages_inputs or all(is_cheap):
        return ["matrix"] * len(layers)
    forms: list[Form] = ["matrix" if is_cheap[0] else "products"]
    rank = 0
    for index, layer in enumerate(layers[:-1], 1):
        form = forms[-1]
        has_matrix = form == "matrix" or layer.needs_matrix
        rank = rank if form == "factor" else layer.outputs
        fits_factor = rank <= layer.most_rank and not layer.is_curved
        if fits_factor and (has_matrix or form == "factor") and not all(is_cheap[index:]):
            forms.append("factor")
        elif is_cheap[index] and (has_matrix or (form == "factor" and is_cheap[index - 1])):
            forms.append("matrix")
        else:
            forms.append("products")
    return forms


def _cheap_matrices(layers: list[Layer]) -> list[bool]:
    """For each layer, whether H is small at its output, or is soon needed whole."""
    found = []
    needed = 0
    for index, layer in reversed(list(enumerate(layers))):
        if layer.needs_matrix:
            needed = layer.outputs
        elif layer.outputs > _MOST_WIDER * needed:
            needed = 0
        maker = layers[index - 1] if index else None
        is_small = (
            max(maker.inputs, maker.outputs) <= maker.most_dense
            if maker
            else layer.outputs <= MOST_DENSE
        )
        found.append(is_small or needed > 0)
    return found[::-1]
