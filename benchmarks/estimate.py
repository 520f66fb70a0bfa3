"""Estimated against measured peaks, and what a large model's estimate takes.

python -m benchmarks.estimate [errors] [large] [repeats]

The errors are of the GPU where there is one.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from gradcost import read_spec
from gradcost.engine.estimate import kernel_model
from gradcost.engine.run import Request, run
from gradcost.errors import EstimateError, GradcostError
from gradcost.launch import ForkServer, Launch, supervise
from gradcost.launch.environment import callers_environment
from gradcost.spec import parse_spec


def hf(model_type, task, seq_len=256, **config):
    model = {"kind": "hf", "config": {"model_type": model_type, **config}, "task": task}
    return {"model": model | {"seq_len": seq_len}, "batch_size": 4}


SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
TEXT = {**SIZES, "num_hidden_layers": 4, "vocab_size": 8192}
SEQ2SEQ = {"d_model": 256, "vocab_size": 8192}
IMAGES = {"task": "image-classification", "seq_len": None}
LSTM = {"type": "LSTM", "input_size": 128, "hidden_size": 256, "num_layers": 2, "batch_first": True}
MODELS = {
    "GPT-2": {"model": {"kind": "zoo", "name": "gpt2"}, "batch_size": 4},
    "Llama": hf("llama", "causal-lm", **TEXT, num_key_value_heads=2),
    "Gemma 2": hf("gemma2", "causal-lm", **TEXT, num_key_value_heads=2, head_dim=64),
    "GPT-NeoX": hf("gpt_neox", "causal-lm", **TEXT),
    "BERT": hf("bert", "masked-lm", **TEXT),
    "DeBERTa-v2": hf("deberta-v2", "masked-lm", **TEXT),
    "T5": hf("t5", "seq2seq", **SEQ2SEQ, d_ff=1024, num_layers=3, num_heads=4),
    "BART": hf("bart", "seq2seq", **SEQ2SEQ, encoder_layers=2, decoder_layers=2),
    "ViT": hf("vit", **IMAGES, **SIZES, num_hidden_layers=4),
    "Swin": hf("swin", **IMAGES, embed_dim=48, depths=[1, 1, 2, 1]),
    "ConvNeXt": hf("convnext", **IMAGES, depths=[1, 1, 2, 1]),
    "MobileNetV2": hf("mobilenet_v2", **IMAGES),
    "ResNet-56": {"model": {"kind": "zoo", "name": "resnet56"}, "batch_size": 32},
    "U-Net": {"model": {"kind": "zoo", "name": "unet"}, "batch_size": 4},
    "LSTM": {
        "model": {"kind": "layers", "layers": [LSTM], "input_shape": [100, 128]},
        "batch_size": 32,
        "loss": "mse",
    },
}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8}
LLAMA_405B = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126}
LLAMA_405B |= {"num_attention_heads": 128, "num_key_value_heads": 8, "vocab_size": 128256}


def peak_of(spec, **more):
    return run(Request(spec=spec | {"steps": 1, "device": "auto"} | more)).profile.memory.peak_bytes


def errors():
    """Also with no trial run of any kernel, as for a model whose every layer is large."""
    found = {"estimate": [], "from shapes alone": []}
    for name, model in MODELS.items():
        for optimizer in ("none", "adamw"):
            spec = model | {"optimizer": optimizer}
            measured, words = peak_of(spec), []
            for kind, most_bytes in zip(found, (kernel_model.TRIAL_BYTES, 0), strict=True):
                with patch.object(kernel_model, "TRIAL_BYTES", most_bytes):
                    try:
                        error = peak_of(spec, estimate=True) / measured - 1
                    except EstimateError:
                        words.append(f"{kind} refused")
                        continue
                found[kind].append(abs(error))
                words.append(f"{kind} {error:+.3%}")
            print(f"{name}, {optimizer}: {measured / 1e6:.1f} MB; {'; '.join(words)}", flush=True)
    for kind, sizes in found.items():
        print(f"{kind}: median {statistics.median(sizes):.3%}, worst {max(sizes):.3%}")


def watched(spec):
    """A cold `gradcost run`: its profile, its seconds, and the most that all its processes held."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "out"), "w+") as output:
        (file := Path(folder, "spec.json")).write_text(json.dumps(spec))
        command, start = [sys.executable, "-m", "gradcost", "run", file, "--json"], time.monotonic()
        process, most_bytes = psutil.Popen(command, stdout=output, stdin=subprocess.DEVNULL), 0
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                most_bytes = max(most_bytes, sum(member.memory_info().rss for member in family))
            time.sleep(0.02)
        output.seek(0)
        return json.load(output), time.monotonic() - start, most_bytes


def large():
    example = read_spec(Path(__file__).parents[1] / "examples/llama-7b.yaml").model_dump(
        mode="json"
    )

    def llama(sizes, **more):
        return {"model": example["model"] | {"config": example["model"]["config"] | sizes} | more}

    largest = llama(LLAMA_405B, seq_len=8192) | {"batch_size": 8, "precision": "amp-bf16"}
    for title, changes in {
        "7B, fp32, for this CPU": {"device": "cpu", "precision": "fp32"},
        "7B, bf16, for CUDA": {},
        "7B, checkpointed": {
            "strategy": {"kind": "checkpoint", "step_budget": "90%"},
            "batch_size": 4,
        },
        "7B, in 4 stages": {"strategy": {"kind": "pipeline", "stages": 4}, "batch_size": 4},
        "70B, bf16, for CUDA": llama(LLAMA_70B),
        "405B, amp-bf16, 8 samples of 8,192 tokens": largest,
    }.items():
        profile, seconds, rss = watched(example | changes)
        peak = profile.get("error") or f"{profile['memory']['peak_bytes'] / 1e9:.1f} GB"
        print(f"{title}: {peak}, in {seconds:.0f} s and {rss / 2**20:.0f} MiB of RSS", flush=True)


def repeats(count=200):
    """A small model in slices, whose tensors' addresses are soon used again."""
    sizes = [(64, 256), (256, 256), (256, 10)]
    linear = [{"type": "Linear", "in_features": i, "out_features": o} for i, o in sizes]
    layers = [linear[0], "ReLU", linear[1], "ReLU", linear[2]]
    model = {"kind": "layers", "input_shape": [64], "layers": layers}
    fields = {"batch_size": 512, "optimizer": "adam", "accumulate": 4, "estimate": True}
    spec = parse_spec({"model": model, **fields})
    launch = Launch(spec=spec, tick=lambda _: None, output=lambda _: None)

    def answer(estimate):
        try:
            return estimate().profile.model_dump_json(include={"memory", "functions", "work"})
        except GradcostError as error:
            return str(error)

    apart = Counter()
    # The processes of one fork server start from one heap.
    for _ in range(count // 10):
        with ForkServer(callers_environment(), preload=False) as server:
            apart.update(answer(lambda: supervise(server, launch)) for _ in range(10))
    together = Counter(answer(lambda: run(Request(spec=spec))) for _ in range(count))
    for title, answers in {"in one process": together, "in a process each": apart}.items():
        failed = sum(n for text, n in answers.items() if not text.startswith("{"))
        print(f"{count} estimates {title}: {len(answers)} distinct, {failed} failed")
    print(f"Over both: {len(together + apart)} distinct")


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    for name in sys.argv[1:] or ("errors", "large", "repeats"):
        {"errors": errors, "large": large, "repeats": repeats}[name]()
