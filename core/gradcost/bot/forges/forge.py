"""What the bot needs of a platform."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field

from gradcost.bot.forges import fields
from gradcost.bot.forges.api import Access, Api
from gradcost.bot.forges.errors import ForgeError, ReadOnlyError
from gradcost.bot.forges.publication import Outcome, Publication, marked, opening_of
from gradcost.bot.forges.retry import Retries
from gradcost.bot.forges.thread import Routes, Thread

_PUBLISH_WAIT_SECONDS = 300.0
# Labels have the event to fall back on.
_LABELS_WAIT_SECONDS = 65.0


@dataclass(frozen=True, kw_only=True)
class Event:
    """What a CI job is about, as far as its variables tell."""

    number: int | None = None
    branch: str | None = None
    # The request's own head, never the temporary merge of it into its base.
    head_commit: str | None = None
    # That temporary merge, when the job runs on it.
    merge_commit: str | None = None
    base_branch: str | None = None
    # The platform's hint, which need not be the merge base.
    base_commit: str | None = None
    labels: list[str] = field(default_factory=list)
    # The job was started by another workflow's run, and speaks for that run's commit alone.
    is_relayed: bool = False
    # Where to look for the pull request of such a run, if the event does not name it.
    head_repository: str | None = None

    @property
    def may_have_request(self) -> bool:
        return self.number is not None or bool(self.head_repository)


class Forge(ABC):
    repository: str
    event: Event
    _access: Access
    _sleep: Callable[[float], None]

    @abstractmethod
    def files_url(self, commit: str) -> str:
        """The prefix to which "/path/file.py#L12" is appended."""

    @abstractmethod
    def write_summary(self, body: str) -> None:
        """Show `body` on the job's page, where the platform has one."""

    def labels(self) -> list[str]:
        """As they are now, since a job that is run again gets its first event. Never raises."""
        if not self.event.may_have_request:
            return []
        with suppress(ForgeError), self._api(_LABELS_WAIT_SECONDS) as api:
            routes = self._routes(api)
            request = api.read(routes.request) if routes else None
            if fields.field(request, "labels") is not None:
                return fields.label_names(request)
        return list(self.event.labels)

    def publish(
        self, body: str, head_commit: str, *, key: str = "", only_to_update: bool = False
    ) -> Outcome:
        """Keep one comment for each key, which speaks of the request's present head."""
        if not self.event.may_have_request:
            return "no_request"
        if not (access := self._access).token:
            raise ReadOnlyError(f"{access.token_variable} is not set. {access.how_to_write}")
        with self._api(_PUBLISH_WAIT_SECONDS) as api:
            if (routes := self._routes(api)) is None:
                return "no_request"
            return Publication(
                thread=Thread(api, routes, self._identify(api)),
                opening=opening_of(key),
                body=marked(self._harmless(body), key, head_commit),
                only_to_update=only_to_update,
                is_current=lambda: self._is_head(head_commit, api.read(routes.request)),
            ).run()

    def _api(self, wait_seconds: float) -> closing[Api]:
        return closing(Api(self._access, Retries(wait_seconds, self._sleep)))

    def _harmless(self, body: str) -> str:
        return body

    @abstractmethod
    def _routes(self, api: Api) -> Routes | None:
        """None if no open request belongs to the job."""

    @abstractmethod
    def _identify(self, api: Api) -> Callable[[str | None], bool]:
        """A test of whether an author is the token's own identity."""

    @abstractmethod
    def _is_head(self, commit: str, request: object) -> bool:
        """`request` is None if the API does not show it, and the event then decides."""
