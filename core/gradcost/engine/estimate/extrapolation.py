"""Carry what a kernel does on two and three rows over to all of a call's rows."""

from collections.abc import Iterator
from typing import Any

from gradcost.engine.ops.forms import Call, Form, leaves

ROWS = (2, 3)


def smaller_calls(call: Call) -> Iterator[tuple[int, list[Call]]]:
    """Each reading of which tensors share the rows: their count, and the call with few of them."""
    largest = max(call.inputs, key=lambda form: form.bytes, default=None)
    if call.family.startswith("convolution"):
        batched = 1 + call.family.endswith("backward")
        rows, readings = call.args[0].shape[0], [call.args[:batched]]
    elif largest is not None and (axis := _row_axis(largest)) is not None:
        rows = largest.shape[axis]
        alike = [f for f in call.inputs if (a := _row_axis(f)) is not None and f.shape[a] == rows]
        readings = [tuple(alike), tuple(f for f in alike if len(f.shape) == len(largest.shape))]
    else:
        return
    for forms in readings if rows > ROWS[-1] else ():
        yield rows, [_with_rows(call, forms, count) for count in ROWS]


def along_a_line(at_two: int, at_three: int, rows: int) -> int:
    return max(0, at_three + (at_three - at_two) * (rows - ROWS[-1]))


def with_storages(result: Any, two: Any, three: Any, rows: int) -> Any:
    """A result may lie in a larger storage, as a mean does in that of its terms."""
    if type(result) is tuple and type(two) is tuple and len(result) == len(two):
        return tuple(with_storages(*own, rows) for own in zip(result, two, three, strict=True))
    if not (isinstance(result, Form) and isinstance(two, Form)) or two.storage_bytes <= two.bytes:
        return result
    return result._replace(storage_bytes=along_a_line(two.storage_bytes, three.storage_bytes, rows))


def _row_axis(form: Form) -> int | None:
    return next((axis for axis, size in enumerate(form.shape) if size > 1), None)


def _with_rows(call: Call, forms: tuple[Form, ...], count: int) -> Call:
    def changed(given: Any) -> Any:
        if not isinstance(given, Form):
            return tuple(map(changed, given)) if type(given) is tuple else given
        if not any(given is form for form in leaves(forms, Form)):
            return given
        axis = _row_axis(given) or 0
        return given._replace(shape=(*given.shape[:axis], count, *given.shape[axis + 1 :]))

    return call._replace(args=changed(call.args), keywords=changed(call.keywords))
