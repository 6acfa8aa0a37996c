"""Hugging Face's Hub. Its client lists the files, and their bytes come as from a web server.

The client itself would read ahead, and spend one of the account's rationed requests on each range.
"""

import asyncio
import threading
from typing import Any

from huggingface_hub import HfFileSystem, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from .waiting import on_a_thread
from .web import WebFileSystem


class HubFileSystem(HfFileSystem):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._web = WebFileSystem(headers=build_hf_headers(token=self.token))
        self.loop = self._web.loop
        self._addresses: dict[str, str] = {}
        self._folders: dict[str, dict[str, Any]] = {}
        self._locks: dict[str, threading.Lock] = {}
        """Threads that need the same answer wait for one request."""

    def invalidate_cache(self, path: str | None = None) -> None:
        super().invalidate_cache(path)
        self._web.invalidate_cache()
        self._folders = {}

    def resolve_path(self, path: str, revision: str | None = None) -> Any:
        with self._locks.setdefault("", threading.Lock()):
            return super().resolve_path(path, revision)

    def info(self, path: str, *_: Any, **__: Any) -> Any:
        """From the folder's listing, which serves all its files."""
        place, folders = self.resolve_path(path), self._folders
        if not place.path:
            return super().info(path)
        folder = place.unresolve().rpartition("/")[0]
        with self._locks.setdefault(folder, threading.Lock()):
            if folder not in folders:
                entries: list[Any] = self.ls(folder, refresh=True)
                folders[folder] = {entry["name"]: entry for entry in entries}
        if (entry := folders[folder].get(place.unresolve())) is None:
            raise FileNotFoundError(path)
        return entry

    async def _cat_file(self, path: str, **options: Any) -> Any:
        if path not in self._addresses:
            found = on_a_thread(lambda: self._address(path))
            self._addresses[path] = await asyncio.wrap_future(found)
        return await self._web._cat_file(self._addresses[path], **options)  # noqa: SLF001

    def _address(self, path: str) -> str:
        place = self.resolve_path(path)
        if not hasattr(place, "repo_id"):  # A bucket.
            return self.url(path)
        where = {"repo_type": place.repo_type, "revision": place.revision}
        return hf_hub_url(place.repo_id, place.path_in_repo, endpoint=self.endpoint, **where)
