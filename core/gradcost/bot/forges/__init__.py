"""The platforms that host a repository and run its CI: GitHub and GitLab."""

import time
from collections.abc import Callable, Mapping

from gradcost.bot.forges.errors import ForgeError, ReadOnlyError
from gradcost.bot.forges.forge import Event, Forge
from gradcost.bot.forges.github import GitHub
from gradcost.bot.forges.gitlab import GitLab

__all__ = ["Event", "Forge", "ForgeError", "ReadOnlyError", "forge_from_environment"]


def forge_from_environment(
    environment: Mapping[str, str], sleep: Callable[[float], None] = time.sleep
) -> Forge | None:
    """From a job's variables, and None outside GitHub Actions and GitLab CI. No request is made."""
    # A GitLab job that mirrors to GitHub may set GITHUB_REPOSITORY for itself.
    if environment.get("GITLAB_CI"):
        return GitLab(environment, sleep)
    if environment.get("GITHUB_REPOSITORY"):
        return GitHub(environment, sleep)
    if environment.get("CI_API_V4_URL"):
        return GitLab(environment, sleep)
    return None
