import os
import subprocess
import sys

RECORDING = "import gradcost, torch\nwith gradcost.record():\n    torch.ones(4).sum()"


def test_a_recording_writes_nothing_to_the_terminal():
    variables = {name: value for name, value in os.environ.items() if name != "KINETO_LOG_LEVEL"}
    done = subprocess.run([sys.executable, "-c", RECORDING], env=variables, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
