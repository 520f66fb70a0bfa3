"""Hold gradcost against a real GPU: python -m benchmarks.on_card RESULTS.json [READING...]

Each step of card/cases.py is read in these ways. `plain` is the truth, and the first three need the
GPU. Readings that RESULTS.json already has are kept, and the table shows all that it has.

    plain            card/loop.py alone, with torch's counters and a clock
    job              the spec, measured
    script           card/loop.py, measured
    estimate         the spec, estimated for the card
    script-estimate  card/loop.py, estimated for the card
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.card.cases import CASES

LOOP = Path(__file__).parent / "card" / "loop.py"
READINGS = ("plain", "job", "script", "estimate", "script-estimate")
# A column's reading, its figure, and the plain loop's figure that it is held against.
COLUMNS = {
    "Job": ("job", "allocated_bytes"),
    "Script": ("script", "allocated_bytes"),
    "Estimate": ("estimate", "allocated_bytes"),
    "Script's estimate": ("script-estimate", "allocated_bytes"),
    "Reserved": ("estimate", "reserved_bytes"),
    "Time": ("estimate", "step_seconds"),
}


def figures_of(profile):
    memory, time = profile["memory"], profile["time"]
    card = memory.get("gpu") or {}
    return {
        "allocated_bytes": card.get("allocated_peak_bytes", memory["peak_bytes"]),
        "reserved_bytes": memory["reserved_peak_bytes"],
        "needed_bytes": memory.get("needed_bytes"),
        "step_seconds": time["step_seconds"] or time["predicted_step_seconds"],
        "notes": profile["notes"],
    }


def read(name, reading, card, folder):
    spec = json.dumps(CASES[name])
    (file := folder / f"{name} {reading}.json").write_text(spec)
    loop, run = [sys.executable, LOOP, spec], [sys.executable, "-m", "gradcost", "run", "--json"]
    command = {
        "plain": [*loop, folder / "lock"],
        "job": [*run, "--set", "device=cuda", file],
        "script": [*run, "--steps", 8, "--", *loop],
        "estimate": [*run, "--gpu", card, file],
        "script-estimate": [*run, "--gpu", card, "--steps", 3, "--", *loop],
    }[reading]
    done = subprocess.run(map(str, command), capture_output=True, text=True)
    if done.returncode:
        print(f"{name}, {reading}, failed: {done.stdout[-500:]}{done.stderr[-1500:]}", flush=True)
        return None
    found = json.loads(done.stdout)
    return found if reading == "plain" else figures_of(found)


def print_table(results):
    print(f"| Step | Allocated | Reserved | Time | {' | '.join(COLUMNS)} |")
    print("|---|" + "--:|" * (3 + len(COLUMNS)))
    sizes = {title: [] for title in COLUMNS}
    for name, readings in results.items():
        if not (truth := readings.get("plain")):
            continue
        cells = [f"{truth[key] / 1e9:.2f} GB" for key in ("allocated_bytes", "reserved_bytes")]
        cells.append(f"{truth['step_seconds'] * 1000:.0f} ms")
        for title, (reading, key) in COLUMNS.items():
            if found := readings.get(reading):
                sizes[title].append(abs(error := found[key] / truth[key] - 1))
            cells.append(f"{error:+.1%}" if found else "")
        print(f"| {name} | {' | '.join(cells)} |")
    for title, summary in {"Median error": median, "Worst error": max}.items():
        cells = (f"{summary(own):.1%}" if own else "" for own in sizes.values())
        print(f"| {title} | | | | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("readings", nargs="*", default=READINGS)
    parser.add_argument("--gpu", default="h100-80gb", help="the card that the estimates are for")
    parser.add_argument("--processes", type=int, default=2, help="how many run side by side")
    options = parser.parse_args()
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.processes) as pool:
        Path(folder, "lock").touch()
        for reading in options.readings:
            names = [name for name in CASES if not results.get(name, {}).get(reading)]
            jobs = [pool.submit(read, name, reading, options.gpu, Path(folder)) for name in names]
            for name, job in zip(names, jobs, strict=True):
                results.setdefault(name, {})[reading] = job.result()
                options.results.write_text(json.dumps(results, indent=1))
    print_table(results)


if __name__ == "__main__":
    main()
