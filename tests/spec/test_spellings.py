"""The settings of other libraries are read as those mean them, and no hint misleads."""

import copy
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcost import Spec, SpecError
from gradcost.spec import HfModel, Optimizer, parse_spec
from gradcost.spec.reader import load_spec
from gradcost.spec.spelling_table import RULES
from tests.support.specs import ROOT

GPT = {"kind": "zoo", "name": "gpt"}
HF = "model: {kind: hf, id: a/b}"


def test_the_two_specs_of_the_manual_are_the_same():
    page = (ROOT / "docs/reference/spellings.md").read_text(encoding="utf-8")
    theirs, ours = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert load_spec(theirs.encode()).model_dump() == load_spec(ours.encode()).model_dump()


def read(text):
    model = "" if "model" in text else "model: {kind: zoo, name: gpt}; "
    return load_spec(f"{model}{text}".replace("; ", "\n").encode())


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("device: gpu", "device: cuda"),
        ("device: cuda:0", "device: cuda"),
        ("accelerator: GPU; devices: 1; strategy: auto; num_nodes: 1", "device: cuda"),
        ("accelerator: cpu", "device: cpu"),
        (
            "per_device_train_batch_size: 3; gradient_accumulation_steps: 2; data_parallel: 4",
            "batch_size: 24; accumulate: 2; data_parallel: 4",
        ),
        ("micro_batch_size: 3; data_parallel: fsdp", "batch_size: 6; data_parallel: fsdp"),
        ("use_cpu: true", "device: cpu"),
        ("precision: bf16-mixed", "precision: amp-bf16"),
        ("precision: 16-mixed", "precision: amp-fp16"),
        ("precision: 16", "precision: amp-fp16"),
        ("precision: 16-true", "precision: fp16"),
        ("precision: bf16-true", "precision: bf16"),
        ("precision: 32-true", ""),
        ("precision: 64", "precision: fp64"),
        ("bf16: true; fp16: false", "precision: amp-bf16"),
        ("fp16: True; precision: 16-mixed", "precision: amp-fp16"),
        ("mixed_precision: bf16", "precision: amp-bf16"),
        ("mixed_precision: no", ""),
        ("torch_dtype: torch.bfloat16", "precision: bf16"),
        ("per_device_train_batch_size: 4", "batch_size: 4"),
        (
            "per_device_train_batch_size: 4; gradient_accumulation_steps: 3",
            "batch_size: 12; accumulate: 3",
        ),
        ("per_device_train_batch_size: 4; accumulate: 3", "batch_size: 12; accumulate: 3"),
        ("batch_size: 2; accumulate_grad_batches: 1", "batch_size: 2"),
        ("max_grad_norm: 0.5", "clip_norm: 0.5"),
        ("gradient_clip_val: 0; gradient_clip_algorithm: norm", ""),
        ("optim: adamw_torch; learning_rate: 2e-5", "optimizer: {kind: adamw, lr: 0.00002}"),
        ("optimizer: {kind: adamw_torch, lr: 1}", "optimizer: {kind: adamw, lr: 1}"),
        ("optim: adamw_torch_fused", "optimizer: {kind: adamw, implementation: fused}"),
        ("optim: sgd; optimizer: {momentum: 0.9}", "optimizer: {kind: sgd, momentum: 0.9}"),
        ("gradient_checkpointing: true", "strategy: {kind: checkpoint, policy: blocks}"),
        ("gradient_checkpointing: false; max_grad_norm:", ""),
        ("seq_len: 32", "model: {kind: zoo, name: gpt, args: {seq_len: 32}}"),
        (f"{HF}; max_seq_length: 32", "model: {kind: hf, id: a/b, seq_len: 32}"),
        ("max_length: 32; model_name_or_path: a/b", "model: {kind: hf, id: a/b, seq_len: 32}"),
        ("optimizer: {kind: sgd, learning_rate: 1}", "optimizer: {kind: sgd, lr: 1}"),
        ("use_peft: false; load_in_4bit: false; torch_compile: false", ""),
        ("optim: adamw_bnb_8bit", "optimizer: adamw-8bit"),
        ("optim: adafactor", "optimizer: Adafactor"),
        ("torch_compile: true; torch_compile_backend: inductor", "compile: true"),
        ("use_peft: true", "lora: 16"),
        ("load_in_4bit: true; bnb_4bit_quant_type: nf4; lora_r: 8", "quantize: nf4; lora: 8"),
        (
            "lora: 8; lora_alpha: 4; lora_dropout: 0.1; lora_target_modules: [q]",
            "lora: {rank: 8, alpha: 4, dropout: 0.1, targets: [q]}",
        ),
        (
            "lora: {r: 4, target_modules: q, use_dora: true}",
            "lora: {rank: 4, targets: q, dora: true}",
        ),
        ("run_name: 1.10", "name: '1.10'"),
    ],
)
def test_another_librarys_setting_is_stored_as_what_it_means(theirs, ours):
    assert read(theirs).model_dump() == read(ours).model_dump()


def test_the_meanings_are_in_the_fields():
    spec = read("bf16: true; per_device_train_batch_size: 2; accumulate_grad_batches: 8")
    assert (spec.precision, spec.batch_size, spec.accumulate) == ("amp-bf16", 16, 8)
    # Lightning takes it for autocast, but gradcost's own meaning is released.
    assert read("precision: bf16").precision == "bf16"


@pytest.mark.parametrize(
    ("text", "start", "way_out"),
    [
        ("batch_size: 8; accumulate_grad_batches: 4", "accumulate_grad_batches:", "accumulate: 4"),
        ("gradient_accumulation_steps: 4", "gradient_acc", "per_device_train_batch_size"),
        ("batch_size: 8; per_device_train_batch_size: 4", "per_device", "Keep one"),
        ("per_device_train_batch_size: two", "per_device", "'two'"),
        ("bf16: true; fp16: true", "fp16: means precision: 'amp-fp16'", "bf16 makes that"),
        ("bf16: true; precision: bf16", "bf16: means", "Keep one"),
        ("bf16: auto", "bf16: should be a valid boolean", ""),
        ("gradient_checkpointing: true; strategy: hbp", "gradient_checkpointing:", "Keep one"),
        ("learning_rate: 1e-4", "learning_rate:", "optimizer: adamw"),
        ("device: cuda:1", "device:", "CUDA_VISIBLE_DEVICES"),
        ("accelerator: tpu", "accelerator:", "cpu and cuda"),
        ("strategy: deepspeed_stage_2", "strategy:", "torchrun"),
        ("devices: 4", "devices:", "data_parallel"),
        ("micro_batch_size: 3; data_parallel: {devices: 0}", "data_parallel:", "is 0"),
        ("optim: paged_adamw_8bit", "optim:", "paged"),
        ("precision: amp", "precision:", "amp-bf16 or amp-fp16"),
        ("microbatches: 4", "microbatches: unknown key", ""),
        ("use_peft: false; lora_r: 8", "use_peft:", "Remove one"),
        ("load_in_8bit: true", "load_in_8bit:", "nf4"),
        ("torch_compile_mode: max-autotune", "torch_compile_mode:", "default mode"),
        ("dtype: auto", "dtype:", "bfloat16"),
        ("model: {kind: zoo, name: unet}; seq_len: 8", "seq_len:", "model.args"),
        ("model: {kind: hf, id: a/b, seq_len: 4}; max_length: 8", "max_length:", "Keep one"),
        ("output_dir: out; num_train_epochs: 3", "output_dir:", "also num_train_epochs"),
        ("enable_checkpointing: true", "enable_checkpointing:", "saving weights"),
    ],
)
def test_what_has_no_one_meaning_is_refused_under_the_key_that_was_typed(text, start, way_out):
    with pytest.raises(SpecError) as refusal:
        read(text)
    assert str(refusal.value).startswith(start) and way_out in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        *(f"optimizer: {kind}" for kind in ("radam", "adamax", "adamp", "lion", "sgdw")),
        *("device: xpu", "device: fpu", "precision: fp8", "precision: bf32", "precision: int8"),
        *("max_steps: 9", "sequence: 1", "workers: 2", "epochs: 1", "dropout: 0"),
        "model: {kind: zoo, name: resnet50}",
        "model: {kind: zoo, name: gpt3}",
        "model: {kind: zoo, name: gpt, args: {depth: 2}}",
        "model: {kind: layers, input_shape: [1], layers: [Conv4d]}",
    ],
)
def test_a_word_with_a_meaning_of_its_own_is_not_taken_for_a_slip(text):
    with pytest.raises(SpecError) as refusal:
        read(text)
    assert "Did you mean" not in str(refusal.value) and "nearest" not in str(refusal.value)


def test_sections_may_be_objects():
    spec = Spec(model=HfModel(id="a/b"), optimizer=Optimizer(kind="sgd"), seq_len=16, device="gpu")
    assert (spec.model.seq_len, spec.optimizer.kind, spec.device) == (16, "sgd", "cuda")


ODD = yaml.safe_load("[null, true, -1, 2, 0.5, '', x, sgd, [], [[]], {}, {kind: []}, {1: 2}]")
KEYS = st.sampled_from([*RULES, "model", "lora", "accumulate", "batch_size"])


@settings(max_examples=300, derandomize=True)
@given(st.dictionaries(KEYS, st.sampled_from(ODD), max_size=3))
def test_any_value_is_read_or_refused_and_the_document_is_left_as_it_was(fields):
    document = {"model": dict(GPT), **copy.deepcopy(fields)}
    try:
        spec = parse_spec(document)
    except SpecError as error:
        assert ": " in str(error)
    else:
        assert parse_spec(spec.model_dump(mode="json")).model_dump() == spec.model_dump()
    assert document == {"model": GPT, **fields}
