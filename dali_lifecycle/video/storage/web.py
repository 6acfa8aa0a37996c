"""fsspec's client for web servers, with our own handling of redirects and proxies."""

import string
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import SimpleNamespace
from typing import Any
from urllib.parse import quote, urljoin
from urllib.request import getproxies, proxy_bypass

from fsspec.implementations.http import HTTPFileSystem

from .answers import raise_for_status
from .urls import Url, public_options
from .waiting import PassingFailure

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

    async def set_session(self) -> Any:
        return SimpleNamespace(get=self._answer)

    @asynccontextmanager
    async def _answer(self, given: Any, **options: Any) -> AsyncIterator[Any]:
        url, targets = str(given), self._targets
        check = options.pop("raise_for_status", None)
        response = await self._from_known_target(url, options)
        if response is None:
            target, response = await self._follow(url, options)
            if target != url and response.status == 206:
                targets[url] = target
                if len(targets) > TARGETS_KEPT:
                    del targets[next(iter(targets))]
        async with response:
            if callable(check):
                await check(response)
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
        raise PassingFailure(f"the server redirects more than {MOST_REDIRECTS} times")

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
