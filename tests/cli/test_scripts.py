"""`gradcost run -- COMMAND` on scripts that know nothing of gradcost."""

import json
import re
import signal
import subprocess
import sys

import pytest

from gradcost import Profile, SpecError
from gradcost.cli.flags import parse
from gradcost.cli.target import spec_of
from gradcost.spec import parse_spec
from gradcost.spec.reader import read_spec
from tests.support.processes import GRADCOST, eventually, gradcost, is_gone
from tests.support.specs import ROOT

WEIGHT_BYTES = 4 * (100 * 200 + 200)
SCRIPT = """\
import atexit, os, signal, subprocess, sys
import torch
from torch import nn

def save(*_):
    open("checkpoint.pt", "w").write("overwritten")

atexit.register(save)
signal.signal(signal.SIGTERM, save)
{setup}
model = nn.Sequential(nn.Linear(100, 200), nn.Tanh())
{wrap}
optimizer = torch.optim.Adam(model.parameters())
try:
    for step in range({steps}):
        print("step", step)
        optimizer.zero_grad()
        loss = model(torch.ones({rows}, 100)).sum()
        loss.backward()
        optimizer.step()
        {after}
finally:
    save()
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "checkpoint.pt").write_text("mine")

    def write(name="train.py", setup="", wrap="", after="pass", steps=10**9, rows=500):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(SCRIPT.format(**locals()))

    return write


def run(folder, *arguments, environment=None):
    done = gradcost("run", "--json", *arguments, cwd=folder, environment=environment)
    return json.loads(done.stdout), done


def pids_in(folder):
    return [int(file.name[4:]) for file in folder.glob("pid-*")]


NOTES_PID = 'open(f"pid-{os.getpid()}", "w")'
DAEMON = "subprocess.run(['sh', '-c', 'setsid sleep 600 & touch pid-$!'])"


def test_a_script_is_measured_exactly_and_stopped_without_a_trace(script, tmp_path):
    loader = "batches = iter(torch.utils.data.DataLoader('ab', num_workers=1))"
    worker = 'open(f"pid-{batches._workers[0].pid}", "w")'
    told = "print('given', sys.argv, os.getcwd())"
    script(setup="\n".join([NOTES_PID, DAEMON, loader, worker, told]))
    document, done = run(tmp_path, "--steps", 6, "--", "python", "train.py", "--json", "a b")
    profile = Profile.model_validate(document)
    assert (done.returncode, profile.spec.name, profile.notes) == (0, "train.py", [])
    assert f"given ['train.py', '--json', 'a b'] {tmp_path}" in done.stderr
    assert "step 5\n" in done.stderr and "step 6" not in done.stderr
    assert (tmp_path / "checkpoint.pt").read_text() == "mine"
    assert len(pids_in(tmp_path)) == 3 and all(map(is_gone, pids_in(tmp_path)))
    assert profile.memory.at_peak["optimizer"] == 2 * WEIGHT_BYTES + 2 * 4
    assert "nn.Linear(100, 200)" in " ".join(profile.lines.values())
    yardstick = [sys.executable, ROOT / "benchmarks/script_yardstick.py", "6", "train.py"]
    script()
    summed = subprocess.run(yardstick, cwd=tmp_path, capture_output=True, text=True, check=True)
    # The loader's two seeds.
    assert profile.memory.peak_bytes - int(summed.stdout.split()[-1]) in (0, 8)


def test_a_module_is_reached_and_the_users_own_sitecustomize_still_runs(script, tmp_path):
    script("pkg/train.py", steps=4)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import sys; print('my own', sys.orig_argv[1:], file=sys.stderr)"
    )
    variables = {"PYTHONPATH": str(tmp_path / "site")}
    document, done = run(tmp_path, "--", "python", "-m", "pkg.train", environment=variables)
    assert "my own ['-m', 'pkg.train']" in done.stderr
    assert document["notes"] == ["The script ended by itself, after 4 of 30 steps."]
    assert "model(torch.ones" in document["lines"]["pkg/train.py:18"]


def test_each_rank_of_torchrun_is_measured_and_none_is_left(script, tmp_path):
    script(
        setup=f"{NOTES_PID}\ntorch.distributed.init_process_group('gloo')",
        wrap="model = nn.parallel.DistributedDataParallel(model)",
        rows="500 * (1 + int(os.environ['RANK']))",
    )
    launcher = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    document, _ = run(tmp_path, "--steps", 5, "--", *launcher, "--max-restarts", 3, "train.py")
    profile = Profile.model_validate(document)
    first, second = profile.ranks
    assert (first.rank, second.rank, second.memory) == (0, 1, profile.memory)
    assert first.memory.peak_bytes < second.memory.peak_bytes
    assert first.memory.at_peak["communication"] - WEIGHT_BYTES in range(16)
    # The last step's loss at most.
    assert first.memory.at_peak["other"] in (0, 4)
    assert profile.time.wall_seconds["communication"] > 0
    assert {f.module for f in profile.functions if f.kind == "module"} == {"", "0", "1"}
    assert (tmp_path / "checkpoint.pt").read_text() == "mine"
    assert len(pids_in(tmp_path)) == 2 and all(map(is_gone, pids_in(tmp_path)))


def test_ranks_that_a_script_forks_are_measured(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, torch.multiprocessing as mp\n"
        "def work(rank):\n"
        "    model = torch.nn.Linear(10, 10)\n"
        "    optimizer = torch.optim.Adam(model.parameters())\n"
        "    for _ in range(4):\n"
        "        model(torch.ones(10)).sum().backward()\n"
        "        optimizer.step()\n"
        "mp.start_processes(work, nprocs=2, start_method='fork')\n"
    )
    document, _ = run(tmp_path, "train.py")
    assert [rank["memory"]["at_peak"]["parameters"] for rank in document["ranks"]] == [440, 440]


def test_a_script_past_its_memory_limit_tells_what_was_alive(script, tmp_path):
    script(setup="kept = []", after="kept.append(torch.empty(50_000_000))")
    document, done = run(tmp_path, "train.py", "--set", "memory_limit=1100MB")
    memory = document["memory"]
    assert (done.returncode, document["error"]["kind"]) == (1, "out_of_memory")
    assert (memory["failed_request"]["bytes"], memory["failed_request"]["source"]) == (
        2 * 10**8,
        "train.py:21",
    )
    largest = memory["at_peak_sites"][0]
    assert (largest["source"], largest["bytes"]) == (
        "train.py:21",
        2 * 10**8 * (memory["failed_request"]["step"] - 2),
    )


def test_a_script_that_fails_later_keeps_its_profile(script, tmp_path):
    script(after="assert step < 2, 'the loss is NaN'")
    document, done = run(tmp_path, "train.py")
    assert (done.returncode, document["memory"]["at_peak"]["parameters"]) == (1, WEIGHT_BYTES)
    assert "status 1 after step 3" in document["error"]["message"]
    assert "the loss is NaN" in document["error"]["message"]


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        (
            ["python", "-c", "print('no data'); exit(3)"],
            1,
            "status 3 before its first step.*no data",
        ),
        (["python", "-c", "import torch; print('bye')"], 1, "gradcost.step.*bye"),
        (["sh", "-c", "true"], 1, "import torch.*printed nothing"),
        (["sh", "-c", "kill -9 $$"], 1, "SIGKILL"),
        (["no-such-program"], 2, "cannot run no-such-program"),
    ],
)
def test_a_command_without_a_step_gets_a_clear_message(command, status, words, tmp_path):
    document, done = run(tmp_path, "--", *command)
    assert done.returncode == status
    assert re.search(words, document["error"]["message"], re.DOTALL)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ending_gradcost_ends_all_that_the_command_started(number, tmp_path):
    command = ["sh", "-c", "setsid sleep 600 & touch pid-$!; sleep 600"]
    with subprocess.Popen([*GRADCOST, "run", "--", *command], cwd=tmp_path) as process:
        eventually(lambda: pids_in(tmp_path))
        process.send_signal(number)
    eventually(lambda: all(map(is_gone, pids_in(tmp_path))))


@pytest.mark.parametrize(
    ("arguments", "command", "steps"),
    [
        ("run -- python a.py --steps 3", "python a.py --steps 3", 30),
        ("run --steps 3 -- torchrun a.py -- x", "torchrun a.py -- x", 3),
        ("run examples/train.py --lr 1 --steps 4", "python examples/train.py --lr 1", 4),
        ("submit examples/train.py -- --steps 4", "python examples/train.py --steps 4", 30),
    ],
)
def test_flags_before_the_dashes_are_gradcosts(arguments, command, steps, monkeypatch):
    monkeypatch.chdir(ROOT)
    spec = spec_of(parse(arguments.split()))
    assert (spec.model.command, spec.steps) == (command.split(), steps)


def test_flags_change_a_spec_and_the_rest_stays(monkeypatch):
    monkeypatch.chdir(ROOT)
    flags = "--steps 2 --set optimizer.lr=1e-2 --set labels.v=1.10 -- examples/distilgpt2.yaml"
    changed, read = spec_of(parse(["run", *flags.split()])), read_spec("examples/distilgpt2.yaml")
    assert (changed.steps, changed.optimizer.lr, changed.labels["v"]) == (2, 0.01, "1.10")
    untouched = {"exclude": {"steps": True, "optimizer": {"lr"}, "labels": True}}
    assert changed.model_dump(**untouched) == read.model_dump(**untouched)


def test_a_command_in_yaml_keeps_its_spelling(tmp_path):
    (file := tmp_path / "spec.yaml").write_text(
        "model: {kind: script, command: [a.py, 1e-3, no, 010]}"
    )
    assert read_spec(file).model.command == ["python", "a.py", "1e-3", "no", "010"]


@pytest.mark.parametrize(
    ("command", "fields", "words"),
    [
        ("python a.py", {"precision": "bf16"}, "precision: has no effect on a script"),
        ("python a.py", {"batch_size": 4}, "batch_size: has no effect"),
        ("python a.py", {"estimate": True}, "estimated only for a GPU"),
        ("cd x && python a.py", {}, "runs without a shell"),
        (["python", "a.py", 0.1], {}, "Quote it"),
        ([], {}, "model.command"),
    ],
)
def test_a_spec_that_a_script_cannot_follow_is_refused(command, fields, words):
    with pytest.raises(SpecError, match=words):
        parse_spec({"model": {"kind": "script", "command": command}, **fields})
