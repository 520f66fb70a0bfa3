"""Read the settings of Lightning, transformers, TRL and accelerate as those libraries mean them.

People copy these from a training script, and the field that looks most alike often means something
else: `bf16-mixed` is `amp-bf16`, not `bf16`. A spec is stored in gradcost's own spelling.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import Field

from gradcost.spec.arguments import checked
from gradcost.spec.names import RefusalError, brief, folded
from gradcost.spec.section import Count, Number, Section
from gradcost.spec.techniques.data_parallel import OptionalDataParallel
from gradcost.spec.zoo_table import ZOO

# Values, by the dotted path of the field that each goes to.
Settings = dict[str, object]
Rule = Callable[[Any], Settings]
# By a pattern for the folded value: what it sets, or why it is refused.
Meanings = dict[str, Settings | str]

_AS_SCRIPT = "To measure it, run your own script: gradcost run -- python train.py"
_SEVERAL = (
    "a spec says this as data_parallel: {kind: ddp, devices: 8}, or with zero1, zero2 or fsdp, and "
    "its batch_size is that of all devices. Or measure your script: gradcost run -- torchrun …"
)
_COMPILES = f"a spec compiles only with inductor's default mode. {_AS_SCRIPT}"
_BLOCKS: Settings = {"strategy.kind": "checkpoint", "strategy.policy": "blocks"}
# The key that a bare value stands for, as in `optimizer: adamw`.
_SHORT = {"optimizer": "kind", "strategy": "kind", "lora": "rank"}
_TRL_RANK = 16
_SIZE, _COUNT = "per_device_train_batch_size", "gradient_accumulation_steps"

_DEVICES: Meanings = {
    "gpu|cuda:0": {"device": "cuda"},
    r"(cuda|gpu):\d+": "a spec cannot pick a GPU. Use cuda, and set CUDA_VISIBLE_DEVICES.",
    "mps|tpu|xla|xpu|npu|hpu|ipu": "gradcost measures only on cpu and cuda.",
}
_DTYPES: Meanings = {
    "(torch.)?(float32|float|fp32)": {"precision": "fp32"},
    "(torch.)?(float64|double|fp64)": {"precision": "fp64"},
    "(torch.)?(bfloat16|bf16)": {"precision": "bf16"},
    "(torch.)?(float16|half|fp16)": {"precision": "fp16"},
}
_PRECISIONS: Meanings = _DTYPES | {
    "(fp)?32(true)?": {"precision": "fp32"},
    "(fp)?64(true)?": {"precision": "fp64"},
    "bf16true": {"precision": "bf16"},
    "(fp)?16true": {"precision": "fp16"},
    "bf16mixed": {"precision": "amp-bf16"},
    "16|(fp)?16mixed": {"precision": "amp-fp16"},
    "amp|mixed": "autocast needs a dtype. Use amp-bf16 or amp-fp16.",
    "tf32": "TF32 changes the kernels and no tensor's size. Use fp32.",
    "fp8|transformerengine.*": f"a spec has no 8-bit floats. {_AS_SCRIPT}",
}
_AUTOCASTS: Meanings = {
    "no|false": {},
    "bf16": {"precision": "amp-bf16"},
    "fp16": {"precision": "amp-fp16"},
    ".*": "gradcost takes no, bf16 or fp16 here.",
}
_OPTIMIZERS: Meanings = {
    "adamwtorch|torch.optim.adamw": {"optimizer.kind": "adamw"},
    "adamwtorchfused": {"optimizer.kind": "adamw", "optimizer.implementation": "fused"},
    "adamwbnb8bit|adamw8bit": {"optimizer.kind": "adamw-8bit"},
    "torch.optim.adam": {"optimizer.kind": "adam"},
    "torch.optim.sgd": {"optimizer.kind": "sgd"},
    "paged.*": (
        "a paged optimizer keeps its state outside torch's allocator. Name one that is not paged, "
        f"such as adamw-8bit. {_AS_SCRIPT}"
    ),
    "(n|r|sparse)adam|adam(ax|p|s|8bit)|ada(grad|delta|n)|(a|sign)sgd|sgd[pw]|lion.*|lamb": (
        f"a spec has no such optimizer. Return it from a python factory. {_AS_SCRIPT}"
    ),
}
_STRATEGIES: Meanings = {
    "auto|singledevice": {},
    "(gradient|activation)checkpointing": _BLOCKS,
    "(ddp|fsdp|deepspeed|zero[0-3]).*|dp": _SEVERAL,
}
_LOSSES: Meanings = {
    r"(torch\.)?(nn\.)?crossentropyloss|ce": {"loss": "cross_entropy"},
    r"(torch\.)?(nn\.)?mseloss": {"loss": "mse"},
}


def _choice(field: str | None, meanings: Meanings) -> Rule:
    """What has no meaning here goes to `field` as it is, to be validated there."""

    def rule(value: object) -> Settings:
        text = folded(str(value)[:200])
        meaning = next((m for key, m in meanings.items() if re.fullmatch(key, text, re.S)), None)
        if isinstance(meaning, str):
            raise RefusalError(f"is {brief(value)}, but {meaning}")
        return {field: value} if field and meaning is None else meaning or {}

    return rule


def _flag(meaning: Settings | str) -> Rule:
    rule = _choice(None, {"true": meaning})
    return lambda value: rule(checked(value, bool))


def _renamed(field: str, kind: object = Any) -> Rule:
    return lambda value: {field: checked(value, kind)}


def _clipping(value: object) -> Settings:
    """In both libraries, zero turns it off."""
    norm = checked(value, Annotated[Number, Field(ge=0)])
    return {"clip_norm": norm} if norm else {}


def _refused(why: str) -> Rule:
    return _choice(None, {".*": why})


# Lightning's and transformers' keys, and those of gradcost's that take their values.
_KEYS: dict[str, Rule] = {
    "device accelerator": _choice("device", _DEVICES),
    "precision": _choice("precision", _PRECISIONS),
    "optimizer optim": _choice("optimizer.kind", _OPTIMIZERS),
    "strategy": _choice("strategy", _STRATEGIES),
    "loss": _choice("loss", _LOSSES),
    "model_name_or_path": lambda name: {"model.kind": "hf", "model.id": checked(name, str)},
    "run_name": _renamed("name"),
    "seed_everything": _renamed("seed"),
    "use_cpu no_cuda": _flag({"device": "cpu"}),
    "bf16": _flag({"precision": "amp-bf16"}),
    "fp16": _flag({"precision": "amp-fp16"}),
    "mixed_precision": _choice(None, _AUTOCASTS),
    "dtype torch_dtype": _choice(
        None, _DTYPES | {".*": "no weights are loaded. Name a dtype, such as bfloat16."}
    ),
    "gradient_checkpointing activation_checkpointing": _flag(_BLOCKS),
    "max_grad_norm gradient_clip_val": _clipping,
    "gradient_clip_algorithm": _choice(
        None, {"norm": {}, ".*": "a spec clips only by norm. Use norm."}
    ),
    "learning_rate lr": _renamed("optimizer.lr", Annotated[Number, Field(ge=0)]),
    "torch_compile": _flag({"compile": True}),
    "torch_compile_backend": _choice(None, {"inductor": {"compile": True}, ".*": _COMPILES}),
    "torch_compile_mode": _choice(None, {"default": {"compile": True}, ".*": _COMPILES}),
    "use_liger_kernel": _flag(
        "a spec has no Liger kernels. For the same saving on the logits, use chunked_loss: true."
    ),
    "load_in_4bit": _flag({"quantize": "nf4"}),
    "load_in_8bit": _flag(f"a spec quantizes only to 4 bits, with quantize: nf4. {_AS_SCRIPT}"),
    # Their sizes are the same, and it does nothing without load_in_4bit.
    "bnb_4bit_quant_type": _choice(None, {"nf4|fp4": {}, ".*": "it should be nf4 or fp4."}),
    "lora_r": _renamed("lora.rank", Count),
    "lora_alpha": _renamed("lora.alpha", Number),
    "lora_dropout": _renamed("lora.dropout", Number),
    "lora_target_modules": _renamed("lora.targets"),
    "use_dora": _flag({"lora.dora": True}),
    "devices num_nodes gpus num_processes": _choice(None, {r"1|\[0\]": {}, ".*": _SEVERAL}),
    "fsdp deepspeed": _choice(None, {"|false": {}, ".*": _SEVERAL}),
    "attn_implementation use_cache": _refused(
        "it belongs in an hf model's inline config. Move it to model.config."
    ),
    "weight_decay adam_beta1 adam_beta2 adam_epsilon": _refused(
        "a spec's optimizer keeps torch's default. Remove it, or return your own optimizer from "
        "a python factory."
    ),
    "max_steps": _refused("the length of a run does not change a step. Remove it."),
    "enable_checkpointing": _refused("saving weights is not part of a step. Remove it."),
    "trainer training_args": _refused("a spec has no such section. Move its keys to the top."),
    # These depend on other fields, and are settled last.
    "use_peft": _renamed("use_peft", bool),
    "seq_len max_seq_length max_length block_size": _renamed("seq_len", Count),
    "per_device_train_batch_size micro_batch_size": _renamed(_SIZE, Count),
    "gradient_accumulation_steps accumulate_grad_batches": _renamed(_COUNT, Count),
}
RULES = {key: rule for keys, rule in _KEYS.items() for key in keys.split()}
# The keys of peft's LoraConfig and of an optimizer, inside the section that they describe.
_INNER = {
    "optimizer": {"learning_rate": "lr"},
    "lora": {
        "r": "rank",
        "lora_alpha": "alpha",
        "lora_dropout": "dropout",
        "target_modules": "targets",
        "use_dora": "dora",
    },
}

_OF_THE_RUN = re.compile(
    r"(logging|save|hub|dataloader|warmup|lr_scheduler|log|limit_(train|val|test))_\w+"
    r"|eval_(strategy|steps)|evaluation_strategy|per_device_eval_batch_size|val_check_interval"
    r"|((num_train|num|max|min)_)?epochs|output_dir|default_root_dir|report_to|push_to_hub|logger"
)


def respelled(given: Mapping[str, Any]) -> dict[str, Any]:
    """A spec's top level, in gradcost's own keys and values."""
    if idle := [key for key in given if _OF_THE_RUN.fullmatch(str(key))]:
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
    devices = _devices(fields) if _SIZE in fields else 1
    with _blamed_on(origins.get(_SIZE) or origins.get(_COUNT)):
        _settle_batch(fields, origins, devices)
    return fields


def _taken_out(fields: dict[str, Any]) -> dict[str, tuple[Rule, object]]:
    """Remove the values that have a rule. A section that is written out keeps its other keys."""
    typed = {
        key: (rule, fields.pop(key))
        for key, rule in RULES.items()
        if key in fields and not (key in _SHORT and isinstance(fields[key], Mapping | Section))
    }
    for name, keys in _INNER.items():
        if isinstance(fields.get(name), Mapping):
            section = fields[name] = dict(fields[name])
            for key in sorted(keys.keys() & section.keys()):
                typed[f"{name}.{key}"] = (_renamed(f"{name}.{keys[key]}"), section.pop(key))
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
    size, count = fields.pop(_SIZE, None), fields.pop(_COUNT, None)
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
