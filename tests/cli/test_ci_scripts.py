"""`gradcost ci` on a training script, which imports the repository's package and reads its data."""

import pytest

from benchmarks.ci_project import Project
from tests.cli.test_ci import ci

NET = """\
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, drop):
        super().__init__()
        self.layers, self.drop = nn.ModuleList(nn.Linear(64, 64) for _ in range(16)), drop

    def forward(self, x):
        for layer in self.layers:
            if torch.rand([]) >= self.drop:
                x = x + layer(x).tanh()
        return x
"""
TRAIN = """\
import sys
from pathlib import Path

import torch

from tinylm.net import Net

torch.manual_seed(0)
x = torch.tensor(list(Path("data/train.bin").read_bytes())).view(-1, 64) / 255
model = Net(drop=float(sys.argv[1]))
optimizer = torch.optim.AdamW(model.parameters())
kept = []
while True:
    logits = model(x)
    logits.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
WORSE = TRAIN.replace("parameters())", "parameters(), amsgrad=True)")
WORSE += "    kept.append(logits.detach())\n"
LOGITS_BYTES = 256 * 64 * 4


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project", specs=())
    spec = "model: {{kind: script, command: [python, train.py, '{}']}}\nsteps: {}\n"
    specs = {"steady.yaml": spec.format(0, 7), "random.yaml": spec.format(0.5, 30)}
    files = {"train.py": TRAIN, "src/tinylm/net.py": NET, "data/train.bin": "x" * 256 * 64}
    project.commit(specs | files | {".gitignore": "data/\n"})
    return project


def checked(project, spec):
    comment = project.root.parent / "comment.md"
    done, verdict = ci(project.root, "--base", "HEAD^", spec, "--markdown", comment)
    (result,) = verdict["results"]
    assert result["error"] is None
    return done.returncode, result, comment.read_text()


def test_amsgrad_and_logits_in_a_list_are_a_regression_with_its_line_and_holder(project):
    project.commit({"train.py": WORSE})
    status, result, comment = checked(project, "steady.yaml")
    assert (status, result["outcome"], result["reasons"]) == (1, "regressed", ["peak", "leak"])
    delta = result["delta"]
    assert delta["leak_bytes_per_step"]["change"] == LOGITS_BYTES
    assert delta["at_peak"]["optimizer"]["change"] == 16 * (64 * 64 + 64) * 4
    row = next(line for line in comment.splitlines() if "held by `kept (a list)`" in line)
    assert "`tinylm/net.py:13`" in row
    assert result["loaded"]["base"] == ["src/tinylm/net.py", "train.py"]


def test_a_harmless_commit_is_unchanged_to_the_byte(project):
    project.commit({"train.py": f"# Trains.\n{TRAIN}".replace("logits", "scores")})
    status, result, comment = checked(project, "steady.yaml")
    assert (status, result["delta"]["peak_bytes"]["change"]) == (0, 0)
    assert comment.startswith("### ✅ Memory is unchanged")


def test_a_commit_that_shifts_the_stream_of_a_random_depth_gets_no_verdict(project):
    project.commit(
        {"src/tinylm/net.py": NET.replace("        for l", "        torch.rand(1)\n        for l")}
    )
    status, result, comment = checked(project, "random.yaml")
    assert (status, result["outcome"], result["is_undecided"]) == (0, "unchanged", True)
    assert "so it gets no verdict" in comment
