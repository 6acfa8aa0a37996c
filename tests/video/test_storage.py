"""From a name to bytes."""

import os
from pathlib import Path
from typing import NamedTuple

import pytest

from dali_lifecycle.video.scanning.packets import PacketTable
from dali_lifecycle.video.scanning.scan import scan
from dali_lifecycle.video.storage import BufferedFile, Storage, Unreadable, Version

from .. import clips


def test_a_read_tells_the_version_that_it_came_from(tmp_path):
    (tmp_path / "a").write_bytes(b"0123456789")
    file = Storage().locate(str(tmp_path / "a"))
    first = file.version()
    assert file.read(2, 5) == (b"234", first) and file.read(8, 20)[0] == b"89"
    (tmp_path / "a").write_bytes(b"abcdef")
    assert file.read(2, 5) == (b"cde", file.version()) and file.version() != first
    with BufferedFile(file).open() as opened:
        assert opened.read() == b"abcdef"


@pytest.mark.parametrize(
    ("make", "cause"),
    [(str, "does not exist"), (os.mkdir, "not a regular file"), (os.mkfifo, "not a regular file")],
)
def test_what_is_no_file_is_refused_at_once(tmp_path, make, cause):
    make(tmp_path / "a")
    file = Storage().locate(str(tmp_path / "a"))
    uses = [file.version, lambda: BufferedFile(file).open(), lambda: file.read(0, 4)]
    if make is os.mkdir:
        assert uses.pop(0)().is_folder
    for use in uses:
        with pytest.raises(Unreadable, match=cause):
            use()


class InMemory(NamedTuple):
    name: str
    data: bytes

    def version(self):
        return Version(len(self.data), 0, 0)

    def read(self, start, end):
        return self.data[start:end], self.version()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_the_scan_needs_only_the_protocol(tmp_path, name):
    path = clips.write(tmp_path / name)
    local = PacketTable.unpack(scan(path).packed_table)
    other = PacketTable.unpack(scan(InMemory("elsewhere", Path(path).read_bytes())).packed_table)
    assert other.info == local.info and other.offsets == local.offsets
