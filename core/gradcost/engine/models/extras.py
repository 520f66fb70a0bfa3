"""Import a library that only an extra installs."""

import logging
from importlib import import_module
from typing import Any

import torch

from gradcost.errors import MissingExtraError
from gradcost.spec.needs import EXTRAS


def import_extra(extra: str) -> Any:
    library = EXTRAS[extra]
    # On import it warns of an optional kernel for inference, without which nothing is missing.
    # The filter stays, because peft imports it only when it adds adapters.
    for name in ("bitsandbytes.backends.cpu.ops", "kernels._internals.hf_hub"):
        logging.getLogger(name).addFilter(_is_needed)
    try:
        return import_module(library)
    except (ImportError, RuntimeError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == library:
            raise MissingExtraError.of(library, extra) from None
        raise MissingExtraError(
            f"{library} is installed, but does not load beside torch {torch.__version__}: {error}. "
            f"Install a build of it that was made for this torch."
        ) from error


def _is_needed(record: logging.LogRecord) -> bool:
    return "quantization-bitsandbytes" not in (text := str(record.msg)) and "gemm_4bit" not in text
