"""A profile to upload, as compact JSON. What it holds is the service's to judge."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from gradcost.errors import SettingError
from gradcost.profile import Profile

AnyProfile = Profile | Mapping[str, Any] | str | os.PathLike[str]

# A file that is indented, or in UTF-16, is many times as large as what is sent.
_MAX_FILE_BYTES = 512 * 2**20


def profile_json(profile: AnyProfile) -> bytes:
    if isinstance(profile, Profile):
        return profile.model_dump_json().encode()
    document = dict(profile) if isinstance(profile, Mapping) else _read(Path(profile))
    return json.dumps(document, separators=(",", ":"), default=to_jsonable_python).encode()


def _read(file: Path) -> object:
    try:
        with file.open("rb") as opened:
            content = opened.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise SettingError(f"{file} is too large for a profile: it has over 512 MiB.")
        # From bytes, it also reads the UTF-16 and the byte-order mark of a shell's redirection.
        return json.loads(content)
    except OSError as error:
        raise SettingError(f"Cannot read the profile {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise SettingError(
            f"{file} is no profile (it is not JSON: {error}). `gradcost run --json` writes one."
        ) from None
