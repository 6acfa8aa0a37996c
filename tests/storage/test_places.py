"""Wherever the videos lie, the batches are those of the local files."""

import pickle
import shutil
import subprocess
import zipfile

import pytest

import dali_lifecycle as dl

from ..reader import graphs
from ..support import plain
from .conftest import epoch, source, write_shards, write_tar


def zipped(site, method):
    with zipfile.ZipFile(site / "data.zip", "w", method) as archive:
        for file in sorted((site / "data").rglob("*"), reverse=True):
            archive.write(file, file.relative_to(site))
    return "data.zip"


def by_tar(site):
    subprocess.run(["tar", "-cf", "data.tar", "./data"], cwd=site, check=True)
    return "data.tar"


def by_webdataset(site):
    writer = pytest.importorskip("webdataset").TarWriter(str(site / "wds.tar"))
    with writer:
        for video in sorted((site / "data").glob("*/*")):
            label = int(video.parent.name == "dog")
            writer.write(
                {"__key__": video.stem, video.suffix[1:]: video.read_bytes(), "cls": label}
            )
    return "wds.tar"


def listed(site, folder="data"):
    rows = sorted(file.relative_to(site / "data") for file in (site / "data").glob("*/*"))
    lines = "".join(f"{folder}/{row},{row.parent}\n" for row in rows)
    (site / "train.csv").write_text(f"path,label\n{lines}")
    return "train.csv"


def in_parquet(site):
    pandas = pytest.importorskip("pandas")
    table = pandas.read_csv(site / listed(site))
    for number, part in enumerate((table[:4], table[4:])):
        part.to_parquet(site / f"part-{number}.parquet")
    return "part-*.parquet"


LAYOUTS = {
    "folder": lambda site: "data",
    "table": listed,
    "parquet": in_parquet,
    "tar": by_tar,
    "webdataset": by_webdataset,
    "shards": lambda site: write_shards(site, site / "data"),
    "zip": lambda site: zipped(site, zipfile.ZIP_STORED),
    "deflated": lambda site: zipped(site, zipfile.ZIP_DEFLATED),
    "members": lambda site: listed(site, f"{by_tar(site)}/data"),
    "inner folder": lambda site: f"{by_tar(site)}/data",
}


@pytest.fixture(scope="module")
def expected(originals):
    return epoch(originals)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("place", ["disk", "web", "s3"])
def test_batches_are_the_same_through_peeks_switches_and_resume(
    request, data, site, expected, videos, place, layout
):
    name, settings = LAYOUTS[layout](site), {}
    if place == "s3":
        bucket = request.getfixturevalue("bucket")
        bucket.upload(site)
        top, settings = bucket.url, {"storage_options": bucket.options}
    else:
        top = request.getfixturevalue("web").url if place == "web" else site
    with dl.PipelineManager() as manager:
        loader = manager.add("data", source(f"{top}/{name}", **settings))
        other = manager.add("other", source(videos[:2]))
        loader.peek_sample()
        found = [plain(loader.run()) for _ in range(2)]
        other.run()
        found += [plain(loader.run())]
        state = loader.state_dict()
    with dl.PipelineManager() as manager:
        loader = manager.add("data", source(f"{top}/{name}", **settings))
        loader.load_state_dict(state)
        assert found + list(map(plain, loader)) == expected


def test_a_state_moves_from_a_disk_to_a_server(data, web, expected, manager):
    local = manager.add("data", source(data))
    local.run()
    with dl.PipelineManager() as other:
        remote = other.add("data", source(f"{web.url}/data/"))
        remote.load_state_dict(local.state_dict())
        assert list(map(plain, remote)) == expected[1:]


def test_a_set_on_a_server_can_go_to_another_process(data, site, web, expected):
    videos = dl.VideoSet(f"{web.url}/{write_shards(site, data)}")
    assert epoch(pickle.loads(pickle.dumps(videos))) == expected


def test_a_file_system_without_coroutines_serves_too(data, expected):
    pytest.importorskip("fsspec")
    assert epoch(f"file://{data}") == expected


def test_hardware_decoders_and_the_python_route_take_fetched_clips(
    data, site, web, expected, nvdec, without_core
):
    url = f"{web.url}/{write_shards(site, data)}"
    assert epoch(url) == expected and nvdec.packets
    without_core()
    assert epoch(url) == expected


def test_a_clip_source_reads_a_set_on_a_server(data, web, manager):
    def batches(name, videos):
        sample = lambda video, rng: {"video": dl.Clip(video, [20, 1])}  # noqa: E731
        clips = dl.ClipSource(dl.VideoSet(videos), sample, batch_size=1)
        return list(map(plain, manager.add(name, clips)))

    assert batches("remote", f"{web.url}/data") == batches("local", data)


@pytest.mark.parametrize("argument", ["filenames", "file_list", "file_root"])
def test_the_reader_for_graphs_reads_an_archive_on_a_server(videos, site, web, argument):
    for number in range(3):
        shutil.copy(videos[number], site / f"{number}.mp4")
    write_tar(site / "a.tar", {f"{n}/a.mp4": site / f"{n}.mp4" for n in range(3)})
    names = [f"{web.url}/a.tar/{number}/a.mp4" for number in range(3)]
    (site / "list.txt").write_text("".join(f"{name} {n}\n" for n, name in enumerate(names)))
    arguments = {
        "filenames": {"filenames": names, "labels": [], "storage_options": {}},
        "file_list": {"file_list": f"{web.url}/list.txt", "storage_options": {}},
        "file_root": {"file_root": f"{web.url}/a.tar"},
    }[argument]
    pipeline = graphs.reading(None, 9, enable_frame_num=False, **arguments)
    frames, labels = map(graphs.arrays, pipeline.run())
    starts = [[start] for _, start in graphs.every_sequence(3)]
    assert graphs.checked(frames, labels, starts) == graphs.every_sequence(3)
