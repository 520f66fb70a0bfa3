"""A data-parallel spec as the config of `accelerate launch`, for those who use a Trainer."""

from math import ceil
from typing import Any

import yaml

from gradcost.spec import Spec
from gradcost.spec.techniques.data_parallel import GPUS_OF_A_MACHINE

_MIXED = {"amp-bf16": "bf16", "amp-fp16": "fp16"}
_DEEPSPEED = "accelerate has ZeRO-1 only through DeepSpeed, which may need other memory."
_PLAN = "Run the Trainer inside gradcost.auto_checkpoint, with the budget of the lines above."
_ONE_MACHINE = "On several machines, also set num_machines, machine_rank and main_process_ip."


def accelerate_config(spec: Spec, device: str) -> str | None:
    if (parallel := spec.data_parallel) is None:
        return None
    every_block = getattr(spec.strategy, "policy", None) == "blocks"
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if device == "cuda" else "MULTI_CPU",
        "num_machines": 1,
        "num_processes": parallel.devices,
        "mixed_precision": _MIXED.get(spec.precision, "no"),
        "use_cpu": device != "cuda",
    }
    if parallel.shards_weights:
        config["distributed_type"] = "FSDP"
        config["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": parallel.kind == "fsdp",
            "fsdp_activation_checkpointing": every_block,
            "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        }
    elif parallel.kind == "zero1":
        config |= {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 1}}
    arguments = [f"gradient_accumulation_steps={spec.accumulate}"]
    if spec.batch_size:
        size = ceil(spec.batch_size / parallel.devices / spec.accumulate)
        arguments.insert(0, f"per_device_train_batch_size={size}")
    arguments += ["gradient_checkpointing=True"] * (every_block and not parallel.shards_weights)
    comments = [
        "For a Trainer: accelerate launch --config_file THIS_FILE train.py",
        f"TrainingArguments: {', '.join(arguments)}",
        *[_PLAN] * (spec.strategy.kind == "checkpoint" and not every_block),
        *[_DEEPSPEED] * (parallel.kind == "zero1"),
        *[_ONE_MACHINE] * (parallel.devices > GPUS_OF_A_MACHINE),
    ]
    return "".join(f"# {line}\n" for line in comments) + yaml.safe_dump(config, sort_keys=False)
