"""Validate a list of layers, and put it in its stored spelling."""

from collections.abc import Iterator, Mapping
from typing import Any

from gradcost.spec.arguments import checked_arguments
from gradcost.spec.layer_table import CONTAINERS, LAYERS
from gradcost.spec.names import Place, RefusalError, brief, refuse_unknown_keys, spelled

MAX_LAYERS = 10_000

Layer = dict[str, Any]

_TYPES = dict.fromkeys([*LAYERS, *CONTAINERS])


def checked_layers(given: object) -> list[Layer]:
    count = sum(1 for _ in every_layer(given))
    if count > MAX_LAYERS:
        raise RefusalError(
            f"has {count:,} layers, and the limit is {MAX_LAYERS:,}. "
            "Build a larger model with a python factory."
        )
    return _list(given, ())


def every_layer(layers: object) -> Iterator[Any]:
    """Depth first, containers included. The layers need not be valid."""
    for layer in layers if isinstance(layers, list | tuple) else ():
        yield layer
        if isinstance(layer, Mapping):
            for key in CONTAINERS.values():
                yield from every_layer(layer.get(key))


def _list(given: object, place: Place) -> list[Layer]:
    if not isinstance(given, list | tuple) or not given:
        raise RefusalError(f"should be a list of one layer or more, but is {brief(given)}.", *place)
    return [_layer(layer, (*place, index)) for index, layer in enumerate(given)]


def _layer(given: object, place: Place) -> Layer:
    if isinstance(given, str):
        given = {"type": given}
    if not isinstance(given, Mapping) or "type" not in given:
        raise RefusalError(
            f"should be a layer with a type, such as {{type: ReLU}}, but is {brief(given)}.", *place
        )
    arguments = dict(given)
    name = spelled(arguments.pop("type"), _TYPES, "layer", *place, "type")
    if key := CONTAINERS.get(name):
        refuse_unknown_keys(arguments, [key], *place)
        return {"type": name, key: _list(arguments.get(key), (*place, key))}
    signature = LAYERS[name]
    arguments = checked_arguments(arguments, signature.types, place)
    for required in signature.required:
        if required not in arguments:
            needs = ", ".join(signature.required)
            raise RefusalError(f"is missing. {name} needs {needs}.", *place, required)
    if name == "Slice" and "index" in arguments and arguments.keys() - {"dim", "index"}:
        raise RefusalError("takes an index, or start, stop and step, but not both.", *place)
    return {"type": name, **arguments}
