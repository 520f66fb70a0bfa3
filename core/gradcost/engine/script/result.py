"""From what a command's processes reported to the job's profile, or to why there is none."""

import re
from pathlib import Path
from typing import NamedTuple

from gradcost import wire
from gradcost.engine.ops.torch_names import RELEASES
from gradcost.engine.script.exchange import UNLOADABLE_FILE, Report
from gradcost.errors import JobFailedError, RecordingError, SpecError, UnsupportedTorchError
from gradcost.profile import Profile, Rank
from gradcost.schema.job import Failure
from gradcost.system.children import describe_exit
from gradcost.system.printable import printable

_LAST_LINES = 6
_NO_GPU = re.compile(r"not compiled with CUDA|Found no NVIDIA driver|No CUDA GPUs are available")
_MOST_QUOTED = 1500


class Ending(NamedTuple):
    # None if gradcost stopped it.
    status: int | None
    reports: list[Report]
    output: str
    notes: list[str]


def write_result(folder: Path, request: wire.Request, ending: Ending) -> None:
    """Raises a `GradcostError` if there is no profile."""
    if (unloadable := folder / UNLOADABLE_FILE).exists():
        raise _unloadable(unloadable.read_text(encoding="utf-8"))
    # What came before the process that was stopped, such as a trial of batch sizes, is past.
    reports = [report for report in ending.reports if report.is_held] or ending.reports
    failed = next((report for report in reports if report.failure), None)
    profiled = [(report, report.profile) for report in reports if report.profile]
    failure = (failed.failure if failed else None) or _failure_of_command(ending, bool(profiled))
    if not profiled or (failed and not failed.profile):
        assert failure is not None
        raise failure.as_error()
    shown, profile = max(profiled, key=lambda pair: (pair[0] is failed, pair[1].memory.peak_bytes))
    if request.spec.device == "cuda" and profile.environment.device != "cuda":
        raise SpecError(
            "device: is cuda, but the script trained on the CPU. Remove device, or have the "
            "script move its model to the GPU."
        )
    notes = [*ending.notes, *_notes(shown, profiled, request, failure), *profile.notes]
    ranks = [
        Rank(rank=index if report.rank is None else report.rank, memory=own.memory)
        for index, (report, own) in enumerate(profiled)
    ]
    profile = profile.model_copy(update={"notes": notes, "ranks": ranks if ranks[1:] else None})
    shown.trace_file(folder).replace(folder / wire.TRACE_FILE)
    (folder / wire.PROFILE_FILE).write_text(profile.model_dump_json(), encoding="utf-8")
    if gpus := [report.gpu for report, _ in profiled if report.gpu]:
        (folder / wire.GPUS_FILE).write_text("\n".join(gpus))
    if failure is not None:
        (folder / wire.VERDICT_FILE).write_text(failure.model_dump_json(), encoding="utf-8")


def _notes(
    shown: Report,
    profiled: list[tuple[Report, Profile]],
    request: wire.Request,
    failure: Failure | None,
) -> list[str]:
    notes = []
    if shown.steps < request.spec.steps and failure is None and not shown.is_held:
        notes.append(
            f"The script ended by itself, after {shown.steps} of {request.spec.steps} steps."
        )
    if len(profiled) < shown.local_ranks:
        notes.append(
            f"Only {len(profiled)} of {shown.local_ranks} ranks gave figures, so another rank may "
            "have a higher peak."
        )
    for report, own in profiled:
        if _growth_bytes(own) and shown.profile and not _growth_bytes(shown.profile):
            notes.append(
                f"Rank {report.rank} leaks memory, although the rank with the highest peak, which "
                "this report shows, does not. Its figures are under `ranks` in the JSON profile."
            )
    return notes


def _growth_bytes(profile: Profile) -> int:
    return profile.memory.leak_bytes_per_step + (profile.memory.host_leak_bytes_per_step or 0)


def _failure_of_command(ending: Ending, has_profile: bool) -> Failure | None:
    if has_profile and not ending.status:
        return None
    steps = max((report.steps for report in ending.reports), default=0)
    if ending.status:
        when = f"after step {steps}" if steps else "before its first step"
        kind, cause = "model_error", f"The command {describe_exit(ending.status)} {when}."
    elif steps:
        kind, cause = (
            RecordingError.kind,
            (
                f"The command ended after step {steps} without Python's usual exit, as with "
                "os._exit, so its figures were lost. Watch fewer steps than it takes, with "
                "--steps."
            ),
        )
    elif ending.reports:
        kind, cause = (
            RecordingError.kind,
            f"The command ended before any training step. {wire.NO_STEP}",
        )
    else:
        kind, cause = (
            RecordingError.kind,
            (
                "The command ended before any training step, and none of its Python processes was "
                "seen to import torch. gradcost enters a script through PYTHONPATH, which `python "
                "-I`, `-E` and `-S`, containers and `env -i` leave out. Start the script without "
                "those, or put gradcost.watch around its loop."
            ),
        )
    output = printable(ending.output.strip())
    last = "\n".join(output.splitlines()[-_LAST_LINES:])[-_MOST_QUOTED:]
    said = f"Its output ends with:\n{last}" if last else "It printed nothing."
    if ending.status and _NO_GPU.search(last):
        cause += (
            " It needs a GPU, and this machine has none. Add --gpu NAME to estimate it without "
            "one, with a name from `gradcost gpus`."
        )
    return Failure(kind=kind, message=f"{cause} {said}", traceback=f"{output}\n" if last else None)


def _unloadable(text: str) -> JobFailedError:
    python, *lines = printable(text).strip().splitlines()
    raised, _, message = lines[-1].partition(": ")
    if raised.endswith(UnsupportedTorchError.__name__):
        return JobFailedError(f"The script runs in {python}. {message}", UnsupportedTorchError.kind)
    return JobFailedError(
        f"gradcost cannot load in {python}: {lines[-1]}. It needs torch {RELEASES}, and Python "
        "3.11 and pydantic 2.12 or newer. Install gradcost in the script's environment.",
        RecordingError.kind,
        "\n".join(lines),
    )
