"""Hold a planned step against the plain one: the loss, gradients, buffers and random state."""

import random
from collections.abc import Sequence
from contextlib import nullcontext

import torch

from gradcost.engine.models import Workload
from gradcost.engine.techniques.checkpoint.dry_run import Around, Loss
from gradcost.engine.techniques.checkpoint.state import State
from gradcost.engine.verify.compare import Results, differences, gradients_of, plain, worst_of
from gradcost.profile import Check

_SAME = "The loss, gradients, buffers and random state are bit-identical to the plain step's."
_ROUNDING = "The results agree to within rounding, by which plain steps on this device differ too."
# Two plain runs are a small sample of a step's noise, so the planned one may have this much more.
_NOISE_MARGIN = 8
# Noise beyond this share of a result is no rounding, and leaves nothing to compare with.
_MOST_NOISE = 0.05


def check_step(
    workload: Workload,
    losses: Sequence[Loss],
    planned: Around,
    state: State,
    unplanned: Around = nullcontext,
) -> Check:
    rewind = state.saved()

    def results(around: Around) -> Results:
        rewind()
        return _results(workload, losses, around, state)

    expected = results(unplanned)
    share, found = worst_of(differences(expected, results(planned)), floor=1)
    if not share:
        return Check(passed=True, max_error=0.0, note=_SAME)
    noise, noisiest = worst_of(differences(expected, results(unplanned)), floor=1)
    if noise > _MOST_NOISE:
        note = (
            f"Two plain steps from the same state differ, in {noisiest.name}, so there is nothing "
            "to compare with. The model keeps a state or a generator outside its modules."
        )
        return Check(passed=None, max_error=None, note=note)
    # A GPU's kernels may add in another order each time, also when two runs happen to agree.
    floats = [t for t in expected.values() if t.is_floating_point() and state.device.type == "cuda"]
    if share <= _NOISE_MARGIN * max([noise, *(torch.finfo(t.dtype).eps for t in floats)]):
        return Check(passed=True, max_error=found.finite_error, note=_ROUNDING)
    note = f"The planned step differs from the plain step in {found.words}."
    return Check(passed=False, max_error=found.finite_error, note=note)


def _results(workload: Workload, losses: Sequence[Loss], around: Around, state: State) -> Results:
    results: Results = {}
    try:
        for index, compute_loss in enumerate(losses):
            with around():
                loss = compute_loss()
            loss.backward()
            results[f"the loss of slice {index}" if index else "the loss"] = plain(loss)
        results |= gradients_of(workload)
    finally:
        workload.clear_gradients()
    for name, buffer in workload.model.named_buffers():
        results[f"the buffer {name}"] = plain(buffer)
    for index, generator in enumerate(state.generators):
        results[f"the random state of generator {index}"] = generator.get_state()
    results["the random state of Python"] = torch.tensor(random.getstate()[1], device="cpu")
    return results
