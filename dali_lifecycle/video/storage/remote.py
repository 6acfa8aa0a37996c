"""Files on servers, through fsspec."""

import asyncio
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from ...errors import ConfigurationError, LifecycleError, StorageError, without_secrets
from ..workers import check_cancelled, lock_for_forks
from .answers import Answer, is_refusal, raise_for_status, ranges_ignored
from .members import Member
from .protocol import FOLDER_SIZE, StoredFile, Unreadable, Version, refuse_if_exhausted
from .urls import is_web
from .waiting import (
    TransientError,
    back_off,
    in_parallel,
    on_a_thread,
    retried,
    wait_for,
    wait_for_turn,
)

TIMEOUT_SECONDS = 30.0
SLOWEST_BYTES_A_SECOND = 2**17
"""A request may take `TIMEOUT_SECONDS`, and the time that its bytes take at this pace."""
LISTING_SECONDS = 1800.0
"""An object store lists a folder in many requests, which have their own timeouts."""
CONNECTIONS = 96

_DATES = ("Last-Modified", "last_modified")
_VALIDATORS = ("ETag", "etag", "generation", "blob_id", *_DATES, "mtime")
"""What the kinds of server call the thing that changes with a file's content."""
_NO_SECRET = re.compile(r"(?i)url|endpoint|region")

_clients: dict[tuple[int, str, str], tuple[Any, float]] = {}
"""fsspec's file systems, each with the time from which what it has cached dates."""
_connecting = lock_for_forks()


def _forget_the_loop() -> None:
    """Its thread is the parent's. Older releases of fsspec do not see to this themselves."""
    if reset := getattr(sys.modules.get("fsspec.asyn"), "reset_lock", None):
        reset()


os.register_at_fork(after_in_child=_forget_the_loop)


@dataclass(frozen=True)
class RemoteFile:
    """A `StoredFile` at a URL. It also lists a folder there."""

    name: str
    url: str = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)
    known: Version | None = None
    """The version, if the server has just told it."""
    since: float = 0
    """Listings and redirects that a client has kept from before this time do not count."""

    @property
    def site(self) -> str:
        scheme, _, rest = self.name.partition("://")
        return f"{scheme}://{rest.partition('/')[0]}"

    def version(self) -> Version:
        if self.known:
            return self.known
        # The Hub tells of a file by listing its folder.
        seconds = LISTING_SECONDS if self.url.startswith("hf://") else TIMEOUT_SECONDS
        info = self._call("info", seconds, self.url)
        if info["type"] == "directory":
            return _version({"size": FOLDER_SIZE, "etag": self.entries()})
        if info["type"] != "file":
            raise Unreadable("is not a regular file")
        return _version(info)

    def read(self, start: int, end: int) -> tuple[bytes, None]:
        if start >= end:
            return b"", None
        data = self._call("cat_file", _seconds_for(end - start), self.url, start=start, end=end)
        if len(data) > end - start:
            raise ranges_ignored(self.name)
        return data, None

    def entries(self) -> list[tuple[str, bool, Version | None]]:
        """What the folder holds: each name, whether it is a folder, and its version if told."""
        seconds = TIMEOUT_SECONDS if is_web(self.url) else LISTING_SECONDS
        found = self._call("ls", seconds, self.url, detail=True)
        own = self.client()._strip_protocol(self.url).rstrip("/")  # noqa: SLF001
        entries: dict[str, tuple[bool, Version | None]] = {}
        for entry in found:
            # A web page also links to its parent, and to itself in other orders.
            above, _, last = entry["name"].rstrip("/").rpartition("/")
            if _without_query(above) == _without_query(own) and last not in ("", ".", ".."):
                if not is_web(self.url):
                    entries[last] = entry["type"] == "directory", _version(entry)
                elif not re.search("[?#/]", last.replace("%2F", "/")):
                    entries[unquote(last)] = entry["type"] == "directory", None
        return [(name, *entries[name]) for name in sorted(entries)]

    def upload(self, path: str) -> None:
        self._call("put_file", _seconds_for(os.path.getsize(path)), path, self.url)

    async def request(self, system: Any, start: int, end: int) -> bytes:
        """One try, on the event loop of the file's client. It gives no bytes if it fails."""
        try:
            data: bytes = await system._cat_file(self.url, start=start, end=end)  # noqa: SLF001
        except Exception as error:
            with suppress(StorageError):
                self._explained(error)  # It notes for how long the server wants a pause.
            return b""
        return data if len(data) == end - start else b""

    def _call(self, method: str, seconds: float, *arguments: Any, **named: Any) -> Any:
        """Call the client on another thread, so that this one can stop waiting."""

        def attempt(may_reconnect: bool = not is_web(self.url)) -> Any:
            check_cancelled()
            wait_for_turn(self.site)
            system = self.client()
            if system.async_impl or (method == "cat_file" and self.url.startswith("hf://")):
                call = getattr(system, f"_{method}")(*arguments, **named)
                future = asyncio.run_coroutine_threadsafe(call, system.loop)
            else:
                future = on_a_thread(partial(getattr(system, method), *arguments, **named))
            wait_for(future, seconds)
            if (error := future.exception()) is None:
                return future.result()
            if method == "cat_file" and Answer.behind(error).status == 416:  # Past the file's end.
                return b""
            if not (may_reconnect and is_refusal(error)):
                raise self._explained(error)
            # A client reads its credentials once, and they may have been renewed since.
            with _connecting:
                if _clients.get(self._key(), (None,))[0] is system:
                    del _clients[self._key()]
            return attempt(may_reconnect=False)

        return retried(self.name, attempt)

    def _explained(self, error: BaseException) -> BaseException:
        """An error of ours that does not lead back to the library's, which may quote secrets."""
        if isinstance(error, LifecycleError | TransientError) or not isinstance(error, Exception):
            return error
        refuse_if_exhausted(error)
        answer = Answer.behind(error)
        cause = f"HTTP status {answer.status}" if answer.status else self._described(error)
        if is_refusal(error):
            return StorageError(
                f'The server refuses "{self.name}": {cause}. Check the credentials and the rest of '
                "storage_options=, which go only to the hosts that you name, or sign the URL again."
            )
        if isinstance(error, FileNotFoundError | NotADirectoryError) or answer.status in (404, 410):
            return Unreadable("does not exist")
        if (seconds := answer.seconds_to_wait()) > 0:
            back_off(self.site, seconds, cause + ", a rate limit" * (answer.status == 429))
        if isinstance(error, TypeError | NotImplementedError):
            return ConfigurationError(
                f'fsspec cannot use "{self.name}": {cause}. Check storage_options=.'
            )
        return TransientError(cause)

    def _described(self, error: Exception) -> str:
        text = str(error).replace(self.url, self.name)
        for secret in _secrets(self.options):
            text = text.replace(secret, "...")
        return without_secrets(f"{type(error).__name__}: {text}".rstrip(":. "))

    def _key(self) -> tuple[int, str, str]:
        """A connection does not survive a fork."""
        scheme, _, rest = self.url.partition("://")
        site = scheme if is_web(self.url) else f"{scheme}://{rest.partition('/')[0]}"
        return os.getpid(), site, repr(self.options)

    def client(self) -> Any:
        """The fsspec file system that serves this file."""
        system, since = _clients.get(key := self._key(), (None, 0))
        if system is None or since < self.since:
            with _connecting:
                system, since = _clients.get(key) or (self._connect(), self.since)
                if since < self.since:
                    system.invalidate_cache()
                _clients[key] = system, max(since, self.since)
        return system

    def _connect(self) -> Any:
        try:
            return _new_client(self.url, self.options)
        except ImportError as error:
            raise ConfigurationError(
                f'"{self.name}" is read with fsspec, and a package is missing ({error}). Run '
                "`pip install fsspec aiohttp s3fs`, which is what https:// and s3:// need."
            ) from None
        except (TypeError, ValueError) as error:
            message = f'fsspec cannot open "{self.name}": {self._described(error)}.'
            raise ConfigurationError(f"{message} Check the URL and storage_options=.") from None
        except Exception as error:
            raise self._explained(error) from None


class Range(NamedTuple):
    file: StoredFile
    start: int
    end: int


def read_together(ranges: Sequence[Range]) -> list[bytes]:
    """A range that failed gives no bytes. Reading it by itself tries again, and tells why.

    A request that a thread makes by itself wakes fsspec's thread and is woken by it, and each
    waking takes the GIL from the training loop. Ranges that go together share that cost.
    """
    places = [f.in_archive(a, b) if isinstance(f, Member) else (f, a, b) for f, a, b in ranges]
    remote = [(f, f.client(), a, b) for f, a, b in places if isinstance(f, RemoteFile)]
    loops = {getattr(client, "loop", None) for _, client, _, _ in remote}
    if len(remote) < len(places) or len(loops) != 1 or (loop := loops.pop()) is None:
        return in_parallel(_read_or_empty, places)

    async def request_all() -> list[bytes]:
        return await asyncio.gather(*(RemoteFile.request(*each) for each in remote))

    for file, *_ in remote:
        wait_for_turn(file.site)
    future = asyncio.run_coroutine_threadsafe(request_all(), loop)
    with suppress(TransientError):
        wait_for(future, _seconds_for(sum(end - start for _, start, end in ranges)))
        return future.result()
    return [b""] * len(ranges)


def _read_or_empty(wanted: tuple[StoredFile, int, int]) -> bytes:
    with suppress(Exception):
        return wanted[0].read(*wanted[1:])[0]
    return b""


def _new_client(url: str, given: Mapping[str, Any]) -> Any:
    """A new file system. Its own tries are turned off, since they would multiply with ours."""
    import fsspec

    scheme = url.partition("://")[0]
    kind = fsspec.get_filesystem_class(scheme)
    options = {"use_listings_cache": False, "skip_instance_cache": True, **given}
    options = kind._get_kwargs_from_urls(url) | options  # noqa: SLF001
    if is_web(url):
        from .web import WebFileSystem

        return WebFileSystem(**options)
    if scheme == "hf":
        from .hub import HubFileSystem

        return HubFileSystem(**options)
    if scheme in ("s3", "s3a"):
        ours = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
        system = kind(**options | {"config_kwargs": ours | options.get("config_kwargs", {})})
        system.retries = 1
    elif scheme in ("gs", "gcs"):
        ours = {"trust_env": True, "raise_for_status": raise_for_status}
        system = kind(**options | {"session_kwargs": ours | options.get("session_kwargs", {})})
        if request := getattr(kind, "_request", None):  # Its decorator makes the tries.
            system._request = partial(inspect.unwrap(request), system)  # noqa: SLF001
    else:
        system = kind(**options)
    return system


def _seconds_for(nbytes: int) -> float:
    return TIMEOUT_SECONDS + nbytes / SLOWEST_BYTES_A_SECOND


def _without_query(folder: str) -> str:
    return folder.partition("?")[0].rstrip("/")


def _version(info: Mapping[str, Any]) -> Version:
    key = next(filter(info.get, _VALIDATORS), None)
    mark = str(info[key]).strip('"') if key else ""
    number = int.from_bytes(hashlib.blake2b(mark.encode(), digest_size=7).digest(), "big")
    size = int(info.get("size") or 0)
    if size != FOLDER_SIZE and key in (None, *_DATES):  # A date misses a change within a second.
        number = -number
    return Version(size, number, number)


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and not _NO_SECRET.search(str(key)):
            yield from (word for word in value.split() if len(word) > 3)
