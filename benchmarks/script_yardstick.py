"""A script's peak, without gradcost: python script_yardstick.py STEPS SCRIPT [ARGUMENTS]

One profiler runs from the start, and its events are added up by size alone. The last line printed
is the highest total from the first update of an optimizer to the last.
"""

import os
import runpy
import sys
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

MARK = "yardstick: update"


def finish(profiler):
    profiler.__exit__(None, None, None)
    live = peak = updates = 0
    for event in sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        updates += event.name() == MARK
        if event.name() == "[memory]":
            live += event.nbytes()
            peak = max(peak, live) if updates else 0
    print(f"\n{peak}", flush=True)
    os._exit(0)


if __name__ == "__main__":
    steps, sys.argv = int(sys.argv[1]), sys.argv[2:]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    profiler = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    updates = []

    def count(*_):
        with torch.autograd.profiler.record_function(MARK):
            updates.append(None)
        if len(updates) == steps:
            finish(profiler)

    register_optimizer_step_post_hook(count)
    profiler.__enter__()
    runpy.run_path(sys.argv[0], run_name="__main__")
