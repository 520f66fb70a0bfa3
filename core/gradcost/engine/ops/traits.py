"""What an op's schema and tags say about it."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcost.engine.ops import private
from gradcost.engine.ops.forms import leaves

# They read nothing of the tensor that they write.
OVERWRITING = ("copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_")
# In training these update their statistics, arguments 3 and 4, and do not read them.
BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
# Arguments that a norm may update, though its schema does not say so.
STATISTICS = ("running_mean", "running_var")
# Tagged as dynamic, though the lengths that decide their shapes are plain numbers.
_GIVEN_LENGTHS = (torch.ops.aten._ctc_loss.default,)


class Traits(NamedTuple):
    family: str
    depends_on_values: bool
    any_float: bool
    is_random: bool
    is_view: bool
    # Of its first argument.
    reads_only_shape: bool
    returns: int
    # The places and names of the arguments that it writes, and of those that it only writes.
    written: list[tuple[int, str]]
    overwritten: list[tuple[int, str]]


@cache
def traits_of(op: Any) -> Traits:
    family, tags, schema = op.overloadpacket.__name__, op.tags, private.schema_of(op)
    arguments = list(enumerate(schema.arguments))
    written = [(place, a) for place, a in arguments if a.alias_info and a.alias_info.is_write]
    return Traits(
        family=family,
        depends_on_values=op not in _GIVEN_LENGTHS
        and (torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags),
        any_float=torch.Tag.pointwise in tags or family.startswith("_fused_"),
        is_random=torch.Tag.nondeterministic_seeded in tags,
        is_view=op.is_view,
        reads_only_shape=family.startswith("new_") or family.endswith("_like"),
        returns=len(schema.returns),
        written=[(place, a.name) for place, a in written],
        overwritten=[(p, a.name) for p, a in written if a.kwarg_only or family in OVERWRITING],
    )


def picked(places: list[tuple[int, str]], args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    given = [args[place] if place < len(args) else kwargs.get(name) for place, name in places]
    return list(leaves(given, Tensor)) if given else []


def arguments_of(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """By name, with the defaults that the dispatcher leaves out."""
    schema = private.schema_of(op).arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def uses_batch_statistics(traits: Traits, args: Any) -> bool:
    # An instance norm is a batch norm of one sample.
    return traits.family in BATCH_NORMS and bool(args[5]) and len(args[0]) > 1
