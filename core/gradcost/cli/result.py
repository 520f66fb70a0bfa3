"""Print a profile, and the failure that may come with it."""

import json
import sys

from gradcost.job import Failure
from gradcost.profile import Profile
from gradcost.report.text import profile_text


def show_result(profile: Profile, failure: Failure | None, as_json: bool) -> int:
    """Returns the exit status. Any failed job's JSON has an `error`, so this one's does too."""
    if not as_json:
        print(profile_text(profile))
    elif failure is None:
        print(profile.model_dump_json())
    else:
        print(json.dumps({**profile.model_dump(mode="json"), "error": failure.model_dump()}))
    if failure is None:
        return 0
    print(f"gradcost: the job failed ({failure.kind}): {failure.message}", file=sys.stderr)
    return 1
