"""Read the settings of Lightning, transformers, TRL and accelerate as those libraries mean them.

People copy these from a training script, and the field that looks most alike often means something
else: `bf16-mixed` is `amp-bf16`, not `bf16`. A spec is stored in gradcost's own spelling.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gradcost.spec.arguments import checked
from gradcost.spec.names import RefusalError, brief, folded
from gradcost.spec.section import Section
from gradcost.spec.spelling_table import COUNT, INNER, OF_THE_RUN, RULES, SIZE, Rule, renamed
from gradcost.spec.techniques.data_parallel import OptionalDataParallel
from gradcost.spec.zoo_table import ZOO

# The key that a bare value stands for, as in `optimizer: adamw`.
_SHORT = {"optimizer": "kind", "strategy": "kind", "lora": "rank"}
_TRL_RANK = 16


def respelled(given: Mapping[str, Any]) -> dict[str, Any]:
    """A spec's top level, in gradcost's own keys and values."""
    if idle := [key for key in given if OF_THE_RUN.fullmatch(str(key))]:
        others = f", and also {', '.join(key[:80] for key in idle[1:30])}" * bool(idle[1:])
        raise RefusalError(f"has no effect on a single step. Remove it{others}.", idle[0])
    fields, origins = dict(given), dict[str, str]()
    typed = _taken_out(fields)
    for key, (rule, value) in typed.items():
        with _blamed_on(key):
            for path, setting in ({} if value is None else rule(value)).items():
                _set(fields, path, setting, origins)
                origins[path] = key
    if "optimizer.lr" in origins and fields["optimizer"].get("kind") in (None, "none"):
        raise RefusalError(
            "needs an optimizer, and by default a spec has none. Add optimizer: adamw.",
            origins["optimizer.lr"],
        )
    with _blamed_on(origins.get("use_peft")):
        _settle_lora(fields)
    with _blamed_on(origins.get("seq_len")):
        _settle_length(fields, origins)
    devices = _devices(fields) if SIZE in fields else 1
    with _blamed_on(origins.get(SIZE) or origins.get(COUNT)):
        _settle_batch(fields, origins, devices)
    return fields


def _taken_out(fields: dict[str, Any]) -> dict[str, tuple[Rule, object]]:
    """Remove the values that have a rule. A section that is written out keeps its other keys."""
    typed = {
        key: (rule, fields.pop(key))
        for key, rule in RULES.items()
        if key in fields and not (key in _SHORT and isinstance(fields[key], Mapping | Section))
    }
    for name, keys in INNER.items():
        if isinstance(fields.get(name), Mapping):
            section = fields[name] = dict(fields[name])
            for key in sorted(keys.keys() & section.keys()):
                typed[f"{name}.{key}"] = (renamed(f"{name}.{keys[key]}"), section.pop(key))
            if name == "optimizer":
                typed = {"optimizer.kind": (RULES[name], section.pop("kind", None))} | typed
    return typed


@contextmanager
def _blamed_on(key: str | None) -> Iterator[None]:
    try:
        yield
    except RefusalError as error:
        raise RefusalError(str(error), str(key)) from None


def _set(fields: dict[str, Any], path: str, value: object, origins: Mapping[str, str]) -> None:
    *sections, last = path.split(".")
    for name in sections:
        held = fields.get(name)
        if held is not None and not isinstance(held, Mapping | Section):
            held = {_SHORT.get(name, "kind"): held}
        # A copy, since the document is the caller's.
        fields[name] = dict(held or {})
        fields = fields[name]
    if (own := fields.get(last)) is not None and folded(str(own)) != folded(str(value)):
        other = f"{origins[path]} makes that" if origins.get(path, path) != path else "that is"
        raise RefusalError(f"means {path}: {brief(value)}, but {other} {brief(own)}. Keep one.")
    fields[last] = value


def _settle_lora(fields: dict[str, Any]) -> None:
    has_lora = fields.pop("use_peft", None)
    if has_lora and not fields.get("lora"):
        _set(fields, "lora.rank", _TRL_RANK, {})
    elif has_lora is False and fields.get("lora"):
        raise RefusalError("is false, but LoRA has settings. Remove one or the other.")


def _settle_length(fields: dict[str, Any], origins: Mapping[str, str]) -> None:
    if (length := fields.pop("seq_len", None)) is None or fields.get("model") is None:
        return
    model = dict(fields["model"]) if isinstance(fields["model"], Mapping | Section) else {}
    kind, name = (folded(str(model.get(key))) for key in ("kind", "name"))
    if kind == "hf":
        _set(fields, "model.seq_len", length, origins)
    elif kind == "zoo" and "seq_len" in ZOO.get(name, ()):
        _set(fields, "model.args.seq_len", length, origins)
    else:
        raise RefusalError(
            "is for an hf model or the zoo's GPTs. Other models take their sizes from "
            "model.input_shape, model.args or their command."
        )


def _devices(fields: Mapping[str, Any]) -> int:
    parallel = checked(fields.get("data_parallel"), OptionalDataParallel, "data_parallel")
    return parallel.devices if parallel else 1


def _settle_batch(fields: dict[str, Any], origins: Mapping[str, str], devices: int) -> None:
    """Those libraries run more batches in a step, where `accumulate` cuts one batch."""
    size, count = fields.pop(SIZE, None), fields.pop(COUNT, None)
    if size is None and count in (None, 1):
        if count:
            _set(fields, "accumulate", count, origins)
        return
    if size is None:
        raise RefusalError(
            f"runs {count} batches in a step, but batch_size is the whole step's. Give one "
            f"batch's size as per_device_train_batch_size, or write accumulate: {count} to cut "
            "batch_size into slices."
        )
    if count:
        _set(fields, "accumulate", count, origins)
    elif not isinstance(count := fields.get("accumulate") or 1, int):
        raise RefusalError(f"needs a whole number for accumulate, which is {brief(count)}.")
    _set(fields, "batch_size", size * count * devices, origins)
