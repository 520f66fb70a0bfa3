"""Call a platform's REST API, with a token that goes to one origin only.

httpx could follow redirects, but it would take GitLab's PRIVATE-TOKEN header along to any host,
and turn a redirected POST into a GET that seems to succeed.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial

import httpx

from gradcost.bot.forges import fields
from gradcost.bot.forges.errors import ForgeError, ReadOnlyError
from gradcost.bot.forges.retry import Retries, TransientError, limit_seconds, retry_after_seconds

TIMEOUT_SECONDS = 20.0
_REDIRECTS = 5
_PAGES = 200
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
# Loading the certificates takes longer than a request does.
_certificates = cache(httpx.create_ssl_context)


@dataclass(frozen=True, kw_only=True)
class Access:
    """Where a platform's API is, how to get in, and what to tell a user who cannot."""

    platform: str
    url: str
    url_variable: str
    token: str = field(repr=False)
    token_variable: str
    headers: Mapping[str, str] = field(repr=False)
    how_to_write: str


class Api:
    def __init__(self, access: Access, retries: Retries) -> None:
        self.retries = retries
        self._access = access
        self._root = _root(access)
        if not all(value.isascii() and value.isprintable() for value in access.headers.values()):
            raise ForgeError(
                f"{access.token_variable} should be printable ASCII. Set it again, without a line "
                "break or other stray characters."
            )
        try:
            self._http = httpx.Client(
                headers={"User-Agent": "gradcost", **access.headers},
                timeout=TIMEOUT_SECONDS,
                verify=_certificates(),
                # A proxy's loopback is not this machine's.
                trust_env=self._root.host not in _LOOPBACK,
            )
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            raise ForgeError(
                f"No connection to {access.platform} can be set up ({type(error).__name__}). "
                "Check HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE."
            ) from None

    def send(self, method: str, path: str, payload: object = None) -> object:
        """One try, which raises `TransientError` if another might succeed."""
        return _json(self._follow(method, self._root.join(path), payload))

    def read(self, path: str) -> object:
        """None for what the token cannot see."""
        try:
            return self.retries.retry(lambda: self.send("GET", path))
        except ForgeError as error:
            if error.status in (403, 404):
                return None
            raise

    def pages(self, path: str, **query: str) -> Iterator[object]:
        url = self._root.join(path).copy_merge_params({**query, "per_page": "100"})
        for _ in range(_PAGES):
            reply = self.retries.retry(partial(self._follow, "GET", url, None))
            if not isinstance(page := _json(reply), list):
                raise ForgeError(
                    f"{self._access.platform} answered GET {url.path} with no list. "
                    f"Check {self._access.url_variable}."
                )
            yield from page
            if "next" not in reply.links:
                return
            link = self._resolve(reply.url, reply.links["next"]["url"])
            # Behind a proxy, a server names itself by another address. Its query still holds.
            url = link if self._is_home(link) else url.copy_with(query=link.query)
        raise ForgeError(
            f"{self._access.platform} gave over {_PAGES} pages for {url.path}. "
            f"Check {self._access.url_variable}."
        )

    def close(self) -> None:
        self._http.close()

    def _follow(self, method: str, url: httpx.URL, payload: object) -> httpx.Response:
        platform = self._access.platform
        for _ in range(_REDIRECTS):
            if not self._is_home(url):
                break
            try:
                reply = self._http.request(method, url, json=payload)
            except httpx.RequestError as error:
                cause = self._clean(str(error)) or type(error).__name__
                raise TransientError(f"{platform} gave no answer at {url.host} ({cause})") from None
            if reply.is_success:
                return reply
            if not reply.has_redirect_location:
                raise self._failure(reply)
            url = self._resolve(url, reply.headers["location"])
        raise ForgeError(
            f"{platform} redirects to {url.scheme}://{url.netloc.decode()}, and gradcost does not "
            f"follow with its token. Set {self._access.url_variable} to the API's own address."
        )

    def _resolve(self, url: httpx.URL, link: str) -> httpx.URL:
        try:
            return url.join(link)
        except (httpx.InvalidURL, ValueError):
            raise ForgeError(
                f"{self._access.platform} gave a broken link. Check {self._access.url_variable}."
            ) from None

    def _is_home(self, url: httpx.URL) -> bool:
        return (url.scheme, url.netloc) == (self._root.scheme, self._root.netloc)

    def _failure(self, reply: httpx.Response) -> Exception:
        access, status = self._access, reply.status_code
        if (seconds := limit_seconds(reply)) is not None:
            return TransientError(f"{access.platform}'s rate limit is reached", seconds)
        cause = (
            f"{access.platform} answered {reply.request.method} {reply.url.path} "
            f"with {status} ({self._clean(_reason(reply))})"
        )
        if status >= 500 or status == 408:
            return TransientError(cause, retry_after_seconds(reply))
        if status == 403:
            return ReadOnlyError(f"{cause}. {access.how_to_write}", status)
        advice = {
            401: f"The token is wrong or has expired. Renew {access.token_variable}.",
            404: f"Check {access.url_variable}, and that the token can see the repository.",
        }.get(
            status,
            "If the comment is too long, give each job fewer specs and its own --comment-key.",
        )
        return ForgeError(f"{cause}. {advice}", status)

    def _clean(self, words: str) -> str:
        """A server's words for a log: one short line, which may not echo the token."""
        if self._access.token:
            words = words.replace(self._access.token, "***")
        return "".join(filter(str.isprintable, " ".join(words.split())))[:300]


def _root(access: Access) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        url = httpx.URL(access.url.rstrip("/") + "/")
        if url.scheme in ("http", "https") and url.host:
            return url
    raise ForgeError(f"{access.url_variable} should be the URL of {access.platform}'s API.")


def _json(reply: httpx.Response) -> object:
    with suppress(ValueError):
        return reply.json()
    return None


def _reason(reply: httpx.Response) -> str:
    answer = _json(reply)
    parts = [fields.field(answer, name) for name in ("message", "error", "error_description")]
    parts += [fields.text(error, "message") for error in fields.items(answer, "errors")]
    return ": ".join(str(part) for part in parts if part) or reply.reason_phrase
