"""What a server's failure means, whichever client reports it."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple

from ...errors import StorageError

_ABOUT_CREDENTIALS = re.compile(r"Credential|Token|RefreshError|PermissionError")
"""In the names of the errors that clients raise before they ask the store."""


class StatusError(OSError):
    def __init__(self, response: Any) -> None:
        super().__init__(response.reason)
        self.response = response


async def raise_for_status(response: Any) -> None:
    """For aiohttp. It keeps the status and the headers, which fsspec's clients would drop."""
    is_missing = response.status == 404 and "X-Error-Code" not in response.headers
    if response.status >= 400 and not is_missing:
        response.close()
        raise StatusError(response)


def ranges_ignored(name: str) -> StorageError:
    return StorageError(
        f'The server of "{name}" ignores requests for a range of bytes, so each clip would cost '
        "the whole file. Use a server that answers them, such as nginx or an object store, or "
        "download the files."
    )


class Answer(NamedTuple):
    status: int
    """0 if none came."""
    headers: Mapping[str, str]
    """By their names in lower case."""

    @classmethod
    def behind(cls, error: BaseException) -> "Answer":
        for cause in _causes(error):
            response: Any = getattr(cause, "response", error)
            with suppress(KeyError, TypeError):  # botocore's
                facts = response["ResponseMetadata"]
                return cls(facts["HTTPStatusCode"], facts.get("HTTPHeaders", {}))
            for name in ("status", "status_code", "code"):
                if isinstance(status := getattr(response, name, None), int):
                    headers = getattr(response, "headers", None) or {}
                    return cls(status, {key.lower(): value for key, value in headers.items()})
        return cls(0, {})

    def seconds_to_wait(self) -> float:
        """As the server asks, in Retry-After or in the Hub's RateLimit."""
        used_up = re.search(r"\br=0; *t=(\d+)", self.headers.get("ratelimit", ""))
        if self.status == 429 and used_up:
            return float(used_up[1]) + 1  # The Hub rounds down.
        after = self.headers.get("retry-after", "")
        if date := parsedate_tz(after):
            now = parsedate_tz(self.headers.get("date", ""))
            return mktime_tz(date) - (mktime_tz(now) if now else time.time())
        return float(after) if re.fullmatch(r"\d+\.?\d*", after) else 0


def is_refusal(error: BaseException) -> bool:
    """Whether only other credentials can help."""
    answer = Answer.behind(error)
    if not answer.status:
        return any(_ABOUT_CREDENTIALS.search(type(cause).__name__) for cause in _causes(error))
    if answer.status == 404:  # The Hub hides a repository from a token that may not read it.
        return answer.headers.get("x-error-code") == "RepoNotFound"
    transient = answer.status in (408, 429) or "Timeout" in str(error)
    return 400 <= answer.status < 500 and answer.status not in (410, 416) and not transient


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
