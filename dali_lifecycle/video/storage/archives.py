"""What a tar or a zip file holds, and where."""

import json
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from posixpath import dirname, join, normpath
from typing import NamedTuple

from .buffered import BufferedFile
from .protocol import StoredFile, Unreadable, Version
from .urls import is_url
from .waiting import check_stop, in_parallel

ARCHIVES = (".tar", ".zip")
COMPRESSED_ARCHIVES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
TEXTS = (".cls", ".txt", ".json")
"""The members that a listing holds whole, since they may describe a video."""
MOST_TEXT_BYTES = 16 * 2**20
MOST_INFLATED_BYTES = 256 * 2**20
STORED, DEFLATED, ENCRYPTED, SPARSE = 0, 8, -1, -2
IS_COMPRESSED = (
    "is compressed as a whole, so a clip cannot be read without all that precedes it. Make it a "
    "plain .tar, as with gunzip; videos take no more room that way"
)

_ARCHIVE_END = re.compile(
    f"(?i)({'|'.join(map(re.escape, ARCHIVES + COMPRESSED_ARCHIVES))})(?=/)",
)
_COMPRESSED_STARTS = (b"\x1f\x8b\x08", b"BZh91AY", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd")
_ZIP_HEADER = struct.Struct("<4s22xHH")
_PACKED_VERSION = 1


class Entry(NamedTuple):
    """Where a member's bytes lie in its archive."""

    offset: int
    size: int
    stored_size: int
    method: int = STORED

    def unpacked(self, stored: bytes) -> bytes:
        """Raises `zlib.error` if the bytes are not this member's."""
        if self.method == STORED:
            return stored
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored, self.size + 1)
        if len(data) != self.size:
            raise zlib.error("The size is wrong.")
        return data

    def refuse_if_unreadable(self) -> None:
        fix = "Pack the videos with `tar` or `zip -0`"
        if self.method not in (STORED, DEFLATED):
            kinds = {ENCRYPTED: "encrypted", SPARSE: "stored as a sparse file"}
            raise Unreadable(f"is {kinds.get(self.method, 'compressed, but not deflated')}. {fix}")
        if self.method == DEFLATED and max(self.size, self.stored_size) > MOST_INFLATED_BYTES:
            raise Unreadable(
                f"is compressed, and its {self.size:,} bytes are past the limit of "
                f"{MOST_INFLATED_BYTES // 2**20} MiB for inflating a member. {fix}"
            )


class Listing(NamedTuple):
    version: Version
    members: dict[str, Entry]
    """In the archive's order."""
    texts: dict[str, str]
    """Bytes that are not UTF-8 are kept as surrogates."""
    texts_checksum: int

    def holds_for(self, version: Version) -> bool:
        return version == self.version and version.is_sure

    def pack(self) -> bytes:
        return zlib.compress(json.dumps([_PACKED_VERSION, *self]).encode())

    @classmethod
    def unpack(cls, packed: bytes | None) -> "Listing | None":
        """None if there are no bytes, or they are damaged."""
        try:
            _, version, members, texts, checksum = json.loads(zlib.decompress(packed or b""))
        except (zlib.error, TypeError):
            return None
        entries = {name: Entry(*entry) for name, entry in members.items()}
        return cls(Version(*version), entries, texts, checksum)


def archive_ends(name: str) -> Iterator[int]:
    """Where in a name such as `shard.tar/a.mp4` the name of an archive may end."""
    return (match.end() for match in _ARCHIVE_END.finditer(name))


def starts_like_archive(head: bytes) -> bool:
    """By a file's first 512 bytes."""
    return head[257:262] == b"ustar" or head.startswith((b"PK\3\4", *_COMPRESSED_STARTS))


def list_archive(archive: StoredFile) -> Listing:
    """Reads the headers and the texts, and steps over the rest. Raises `Unreadable`."""
    file = BufferedFile(archive, 2**15 if is_url(archive.name) else 2**12)
    head, version = file.read(0, 512)
    if head.startswith(_COMPRESSED_STARTS):
        raise Unreadable(IS_COMPRESSED)
    is_zip = archive.name.lower().endswith(".zip")
    try:
        members, texts = _list_zip(archive, file) if is_zip else _list_tar(file)
    except (tarfile.TarError, zipfile.BadZipFile, struct.error, zlib.error, ValueError) as error:
        kind = "zip" if is_zip else "tar"
        raise Unreadable(
            f"is cut off, damaged or not a {kind} file ({error}). Fetch or pack it again"
        ) from None
    checksum = zlib.crc32(json.dumps(texts, sort_keys=True).encode())
    return Listing(version, members, texts, checksum)


def _list_tar(file: BufferedFile) -> tuple[dict[str, Entry], dict[str, str]]:
    members: dict[str, Entry] = {}
    texts: dict[str, str] = {}
    links: dict[str, str] = {}
    with file.open() as raw, tarfile.open(fileobj=raw, mode="r:", encoding="utf-8") as tar:
        for member in tar:
            check_stop()
            name = _member_name(member.name)
            if member.isreg():
                method = SPARSE if member.issparse() else STORED
                members[name] = Entry(member.offset_data, member.size, member.size, method)
                texts |= _text(file, name, members[name])
            elif member.islnk() or member.issym():
                folder = dirname(name) if member.issym() else ""
                links[name] = _member_name(join(folder, member.linkname))
                members[name] = Entry(0, 0, 0)
        # tarfile takes a damaged header, or a missing one, for the end.
        if file.read(tar.offset, tar.offset + 512)[0] != bytes(512):
            raise tarfile.ReadError(f"there is no header at byte {tar.offset:,}")
        after = file.read(tar.offset, tar.offset + 2**15)[0]
        if any(after) or file.version().size > tar.offset + 2**24:
            raise tarfile.ReadError(f"data follows its end at byte {tar.offset:,}")
    # A link that leads out of the archive stays an empty member.
    for name, target in links.items():
        members[name] = members.get(target, members[name])
        if target in texts:
            texts[name] = texts[target]
    return members, texts


def _list_zip(archive: StoredFile, file: BufferedFile) -> tuple[dict[str, Entry], dict[str, str]]:
    with file.open() as raw, zipfile.ZipFile(raw) as zipped:
        infos = [info for info in zipped.infolist() if not info.is_dir()]

    def find(info: zipfile.ZipInfo) -> tuple[str, Entry, dict[str, str]]:
        """Only the header before a member tells where its bytes start."""
        at = max(0, info.header_offset)
        mark, *lengths = _ZIP_HEADER.unpack(archive.read(at, at + _ZIP_HEADER.size)[0])
        if mark != b"PK\3\4":
            raise zipfile.BadZipFile(f"there is no header at byte {at:,}")
        method = ENCRYPTED if info.flag_bits & 1 else info.compress_type
        start = at + _ZIP_HEADER.size + sum(lengths)
        name, entry = _zip_name(info), Entry(start, info.file_size, info.compress_size, method)
        return name, entry, _text(archive, name, entry)

    found = in_parallel(find, infos) if is_url(archive.name) else list(map(find, infos))
    texts = {name: text[name] for name, _, text in found if text}
    return {name: entry for name, entry, _ in found}, texts


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Many programs write UTF-8 without saying so, and some on Windows write backslashes."""
    name = info.filename
    if not info.flag_bits & 0x800:
        utf8 = name.encode("cp437", "replace").decode(errors="replace")
        name = name if "\ufffd" in utf8 else utf8
    return _member_name(name.replace("\\", "/"))


def _member_name(name: str) -> str:
    return normpath(f"/{name}").lstrip("/")


def _text(file: StoredFile, name: str, entry: Entry) -> dict[str, str]:
    small = max(entry.size, entry.stored_size) <= MOST_TEXT_BYTES
    if not (name.lower().endswith(TEXTS) and small and entry.method in (STORED, DEFLATED)):
        return {}
    stored, _ = file.read(entry.offset, entry.offset + entry.stored_size)
    return {name: entry.unpacked(stored).decode(errors="surrogateescape")}
