"""A profile to upload, as compact JSON. What it holds is the service's to judge."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from gradcost.errors import SettingError
from gradcost.profile import Profile
from gradcost.system.files import read_limited

AnyProfile = Profile | Mapping[str, Any] | str | os.PathLike[str]


def profile_json(profile: AnyProfile) -> bytes:
    if isinstance(profile, Profile):
        return profile.model_dump_json().encode()
    document = dict(profile) if isinstance(profile, Mapping) else _read(Path(profile))
    return json.dumps(document, separators=(",", ":"), default=to_jsonable_python).encode()


def _read(file: Path) -> object:
    content = read_limited(file, "profile")
    try:
        # From bytes, it also reads the UTF-16 and the byte-order mark of a shell's redirection.
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise SettingError(
            f"{file} is no profile (it is not JSON: {error}). `gradcost run --json` writes one."
        ) from None
