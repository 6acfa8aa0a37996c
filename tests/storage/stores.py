"""Stand-ins for the Hub and for Google Cloud Storage, which serve a folder to the real clients."""

import hashlib
import json
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

from .servers import Handler, WebServer

SIGNATURE = "Policy=a~b%2Fc%3D%7E&name=%22x%22%2b&turn="


class Store(WebServer):
    def __init__(self, folder):
        super().__init__(folder, self.handler)
        self.top, self.token = self.TOP, "dummy-token"
        """It accepts no other token."""


class _StoreHandler(Handler):
    def is_authorized(self):
        return self.headers["Authorization"] == f"Bearer {self.server.token}"

    def send_json(self, content, status=200, headers=()):
        self.reply(status, dict(headers), json.dumps(content).encode())


class _HubHandler(_StoreHandler):
    def serve(self, fault):
        path, top = unquote(urlsplit(self.path).path), Path(self.directory)
        if not self.is_authorized():
            self.send_json({"error": "Invalid username or password."}, 401)
        elif path == "/api/datasets/us/clips":
            self.send_json({"id": "us/clips"})
        elif (name := path.removeprefix("/datasets/us/clips/resolve/main/")) != path:
            cdn = self.server.cdn
            self.reply(302, {"Location": f"{cdn.url}/{quote(name)}?{SIGNATURE}{self.server.turn}"})
        elif (name := path.removeprefix("/api/datasets/us/clips/tree/main")) == path:
            self.send_json({}, 404, {"X-Error-Code": "RepoNotFound"})
        elif (folder := top / name.lstrip("/")).is_dir():
            self.send_json([self._entry(file, top) for file in folder.iterdir()])
        else:
            self.send_json({}, 404, {"X-Error-Code": "EntryNotFound"})

    def _entry(self, file, top):
        content = file.read_bytes() if file.is_file() else b""
        return {
            "type": "file" if file.is_file() else "directory", "path": str(file.relative_to(top)),
            "size": len(content), "oid": hashlib.sha1(content).hexdigest(),
        }  # fmt: skip


class Hub(Store):
    """It redirects to `cdn`, which takes only the current `turn`'s signature, spelled as given."""

    handler = _HubHandler
    TOP = "hf://datasets/us/clips"

    def __init__(self, folder):
        super().__init__(folder)
        self.options = {"endpoint": self.url}
        self.cdn, self.turn = WebServer(folder), 0
        self.cdn.fault = lambda path: None if path.endswith(f"?{SIGNATURE}{self.turn}") else 403

    def close(self):
        self.cdn.close()
        super().close()


class _GoogleHandler(_StoreHandler):
    def serve(self, fault):
        url, top = urlsplit(self.path), Path(self.directory)
        name = unquote(url.path.partition("/b/clips/o")[2].lstrip("/"))
        if not self.is_authorized():
            self.send_json({"error": {"code": 401, "message": "Invalid Credentials"}}, 401)
        elif url.path.startswith("/download/"):
            self.path = f"/{quote(name)}"
            super().serve(fault)
        elif name:
            found = (top / name).is_file()
            self.send_json(self._entry(top / name, top) if found else {}, 200 if found else 404)
        else:
            folder = top / parse_qs(url.query).get("prefix", [""])[0]
            inside = list(folder.iterdir()) if folder.is_dir() else []
            items = [self._entry(file, top) for file in inside if file.is_file()]
            prefixes = [f"{file.relative_to(top)}/" for file in inside if file.is_dir()]
            self.send_json({"kind": "storage#objects", "items": items, "prefixes": prefixes})

    def _entry(self, file, top):
        name, status = str(file.relative_to(top)), file.stat()
        return {"name": name, "size": status.st_size, "generation": str(status.st_mtime_ns)}


class Google(Store):
    handler = _GoogleHandler
    TOP = "gs://clips"

    def __init__(self, folder):
        super().__init__(folder)
        self.options = {"endpoint_url": self.url, "token": self.token, "project": "dummy"}
