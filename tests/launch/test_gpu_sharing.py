"""Other processes on a GPU, as a stand-in for nvidia-smi lists them."""

import pytest

from gradcost.launch.gpu_sharing import GpuSharing

PROGRAM = """#!/bin/sh
case $1 in --query-gpu=*) cat "$0.gpus";; --query-compute-apps=*) cat "$0.apps";; esac
"""


@pytest.mark.parametrize(
    ("gpus", "before", "during", "said"),
    [
        ("GPU-a, 4", "", "GPU-a, 7, 900", None),
        ("GPU-a, 4\nGPU-b, 9000", "GPU-b, 5, 9000", "GPU-a, 7, 900\nGPU-b, 5, 9000", None),
        ("GPU-a, 4", "", "GPU-a, 7, 900\nGPU-a, 5, 1000", "GPU a, holding 1.05 GB."),
        ("GPU-a, [N/A]", "GPU-a, 5, [N/A]", "", "GPU a."),
        # In a container: no process is listed, or all are under the host's ids.
        ("GPU-a, 1000", "", "", "holding 1.05 GB"),
        ("GPU-a, 4", "", "GPU-a, 4711, 900", None),
        ("GPU-a, 4", "", "GPU-a, 4711, 900\nGPU-a, 4712, 900", "GPU a."),
        ("No devices were found", "", "", None),
    ],
)
def test_a_profile_notes_only_others_on_its_own_gpu(
    gpus, before, during, said, tmp_path, monkeypatch
):
    (program := tmp_path / "nvidia-smi").write_text(PROGRAM)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    (tmp_path / "nvidia-smi.gpus").write_text(gpus)
    (apps := tmp_path / "nvidia-smi.apps").write_text(before)
    with GpuSharing(may_use_gpu=True) as neighbours:
        apps.write_text(during)
        neighbours.look({7})
    assert [said in note for note in neighbours.notes(["a"])] == [True] * bool(said)
