"""Bring a thread to one comment with the given body.

Repeating a failed write is wrong twice over: a POST that timed out may have been stored, and
the head may have moved during the wait. So each try starts again from what the thread holds.
Neither platform has a lock, so jobs that race agree by rule: the oldest comment stays.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Literal
from urllib.parse import quote

from gradcost.bot.forges.errors import ForgeError
from gradcost.bot.forges.retry import TransientError
from gradcost.bot.forges.thread import Comment, Thread

Outcome = Literal["created", "updated", "same", "quiet", "outdated", "no_request"]

_KEY_CHARACTERS = 80


@dataclass(kw_only=True)
class Publication:
    thread: Thread
    opening: str
    body: str
    only_to_update: bool
    is_current: Callable[[], bool]
    # The ids that the thread held before the first POST. None until then.
    _before: set[int] | None = field(default=None, init=False)
    _created: Comment | None = field(default=None, init=False)
    _edited: bool = field(default=False, init=False)

    def run(self) -> Outcome:
        return self.thread.api.retries.retry(self._try)

    def _try(self) -> Outcome:
        found = self.thread.beginning_with(self.opening)
        own = list(filter(self._is_own, found))
        if not self.is_current():
            self._withdraw(own)
            return "outdated"
        if own:
            return self._settle(own)
        if self._has_arrived(found):
            return "created"
        if self.only_to_update:
            return "quiet"
        if self._before is None:
            self._before = {comment.id for comment in found}
        self._created = self.thread.create(self.body)
        # Another job may have found the thread empty too.
        return self._try() if self._created else "created"

    def _is_own(self, comment: Comment) -> bool:
        # The reply to a POST names the author even of a token that could not ask who it is.
        if self._created and self._created.author:
            return comment.author == self._created.author
        return self.thread.is_own(comment.author)

    def _has_arrived(self, found: list[Comment]) -> bool:
        if self._before is None:
            return False
        new = (comment for comment in found if comment.id not in self._before)
        return self._created is not None or any(comment.says(self.body) for comment in new)

    def _settle(self, own: list[Comment]) -> Outcome:
        oldest, *others = own
        if not oldest.says(self.body):
            self._edit(oldest)
        for comment in others:
            self.thread.delete(comment)
        if self._before is not None and oldest.id not in self._before:
            return "created"
        return "updated" if self._edited else "same"

    def _edit(self, comment: Comment) -> None:
        self._edited = True
        try:
            self.thread.edit(comment, self.body)
        except ForgeError as error:
            if error.status != 404:
                raise
            raise TransientError("The comment was gone when gradcost came to edit it") from None

    def _withdraw(self, own: list[Comment]) -> None:
        """The newer head's job may have looked for doubles before this one was posted."""
        if self._before is not None:
            for comment in own[1:]:
                if comment.says(self.body):
                    self.thread.delete(comment)


def opening_of(key: str) -> str:
    """What every comment with this key begins with, and none with another key."""
    word = _word(key)
    if len(word) > _KEY_CHARACTERS:
        word = f"{word[:40]}#{sha256(word.encode()).hexdigest()[:32]}"
    return f"<!-- gradcost key={word} head="


def marked(body: str, key: str, head_commit: str) -> str:
    """With the hidden first line by which gradcost knows its comment."""
    # A lone surrogate, as from a file's name, has no UTF-8.
    body = body.encode(errors="replace").decode()
    return f"{opening_of(key)}{_word(head_commit)[:64]} -->\n{body}"


def _word(value: str) -> str:
    # Neither a space nor the end of an HTML comment is left.
    return quote(value, safe="", errors="backslashreplace").replace("--", "-%2D")
