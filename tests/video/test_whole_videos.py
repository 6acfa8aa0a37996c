"""`whole_videos=True` and `per_video`."""

import json
import os
import weakref
from itertools import islice
from pathlib import Path

import av
import pytest
import torch

import dali_lifecycle as dl

from .. import clips
from ..storage.test_own_index import command
from .test_resharding import as_rank

LENGTHS = [9, 2, 23, 4, 8, 5]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return [clips.write(folder / f"{n}.mp4", n, length) for n, length in enumerate(LENGTHS)]


def whole(videos, **settings):
    settings = {"frames": 4, "clip_step": 4, "batch_size": 5, **settings}
    return dl.VideoSource(videos, whole_videos=True, **settings)


def stamps(batch):
    found = torch.tensor([clips.stamps(clip) for clip in batch["video"]])
    return {"stamps": found, "mask": batch["mask"]}


def complete(results):
    """The videos' numbers, after a check that each has all its frames and no others."""
    numbers = []
    for video, rows in results:
        numbers.append(int(Path(video.path).stem))
        assert rows["stamps"][rows["mask"]].tolist() == [[numbers[-1], n] for n in video.segment]
    return numbers


@pytest.mark.parametrize("batch_size", [1, 5, 64])
def test_every_frame_comes_once(manager, paths, batch_size):
    loader = manager.add("all", whole(paths, batch_size=batch_size))
    for _ in range(2):
        assert complete(dl.per_video(loader, stamps)) == [0, 1, 2, 3, 4, 5]


def test_each_route_gives_the_padded_clips(paths, route):
    with dl.PipelineManager(route) as manager:
        assert complete(dl.per_video(manager.add("all", whole(paths)), stamps)) == list(range(6))


def test_a_segment_ends_at_its_own_last_frame(manager, paths):
    loader = manager.add(
        "all", whole([(paths[2], 0, 3, 13), (paths[2], 1, 20, 22)], segments="frames")
    )
    results = list(dl.per_video(loader, stamps))
    assert complete(results) == [2, 2]
    assert results[0][1]["stamps"][-1, :, 1].tolist() == [11, 12, 12, 12]


@pytest.mark.parametrize(
    ("settings", "starts", "left_out"),
    [
        ({"frames": 8, "clip_step": 8}, [0, 8, 16], 7),
        ({"frames": 8, "clip_step": 5}, [0, 5, 10, 15], 0),
        ({"frames": 16, "clip_step": 4}, [0, 4, 8], 3),
        ({"frames": 2, "clip_step": 12}, [0, 12], 0),
        ({"frames": 4, "clip_step": 8, "stride": 2}, [0, 8, 16], 0),
        ({"frames": 5, "clip_step": 5, "fps": 15}, [0, 10, 20], 2),
        ({"frames": 30, "clip_step": 1}, [0], 0),
    ],
)
def test_the_last_clip_and_the_log_without_it(manager, paths, caplog, settings, starts, left_out):
    loader = manager.add("all", whole(paths[2], **settings))
    [(_, found)] = dl.per_video(loader, lambda batch: batch["start"])
    assert found.tolist() == starts and "clip_step" not in caplog.text
    assert len(dl.VideoSource(paths[2], batch_size=1, **settings)) == len(starts) - bool(left_out)
    assert caplog.text.count("clip_step") == bool(left_out)
    assert not left_out or f"leaves out {left_out} frames" in caplog.text


def test_the_views_of_a_test_come_together(manager, paths):
    views = {"clip_step": None, "clips_per_video": 2, "crop": 64, "crop_mode": "three"}
    loader = manager.add("all", whole(paths, **views), transform=lambda batch: batch["index"])
    found = [(video.row, rows.tolist()) for video, rows in dl.per_video(loader, lambda rows: rows)]
    assert found == [(row, [row] * 6) for row in range(6)]


@pytest.mark.parametrize(("ranks", "samples"), [(2, [8, 7]), (8, [6, 3, 2, 2, 1, 1, 0, 0])])
def test_ranks_share_videos_by_their_work(paths, ranks, samples):
    numbers = []
    for rank in range(ranks):
        with as_rank(rank, ranks), dl.PipelineManager("cpu") as manager:
            loader = manager.add("all", whole(paths))
            assert loader.num_samples == samples[rank]
            assert len(list(loader)) == len(loader) == -(-samples[rank] // 5)
            numbers += complete(dl.per_video(loader, stamps))
    assert sorted(numbers) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("budget", [None, "1GiB"])
@pytest.mark.parametrize("settings", [{}, {"columns": {"path": "file"}, "classes": ["a"]}])
def test_an_empty_list_gives_no_batch(paths, budget, settings):
    with dl.PipelineManager(memory_budget=budget) as manager:
        manager.add("other", whole(paths))
        loader = manager.add("none", whole([], **settings))
        loader.build()
        assert len(loader) == 0 and list(loader) == list(dl.per_video(loader, stamps)) == []
        assert loader.estimate() is not None
        manager.load_state_dict(manager.state_dict())
    with pytest.raises(dl.VideoError, match="no videos"):
        dl.VideoSource([], frames=4, batch_size=1)


def test_arguments_that_contradict_it(manager, paths):
    for name, value in [("shuffle", True), ("weights", [1] * 6)]:
        with pytest.raises(dl.ConfigurationError, match=f"whole_videos.*{name}"):
            whole(paths, **{name: value})
    for name, value in [("drop_last", True), ("epoch_size", 5)]:
        with pytest.raises(dl.ConfigurationError, match=f"{name}.*whole_videos"):
            manager.add("all", whole(paths), **{name: value})
    plain = manager.add("plain", dl.VideoSource(paths, frames=4, batch_size=2))
    with pytest.raises(dl.UsageError, match="whole_videos=True"):
        dl.per_video(plain, stamps)


@pytest.mark.parametrize(
    "function",
    [
        lambda batch: batch["start"].sum(),
        lambda batch: batch["start"].tolist(),
        lambda batch: {"first": batch["start"][:1]},
        lambda batch: torch.zeros(5, 1 + int(batch["index"][0])),
    ],
)
def test_rows_that_do_not_fit(manager, paths, function):
    with pytest.raises(dl.UsageError, match="per_video's function"):
        list(dl.per_video(manager.add("all", whole(paths)), function))


def test_a_result_holds_nothing_else(manager, paths):
    weight, batches = torch.ones((), requires_grad=True), []

    def function(batch):
        batches.append(weakref.ref(batch["mask"]))
        return {"view": batch["video"][:, 0], "product": batch["start"] * weight}

    earlier = []
    for _, rows in dl.per_video(manager.add("all", whole(paths)), function):
        assert not any(held() is not None for held in batches + earlier)
        for part in rows.values():
            assert part.device.type == "cpu" and not part.requires_grad
            assert part.untyped_storage().nbytes() == part.nbytes
        earlier += map(weakref.ref, rows.values())
        del part
    assert len(earlier) == 12


def test_damaged_videos_are_left_out(manager, paths, damaged, caplog):
    loader = manager.add(
        "all", whole([paths[0], damaged, paths[3]], skip_bad=True, resize=(96, 128))
    )
    assert complete(dl.per_video(loader, stamps)) == [0, 3]
    assert f'"{damaged}" has a damaged clip, and is left out' in caplog.text


def test_a_second_run_may_have_only_bad_videos_left(manager, tmp_path, caplog):
    (tmp_path / "empty.mp4").touch()
    source = whole([tmp_path / "empty.mp4"], skip_bad=True)
    assert list(dl.per_video(manager.add("all", source), stamps)) == []
    assert len(source.skipped) == 1 and "empty.mp4" in caplog.text
    with pytest.raises(dl.VideoError, match="cannot be read"):
        whole([tmp_path / "empty.mp4"])


def test_any_number_of_damaged_videos_may_come_first(manager, paths, tmp_path):
    data = Path(paths[3]).read_bytes()
    with av.open(paths[3]) as file:
        start, size = [(packet.pos, packet.size) for packet in file.demux()][1]
    bad = [tmp_path / f"{number}.mp4" for number in range(40)]
    for path in bad:
        path.write_bytes(data[:start] + bytes(size) + data[start + size :])
    source = whole([*bad, paths[0]], skip_bad=True)
    assert not source.skipped
    assert complete(dl.per_video(manager.add("all", source), stamps)) == [0]


@pytest.mark.parametrize("stale", ["nothing", "the stream", "the index file"])
def test_a_video_that_is_replaced_half_way_starts_again(manager, paths, tmp_path, stale):
    old, new = (clips.write(tmp_path / f"{number}.mp4", number, 250) for number in (8, 7))
    os.rename(new, spare := tmp_path / "spare.mp4")
    os.rename(old, new)
    videos, index = [paths[0], new, paths[3]], None
    if stale == "the index file":
        command("index", *videos, "--output", index := tmp_path / "index")
    loader = manager.add("all", whole(videos, frames=1, clip_step=1, batch_size=2, index=index))

    def replacing(batch):
        if loader.position == 8 and spare.exists():
            os.replace(spare, new)
            if stale == "nothing":
                loader.teardown()
                dl.VideoSet(new)
        return stamps(batch)

    assert complete(dl.per_video(loader, replacing)) == [0, 7, 3]
    assert loader.epoch == 0


def test_peeks_teardowns_and_a_break(manager, paths):
    loader = manager.add("all", whole(paths))
    loader.peek_sample()
    assert complete(islice(dl.per_video(loader, stamps), 1)) == [0]
    results = []
    for result in dl.per_video(loader, stamps):
        results.append(result)
        loader.peek_sample() if len(results) % 2 else loader.teardown()
    assert complete(results) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("move", [dl.Loader.run, dl.Loader.reset, iter])
def test_a_loader_that_is_moved_in_the_loop(manager, paths, move):
    loader = manager.add("all", whole(paths))
    results = dl.per_video(loader, stamps)
    next(results)
    move(loader)
    with pytest.raises(dl.UsageError, match="moved"):
        next(results)


@pytest.mark.parametrize("batch_size", [5, 2])
def test_a_state_goes_on_with_the_next_video(manager, paths, batch_size):
    first = manager.add("first", whole(paths))
    states = [json.dumps(first.state_dict()) for _ in dl.per_video(first, stamps)]
    for done, state in enumerate(states, 1):
        loader = manager.add(str(done), whole(paths, batch_size=batch_size))
        loader.load_state_dict(json.loads(state))
        loader.load_state_dict(loader.state_dict())
        assert complete(dl.per_video(loader, stamps)) == list(range(done, 6))


def test_a_state_from_within_a_video(manager, paths):
    first, second = manager.add("a", whole(paths)), manager.add("b", whole(paths, batch_size=3))
    first.run()
    second.load_state_dict(first.state_dict())
    assert second.run()["start"].tolist() == [4]
    second.load_state_dict(first.state_dict())
    assert complete(dl.per_video(second, stamps)) == [2, 3, 4, 5]


def test_a_state_after_an_error_loses_no_video(manager, paths):
    loader = manager.add("all", whole(paths))
    with pytest.raises(ZeroDivisionError):
        list(dl.per_video(loader, lambda batch: batch["start"] * (1 // (2 - loader.position))))
    loader.load_state_dict(loader.state_dict())
    assert complete(dl.per_video(loader, stamps)) == [2, 3, 4, 5]


@pytest.mark.parametrize("place", [(1, 2), (0, 3), (0, 1)])
def test_only_the_rank_that_saved_goes_on_within_an_epoch(paths, place):
    with as_rank(0, 2), dl.PipelineManager("cpu") as manager:
        loader = manager.add("all", whole(paths))
        within, *_, last = [loader.state_dict() for _ in dl.per_video(loader, stamps)]
    with as_rank(*place), dl.PipelineManager("cpu") as manager:
        loader = manager.add("all", whole(paths))
        share = complete(dl.per_video(loader, stamps))
        with pytest.raises(dl.StateError, match="its own state"):
            loader.load_state_dict(within)
        loader.load_state_dict(last)
        assert complete(dl.per_video(loader, stamps)) == share
