"""Which kind of storage a name belongs to, and which URLs may be fetched."""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from ...errors import ConfigurationError, StorageError
from .archives import (
    COMPRESSED_ARCHIVES,
    IS_COMPRESSED,
    Listing,
    MemberInfo,
    archive_ends,
    list_archive,
)
from .local import LocalFile, MemoryFile
from .members import ArchiveFolder, Member
from .protocol import StoredFile, Unreadable, Version
from .remote import RemoteFile
from .urls import Url, from_name, is_local, is_url, is_web, public_options
from .waiting import in_parallel

NOT_ALLOWED = (
    "is a URL, and a row's own URL is fetched only if storage_options= is given. Pass "
    "storage_options={} if you trust the list"
)

Access = RemoteFile | MemoryFile | None


class ListingCache(Protocol):
    """Keeps the packed listings of archives, which take a read for each member to make."""

    def load_listing(self, archive: str) -> bytes | None: ...

    def store_listing(self, archive: str, packed: bytes) -> None: ...


class Storage:
    """The files of one collection. It alone knows their secrets. Threads may share it."""

    def __init__(self, options: Any = None) -> None:
        if not isinstance(options, Mapping | None):
            raise ConfigurationError(
                "storage_options must be a dict of fsspec's options, such as {'anon': True}, not "
                f"a {type(options).__name__}."
            )
        self.caches: Sequence[ListingCache] = ()
        """A listing from one of these counts if the archive still has its version."""
        self.trusted: ListingCache | None = None
        """A listing from this one counts until a member turns out to have changed."""
        self.held: MemoryFile | None = None
        """The file that a user gave as bytes."""
        self._allows_all = options is not None
        self._options = dict(options or {})
        self._folders: dict[str, Url] = {}
        """The folders that the user gave, by name with a slash. Their secrets serve their files."""
        self._given: set[str] = set()
        """The files that the user gave by their URLs."""
        self._sites: set[str] = set()
        """The hosts that the user named. They alone get the options, which may hold secrets."""
        self._since = time.time()
        self._urls: dict[str, str] = {}
        """By name, the URLs that differ from their names, as by a signature."""
        self._granted: dict[str, RemoteFile] = {}
        self._variants: dict[str, dict[str, str]] = {}
        self._listed: dict[str, Version] = {}
        """The versions that came with a folder's listing. Each spares one request."""
        self._listings: dict[str, Listing] = {}
        self._archives: dict[str, StoredFile] = {}
        self._in_folders: dict[str, tuple[Listing, dict[str, dict[str, MemberInfo]]]] = {}

    def name_of(self, url: str) -> str:
        """A URL's name, by which it is found from now on."""
        parts = Url.parse(url)
        name = parts.name
        if name == url and "%" not in url:
            return name
        if end := next(archive_ends(parts.path), 0):  # The secrets are the archive's.
            archive = parts._replace(path=parts.path[:end])
            if self._urls.setdefault(archive.name, str(archive)) != str(archive):
                raise ConfigurationError(
                    f'The archive "{archive.name}" is named with different queries or logins, so '
                    "these may be different archives. Give all its members the same."
                )
            return name
        exact = str(parts)
        if self._urls.setdefault(name, exact) != exact and parts.query:
            # URLs that differ only in their queries are numbered.
            variants = self._variants.setdefault(name, {})
            name = variants.setdefault(exact, f"{name}?{len(variants) + 2}")
            self._urls[name] = exact
        return name

    def allow_file(self, url: str, and_neighbours: bool = False) -> str:
        """Take a URL that the user gave. Returns its name."""
        name = self.name_of(url)
        self._given.add(self.split(name)[0])
        self._sites.add(Url.parse(url).site)
        if and_neighbours and name.count("/") > 2:
            folder = name[: name.rindex("/") + 1]
            self._folders.setdefault(folder, Url.parse(url)._replace(query=""))
        return name

    def allow_folder(self, url: Url) -> str:
        """Take a folder that the user gave, whose secrets serve all in it. Returns its name."""
        self._folders[url.name + "/"] = url
        self._sites.add(url.site)
        return url.name

    def allow_rows(self, names: Iterable[str]) -> None:
        """Take the rows of the user's own tables. If they have one host, the options are for it."""
        if public_options(self._options) == self._options:
            return
        starts = {"/".join(name.split("/", 3)[:3]) for name in names if "://" in name}
        sites = sorted({Url.parse(start).site for start in starts if not is_local(start)})
        if len(sites) > 1 and not self._sites.issuperset(sites):
            raise ConfigurationError(
                f"The rows lie on {len(sites)} hosts, such as {sites[0]} and {sites[1]}, and "
                "storage_options= goes only to a host that you name. Pass root= with a URL on the "
                "host that it is meant for, or pass storage_options={} if none needs it."
            )
        self._sites.update(sites)

    def allows(self, name: str) -> bool:
        if self._allows_all or name.startswith(tuple(self._folders)) or not is_url(name):
            return True
        return self.split(name)[0] in self._given or name + "/" in self._folders

    def forbidden(self, names: Sequence[str]) -> list[int]:
        """The places of the names that it does not allow."""
        folders = ("/", *self._folders)
        doubted = (n for n, name in enumerate(names) if not name.startswith(folders))
        return [] if self._allows_all else [n for n in doubted if not self.allows(names[n])]

    def address_of(self, name: str) -> str:
        """All that decides what a request for this file gets. It holds secrets."""
        outer = self.split(name)[0]
        return f"{self._urls.get(outer, outer)} {self._options!r}"

    def unique_name(self, name: str, version: Version) -> str:
        """For a URL that is opened by itself. Its query may be a signature, or may choose the file.

        So the name gets a mark that a new signature keeps, and that another file does not have.
        """
        if name not in self._urls or not Url.parse(url := self._urls[name]).query:
            return name
        mark = repr(version) if version.is_sure else url
        name += f"?{hashlib.sha256(os.fsencode(mark)).hexdigest()[:12]}"
        self._urls[name] = url
        self._given.add(name)
        return name

    def access_to(self, name: str) -> Access:
        """What another process needs to read this one file."""
        if not (is_url(name) and self.allows(name)):
            return self.held
        outer = self.split(name)[0]
        return self._granted.get(outer) or self._remote(outer)

    def grant(self, access: Access) -> None:
        """Take what `access_to` gave in another process."""
        if isinstance(access, MemoryFile):
            self.held = access
        elif access and not self.allows(access.name):
            self._granted[access.name] = access
            self._given.add(access.name)

    def archives(self) -> list[str]:
        """The archives that have been listed."""
        return list(self._listings)

    def split(self, name: str) -> tuple[str, str]:
        """The file that holds these bytes and, if it is an archive, the member."""
        for end in archive_ends(name):
            if name[:end] in self._listings or not os.path.isdir(name[:end]):
                return name[:end], name[end + 1 :]
        return name, ""

    def locate(self, name: str, known: Version | None = None) -> StoredFile:
        """The file of this name, which need not exist. `known` spares asking for its version."""
        outer, inner = self.split(name)
        if not inner:
            return self._whole_file(name, known)
        if outer not in self._listings:
            self._list_for_member(outer, self.trusted)
        if outer not in self._archives:
            self._archives[outer] = self._whole_file(outer, self._whole_file(outer).version())
        listing, archive = self._listings[outer], self._archives[outer]
        if inner not in listing.members:
            if (found := self._in_folders.get(outer)) is None or found[0] is not listing:
                found = self._in_folders[outer] = listing, _by_folder(listing.members)
            if members := found[1].get(inner):
                return ArchiveFolder(name, archive, listing.version, members)
            raise Unreadable("does not exist in its archive")
        return Member(name, archive, listing.version, listing.members[inner])

    def locate_anew(self, name: str) -> StoredFile:
        """The file as it is now, even if its archive has changed since it was listed."""
        outer, inner = self.split(name)
        self._since = time.time()
        if not inner:
            return self._whole_file(name, self._whole_file(name).version())
        self._list_for_member(outer, None)
        return self.locate(name)

    def version_now(self, name: str) -> Version:
        """Unlike `locate_anew`, it lists an archive again only if that has changed."""
        outer, inner = self.split(name)
        if inner:
            listing = self._listings.get(outer)
            if listing is None or listing.version != self._whole_file(outer).version():
                self._list_for_member(outer, None, any_texts=True)
        return self.locate(name).version()

    def versions(self, names: Iterable[str]) -> Iterator[tuple[str, Version | str]]:
        """Each file's version or why it has none, in any order."""

        def version(name: str) -> tuple[str, Version | str]:
            try:
                return name, self.locate(name, self._listed.pop(name, None)).version()
            except Unreadable as error:
                return name, str(error)

        def versions_in(group: list[str]) -> list[tuple[str, Version | str]]:
            outer, inner = self.split(group[0])
            try:
                if inner and outer not in self._listings:
                    self._list_for_member(outer, None)
            except Unreadable as error:
                return [(name, str(error)) for name in group]
            return list(map(version, group))

        slow: dict[str, list[str]] = {}
        for name in names:
            outer, inner = self.split(name)
            if inner or is_url(name):
                slow.setdefault(outer, []).append(name)
            else:
                yield version(name)
        for found in in_parallel(versions_in, list(slow.values())):
            yield from found

    def walk(self, folder: str, depth: int) -> list[str]:
        """The files under a URL that are not hidden, down to so many levels of folders."""
        files: list[str] = []
        level = [folder]
        while level and depth > 0:
            found = in_parallel(lambda name: self._remote(name, "/").entries(), level)
            above, level, depth = level, [], depth - 1
            for parent, entries in zip(above, found, strict=True):
                for last, is_folder, version in entries:
                    if last.startswith("."):
                        continue
                    (level if is_folder else files).append(f"{parent}/{last}")
                    if version and not is_folder:
                        self._listed[files[-1]] = version
        return files

    def upload(self, path: str, name: str) -> None:
        try:
            self._remote(name).upload(path)
        except Unreadable:
            fix = "Create its bucket or folder"
            raise StorageError(f'"{name}" cannot be written. {fix}.') from None

    def listing(self, archive: str) -> Listing:
        """What an archive holds, with its texts. Raises `Unreadable`."""
        return self._list(archive, self.trusted)

    def _list_for_member(
        self, archive: str, trusted: ListingCache | None, any_texts: bool = False
    ) -> None:
        try:
            self._list(archive, trusted, any_texts)
        except Unreadable as error:
            raise Unreadable(f"lies in an archive that {error}") from None

    def _list(self, archive: str, trusted: ListingCache | None, any_texts: bool = False) -> Listing:
        if archive.lower().endswith(COMPRESSED_ARCHIVES):
            raise Unreadable(IS_COMPRESSED)
        listing = Listing.unpack(trusted.load_listing(archive)) if trusted else None
        if listing is None:
            version = self._whole_file(archive).version()
            self._archives[archive] = self._whole_file(archive, version)
            kept = (Listing.unpack(cache.load_listing(archive)) for cache in self.caches)
            listing = next((each for each in kept if each and each.holds_for(version)), None)
        if listing is None:
            listing = list_archive(self._whole_file(archive, version))
            for cache in self.caches:
                cache.store_listing(archive, listing.pack())
        before = listing if any_texts else self._listings.get(archive, listing)
        if listing.texts_checksum != before.texts_checksum:
            raise Unreadable("has other labels or texts than when it was indexed")
        self._listings[archive] = listing._replace(texts={})
        return listing

    def _whole_file(self, name: str, known: Version | None = None) -> StoredFile:
        if self.held:
            return self.held
        if file := self._granted.get(name):
            return replace(file, known=known, since=self._since)
        return self._remote(name, known=known) if is_url(name) else LocalFile(name)

    def _remote(self, name: str, slash: str = "", known: Version | None = None) -> RemoteFile:
        if not self.allows(name):
            raise Unreadable(NOT_ALLOWED)
        if slash or (url := self._urls.get(name)) is None:
            parts = from_name(name + slash * is_web(name))
            if above := [key for key in self._folders if (name + "/").startswith(key)]:
                secrets = self._folders[max(above, key=len)]
                parts = parts._replace(login=secrets.login, query=secrets.query)
            url = str(parts)
        options = self._options
        if options and Url.parse(url).site not in self._sites:
            options = public_options(options) if is_web(url) else {}
        return RemoteFile(name, url, options, known, self._since)


def _by_folder(members: Mapping[str, MemberInfo]) -> dict[str, dict[str, MemberInfo]]:
    folders: dict[str, dict[str, MemberInfo]] = {}
    for path, entry in members.items():
        folder, _, name = path.rpartition("/")
        folders.setdefault(folder, {})[name] = entry
    return folders


def names_in(folder: StoredFile) -> list[str]:
    """In any order."""
    if isinstance(folder, ArchiveFolder):
        return list(folder.members)
    if isinstance(folder, RemoteFile):
        return [name for name, _, _ in folder.entries()]
    return LocalFile(folder.name).names()


def file_in(folder: StoredFile, name: str) -> StoredFile:
    path = f"{folder.name}/{name}"
    if isinstance(folder, ArchiveFolder):
        if name not in folder.members:
            raise Unreadable("does not exist in its archive")
        return Member(path, folder.archive, folder.listed, folder.members[name])
    if isinstance(folder, RemoteFile):
        return replace(folder, name=path, url=f"{folder.url.rstrip('/')}/{name}", known=None)
    return LocalFile(path)
