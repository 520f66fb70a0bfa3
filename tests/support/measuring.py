"""Run the engine in the test's own process, and hold it against the yardstick."""

import inspect
from pathlib import Path

from benchmarks import yardstick
from gradcost.engine.run import run
from gradcost.spec import parse_spec
from gradcost.wire import Request


def profile_of(model, tensors_file=None, **fields):
    return result_of(model, tensors_file, **fields).profile


def result_of(model, tensors_file=None, **fields):
    spec = parse_spec({"model": model, "device": "cpu", "steps": 1, **fields})
    return run(Request(spec=spec, tensors_file=tensors_file))


def yardstick_peak(model, step):
    """The second step's peak. Gradients are dropped outside it, as a job drops them."""
    step()
    model.zero_grad()
    peak = yardstick.step_peak_bytes(step)
    model.zero_grad()
    return peak


def line_of(holder, text):
    """`file.py:N` of the one line of a function or class that contains `text`."""
    lines, first = inspect.getsourcelines(holder)
    (offset,) = [index for index, line in enumerate(lines) if text in line]
    return f"{Path(inspect.getsourcefile(holder)).name}:{first + offset}"


def short(source):
    return source and source.rpartition("/")[2]
