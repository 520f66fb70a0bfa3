"""Profiles of scripts, made from a job's, so that every figure is known."""

from gradcost.profile import Profile

COMMAND = ["python", "train.py", "--note", "two words"]
LINES = {
    "train.py:12": "model = Net()",
    "train.py:31": "logits = model(images)",
    "train.py:33": "total += loss",
    "train.py:40": "record.me = record",
}


def site(source, count, holder=None, **fields):
    named = {"category": "other", "module": None, "function": "aten::addmm"}
    return {**named, "source": source, "bytes": count, "holder": holder, **fields}


LEAK = {"leak_bytes_per_step": 4, "leak_sites": [site("train.py:31", 4, "kept (a list)")]}
GARBAGE = {"garbage_bytes_per_step": 5000, "garbage_sites": [site("train.py:40", 5000)]}
HOST_LEAK = {
    "host_leak_bytes_per_step": 700,
    "host_leak_sites": [site("train.py:33", 700, "the autograd graph of total")],
}


def script(profile, command=COMMAND, **memory):
    document = profile.model_dump(mode="json")
    for each in document["memory"]["at_peak_sites"]:
        each["source"] = "train.py:12" if each["category"] == "parameters" else "train.py:31"
    seconds = profile.time.recorded_seconds
    wall = {"compute": 0.25 * seconds, "data": 0.75 * seconds, "compile": 0.0}
    document["time"]["wall_seconds"] = wall
    document["memory"] |= memory
    spec = {"model": {"kind": "script", "command": command}}
    return Profile.model_validate(document | {"spec": spec, "lines": LINES})


def out_of_memory(profile, **request):
    document = script(profile).model_dump(mode="json")
    memory = document["memory"]
    moment = {"live_bytes": memory["peak_bytes"], "by_category": memory["at_peak"]}
    memory |= {
        "failed_request": {"bytes": 4 * 10**9, "source": "train.py:31", "step": 3} | request,
        "timeline": [{"seconds": None, "phase": memory["peak_phase"], **moment}],
        "resident_samples_bytes": [],
    }
    time = {"step_seconds": None, "samples_seconds": [], "recorded_seconds": None}
    return Profile.model_validate(document | {"time": time, "functions": []})


def with_ranks(profile, *changes):
    """Rank 1 is the top level, and each of the others has a smaller peak and these changes."""
    document = profile.model_dump(mode="json")
    memory = document["memory"]
    small = memory | {
        "peak_bytes": 900,
        "resident_bytes": 900,
        "step_peak_bytes": 0,
        "at_peak": {"parameters": 900},
        "at_peak_sites": [site(None, 900, category="parameters")],
    }
    memories = [small | change for change in changes]
    memories.insert(1, memory)
    ranks = [{"rank": rank, "memory": own} for rank, own in enumerate(memories)]
    return Profile.model_validate(document | {"ranks": ranks})
