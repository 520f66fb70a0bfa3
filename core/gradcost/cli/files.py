"""The files that commands read and write."""

import json
import os
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from gradcost.errors import SettingError
from gradcost.spec.names import dotted
from gradcost.system.files import read_limited

M = TypeVar("M", bound=BaseModel)


def check_writable(flag: str, file: Path | None) -> None:
    """Before the run, whose result would otherwise be lost."""
    if file is not None:
        target = file if file.exists() else file.absolute().parent
        if file.is_dir() or target.is_dir() == file.exists() or not os.access(target, os.W_OK):
            raise SettingError(f"{flag} cannot write {file}. Name a file in a folder that exists.")


def read_document(file: Path, kind: type[M], what: str, writer: str) -> M:
    content = read_limited(file, what)
    try:
        # A shell's redirection may have written UTF-16, or a byte-order mark.
        return kind.model_validate_json(content.decode(json.detect_encoding(content)))
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"{dotted(fault['loc'])}: {fault['msg']}" if fault["loc"] else fault["msg"]
    except UnicodeError:
        cause = "it is not text"
    raise SettingError(f"{file} is not a gradcost {what} ({cause}). `{writer}` writes one.")
