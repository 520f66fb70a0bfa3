"""`gradcost run --gpu` and `gradcost ci` on CUDA scripts that know nothing of gradcost."""

import json
import os
from math import prod

import pytest

from benchmarks.ci_project import Project
from gradcost import JobFailedError
from gradcost.engine.script.result import Ending, write_result
from gradcost.spec import parse_spec
from gradcost.wire import Request
from tests.cli.test_ci import ci
from tests.support.processes import gradcost

# Its first import brings torch, and its weights would fill most machines.
FINE_TUNE = """\
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments
import resource, torch
from peft import LoraConfig, get_peft_model

four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
model = AutoModelForCausalLM.from_pretrained(
    "model", dtype=torch.bfloat16, quantization_config=four_bits, device_map="auto"
)
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj"], task_type="CAUSAL_LM"))
rows = [{"input_ids": [1, 2, 3, 4] * 8, "labels": [1, 2, 3, 4] * 8}] * 64
arguments = TrainingArguments(
    "out", bf16=True, optim="paged_adamw_8bit", dataloader_num_workers=1, logging_steps=1,
    save_steps=1, save_total_limit=1, report_to=[],
)
print("resident", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
Trainer(model, arguments, train_dataset=rows).train()
"""
WIDTH, INNER, VOCABULARY = 16384, 2**19, 1024
MATRICES = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
}
TRAIN = """\
from os import remove
import torch
from torch import nn

remove("last.pt")
model = nn.Linear(2**15, 2**15, bias=False).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(3):
    model(torch.randn(2, 2**15).cuda()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.save(model.state_dict(), "last.pt")
model.weight[model.weight > 0]
"""


def write_model(folder):
    """Its file of weights is a hole."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "vocab_size": VOCABULARY}
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 128, **sizes}
    norms = ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm")
    shapes = {f"model.layers.0.{name}": shape for name, shape in MATRICES.items()}
    shapes |= {f"model.{name}": (WIDTH,) for name in norms}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, WIDTH))
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * prod(shape)]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)


def test_a_trainer_is_estimated_without_its_weights_and_leaves_its_checkpoints(tmp_path):
    write_model(tmp_path / "model")
    (tmp_path / "train.py").write_text(FINE_TUNE)
    (tmp_path / "out/checkpoint-1").mkdir(parents=True)
    (real := tmp_path / "out/checkpoint-1/adapter_model.safetensors").write_text("real")
    flags = ["--json", "--gpu", "h100-80gb", "--steps", "3"]
    offline = {"HF_HUB_OFFLINE": "1"}
    done = gradcost("run", *flags, "train.py", cwd=tmp_path, environment=offline)
    assert done.returncode == 0, done.stderr
    profile = json.loads(done.stdout)
    # Half a byte a weight and a float32 for 64 of them, the rest in bfloat16, and the adapter.
    packed = sum(map(prod, MATRICES.values()))
    expected = packed // 2 + packed // 16 + 2 * (2 * VOCABULARY + 3) * WIDTH + 4 * 2 * 8 * WIDTH
    # Each matrix also has a block for its 16 levels.
    assert profile["memory"]["at_peak"]["parameters"] == expected + 512 * len(MATRICES)
    assert profile["estimated"] and profile["memory"]["fits_gpu"]
    assert int(done.stderr.split("resident ")[1].split()[0]) < 2**21
    assert real.read_text() == "real"
    assert not list((tmp_path / "out").glob("checkpoint-2/*"))


def test_a_script_that_misses_its_gpu_is_pointed_to_the_flag(tmp_path):
    request = Request(spec=parse_spec({"model": {"kind": "script", "command": "python a.py"}}))
    ending = Ending(1, [], "AssertionError: Torch not compiled with CUDA enabled", [])
    with pytest.raises(JobFailedError, match="Add --gpu NAME"):
        write_result(tmp_path, request, ending)


def test_a_free_runner_guards_a_gpu_script(tmp_path):
    project = Project(tmp_path / "project", specs=())
    spec = "model: {kind: script, command: [python, train.py]}\ngpu: rtx-4090\n"
    project.commit(
        {"gradcost.toml": '[spec."train.yaml"]\nmax_peak = "16GiB"\n', "last.pt": "real"}
    )
    project.commit({"train.py": TRAIN, "train.yaml": spec})
    done, verdict = ci(project.root, "--base", "HEAD^", "train.yaml")
    (result,) = verdict["results"]
    assert (done.returncode, result["outcome"]) == (1, "regressed")
    # The weight, its gradient and two moments, beside cuBLAS's workspace and the batch.
    assert result["estimated"] and 0 < result["peak_bytes"] - 4 * 4 * 2**30 < 20 * 2**20
    assert any("first 3 steps" in note and "at train.py:13: " in note for note in result["notes"])
    assert (project.root / "last.pt").read_text() == "real"


def test_a_script_that_plans_its_checkpoints_is_told_what_an_estimate_follows(tmp_path):
    # In a process of its own, because the planner is first imported while torch is patched.
    (tmp_path / "train.py").write_text(
        "import gradcost, torch\n"
        "model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).cuda()\n"
        "with gradcost.auto_checkpoint(model, policy='blocks'):\n"
        "    model(torch.ones(8).cuda())\n"
    )
    done = gradcost("run", "--gpu", "t4", "train.py", cwd=tmp_path)
    assert done.returncode == 1 and "not_estimable" in done.stderr, done.stderr
    assert "train.py:4" in done.stderr and "use torch.utils.checkpoint" in done.stderr
