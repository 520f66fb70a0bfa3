"""The files that commands read and write."""

import json
import os
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from gradcost.errors import SettingError
from gradcost.spec.names import dotted

M = TypeVar("M", bound=BaseModel)

_MAX_BYTES = 512 * 2**20


def check_writable(flag: str, file: Path | None) -> None:
    """Before the run, whose result would otherwise be lost."""
    if file is not None:
        target = file if file.exists() else file.absolute().parent
        if file.is_dir() or target.is_dir() == file.exists() or not os.access(target, os.W_OK):
            raise SettingError(f"{flag} cannot write {file}. Name a file in a folder that exists.")


def read_document(file: Path, kind: type[M], what: str, writer: str) -> M:
    try:
        with file.open("rb") as opened:
            content = opened.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise SettingError(f"{file} is too large for a {what}: it has over 512 MiB.")
        # A shell's redirection may have written UTF-16, or a byte-order mark.
        return kind.model_validate_json(content.decode(json.detect_encoding(content)))
    except OSError as error:
        raise SettingError(f"Cannot read the {what} {file}: {error.strerror}.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"{dotted(fault['loc'])}: {fault['msg']}" if fault["loc"] else fault["msg"]
    except UnicodeError:
        cause = "it is not text"
    raise SettingError(f"{file} is not a gradcost {what} ({cause}). `{writer}` writes one.")
