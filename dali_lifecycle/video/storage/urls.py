"""A URL has a name without its secrets. Only names are shown, saved and compared."""

import posixpath
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

_PARTS = re.compile(r"(?s)([a-zA-Z][a-zA-Z0-9+.-]+)://((?:[^/?#]*@)?)([^/?#]*)(.*)")
_QUERY = re.compile(r"(?s)\?[^/?]*=.*")
_WEB_QUERY = re.compile(r"(?s)[?#].*")
_RESERVED = "/:@!$&'()*+,;="


def is_url(name: str) -> bool:
    return "://" in name and _PARTS.match(name) is not None


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


class Url(NamedTuple):
    scheme: str
    login: str
    """With its @, or empty."""
    host: str
    path: str
    query: str
    """With its ?, or empty."""

    @classmethod
    def parse(cls, url: str) -> "Url":
        parts = _PARTS.match(url)
        assert parts is not None
        scheme, login, host, rest = parts[1].lower(), *parts.groups()[1:]
        # Outside the web, a question mark may be part of a file's name or of a pattern.
        query = (_WEB_QUERY if is_web(f"{scheme}://") else _QUERY).search(rest)
        path = rest[: query.start()] if query else rest
        if ":" not in login and not is_web(f"{scheme}://"):  # As in abfs://container@account.
            login, host = "", login + host
        return cls(scheme, login, host, path, query[0].partition("#")[0] if query else "")

    @property
    def name(self) -> str:
        site = f"{self.scheme}://{self.host}"
        path = unquote(self.path, errors="surrogateescape") if is_web(site) else self.path
        return site + _without_dots(path).rstrip("/")

    def __str__(self) -> str:
        """As it is requested. A signature holds only for the very spelling that was signed."""
        site, rest = f"{self.scheme}://{self.login}{self.host}", self.path + self.query
        if ".." in unquote(self.path).split("/"):  # The server might read it otherwise than we do.
            rest = from_name(self.name).path + self.query
        return site + (_quoted(rest, _RESERVED + "%?[]") if is_web(site) else rest)


def from_name(name: str) -> Url:
    """The URL that has this name, and no secrets."""
    scheme, _, rest = name.partition("://")
    host, slash, path = rest.partition("/")
    return Url(scheme, "", host, slash + (_quoted(path, _RESERVED) if is_web(name) else path), "")


def joined(folder: str, path: str) -> str:
    """The name of a relative path under the name of a folder."""
    if "./" not in path:
        return f"{folder}/{path}"
    site, slash, above = folder.partition("://")[2].partition("/")
    return f"{folder.partition('://')[0]}://{site}{_without_dots(f'{slash}{above}/{path}')}"


def _without_dots(path: str) -> str:
    return posixpath.normpath(path) if "/." in path else path


def _quoted(text: str, safe: str) -> str:
    return quote(text, safe, errors="surrogateescape")
