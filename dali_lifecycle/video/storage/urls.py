"""A URL has a name without its secrets. Only names are shown, saved and compared."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

_PARTS = re.compile(r"(?s)([a-zA-Z][a-zA-Z0-9+.-]+)://((?:[^/?#]*@)?)([^/?#]*)(.*)")
_QUERY = re.compile(r"(?s)\?[^/?]*=.*|(?:(?<=\.\w{3})|(?<=\.\w{4})|(?<=\.ts))\?(?!.*\.\w{2,4}$).+")
"""A question mark that has an equals sign after it, or the name's last extension before it."""
_WEB_QUERY = re.compile(r"(?s)[?#].*")
_RESERVED = "/:@!$&'()*+,;="
_ONE_ENDPOINT = ("s3", "s3a", "gs", "gcs", "az", "hf")
"""Their URLs name a bucket or a repository, and the server is the user's choice."""
_NETWORK = (*_ONE_ENDPOINT, "http", "https", "ftp", "sftp", "abfs", "abfss", "hdfs", "oci", "oss")
_PUBLIC_OPTIONS = frozenset(
    "block_size connector proxy proxy_auth proxy_headers simple_links ssl timeout trust_env".split()
)
_PUBLIC_HEADERS = ("accept", "accept-encoding", "range", "user-agent")


def is_url(name: str) -> bool:
    return "://" in name and _PARTS.match(name) is not None


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def has_query(path: str) -> bool:
    return _QUERY.search(path) is not None


def is_local(name: str) -> bool:
    return not is_url(name) or Url.parse(name).scheme in ("file", "local")


def is_on_a_network(name: str) -> bool:
    """False also for the kinds of URL that we do not know, some of which wrap local files."""
    return is_url(name) and name.partition("://")[0].lower() in _NETWORK


def public_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those for a web server that say how to connect, and nothing about who asks."""
    public = {key: value for key, value in options.items() if key in _PUBLIC_OPTIONS}
    if "client_kwargs" in options:
        public["client_kwargs"] = public_options(options["client_kwargs"] or {})
    if "headers" in options:
        headers = dict(options["headers"] or {}).items()
        public["headers"] = {key: text for key, text in headers if key.lower() in _PUBLIC_HEADERS}
    return public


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
    def site(self) -> str:
        """Who would get the credentials."""
        return f"{self.scheme}://{'' if self.scheme in _ONE_ENDPOINT else self.host.lower()}"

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
