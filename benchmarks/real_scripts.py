"""Others' scripts and trainers, unmodified: python -m benchmarks.real_scripts PYTHON FOLDER

PYTHON has torch, lightning, trl and matplotlib, and need not have gradcost. FOLDER has clones of
karpathy/nanoGPT and pytorch/examples under those names. Each runs in a temporary copy, on made-up
data.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy
import torch

from benchmarks.scripts import FIELDS, run_script

HERE = Path(__file__).parent
TRAINERS = HERE / "trainers"
NANOGPT = (
    "train.py config/train_shakespeare_char.py --device=cpu --compile=False --eval_iters=2 "
    "--block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 --dtype=float32 "
    "--gradient_accumulation_steps=3"
)


class Script(NamedTuple):
    folder: str | None
    arguments: list
    # A module, the calls of it that one step makes, and a part of the line that calls it.
    module: str
    calls: int
    line: str
    steps: int = 14
    ranks: int = 1


SCRIPTS = {
    "nanoGPT": Script("nanoGPT", NANOGPT.split(), "transformer.h.3.mlp.c_fc", 3, "self.c_fc(x)"),
    "examples/word_language_model": Script(
        "examples/word_language_model",
        ["main.py", "--use-optimizer", "--lr", "0.001", "--data", "text"],
        "rnn", 1, "self.rnn(emb, hidden)",
    ),
    # L-BFGS calls its closure 20 times, on sequences of 19.
    "examples/time_sequence_prediction": Script(
        "examples/time_sequence_prediction", ["train.py"], "lstm1", 20 * 19 + 1019, "self.lstm1(", 3
    ),
    "Trainer": Script(None, [TRAINERS / "hf_trainer.py"], "lm_head", 2, "self.lm_head("),
    "SFTTrainer": Script(None, [TRAINERS / "trl_sft.py"], "transformer.wte", 1, "self.wte("),
    "Lightning": Script(
        None, [TRAINERS / "lightning_module.py"], "encoder", 1, "self.encoder(", 12
    ),
    "DDP": Script(None, [TRAINERS / "ddp.py"], "1", 1, "model(torch.randn", ranks=2),
}  # fmt: skip


def make_data(folder):
    random.seed(0)
    torch.manual_seed(0)
    (tokens := folder / "data/shakespeare_char").mkdir(parents=True, exist_ok=True)
    (folder / "text").mkdir()
    for split in ("train", "val"):
        numpy.array(random.choices(range(65), k=100_000), "uint16").tofile(tokens / f"{split}.bin")
    for split in ("train", "valid", "test"):
        words = (f"w{number}" for number in random.choices(range(2000), k=50_000))
        (folder / f"text/{split}.txt").write_text(" ".join(words))
    torch.save(torch.randn(100, 20, dtype=torch.float64).numpy(), folder / "traindata.pt")


def row(script, python, folder):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", script.ranks]
    start = [python, *launcher * (script.ranks > 1)]
    first, second = (
        run_script(folder, *start, *script.arguments, steps=script.steps) for _ in range(2)
    )
    command = [*start, HERE / "script_yardstick.py", script.steps, *script.arguments]
    summed = subprocess.run(map(str, command), cwd=folder, capture_output=True, text=True).stdout
    yardstick = max(map(int, summed.split()[-script.ranks :]))
    rows = [f for f in first.functions if f.kind == "module" and f.module == script.module]
    rows = [f for f in rows if f.phase == "forward"]
    peak = first.memory.peak_bytes
    return [
        f"{peak:,}",
        f"{peak - yardstick:,}",
        f"{peak - second.memory.peak_bytes:,}",
        f"{sum(f.calls for f in rows)} of {script.calls}",
        "right" if rows and script.line in first.lines.get(rows[0].source, "") else "WRONG",
        f"{sum(getattr(first.memory, f'{field}_bytes_per_step') for field in FIELDS):,}",
    ]


if __name__ == "__main__":
    python, clones, *chosen = sys.argv[1:]
    # time_sequence_prediction reads its NumPy array with torch.load.
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    print("| Script | Peak | Off the yardstick | Off a second run | Calls | Line | Growth |")
    print("|---|--:|--:|--:|--:|---|--:|")
    for name in chosen or SCRIPTS:
        with tempfile.TemporaryDirectory() as scratch:
            if SCRIPTS[name].folder:
                shutil.copytree(Path(clones, SCRIPTS[name].folder), scratch, dirs_exist_ok=True)
            make_data(Path(scratch))
            print(f"| {name} | {' | '.join(row(SCRIPTS[name], python, scratch))} |", flush=True)
