"""The zoo's bytes under each strategy, to show that a change to the engine moves none of them.

    python -m benchmarks.zoo_bytes > before.json
    python -m benchmarks.zoo_bytes --against before.json

Kernels' workspaces differ between processors and between versions of torch, so both runs have to
be on one machine.
"""

import argparse
import json
import sys
from pathlib import Path

from gradcost.errors import GradcostError
from gradcost.launch import ForkServer, Launch, supervise
from gradcost.launch.environment import callers_environment
from gradcost.spec import parse_spec

MODELS = {
    "gpt": {"layers": 2, "seq_len": 32},
    "gpt2": {"layers": 2, "seq_len": 32},
    "resnet56": {},
    "resnet101": {"size": 32, "classes": 10},
    "unet": {"size": 32},
    "cifar_3c3d": {},
    "deep_mlp": {"layers": 6, "width": 64},
    "sigmoid_mlp": {},
    "chain": {"n": 12},
}
_PIPELINE = {"kind": "pipeline", "balance": "size", "microbatches": 2, "predict": []}
WAYS = {
    "plain": {"optimizer": "adamw"},
    "forward": {"backward": False},
    "accumulate": {"accumulate": 3, "optimizer": "sgd"},
    "amp-fp16": {"precision": "amp-fp16", "optimizer": "adam", "accumulate": 2},
    "checkpoint": {"strategy": "checkpoint", "optimizer": "adamw"},
    "checkpoint in slices": {"strategy": "checkpoint", "accumulate": 2},
    "hbp": {"strategy": {"kind": "hbp", "exact": True}, "optimizer": "sgd"},
    "newton": {"strategy": {"kind": "hbp", "newton": True}},
    "quantities": {"strategy": {"kind": "quantities", "names": ["variance"]}, "eval_mode": True},
    "quantities in slices": {
        "strategy": {"kind": "quantities", "names": ["batch_l2"], "step_budget": "90%"},
        "eval_mode": True,
        "optimizer": "sgd",
    },
    "pipeline": {"strategy": _PIPELINE, "optimizer": "adamw"},
    "estimate": {"estimate": True, "optimizer": "adamw", "accumulate": 2},
    "estimate of checkpoint": {"estimate": True, "strategy": "checkpoint", "device": "cuda"},
    "estimate of pipeline": {"estimate": True, "strategy": _PIPELINE, "optimizer": "adamw"},
}
# The others take minutes that way.
ONLY_FOR = {"newton": ("deep_mlp", "sigmoid_mlp"), "amp-fp16": ("gpt", "deep_mlp", "sigmoid_mlp")}
FIGURES = {"peak_bytes", "resident_bytes", "at_peak", "peak_phase", "leak_bytes_per_step"}


def bytes_of(server, model, way):
    fields = {"model": {"kind": "zoo", "name": model, "args": MODELS[model]}, "batch_size": 4}
    spec = parse_spec(fields | {"device": "cpu", "steps": 1} | WAYS[way])
    try:
        outcome = supervise(server, Launch(spec=spec, tick=lambda _: None, output=lambda _: None))
    except GradcostError as error:
        return {"refused": error.kind}
    profile = outcome.profile
    stages = [stage["memory"]["peak_bytes"] for stage in profile.strategy.get("stages", ())]
    return profile.memory.model_dump(include=FIGURES) | {"stages": stages}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--against", type=Path, help="an earlier output of this command")
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    options = parser.parse_args()
    with ForkServer(callers_environment(), preload=True) as server:
        found = {
            f"{model}, {way}": bytes_of(server, model, way)
            for model in options.models
            for way in WAYS
            if model in ONLY_FOR.get(way, MODELS)
        }
    if options.against is None:
        print(json.dumps(found, indent=1))
        return 0
    before = json.loads(options.against.read_text())
    changed = [name for name in found if found[name] != before[name]]
    for name in changed:
        print(f"{name}\n  before {before[name]}\n  now    {found[name]}")
    print(f"{len(found) - len(changed)} of {len(found)} jobs have the same bytes.")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())
