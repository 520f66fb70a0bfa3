"""What each setting of Lightning, transformers, TRL and accelerate means in a spec."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from gradcost.spec.arguments import checked
from gradcost.spec.names import RefusalError, brief, folded
from gradcost.spec.section import Count, Number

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
SIZE, COUNT = "per_device_train_batch_size", "gradient_accumulation_steps"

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


def renamed(field: str, kind: object = Any) -> Rule:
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
    "run_name": renamed("name"),
    "seed_everything": renamed("seed"),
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
    "learning_rate lr": renamed("optimizer.lr", Annotated[Number, Field(ge=0)]),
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
    "lora_r": renamed("lora.rank", Count),
    "lora_alpha": renamed("lora.alpha", Number),
    "lora_dropout": renamed("lora.dropout", Number),
    "lora_target_modules": renamed("lora.targets"),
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
    "use_peft": renamed("use_peft", bool),
    "seq_len max_seq_length max_length block_size": renamed("seq_len", Count),
    "per_device_train_batch_size micro_batch_size": renamed(SIZE, Count),
    "gradient_accumulation_steps accumulate_grad_batches": renamed(COUNT, Count),
}
RULES = {key: rule for keys, rule in _KEYS.items() for key in keys.split()}
# The keys of peft's LoraConfig and of an optimizer, inside the section that they describe.
INNER = {
    "optimizer": {"learning_rate": "lr"},
    "lora": {
        "r": "rank",
        "lora_alpha": "alpha",
        "lora_dropout": "dropout",
        "target_modules": "targets",
        "use_dora": "dora",
    },
}

OF_THE_RUN = re.compile(
    r"(logging|save|hub|dataloader|warmup|lr_scheduler|log|limit_(train|val|test))_\w+"
    r"|eval_(strategy|steps)|evaluation_strategy|per_device_eval_batch_size|val_check_interval"
    r"|((num_train|num|max|min)_)?epochs|output_dir|default_root_dir|report_to|push_to_hub|logger"
)
