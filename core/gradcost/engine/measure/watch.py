"""`gradcost.watch` and `gradcost.step`."""

import sys
from pathlib import Path
from typing import Any, Self

import torch

from gradcost.engine.measure import current
from gradcost.engine.measure.profile import profile_of
from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.watched import failure_text, watched_figures
from gradcost.engine.measure.watcher import Watcher
from gradcost.errors import RecordingError
from gradcost.profile import Profile
from gradcost.report.text import profile_text
from gradcost.spec import parse_spec
from gradcost.spec.root import MAX_STEPS
from gradcost.system.printable import printable


class Watch:
    """What `watch` returns."""

    def __init__(
        self, steps: int | None, name: str | None, device: torch.device | str | None
    ) -> None:
        program = printable(Path(sys.argv[0] if sys.argv else "").name) or "python"
        # Without the program's arguments, which may hold a secret.
        model = {"kind": "script", "command": ["python", program]}
        self._spec = parse_spec({"model": model, "name": name, "steps": steps})
        self._steps, self._device = steps and self._spec.steps, device
        self._watcher: Watcher | None = None
        self._result: Profile | RecordingError | None = None

    @property
    def profile(self) -> Profile:
        """It is there after the block, and inside it once all `steps` have ended."""
        if self._result is None and self._watcher is not None and self._watcher.is_done:
            self._result = self._outcome(self._watcher, None)
        if isinstance(self._result, Profile):
            return self._result
        raise self._result or RecordingError(
            "The watch has no profile yet. Read it after its `with` block has ended."
        )

    def __enter__(self) -> Self:
        started = Watcher(self._steps, sys._getframe(1), device=self._device)
        started.start()
        self._watcher, self._result = started, None
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        ended, self._watcher = self._watcher, None
        assert ended is not None
        try:
            ended.stop(error)
            self._result = self._result or self._outcome(ended, error)
        except RecordingError as own:
            self._result = own
        if error is not None and ended.ran_out and isinstance(self._result, Profile):
            error.add_note(f"gradcost: {failure_text(self._result)}")

    def __str__(self) -> str:
        return (
            profile_text(self._result)
            if isinstance(self._result, Profile)
            else "A watch without a profile."
        )

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """A notebook shows the report."""
        printer.text(str(self))

    def _outcome(self, ended: Watcher, error: BaseException | None) -> Profile:
        steps = min(max(ended.tracker.history.steps, 1), MAX_STEPS)
        spec = self._spec if self._steps else self._spec.model_copy(update={"steps": steps})
        return profile_of(watched_figures(ended, error), spec, ended.tracker.device)


def watch(
    steps: int | None = None, *, name: str | None = None, device: torch.device | str | None = None
) -> Watch:
    """Measure any training loop, which runs on as it would.

        with gradcost.watch(steps=10) as w:
            trainer.train()
        print(w)
        w.profile.save("step.html")

    A step ends at its optimizer's step. After `steps` of them gradcost lets go, and without `steps`
    it watches to the end of the block. The device is that of the first model that runs.
    """
    return Watch(steps, name, device)


def step() -> None:
    """End a step, in a loop that has no optimizer. It does nothing unless the loop is watched."""
    if current.watcher is not None:
        _end_step()


@private.uncompiled
def _end_step() -> None:
    if current.watcher is not None:
        current.watcher.step()
