"""`gradcost diff`."""

import re
from argparse import Namespace
from pathlib import Path

from gradcost.cli.files import read_document
from gradcost.client import Client
from gradcost.delta import compare
from gradcost.errors import SettingError
from gradcost.profile import FORMAT, Profile
from gradcost.report.delta_text import delta_text
from gradcost.report.markdown import delta_markdown


def diff(options: Namespace) -> None:
    delta = compare(_profile(options.base, options.url), _profile(options.head, options.url))
    if options.json:
        print(delta.model_dump_json())
    else:
        print(delta_markdown(delta) if options.markdown else delta_text(delta))


def _profile(given: str, url: str | None) -> Profile:
    if re.fullmatch(r"[0-9a-f]{16}", given) and not Path(given).exists():
        with Client(url) as client:
            profile = client.job(given).profile()
    else:
        profile = read_document(Path(given), Profile, "profile", "gradcost run --json")
    if profile.format > FORMAT:
        raise SettingError(
            f"{given} is a profile of format {profile.format}, and this version reads up to format "
            f"{FORMAT}. Upgrade gradcost."
        )
    return profile
