"""A warm worker beside a cold `gradcost run`, by the wall clock: python -m benchmarks.startup"""

import json
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gradcost import Client

GRADCOST = [sys.executable, "-m", "gradcost"]
CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 1024}
SPEC = {"model": {"kind": "hf", "config": CONFIG, "seq_len": 64}, "batch_size": 2, "device": "cpu"}
ROUNDS = 5


def compare(client, file):
    def warm():
        return client.submit(file).wait().memory.peak_bytes

    def cold():
        output = subprocess.run([*GRADCOST, "run", file, "--json"], capture_output=True, check=True)
        return json.loads(output.stdout)["memory"]["peak_bytes"]

    seconds, peaks = {warm: [], cold: []}, {warm()}
    for _ in range(ROUNDS):
        for way, samples in seconds.items():
            start = time.perf_counter()
            peaks.add(way())
            samples.append(time.perf_counter() - start)
    warm_seconds, cold_seconds = map(statistics.median, seconds.values())
    print(f"Submit to result on a warm worker: {warm_seconds:.2f} s")
    print(
        f"A cold `gradcost run`: {cold_seconds:.2f} s, {cold_seconds / warm_seconds:.1f}× as long"
    )
    print(f"Peak bytes over all runs: {sorted(peaks)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        spec_file = Path(folder, "spec.json")
        spec_file.write_text(json.dumps(SPEC))
        up = [*GRADCOST, "up", "--port", "0", "--device", "cpu", "--data", folder]
        with subprocess.Popen(up, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as service:
            try:
                url = re.search(r"http://\S+", service.stdout.readline().decode())[0]
                compare(Client(url), spec_file)
            finally:
                service.send_signal(signal.SIGINT)
                service.stdout.read()
