"""fsspec's client for web servers, with our own handling of ranges, redirects and proxies."""

import re
import string
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import SimpleNamespace
from typing import Any
from urllib.parse import quote, urljoin
from urllib.request import getproxies, proxy_bypass

from fsspec.implementations.http import HTTPFileSystem

from .answers import raise_for_status, ranges_ignored
from .urls import Url, public_options
from .waiting import TransientError

MOST_REDIRECTS = 10
TARGETS_KEPT = 2**15


class WebFileSystem(HTTPFileSystem):  # type: ignore[misc]
    """aiohttp alone would take most headers along to another host, and spell its URL anew."""

    cachable = False

    def __init__(self, **options: Any) -> None:
        headers = {"Accept-Encoding": "identity", **dict(options.get("headers") or {})}
        super().__init__(**options | {"encoded": True, "headers": headers})
        public = public_options(self.client_kwargs)
        self._elsewhere = HTTPFileSystem(client_kwargs=public, skip_instance_cache=True)
        self._targets: dict[str, str] = {}
        """Where the redirects from each URL led."""
        self._proxies: dict[str, str | None] = {}

    def invalidate_cache(self, path: str | None = None) -> None:
        self._targets, self._proxies = {}, {}

    async def _cat_file(self, url: str, start: int, end: int) -> bytes:
        async with self._range(url, start, end) as (response, size):
            status, sent = response.status, response.headers.get("Content-Range", "")
            if status == 416:
                return b""
            # This comes before the body is fetched, which may be the whole of a large file.
            is_whole_and_small = not start and size is not None and size <= end
            if not (sent.startswith(f"bytes {start}-") if status == 206 else is_whole_and_small):
                raise ranges_ignored(Url.parse(url).name)
            data: bytes = await response.read()
        if len(data) < min(end, size or 0) - start:
            raise TransientError("the server sent a part of what was asked for")
        return data

    async def _info(self, url: str) -> dict[str, Any]:
        """fsspec's own takes any failure for a missing file, and a signature is for GET only."""
        async with self._range(url, 0, 1) as (response, size):
            if size is None:
                raise ranges_ignored(Url.parse(url).name)
            if response.status == 206:  # So that the connection can be used again.
                await response.read()
        found = {name: response.headers.get(name) for name in ("ETag", "Last-Modified")}
        return {"type": "file", "size": size, **found}

    @asynccontextmanager
    async def _range(self, url: str, start: int, end: int) -> AsyncIterator[tuple[Any, int | None]]:
        """The response, and the size of the whole file if that tells it."""
        headers = {**self.kwargs["headers"], "Range": f"bytes={start}-{end - 1}"}
        async with self._response(url, **self.kwargs | {"headers": headers}) as response:
            if response.status == 404:
                raise FileNotFoundError
            sent = re.fullmatch(r"bytes [\d*-]+/(\d+)", response.headers.get("Content-Range", ""))
            otherwise = {416: 0, 200: response.content_length}.get(response.status)
            yield response, int(sent[1]) if sent else otherwise

    async def set_session(self) -> Any:
        """fsspec lists a folder through this."""
        return SimpleNamespace(get=self._response)

    @asynccontextmanager
    async def _response(self, given: Any, **options: Any) -> AsyncIterator[Any]:
        url, targets = str(given), self._targets
        response = await self._from_known_target(url, options)
        if response is None:
            target, response = await self._follow(url, options)
            if target != url and response.status == 206:
                targets[url] = target
                if len(targets) > TARGETS_KEPT:
                    del targets[next(iter(targets))]
        async with response:
            if response.status != 416:  # The range lies past the file's end.
                await raise_for_status(response)
            yield response

    async def _from_known_target(self, url: str, options: dict[str, Any]) -> Any:
        """None if the URL itself must be asked, as when the target's signature has expired."""
        if (target := self._targets.get(url)) is None:
            return None
        status = 0
        try:
            response = await self._ask(url, target, options)
            status = response.status
        finally:
            if status not in (206, 429):
                self._targets.pop(url, None)
        if status in (206, 429) or status >= 500:
            return response
        response.close()
        return None

    async def _follow(self, url: str, options: dict[str, Any]) -> tuple[str, Any]:
        target = url
        for _ in range(MOST_REDIRECTS + 1):
            response = await self._ask(url, target, options)
            if response.status // 100 != 3 or not (location := response.headers.get("Location")):
                return target, response
            response.release()
            # Only what cannot be sent, such as a space, is quoted.
            target = urljoin(target, quote(location, string.punctuation, errors="surrogateescape"))
        raise TransientError(f"the server redirects more than {MOST_REDIRECTS} times")

    async def _ask(self, url: str, target: str, options: dict[str, Any]) -> Any:
        """One request on the way from `url`. Only that URL's own host gets the secrets."""
        home, there = Url.parse(url), Url.parse(target)
        if there.site in (home.site, home._replace(scheme="https").site):
            session = await super().set_session()
            target = target if there.login else target.replace("://", f"://{home.login}", 1)
        else:
            session, options = await self._elsewhere.set_session(), public_options(options)
        if not {"proxy", "trust_env"} & self.client_kwargs.keys():
            options = {"proxy": self._proxy(there), **options}
        options = options | {"allow_redirects": False, "raise_for_status": False}
        return await session.get(self.encode_url(target), **options)

    def _proxy(self, url: Url) -> str | None:
        """aiohttp's trust_env would wake two threads for each request, and send ~/.netrc."""
        proxies = self._proxies
        if url.site not in proxies:
            proxy = None if proxy_bypass(url.host) else getproxies().get(url.scheme)
            proxies[url.site] = f"http://{proxy}" if proxy and "://" not in proxy else proxy
        return proxies[url.site]
