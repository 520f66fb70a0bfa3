"""Say each saving as a piece of advice: with fields for a job, and with code for a loop."""

from typing import Any, NamedTuple

from gradcost.engine.measure.advice.savings import Lever, Saving
from gradcost.errors import SpecError
from gradcost.profile import Advice
from gradcost.spec import HfModel, Spec, parse_spec

MOST_ADVICE = 3
# Of the peak. A smaller saving is not worth a change.
_LEAST_SHARE = 0.03


class _Words(NamedTuple):
    finding: str
    fields: str
    code: str
    change: dict[str, Any]


_WORDS: dict[Lever, _Words] = {
    "logits": _Words(
        "The logits and their loss are {share} of the peak.",
        "Set chunked_loss: true, which never holds them whole.",
        "Run the loop inside `with gradcost.chunked_loss(model):`, which never holds them whole.",
        {"chunked_loss": True},
    ),
    "outputs": _Words(
        "The model's outputs{source} stay alive through backward and into the next step.",
        "Set keep_outputs: false, and in your loop keep only the loss.",
        "Keep only the loss, as in `loss = model(**batch).loss`, or `del` them before backward.",
        {"keep_outputs": False},
    ),
    "cache": _Words(
        "The KV cache is on, and training does not use it.",
        "Set use_cache: false in model.config.",
        "Set `model.config.use_cache = False`.",
        {"model": {"config": {"use_cache": False}}},
    ),
    "gradients": _Words(
        "The last step's gradients are still alive in the forward pass.",
        "",
        "Call `optimizer.zero_grad()` before the forward pass.",
        {},
    ),
    "blocks": _Words(
        "What the model's blocks keep for backward is {share} of the peak. Gradient checkpointing "
        "computes it again, for about a third more time.",
        "Set strategy: {kind: checkpoint, policy: blocks}.",
        'Run the loop inside `with gradcost.auto_checkpoint(model, policy="blocks"):`.',
        {"strategy": {"kind": "checkpoint", "policy": "blocks"}},
    ),
    "fused": _Words(
        "The peak is in the optimizer's temporary tensors, and a fused optimizer has none.",
        "Set optimizer.implementation: fused.",
        "Give Adam or AdamW `fused=True`.",
        {"optimizer": {"implementation": "fused"}},
    ),
    "8-bit": _Words(
        "Adam's state is {share} of the peak. In 8 bits it is smaller, which changes the numerics.",
        "Set optimizer.kind: adamw-8bit.",
        "Use `bitsandbytes.optim.AdamW8bit`.",
        {"optimizer": {"kind": "adamw-8bit", "implementation": None}},
    ),
}
# `auto_checkpoint` measures as it plans, so a script that used it could not be estimated again.
_BLOCKS_OF_AN_ESTIMATE = _WORDS["blocks"]._replace(
    code="Call each block as `torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)`, "
    "or call a Hugging Face model's `gradient_checkpointing_enable()`."
)


def gets_advice(spec: Spec) -> bool:
    """Other steps would use the room for speed, or are of a kind that no advice goes with."""
    return spec.strategy.kind == "plain" or getattr(spec.strategy, "policy", None) == "blocks"


def advice_of(savings: list[Saving], peak_bytes: int, spec: Spec, is_loop: bool) -> list[Advice]:
    """The largest first, except that what changes the numerics comes last."""
    found = []
    for saving in sorted(savings, key=lambda own: (own.lever == "8-bit", -own.bytes)):
        is_estimated_block = spec.estimate and saving.lever == "blocks"
        words = _BLOCKS_OF_AN_ESTIMATE if is_estimated_block else _WORDS[saving.lever]
        has_fields = not is_loop and _has_fields(saving.lever, spec)
        if saving.bytes < _LEAST_SHARE * peak_bytes or (has_fields and _is_refused(words, spec)):
            continue
        finding = words.finding.format(
            share=f"{saving.at_peak_bytes / peak_bytes:.0%}",
            source=f", made at {saving.source}," if saving.source else "",
        )
        how, change = (words.fields, words.change) if has_fields else (words.code, {})
        found.append(Advice(message=f"{finding} {how}", change=change, bytes=saving.bytes))
    return found[:MOST_ADVICE]


def with_change(fields: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
    inner = {
        name: with_change(fields[name], own)
        for name, own in change.items()
        if isinstance(own, dict) and isinstance(fields.get(name), dict)
    }
    return fields | change | inner


def _has_fields(lever: Lever, spec: Spec) -> bool:
    has = {
        "outputs": spec.keep_outputs,
        "cache": isinstance(spec.model, HfModel) and spec.model.config is not None,
        "gradients": False,
        "fused": spec.optimizer.kind != "none",
        "8-bit": spec.optimizer.kind != "none",
    }
    return has.get(lever, True)


def _is_refused(words: _Words, spec: Spec) -> bool:
    """Or the spec says so already."""
    try:
        return parse_spec(with_change(spec.model_dump(mode="json"), words.change)) == spec
    except SpecError:
        return True
