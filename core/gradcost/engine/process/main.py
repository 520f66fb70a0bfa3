"""The life of an engine process: read the request, run it, leave the result in the folder."""

import faulthandler
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path

from gradcost import wire
from gradcost.engine import provenance
from gradcost.engine.estimate.addresses import widen_heap
from gradcost.engine.failures import failure_of
from gradcost.engine.measure.environment import device_of, gpu_uuids
from gradcost.engine.models import import_libraries
from gradcost.engine.out_of_memory import cap_memory, process_limit, start_threads
from gradcost.engine.process.driver import settle_gpus
from gradcost.engine.process.warning_filters import drop_needless_warnings
from gradcost.engine.ranks.group import RankGroup
from gradcost.engine.run import run
from gradcost.engine.training.loop import Progress
from gradcost.report.trace import gzipped_trace


def main(folder: Path, progress: Progress) -> None:
    faulthandler.enable()
    request = wire.Request.model_validate_json((folder / wire.REQUEST_FILE).read_bytes())
    try:
        _run(request, folder, progress)
    except BaseException as error:  # The user's code may well call sys.exit.
        # The frames hold the model, and after running out of memory nothing else may fit.
        traceback.clear_frames(error.__traceback__)
        failure = failure_of(error, request)
        print(failure.traceback or "", end="", file=sys.stderr)
        (folder / wire.FAILURE_FILE).write_text(failure.model_dump_json(), encoding="utf-8")


def _run(request: wire.Request, folder: Path, progress: Progress) -> None:
    spec = request.spec
    notes = settle_gpus(spec)
    if request.checkout is not None:
        provenance.enter(request.checkout)
    import_libraries(spec)
    drop_needless_warnings(spec)
    if spec.model.kind != "python" and (hub := sys.modules.get("huggingface_hub.constants")):
        # Whatever a config says, a library model downloads nothing.
        vars(hub)["HF_HUB_OFFLINE"] = True
    with RankGroup(spec.ranks, folder, is_untouched=True) if spec.ranks else nullcontext() as ranks:
        start_threads(spec.threads)
        # An estimate's tensors count against such a cap, although they take no memory.
        device = None if spec.estimate else device_of(spec).torch
        if device is None:
            widen_heap()
        else:
            cap_memory(device, process_limit(device, request))
        result = run(request, progress, ranks)
    progress("writing the profile")
    profile = result.profile.model_copy(update={"notes": notes + result.profile.notes})
    (folder / wire.TRACE_FILE).write_bytes(gzipped_trace(profile, result.calls))
    (folder / wire.PROFILE_FILE).write_text(profile.model_dump_json(), encoding="utf-8")
    if device is not None and device.type == "cuda":
        (folder / wire.GPUS_FILE).write_text("\n".join(gpu_uuids(spec)))
    if result.failure is not None:
        (folder / wire.VERDICT_FILE).write_text(result.failure.model_dump_json(), encoding="utf-8")
