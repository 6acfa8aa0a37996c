"""What is read belongs to the row that was indexed, however its archive or folder has changed."""

import io
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import dali_lifecycle as dl
from dali_lifecycle.video.index.file import write_file
from dali_lifecycle.video.scanning.packets import PacketTable
from dali_lifecycle.video.scanning.scan import scan

from .. import clips
from ..support import ROOT
from ..video import test_audio
from .servers import Handler
from .test_own_index import command


def bmp(level):
    Image.new("RGB", (16, 16), (level,) * 3).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def pack(path, members, **settings):
    """`members` are pairs of a name and bytes. The file gets a later time than it had."""
    before = path.stat().st_mtime_ns if path.exists() else 10**18
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", **settings) as archive:
            for name, data in members:
                archive.writestr(zipfile.ZipInfo(name), data, settings.get("compression"))
    else:
        with tarfile.open(path, "w") as archive:
            for name, data in members:
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    os.utime(path, ns=(before + 2 * 10**9,) * 2)
    return path


def levels(videos, **settings):
    """The brightness of each frame of each row."""
    source = dl.ClipSource(videos, lambda v, _: {"x": dl.Clip(v)}, batch_size=1, layout="THWC")
    with dl.PipelineManager() as manager:
        return [batch["x"][0, :, 0, 0, 0].tolist() for batch in manager.add("data", source)]


@pytest.fixture(params=["disk", "server", "server without ETag"])
def top(request, site, monkeypatch):
    """Where the files in `site` are read from."""
    if request.param == "disk":
        return str(site)
    if request.param == "server without ETag":
        send = Handler.send_header
        without = lambda self, key, value: key == "ETag" or send(self, key, value)  # noqa: E731
        monkeypatch.setattr(Handler, "send_header", without)
    return request.getfixturevalue("web").url


@pytest.fixture(params=["during a run", "under an old index"])
def opened_before(request, top, site):
    """Opens a collection, changes it, and gives the `VideoSet`."""

    def open_and_change(videos, change, **settings):
        if request.param == "during a run":
            found = dl.VideoSet(videos, storage_options={}, **settings)
            change()
            return found
        options = ["--columns", "path=path"] if settings else []
        command("index", videos, "--output", site / "index", "--storage-options", "{}", *options)
        change()
        return dl.VideoSet(videos, index=site / "index", storage_options={}, **settings)

    return open_and_change


def listed(site, top, *names):
    (site / "rows.csv").write_text("path,label\n" + "".join(f"{top}/{n},0\n" for n in names))
    return site / "rows.csv"


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_images_and_frames_in_an_archive_that_is_packed_again(site, top, opened_before, name):
    long = "x" * 120  # A tar's own header has room for less.
    names = "a.bmp", "b.bmp", f"{long}/f/0.bmp", f"{long}/f/1.bmp"
    members = [(name, bmp(10 * n)) for n, name in enumerate(names, 1)]
    archive = pack(site / name, members)
    rows = listed(site, top, f"{name}/{long}/f", f"{name}/a.bmp", f"{name}/b.bmp")
    swapped = [members[n] for n in (1, 0, 3, 2)]
    videos = opened_before(rows, lambda: pack(archive, swapped), columns={"path": "path"})
    assert levels(videos) == [[30, 40], [10], [20]]


def test_sound_in_a_shard_that_is_packed_again(site, top, opened_before, tmp_path):
    members = []
    for name, level in ("a", 0.25), ("b", 0.5):
        wave = lambda times, level=level: np.full_like(times, level)  # noqa: E731
        video = test_audio.write(tmp_path / f"{name}.mov", "pcm_s16le", wave=wave, frames=10)
        members.append((f"{name}.mov", Path(video.path).read_bytes()))
    shard = pack(site / "a.tar", members)
    videos = opened_before(f"{top}/a.tar", lambda: pack(shard, members[::-1]))
    sounds = test_audio.batches([{"x": dl.Audio(video, 0.1, 0.1)} for video in videos])
    assert [batch["x"].mean().item() for batch in sounds] == pytest.approx([0.25, 0.5], abs=0.01)


@pytest.mark.parametrize("kind", ["mp4", "ts", "bmp"])
def test_a_label_that_was_edited_is_not_taken_from_an_index_or_the_cache(site, top, kind):
    video = bmp(9) if kind == "bmp" else Path(clips.write(site / f"v.{kind}")).read_bytes()
    shard = pack(site / "a.tar", [(f"a.{kind}", video), ("a.cls", b"1")])
    arguments = "index", f"{top}/a.tar", "--output", site / "index"
    command(*arguments)
    assert dl.VideoSet(f"{top}/a.tar")[0].label == 1
    pack(shard, [(f"a.{kind}", video), ("a.cls", b"12")])
    with pytest.raises(dl.VideoError, match="other labels or texts"):
        levels(dl.VideoSet(f"{top}/a.tar", index=site / "index"))
    assert dl.VideoSet(f"{top}/a.tar")[0].label == 12
    command(*arguments)
    assert dl.VideoSet(f"{top}/a.tar", index=site / "index")[0].label == 12


def test_rows_that_have_swapped_their_keys_are_noticed(site, top, opened_before):
    rows = lambda *order: [  # noqa: E731
        member
        for key, n in enumerate(order)
        for member in ((f"{key}.bmp", bmp(n)), (f"{key}.cls", b"%d" % n))
    ]
    shard = pack(site / "a.tar", rows(1, 2))
    videos = opened_before(f"{top}/a.tar", lambda: pack(shard, rows(2, 1)))
    with pytest.raises(dl.VideoError, match="other labels or texts"):
        levels(videos)


def test_a_table_in_an_archive_that_is_packed_again(site, videos):
    members = [("a.csv", b"a.mp4,1\n"), ("b.csv", b"a.mp4,2\n")]
    video = "a.mp4", Path(videos[0]).read_bytes()
    archive = pack(site / "a.tar", [*members, video])
    command("index", archive / "a.csv", "--output", site / "index")
    pack(archive, [*members[::-1], video])
    assert dl.VideoSet(archive / "a.csv", index=site / "index")[0].label == 1


def test_a_folder_that_has_gained_frames_is_noticed(site):
    (site / "f").mkdir()
    for number in (0, 2):
        (site / f"f/{number}.bmp").write_bytes(bmp(number))
    command("index", rows := listed(site, site, "f"), "--output", site / "index")
    videos = dl.VideoSet(rows, index=site / "index")
    os.utime(site / "f", (1, 1))
    assert levels(videos) == [[0, 2]]
    (site / "f/1.bmp").write_bytes(bmp(1))
    with pytest.raises(dl.VideoError, match="has changed since it was indexed"):
        levels(videos)


@pytest.mark.parametrize("version", [1, 2])
def test_the_sample_of_each_version_opens_whole_and_notices_a_new_label(tmp_path, version):
    folder = shutil.copytree(ROOT / "tests/samples/own-index-v1", tmp_path / "data")
    index = ROOT / f"tests/samples/own-index-v{version}/videos.index"
    videos = dl.VideoSet(shard := folder / "shard.tar", index=index)
    assert [v.label for v in videos] == [0, 1] and levels(videos) == levels(dl.VideoSet(shard))
    with tarfile.open(shard) as tar:
        at = next(member.offset_data for member in tar if member.name.endswith(".cls"))
    with shard.open("r+b") as file:
        file.seek(at)
        file.write(b"7")
    with pytest.raises(dl.VideoError, match="other labels or texts"):
        levels(videos)


def test_what_version_1_may_have_misread_is_scanned_again(site, videos, scanned):
    shutil.copy(videos[0], site / "a.mp4")
    lone = clips.write(site / "b.mp4", 7, 1, codec="libx265")
    command("index", site, "--output", index := site / "index")
    index.write_bytes(index.read_bytes().replace(b"index\n\2", b"index\n\1"))
    scanned.clear()
    assert dl.VideoSet(site, index=index)[1].frames == 1 and scanned == [lone]
    assert "2 videos, 1 scanned" in command("index", site, "--output", index)
    assert "2 videos, 0 scanned" in command("index", site, "--output", index)


def as_version_1_had_it(path, misread):
    """Write an index of version 1 for one video, whose table `misread` has changed."""
    table = PacketTable.unpack(scan(str(path)).packed_table)
    misread(table)
    with open(index := Path(f"{path}.index"), "wb") as file:
        record = str(path), table.info, b"", table.pack()
        write_file(file, f"{Path(path).parent}/", [record], {}, [])
    index.write_bytes(index.read_bytes().replace(b"index\n\2", b"index\n\1"))
    return index


@pytest.mark.parametrize("codec, missing", [("libsvtav1", 0), ("libx264", 2)])
def test_no_doubtful_frame_count_comes_of_version_1(site, codec, missing):
    def misread(table):
        table.info = table.info._replace(frames=4, missing_frames=missing)

    path = clips.write(site / "a.mkv", frames=6, codec=codec)
    assert dl.VideoSet(path, index=as_version_1_had_it(path, misread))[0].frames == 6


@pytest.mark.parametrize("name, first_rank", [("late.mp4", 1), ("other.flv", 0)])
def test_no_doubtful_picture_comes_of_version_1(site, scanned, name, first_rank):
    def misread(table):
        table.ranks = [first_rank, 1 - first_rank, *table.ranks[2:]]
        table.of_frame = list(table.of_frame)[::-1]

    path = clips.write(site / name, frames=6)
    index = as_version_1_had_it(path, misread)
    videos = dl.VideoSet(path, index=index)
    assert not scanned
    with dl.PipelineManager() as manager:
        frames = manager.add("data", dl.VideoSource(videos, frames=6, batch_size=1)).run()
        expected = manager.add("plain", dl.VideoSource(path, frames=6, batch_size=1)).run()
    assert (frames["video"] == expected["video"]).all() and scanned == [str(path)]
    assert "1 scanned" in command("index", path, "--output", index)


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place(data)] ^= 4
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["a.cls", "a.txt"])
def test_a_flipped_bit_in_a_zips_text(tmp_path, name):
    archive = pack(tmp_path / "a.zip", [("a.bmp", bmp(1)), (name, b"33333")])
    flip(archive, lambda data: data.index(b"33333"))
    with pytest.raises(dl.VideoError, match=r"damaged.*CRC"):
        dl.VideoSet(archive)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("row", ["f/1.bmp", "f"])
def test_a_flipped_bit_in_a_zips_image(tmp_path, method, row):
    noise = np.random.default_rng(0).bytes(16 * 16 * 3)
    members = [("f/0.bmp", bmp(0)), ("f/1.bmp", bmp(0)[: -len(noise)] + noise)]
    archive = pack(tmp_path / "a.zip", members, compression=method)
    flip(archive, lambda data: data.index(b"PK\1\2") - 100)
    with pytest.raises(dl.VideoError, match=r"damaged.*CRC"):
        levels(dl.VideoSet([f"{archive}/{row}"]))


def test_a_flipped_bit_in_a_zips_video_that_is_scanned_in_parts(tmp_path, videos):
    size = 9 * 2**20
    video = Path(videos[0]).read_bytes() + size.to_bytes(4, "big") + b"free" + bytes(size - 8)
    archive = pack(tmp_path / "a.zip", [("a.mp4", video)])
    assert len(dl.VideoSet(archive)) == 1
    flip(pack(archive, [("a.mp4", video)]), lambda data: len(data) // 2)
    with pytest.raises(dl.VideoError, match=r"damaged.*CRC"):
        dl.VideoSet(archive)


@pytest.mark.parametrize("seed", range(4))
def test_a_key_that_comes_again_gives_the_rows_of_webdataset(tmp_path, seed):
    random, members, rows, key = np.random.default_rng(seed), [], [], 0
    for number in range(8):
        key, text = (key + random.integers(1, 3)) % 3, str(number) * random.integers(2)
        row = [(f"{key}.bmp", bmp(number)), (f"{key}.cls", b"%d" % number)]
        row += [(f"{key}.txt", text.encode())] if text else []
        members += [row[n] for n in random.permutation(len(row))]
        rows.append((number, {"key": str(key), "text": text and f"{number}"}))
    columns = {"label": "cls", "key": "__key__", "text": "txt"}
    videos = dl.VideoSet(pack(tmp_path / "a.tar", members), columns=columns)
    assert [(video.label, video.columns) for video in videos] == rows
    assert levels(videos) == [[number] for number in range(8)]


def test_a_name_that_comes_again_outside_a_shard_or_within_a_row(tmp_path):
    members = [("a.bmp", bmp(1)), ("a.bmp", bmp(2))]
    assert levels(dl.VideoSet([f"{pack(tmp_path / 'a.tar', members)}/a.bmp"])) == [[2]]
    with pytest.raises(dl.ListError, match=r'"a\.bmp" twice in one row'):
        dl.VideoSet(pack(tmp_path / "b.tar", [*members, ("a.cls", b"0")]))


def test_a_tar_whose_tail_is_zeros(tmp_path, videos):
    video = Path(videos[0]).read_bytes() + bytes(12000)
    members = [m for n in range(3) for m in ((f"{n}.mp4", video), (f"{n}.txt", b"A caption."))]
    whole = pack(tmp_path / "whole.tar", members).read_bytes()
    starts = [0, *(whole.index(b"%d.%b" % (n, k)) for n in (0, 1) for k in (b"mp4", b"txt"))]
    starts += [whole.index(b"2.mp4")]
    starts += [at + more for at in starts for more in (3, 200, 512, 515)]
    starts += [whole.index(b"2.txt")]
    for start in (*starts, whole.rindex(b"caption"), whole.rindex(b"A caption")):
        (shard := tmp_path / f"{start}.tar").write_bytes(whole[:start].ljust(len(whole), b"\0"))
        with pytest.raises(dl.LifecycleError, match=r"cut off|ends in zeros"):
            dl.VideoSet(shard, skip_bad=True)


@pytest.mark.parametrize("record", [512, 10240, 2**15, 2**20])
def test_the_zeros_that_fill_a_tars_last_record_are_no_fault(tmp_path, record):
    data = pack(tmp_path / "a.tar", [("a.bmp", bmp(1)), ("a.cls", b"4")]).read_bytes()
    data = data[: len(data.rstrip(b"\0")) + 511 + 1024]
    (tmp_path / "a.tar").write_bytes(data + bytes(-len(data) % record))
    assert dl.VideoSet(tmp_path / "a.tar")[0].label == 4


@pytest.mark.parametrize("columns", [None, {"path": "bmp", "label": "cls"}])
def test_a_shard_of_images(tmp_path, columns):
    members = [("0.bmp", bmp(40)), ("0.cls", b"4"), ("1.bmp", bmp(50)), ("1.cls", b"5")]
    videos = dl.VideoSet(pack(tmp_path / "a.tar", members), columns=columns)
    assert [video.label for video in videos] == [4, 5] and levels(videos) == [[40], [50]]


@pytest.mark.parametrize("layout", ["ambisonic 1", "ambisonic 1+stereo", "ambisonic 2"])
@pytest.mark.parametrize("channels", [1, 2])
def test_ambisonic_sound_is_its_first_channel(tmp_path, layout, channels):
    def wave(times):
        pitches = 440 + 200 * np.arange(av.AudioLayout(layout).nb_channels)
        return 0.3 * np.sin(2 * np.pi * pitches[:, None] * times)

    settings = {"layout": layout, "options": {"mapping_family": "2"}, "wave": wave, "frames": 25}
    video = test_audio.write(tmp_path / "a.mkv", "libopus", **settings)
    (batch,) = test_audio.batches([{"x": dl.Audio(video, 0.25, 0.5, channels=channels)}])
    for sound in batch["x"][0].cpu().numpy():
        spectrum = np.abs(np.fft.rfft(sound))
        assert spectrum.argmax() * 2 == 440 and spectrum[320] < spectrum.max() / 20
