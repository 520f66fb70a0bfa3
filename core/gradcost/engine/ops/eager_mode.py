"""A dispatch mode that leaves the compiler alone."""

from gradcost.engine.ops.private import TorchDispatchMode


class EagerMode(TorchDispatchMode):
    """For use under the compiler's stance `force_eager`, so no op pays for turning dynamo off."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
