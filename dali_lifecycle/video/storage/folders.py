"""What lies directly in a folder: on a disk, in an archive or in an object store."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NoReturn

from .archives import Entry
from .local import LocalFile
from .members import Member
from .protocol import FOLDER_SIZE, StoredFile, Unreadable, Version
from .remote import RemoteFile


@dataclass(frozen=True)
class ArchiveFolder:
    """A `StoredFile` that has members and no bytes."""

    name: str
    archive: StoredFile
    listed: Version
    members: Mapping[str, Entry]

    def version(self) -> Version:
        return self.listed._replace(size=FOLDER_SIZE)

    def read(self, start: int, end: int) -> NoReturn:
        self.open()

    def open(self) -> NoReturn:
        raise Unreadable("is not a regular file")


def by_folder(members: Mapping[str, Entry]) -> dict[str, dict[str, Entry]]:
    folders: dict[str, dict[str, Entry]] = {}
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
