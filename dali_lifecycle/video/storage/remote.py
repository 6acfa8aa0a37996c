"""Files on servers, through fsspec."""

import asyncio
import hashlib
import inspect
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO
from urllib.parse import unquote

from ...errors import ConfigurationError, LifecycleError, StorageError, without_secrets
from .answers import Answer, is_refusal, raise_for_status
from .protocol import FOLDER_SIZE, BufferedFile, Unreadable, Version, refuse_if_exhausted
from .urls import is_web
from .waiting import (
    POLL_SECONDS,
    PassingFailure,
    check_stop,
    leave_alone,
    on_a_thread,
    retried,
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

_file_systems: dict[tuple[int, str, str], Any] = {}
_fresh_since: dict[tuple[int, str, str], float] = {}
_connecting = threading.Lock()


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
        return self.known or retried(self.name, self._ask_for_version)

    def read(self, start: int, end: int) -> tuple[bytes, None]:
        if start >= end:
            return b"", None
        return retried(self.name, lambda: self._read(start, end, {})), None

    def open(self) -> BinaryIO:
        return BufferedFile(self, 2**20).open()

    def entries(self) -> list[tuple[str, bool, Version | None]]:
        """What the folder holds: each name, whether it is a folder, and its version if told."""
        seconds = TIMEOUT_SECONDS if is_web(self.url) else LISTING_SECONDS
        found = retried(self.name, lambda: self._call("ls", seconds, self.url, detail=True))
        own = self._file_system()._strip_protocol(self.url).rstrip("/")  # noqa: SLF001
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
        seconds = seconds_for(os.path.getsize(path))
        retried(self.name, lambda: self._call("put_file", seconds, path, self.url))

    def event_loop(self) -> asyncio.AbstractEventLoop | None:
        """Where fsspec makes this file's requests, if it can make many at a time."""
        return getattr(self._file_system(), "loop", None)

    async def request(self, start: int, end: int) -> bytes:
        """One try, on the `event_loop`. It gives no bytes if it fails."""
        arguments = self._range_arguments(start, end, {})
        try:
            # Connecting would block the loop, so a client that has just been dropped is a failure.
            return await _file_systems[self._key()]._cat_file(self.url, **arguments)  # type: ignore[no-any-return]  # noqa: SLF001
        except Exception as error:
            self._explained(error)  # It notes how long the server wants to be left alone.
            return b""

    def _ask_for_version(self) -> Version:
        if not is_web(self.url):
            seconds = LISTING_SECONDS if self._is_on_the_hub() else TIMEOUT_SECONDS
            info = self._call("info", seconds, self.url)
            if info["type"] == "directory":
                return _version({"size": FOLDER_SIZE, "etag": self.entries()})
            if info["type"] != "file":
                raise Unreadable("is not a regular file")
            return _version(info)
        # fsspec's own `info` takes any failure for a missing file, and a signature is for GET only.
        answer: dict[str, Any] = {}
        self._read(0, 1, answer)
        if "size" not in answer:
            raise self._ignores_ranges()
        return _version(answer)

    def _is_on_the_hub(self) -> bool:
        return self.url.startswith("hf://")

    def _range_arguments(self, start: int, end: int, answer: dict[str, Any]) -> dict[str, Any]:
        """For fsspec's `cat_file`. A web server's `answer` tells the size and the version."""

        async def check(response: Any) -> None:
            """Runs before the body is fetched, which may be the whole of a large file."""
            headers, status = response.headers, response.status
            answer.update({key: headers[key] for key in _VALIDATORS if key in headers})
            sent = re.fullmatch(r"bytes (\d+|\*)-?\d*/(\d+)", headers.get("Content-Range", ""))
            if sent or status == 416:
                answer["size"] = int(sent[2]) if sent else 0
            elif status == 200 and response.content_length is not None:
                answer["size"] = response.content_length
            if status == 200 and not start and answer.get("size", end + 1) <= end:
                return
            if status == 200 or (status == 206 and not (sent and sent[1] == str(start))):
                response.close()
                raise _NoBody if end == 1 else self._ignores_ranges()
            if status == 416:
                response.close()
                raise _NoBody

        checks = {"raise_for_status": check} if is_web(self.url) or self._is_on_the_hub() else {}
        return {"start": start, "end": end, **checks}

    def _read(self, start: int, end: int, answer: dict[str, Any]) -> bytes:
        arguments = self._range_arguments(start, end, answer)
        try:
            data: bytes = self._call("cat_file", seconds_for(end - start), self.url, **arguments)
        except _NoBody:
            return b""
        if len(data) > end - start:
            raise self._ignores_ranges()
        if len(data) < min(end, answer.get("size", 0)) - start:
            raise PassingFailure("the server sent a part of what was asked for")
        return data

    def _call(self, method: str, seconds: float, *arguments: Any, **named: Any) -> Any:
        """Call the file system on another thread, so that this one can stop waiting."""
        for is_renewed in (False, True):
            check_stop()
            wait_for_turn(self.site)
            system = self._file_system()
            if system.async_impl or (self._is_on_the_hub() and method == "cat_file"):
                call = getattr(system, f"_{method}")(*arguments, **named)
                future = asyncio.run_coroutine_threadsafe(call, system.loop)
            else:
                future = on_a_thread(partial(getattr(system, method), *arguments, **named))
            wait_for(future, seconds)
            if (error := future.exception()) is None:
                return future.result()
            if is_renewed or is_web(self.url) or not is_refusal(error):
                break
            # A client reads its credentials once, and they may have been renewed since.
            with _connecting:
                if _file_systems.get(self._key()) is system:
                    del _file_systems[self._key()]
        assert error is not None
        raise self._explained(error)

    def _explained(self, error: BaseException) -> BaseException:
        """An error of ours that does not lead back to the library's, which may quote secrets."""
        ours = isinstance(error, LifecycleError | PassingFailure | _NoBody)
        if ours or not isinstance(error, Exception):
            return error
        refuse_if_exhausted(error)
        answer = Answer.behind(error)
        cause = f"HTTP status {answer.status}" if answer.status else self._described(error)
        if is_refusal(error):
            return StorageError(
                f'The server refuses "{self.name}": {cause}. Check the credentials and the rest of '
                "storage_options=, which go only to the hosts that you name, or sign the URL again."
            )
        if answer.status == 416:
            return _NoBody()
        if isinstance(error, FileNotFoundError | NotADirectoryError) or answer.status in (404, 410):
            return Unreadable("does not exist")
        if (seconds := answer.seconds_to_wait()) > 0:
            leave_alone(self.site, seconds, cause + ", a rate limit" * (answer.status == 429))
        if isinstance(error, TypeError | NotImplementedError):
            return ConfigurationError(
                f'fsspec cannot use "{self.name}": {cause}. Check storage_options=.'
            )
        return PassingFailure(cause)

    def _described(self, error: Exception) -> str:
        text = str(error).replace(self.url, self.name)
        for secret in _secrets(self.options):
            text = text.replace(secret, "...")
        return without_secrets(f"{type(error).__name__}: {text}".rstrip(":. "))

    def _ignores_ranges(self) -> StorageError:
        return StorageError(
            f'The server of "{self.name}" ignores requests for a range of bytes, so each clip '
            "would cost the whole file. Use a server that answers them, such as nginx or an "
            "object store, or download the files."
        )

    def _key(self) -> tuple[int, str, str]:
        """A connection does not survive a fork."""
        scheme, _, rest = self.url.partition("://")
        site = scheme if is_web(self.url) else f"{scheme}://{rest.partition('/')[0]}"
        return os.getpid(), site, repr(self.options)

    def _file_system(self) -> Any:
        key = self._key()
        if (system := _file_systems.get(key)) is None or _fresh_since[key] < self.since:
            with _connecting:
                if (system := _file_systems.get(key)) is None:
                    system = self._connect()
                elif _fresh_since[key] < self.since:
                    system.invalidate_cache()
                _fresh_since[key] = max(self.since, _fresh_since.get(key, 0))
                _file_systems[key] = system
        return system

    def _connect(self) -> Any:
        try:
            return _client(self.url, self.options)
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


def _client(url: str, given: Mapping[str, Any]) -> Any:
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


class _NoBody(Exception):
    """The range lies past the file's end, or the answer's headers were all that was wanted."""


def seconds_for(nbytes: int) -> float:
    return TIMEOUT_SECONDS + nbytes / SLOWEST_BYTES_A_SECOND


def wait_for(future: "Future[Any]", seconds: float) -> None:
    """Raises `PassingFailure` after so long. Then, or when told to stop, it cancels the call."""
    done, deadline = threading.Lock(), time.monotonic() + seconds
    done.acquire()
    future.add_done_callback(lambda _: done.release())
    try:
        while not done.acquire(timeout=POLL_SECONDS):
            check_stop()
            if time.monotonic() > deadline:
                raise PassingFailure(f"no answer came in {seconds:.0f} s")
    finally:
        future.cancel()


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
