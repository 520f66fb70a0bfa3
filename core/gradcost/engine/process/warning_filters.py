"""Drop the libraries' warnings about choices that gradcost made, and that a user cannot change.

They are dropped for the life of an engine process, and of the ranks that it forks. Other warnings
stay, since some explain the figures, as when a model falls back on a slower kernel.
"""

import logging
import warnings

from gradcost.spec import Spec

_OF_TRANSFORMERS = (
    # A class whose name tells no loss. It then takes that of a causal language model.
    "`loss_type=None` was set in the config",
    # A plan may use the model's own gradient checkpointing.
    "`use_cache=True` is incompatible with gradient checkpointing",
)
# About code that changes a block's output in place. A job's check finds wrong gradients.
_OF_FSDP = "FSDP2-wrapped module .* returned a view tensor"


def drop_needless_warnings(spec: Spec) -> None:
    """A factory's model is the user's own code, so all that is said about it stays."""
    if spec.model.kind != "python":
        warnings.filterwarnings("ignore", _OF_FSDP)
        for handler in logging.getLogger("transformers").handlers:
            handler.addFilter(_is_needed)


def _is_needed(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_OF_TRANSFORMERS)
