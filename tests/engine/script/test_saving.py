"""An estimated script changes no file that was there before it, and leaves no placeholders."""

import io
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import huggingface_hub.hf_api
import numpy
import pytest
import safetensors.torch
import torch

from gradcost.errors import EstimateError
from tests.support.emulating import emulation

NAMES = {
    **{module.__name__: module for module in (io, os, pickle, shutil, subprocess, numpy, torch)},
    "Path": Path,
    "safetensors": safetensors,
    "hub": huggingface_hub.hf_api,
}
HARMLESS = """\
torch.save(weights, "last.pt")
torch.save(obj=weights, f=Path("new.pt"))
torch.save(weights, "link.pt")
torch.save({"epoch": 3}, "last.pt")
with open("last.pt", "wb") as file: torch.save(weights, file)
with open("last.pt", "r+b") as file: file.write(b"x")
torch.save(weights, "last.tmp"); os.replace("last.tmp", "last.pt")
os.rename("last.pt", "last.bak"); torch.save(weights, "last.pt")
torch.save(weights, "new.pt"); shutil.copy2("new.pt", "run/model.safetensors")
safetensors.torch.save_file(weights, "run/model.safetensors")
safetensors.torch.save_file({"real": torch.ones(2)}, "run/model.safetensors")
safetensors.torch.save_model(torch.nn.Linear(2, 2).cuda(), "last.pt")
numpy.save(open("last.pt", "wb"), weights["w"].cpu().numpy())
Path("last.pt").write_text("x"); assert Path("last.pt").read_text() == "x"
os.close(os.open("last.pt", os.O_WRONLY | os.O_TRUNC))
os.remove("link.pt"); os.symlink("run", "link.pt")
Path("last.pt").unlink()
shutil.rmtree("run"); os.makedirs("run"); torch.save(weights, "run/model.safetensors")
os.mkdir("tmp"); torch.save(weights, "tmp/w"); shutil.rmtree("run"); os.rename("tmp", "run")
os.makedirs("out/2"); Path("out/2/config.json").touch(); torch.save(weights, "out/2/w")
hub.upload_folder(repo_id=hub.create_repo("me/model").repo_id, folder_path="run")
hub.HfApi().upload_file(path_or_fileobj="last.pt", run_as_future=True).result()
"""


def listing(folder):
    files = (file for file in folder.rglob("*") if not file.is_dir())
    return {str(f.relative_to(folder)): (f.read_bytes(), f.stat().st_mtime_ns) for f in files}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    for name in ("last.pt", "run/model.safetensors"):
        (tmp_path / name).write_text("real")
    (tmp_path / "link.pt").symlink_to("last.pt")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(line):
    lost = torch.ones(32, 32, device="cuda") @ torch.ones(32, 32, device="cuda")
    exec(line, NAMES | {"weights": {"w": lost}})


def test_no_way_to_save_changes_the_folder(folder, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    lines = HARMLESS.splitlines()
    for number in range(len(lines)):
        shutil.copytree(folder, folder.parent / f"{folder.name}-{number}", symlinks=True)
    before = listing(folder)
    with emulation():
        for number, line in enumerate(lines):
            os.chdir(f"{folder}-{number}")
            run(line)
    for number, line in enumerate(lines):
        assert listing(Path(f"{folder}-{number}")) == before, line


@pytest.mark.parametrize(
    "line",
    [
        "torch.save(weights, io.BytesIO())",
        "safetensors.torch.save(weights)",
        "pickle.dump(weights, open('last.pt', 'wb'))",
        "torch.save(weights, 'last.pt'); torch.load('last.pt')",
        "torch.save(weights, 'new.pt'); subprocess.run(['cp', 'new.pt', 'last.pt'])",
    ],
)
def test_the_script_is_stopped_where_placeholders_could_get_away(folder, line):
    before = listing(folder)
    with emulation(), pytest.raises(EstimateError, match="never computes them"):
        run(line)
    assert listing(folder) == before


def test_real_data_is_saved_and_a_checkpoint_is_loaded_to_the_card(folder):
    safetensors.torch.save_file({"w": torch.ones(300, 300), "n": torch.tensor([7])}, "old")
    with emulation():
        torch.save({"tokens": torch.arange(3)}, "cache.pt")
        loaded = torch.load("cache.pt", map_location="cuda")["tokens"]
        assert loaded.is_cuda and loaded.tolist() == [0, 1, 2]
        with safetensors.safe_open("old", "pt", device="cuda") as file:
            weight, number = file.get_tensor("w"), file.get_tensor("n")
        assert weight.is_cuda and weight.shape == (300, 300) and number.item() == 7
    assert torch.load("cache.pt")["tokens"].tolist() == [0, 1, 2]
