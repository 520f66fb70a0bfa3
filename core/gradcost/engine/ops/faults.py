"""Tell a bug in gradcost from a fault of the model that it runs.

gradcost's hooks and modes lie between the model and torch, so the model's own errors often come
out of a frame of gradcost's. But torch's ops raise only a few kinds of error.
"""

import traceback

_NEVER_FROM_AN_OP = (AttributeError, KeyError, NameError, ZeroDivisionError)


def is_own_bug(error: BaseException) -> bool:
    """Whether the error began in gradcost's code, which the model had called."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    if not (isinstance(error, _NEVER_FROM_AN_OP) and modules):
        return False
    *outer, innermost = modules
    is_in_model = "torch.nn.modules.module" in outer
    return is_in_model and innermost.startswith("gradcost.") and ".models." not in innermost
