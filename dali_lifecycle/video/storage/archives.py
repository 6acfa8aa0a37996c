"""What a tar or a zip file holds, and where."""

import json
import re
import struct
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from posixpath import dirname, join, normpath, splitext
from typing import NamedTuple

from ..workers import check_cancelled
from .protocol import BufferedFile, StoredFile, Unreadable, Version
from .urls import is_url
from .waiting import in_parallel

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

_ENDINGS = "|".join(re.escape(ending[1:]) for ending in ARCHIVES + COMPRESSED_ARCHIVES)
_ARCHIVE_END = re.compile(rf"\.(?i:{_ENDINGS})(?=/)")  # A literal start makes the search quick.
_COMPRESSED_STARTS = (b"\x1f\x8b\x08", b"BZh91AY", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd")
_ZIP_HEADER = struct.Struct("<4s22xHH")
_RANGE_CRC = struct.Struct("<QQI")
_TAR_RECORD = 10240
_EARLIER = re.compile(r"^\.earlier-\d+/")
_MOST_TEXTS_A_ROW = 16
_PACKED_VERSION = 2


class MemberInfo(NamedTuple):
    """Where a member's bytes lie in its archive."""

    offset: int
    size: int
    stored_size: int
    method: int = STORED
    crc: int | None = None
    """Of all its bytes. Only a zip file states it."""
    header_crc: str = ""
    """A `_range_crc` of its header and, for a text, its bytes. A listing of version 1 has none."""
    text_crcs: str = ""
    """Those of the texts that may describe it."""

    def unpacked(self, stored: bytes) -> bytes:
        """Raises `zlib.error` if the bytes are not this member's."""
        data = stored
        if self.method == DEFLATED:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored, self.size + 1)
        if len(data) != self.size or (self.crc is not None and zlib.crc32(data) != self.crc):
            raise zlib.error(f"the member at byte {self.offset:,} has a wrong size or CRC")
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
    members: dict[str, MemberInfo]
    """In the archive's order. Where a name comes again, the earlier ones are in hidden folders."""
    texts: dict[str, str]
    """Bytes that are not UTF-8 are kept as surrogates."""
    texts_checksum: int
    layout: int = _PACKED_VERSION

    def holds_for(self, version: Version) -> bool:
        return version.proves(self.version) and self.layout == _PACKED_VERSION

    def pack(self) -> bytes:
        return zlib.compress(json.dumps([self.layout, *self[:-1]]).encode())

    @classmethod
    def unpack(cls, packed: bytes | None) -> "Listing | None":
        """None if there are no bytes, or they are damaged."""
        try:
            layout, version, members, texts, checksum = json.loads(zlib.decompress(packed or b""))
        except (zlib.error, TypeError):
            return None
        entries = {name: MemberInfo(*entry) for name, entry in members.items()}
        if layout == 1:  # It has no CRCs, but it has the texts themselves.
            crcs = {
                name: _range_crc(entries[name].offset, text.encode(errors="surrogateescape"))
                for name, text in texts.items()
                if entries[name].method == STORED
            }
            entries = _with_text_crcs(entries, crcs)
        return cls(Version(*version), entries, texts, checksum, layout)


def stored_name(member: str) -> str:
    """What the archive itself calls one of a listing's members."""
    return _EARLIER.sub("", member)


def first_stem(name: str) -> str:
    """WebDataset's key: a name up to the first dot after its folders."""
    folder, slash, last = name.rpartition("/")
    return folder + slash + last.partition(".")[0]


def archive_ends(name: str) -> Iterator[int]:
    """Where in a name such as `shard.tar/a.mp4` the name of an archive may end."""
    return map(re.Match.end, _ARCHIVE_END.finditer(name))


def starts_like_archive(head: bytes) -> bool:
    """By a file's first 512 bytes."""
    return head[257:262] == b"ustar" or head.startswith((b"PK\3\4", *_COMPRESSED_STARTS))


def list_archive(archive: StoredFile) -> Listing:
    """Reads the headers and the texts, and steps over the rest. Raises `Unreadable`."""
    file = BufferedFile(archive, 2**15 if is_url(archive.name) else 2**12)
    head, version = file.read(0, 512)
    if head.startswith(_COMPRESSED_STARTS):
        raise Unreadable(IS_COMPRESSED)
    kind = "zip" if archive.name.lower().endswith(".zip") else "tar"
    try:
        found = _list_zip(archive, file) if kind == "zip" else _list_tar(file)
    except (tarfile.TarError, zipfile.BadZipFile, struct.error, zlib.error, ValueError) as error:
        raise Unreadable(
            f"is cut off, damaged or not a {kind} file ({error}). Fetch or pack it again"
        ) from None
    # As when it is unpacked, the last member of a name has that name.
    last = {name: place for place, (name, _, _) in enumerate(found)}
    members, texts = {}, {}
    for place, (name, entry, text) in enumerate(found):
        name = name if last[name] == place else f".earlier-{place}/{name}"
        members[name] = entry
        if text is not None:
            texts[name] = text
    checksum = zlib.crc32(json.dumps(texts, sort_keys=True).encode())
    members = _with_text_crcs(members, {name: members[name].header_crc for name in texts})
    return Listing(version, members, texts, checksum)


_Found = tuple[str, MemberInfo, str | None]
"""A member's name, its entry and, if it is a text, that."""


def _list_tar(file: BufferedFile) -> list[_Found]:
    found: list[_Found] = []
    latest: dict[str, tuple[MemberInfo, str | None]] = {}
    links: dict[int, str] = {}
    with file.open() as raw, tarfile.open(fileobj=raw, mode="r:", encoding="utf-8") as tar:
        for member in tar:
            check_cancelled()
            name = _member_name(member.name)
            if member.isreg():
                method = SPARSE if member.issparse() else STORED
                entry = MemberInfo(member.offset_data, member.size, member.size, method)
                header = file.read(member.offset, member.offset_data)[0]
                found.append(_found(file, name, entry, member.offset, header))
                latest[name] = found[-1][1:]
            elif member.islnk() or member.issym():
                folder = dirname(name) if member.issym() else ""
                # tar stores a file that it is given twice as a link to itself.
                if (target := _member_name(join(folder, member.linkname))) != name:
                    links[len(found)] = target
                    found.append((name, MemberInfo(0, 0, 0), None))
        _check_end(file, tar.offset)
    # A link that leads out of the archive stays an empty member.
    for place, target in links.items():
        name = found[place][0]
        if target in latest:
            latest[name] = latest[target]
            found[place] = name, *latest[target]
    return found


def _check_end(file: BufferedFile, end: int) -> None:
    """tarfile takes a damaged header, a missing one or a stretch of zeros for the end."""
    size, rest = file.size, file.peek(end, 2**24)
    if rest[:512] != bytes(512):
        raise tarfile.ReadError(f"there is no header at byte {end:,}")
    if rest.strip(b"\0"):
        raise tarfile.ReadError(f"data follows its end at byte {end:,}")
    # A tar ends with two empty blocks, and zeros that fill its last record. A record has the usual
    # size or a power of two.
    record = min(size & -size, 2**24) if end else 0
    if size % _TAR_RECORD == 0 and record < 2**20:
        record = _TAR_RECORD
    if size - end >= 1024 + record:
        raise tarfile.ReadError(f"it has only zeros from byte {end:,} on")


def _list_zip(archive: StoredFile, file: BufferedFile) -> list[_Found]:
    with file.open() as raw, zipfile.ZipFile(raw) as zipped:
        infos = [info for info in zipped.infolist() if not info.is_dir()]

    def find(info: zipfile.ZipInfo) -> _Found:
        """Only the header before a member tells where its bytes start."""
        at = max(0, info.header_offset)
        header = archive.read(at, at + _ZIP_HEADER.size + len(info.filename.encode()))[0]
        mark, *lengths = _ZIP_HEADER.unpack_from(header)
        if mark != b"PK\3\4":
            raise zipfile.BadZipFile(f"there is no header at byte {at:,}")
        method = ENCRYPTED if info.flag_bits & 1 else info.compress_type
        start = at + _ZIP_HEADER.size + sum(lengths)
        entry = MemberInfo(start, info.file_size, info.compress_size, method, info.CRC)
        return _found(archive, _zip_name(info), entry, at, header)

    return in_parallel(find, infos) if is_url(archive.name) else list(map(find, infos))


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Many programs write UTF-8 without saying so, and some on Windows write backslashes."""
    name = info.filename
    if not info.flag_bits & 0x800:
        utf8 = name.encode("cp437", "replace").decode(errors="replace")
        name = name if "\ufffd" in utf8 else utf8
    return _member_name(name.replace("\\", "/"))


def _member_name(name: str) -> str:
    return normpath(f"/{name}").lstrip("/")


def _found(file: StoredFile, name: str, entry: MemberInfo, at: int, header: bytes) -> _Found:
    small = max(entry.size, entry.stored_size) <= MOST_TEXT_BYTES
    if not (name.lower().endswith(TEXTS) and small and entry.method in (STORED, DEFLATED)):
        return name, entry._replace(header_crc=_range_crc(at, header)), None
    whole = file.read(at, entry.offset + entry.stored_size)[0]
    text = entry.unpacked(whole[entry.offset - at :]).decode(errors="surrogateescape")
    return name, entry._replace(header_crc=_range_crc(at, whole)), text


def _with_text_crcs(members: dict[str, MemberInfo], crcs: dict[str, str]) -> dict[str, MemberInfo]:
    """A text may describe the members that have its stem or, if none has, its first stem."""
    stems = {name: splitext(stored_name(name))[0] for name in members if crcs}
    others = {name: stem for name, stem in stems.items() if name not in crcs}
    taken, by_stem = set(others.values()), defaultdict[str, list[str]](list)
    for name, crc in crcs.items():
        by_stem[stems[name] if stems[name] in taken else first_stem(stems[name])].append(crc)
    for name, stem in others.items():
        found = (by_stem[each][:_MOST_TEXTS_A_ROW] for each in sorted({stem, first_stem(stem)}))
        members[name] = members[name]._replace(text_crcs="".join(map("".join, found)))
    return members


def _range_crc(start: int, data: bytes) -> str:
    """The place and the CRC of some bytes, as a text to which others can be added.

    A collection can have millions, and tuples would take thrice the memory.
    """
    return _RANGE_CRC.pack(start, start + len(data), zlib.crc32(data)).hex()


def unpack_range_crcs(crcs: str) -> list[tuple[int, int, int]]:
    """The start, the end and the CRC of each."""
    return list(_RANGE_CRC.iter_unpack(bytes.fromhex(crcs)))
