"""`gradcost ci`, and `gradcost comment`, which posts what that saved."""

import os
import sys
from argparse import Namespace
from contextlib import closing

from gradcost.bot.check import check
from gradcost.bot.comment import comment_of, is_quiet
from gradcost.bot.forges import Forge, ForgeError, ReadOnlyError, forge_from_environment
from gradcost.bot.local import LocalMeasurer
from gradcost.bot.measurer import Measurer
from gradcost.bot.remote import RemoteMeasurer
from gradcost.bot.text import verdict_text
from gradcost.bot.verdict import Verdict
from gradcost.cli.files import check_writable, read_document
from gradcost.cli.progress import ProgressLine
from gradcost.errors import SettingError

_NO_FORGE = (
    "A comment can be posted only from GitHub Actions or GitLab CI, and neither GITHUB_REPOSITORY "
    "nor GITLAB_CI is set."
)
_SAID = {
    "created": "The comment is posted.",
    "updated": "The comment is updated.",
    "same": "The comment already says this.",
    "quiet": "Nothing changed, so there is no comment.",
    "outdated": "The pull request has a newer commit, so the comment is left alone.",
    "no_request": "There is no pull request to comment on.",
}


def ci(options: Namespace) -> int:
    check_writable("--markdown", options.markdown)
    check_writable("--save", options.save)
    forge = forge_from_environment(os.environ)
    if options.comment and forge is None:
        raise SettingError(f"{_NO_FORGE} Use --markdown FILE to see the comment.")
    with ProgressLine() as line, closing(_measurer(options.url, line)) as measurer:
        verdict = check(options.base, options.specs, measurer, forge)
    verdict = verdict.model_copy(update={"key": options.comment_key})
    print(verdict.model_dump_json() if options.json else verdict_text(verdict), flush=True)
    body = comment_of(verdict, forge.files_url if forge else None)
    for file, content in ((options.save, verdict.model_dump_json()), (options.markdown, body)):
        if file:
            file.write_text(content, encoding="utf-8")
    if forge is not None:
        _tell(forge, verdict, body, options)
    return 0 if verdict.passed else 1


def comment(options: Namespace) -> None:
    verdict = read_document(options.file, Verdict, "result", "gradcost ci --save FILE")
    if (forge := forge_from_environment(os.environ)) is None:
        raise SettingError(_NO_FORGE)
    verdict = verdict.model_copy(update={"key": options.comment_key or verdict.key})
    print(_publish(forge, verdict, comment_of(verdict, forge.files_url)))


def _measurer(url: str | None, line: ProgressLine) -> Measurer:
    return RemoteMeasurer(url, line.show) if url else LocalMeasurer(line.show, line.pass_on)


def _tell(forge: Forge, verdict: Verdict, body: str, options: Namespace) -> None:
    """The exit status is the gate's, whatever becomes of the summary and the comment."""
    try:
        forge.write_summary(body)
    except ForgeError as error:
        print(f"gradcost: no summary: {error}", file=sys.stderr)
    try:
        if options.comment:
            said = _publish(forge, verdict, body)
            print(f"gradcost: {said}", file=sys.stderr)
    except ForgeError as error:
        why = "no comment" if isinstance(error, ReadOnlyError) else "the comment failed"
        print(f"gradcost: {why}: {error}", file=sys.stderr)


def _publish(forge: Forge, verdict: Verdict, body: str) -> str:
    outcome = forge.publish(
        body, verdict.head_commit, key=verdict.key, only_to_update=is_quiet(verdict)
    )
    return _SAID[outcome]
