"""Our experimental reader beside DALI's, which decodes VP9 on the CPU."""

from pathlib import Path
from random import Random

import numpy as np
import nvidia.dali
import pytest
from nvidia.dali import Pipeline, types

import dali_lifecycle as dl
from dali_lifecycle import fn, ops
from dali_lifecycle.pipelines.reader.windows import PAD_MODES
from dali_lifecycle.plugin.pytorch import DALIGenericIterator

from .. import clips
from . import cases
from .graphs import DEVICE, DEVICE_ID, arrays, checked, reading, run, stamps

ROUNDINGS = ("start_down_end_up", "start_up_end_down", "all_up", "all_down")
FILES = ["root/b/1.mp4", "root/a/Z.mp4", "root/C/4.mp4"]
"""Of three sizes."""


@pytest.fixture(scope="module")
def vp9_videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vp9")
    for number, (name, settings) in enumerate(cases.VIDEOS.items()):
        clips.write(folder / name, number, codec="libvpx-vp9", **settings)
    return folder


@pytest.fixture(autouse=True)
def among_vp9_videos(vp9_videos, tmp_path, monkeypatch):
    (tmp_path / "root").symlink_to(vp9_videos / "root")
    monkeypatch.chdir(tmp_path)


def random_case(random):
    """It keeps clear of DALI's faults, which have their own tests below."""

    def maybe(chance, name, *values):
        if random.random() < chance:
            arguments[name] = random.choice(values)

    arguments = {"sequence_length": random.choice([1, 2, 3, 4, 5, 8, 13])}
    case = {"batch_size": random.randint(1, 5), "arguments": arguments}
    maybe(0.6, "pad_mode", "constant", "constant", *PAD_MODES)
    maybe(0.6, "fill_value", 0, 77, [255], [10, 20, 30])
    maybe(0.2, "uniform_sample", True)
    maybe(0.8, "enable_frame_num", True, "scalar", "sequence", "sequence", False, "none")
    maybe(0.6, "enable_timestamps", True)
    maybe(0.5, "step", -1, 0, 2, 3, 5, 7, 20)
    maybe(0.4, "stride", 1, 2, 3)
    maybe(0.3, "pad_last_batch", True)
    maybe(0.2, "image_type", types.RGB)
    maybe(0.3, random.choice(["read_ahead", "lazy_init", "dont_use_mmap", "preserve"]), True)
    maybe(0.3, random.choice(["initial_fill", "prefetch_queue_depth", "seed"]), 1, 3)
    maybe(0.3, "stick_to_shard", True)
    maybe(0.4, "num_shards", 2, 3)
    maybe(0.8, "shard_id", *range(arguments.get("num_shards", 1)))
    names = random.sample(list(cases.VIDEOS), random.randint(1, 4))
    source = random.choice(["filenames", "file_list", "file_list", "file_root"])
    if source == "filenames":
        arguments["filenames"] = names
        maybe(0.6, "labels", [random.randint(0, 99) for _ in names])
    elif source == "file_list":
        maybe(0.7, "file_list_format", "frames", "frames", "timestamps")
        maybe(0.7, "file_list_rounding", *ROUNDINGS)
        maybe(0.5, "file_list_include_end", True, False)
        case["lines"] = [random_line(random, name, arguments) for name in names]
    else:
        arguments["file_root"] = "root"
    return case


def random_line(random, name, arguments):
    video, line = cases.VIDEOS[name], f"{name} {random.randint(0, 99)}"
    frames, in_frames = video["frames"], arguments.get("file_list_format") == "frames"
    if random.random() < 0.2 or ("ticks" in video and not in_frames):
        return line
    start, end = random.uniform(0, frames / 2), random.uniform(frames / 2, frames - 2.5)
    if PAD_MODES[arguments.get("pad_mode", "none")] in ("reflect", "symmetric"):
        start = 0
    if not in_frames:
        rate, digits = float(video.get("rate", 30)), random.choice([1, 2, 3])
        return f"{line} {start / rate:.{digits}f} {end / rate:.{digits}f}"
    past = [frames + 5] if arguments.get("file_list_include_end", True) else []
    start, end = random.choice([start, start - frames]), random.choice([end, end - frames, *past])
    digits = random.choice([0, 0, 1])
    return f"{line} {start:.{digits}f} {end:.{digits}f}"


@pytest.mark.parametrize("seed", range(4))
def test_random_argument_sets(seed):
    random, compared = Random(seed), 0
    for case in (random_case(random) for _ in range(20)):
        dalis, expected = cases.observe(nvidia.dali.fn.experimental, case, "cpu")
        found, sequences = cases.observe(fn.experimental, case, DEVICE)
        assert found == dalis or "error" in found.keys() & dalis.keys(), case
        for ours, theirs in zip(sequences, expected, strict=True):
            assert stamps(ours) == stamps(theirs) and np.abs(ours - theirs).mean() < 2, case
        compared += bool(sequences)
    assert compared >= 14


def test_a_shuffled_epoch_has_dalis_sequences():
    arguments = {"file_root": "root", "sequence_length": 5, "pad_mode": "edge"}
    arguments |= {"random_shuffle": True, "enable_frame_num": "sequence"}
    case = {"batch_size": 4, "arguments": arguments}
    dalis, _ = cases.observe(nvidia.dali.fn.experimental, case, "cpu")
    found, _ = cases.observe(fn.experimental, case, DEVICE)
    size = dalis["epoch_size"]
    first, second = found["values"][:size], found["values"][size : 2 * size]
    assert found["meta"] == dalis["meta"] and first != second
    assert sorted(first) == sorted(second) == sorted(dalis["values"][:size])


def frames_of(line, **arguments):
    """The numbers in an epoch, once its pictures are seen to be those."""
    Path("list.txt").write_text(f"{line}\n")
    given = {"file_list": "list.txt", "sequence_length": 1, "enable_frame_num": "sequence"}
    pipeline = reading(None, 1, reader=fn.experimental.readers.video, **given | arguments)
    found = []
    for _ in range(pipeline.epoch_size("Reader")):
        (frames,), _, (numbers,) = map(arrays, pipeline.run())
        assert [number for _, number in stamps(frames)] == numbers.tolist()
        found += numbers.tolist()
    return found


def test_ranges_that_dali_loses_or_misplaces():
    for bounds in ("0.3", "0.3 0", "0.3 0.39", "0.3 99"):
        assert frames_of(f"root/b/1.mp4 0 {bounds}") == [9, 10, 11]
    in_frames = {"file_list_format": "frames", "file_list_include_end": False}
    for bounds in ("9", "-3", "9 99"):
        assert frames_of(f"root/b/1.mp4 0 {bounds}", **in_frames) == [9, 10, 11]
    assert frames_of("root/loose.mp4 0 0.1 0.2") == [3, 4, 5]
    with pytest.raises(dl.ListError, match="line 1: -20 to 4 means frames -8 to 4"):
        frames_of("root/b/1.mp4 0 -20 4", **in_frames)


def test_reflection_stays_within_the_range():
    given = {"file_list_format": "frames", "sequence_length": 8}
    assert frames_of("root/b/1.mp4 0 7 10", pad_mode="reflect", **given) == [7, 8, 9, 8] * 2
    assert frames_of("root/b/1.mp4 0 7 9", pad_mode="symmetric", **given) == [7, 8, 8, 7] * 2
    assert frames_of("root/b/1.mp4 0 7 8", pad_mode="reflect", **given) == [7] * 8


def test_a_variable_rate():
    clips.write(Path("uneven.mp4"), frames=6, codec="libvpx-vp9", ticks=[0, 1, 4, 5, 9, 10])
    arguments = {"sequence_length": 3, "enable_frame_num": "sequence", "enable_timestamps": True}
    case = {"batch_size": 1, "arguments": arguments, "lines": ["uneven.mp4 0 0.1 0.2"]}
    _, numbers, times = cases.observe(fn.experimental, case, DEVICE)[0]["values"][0]
    dalis = cases.observe(nvidia.dali.fn.experimental, case, "cpu")[0]["values"][0]
    assert numbers == dalis[1] == [1, 2, 3] and times == pytest.approx(dalis[2], abs=1e-12)


def resized(resize, also_whole=False):
    with Pipeline(3, 1, DEVICE_ID, seed=1) as pipeline:
        reader = ops.experimental.readers.Video(device=DEVICE, filenames=FILES, sequence_length=20)
        frames = reader(pad_mode="constant", fill_value=[10, 20, 30], name="Reader")
        pipeline.set_outputs(resize(frames), *[frames] * also_whole)
    return pipeline


def flipping_call(frames):
    return ops.Resize(device=DEVICE, size=(40, 60))(frames, roi_start=(0, 90), roi_end=(70, 0))


@pytest.mark.parametrize(
    ("resize", "in_engine"),
    [
        (lambda frames: fn.resize(frames, size=(48, 64)), True),
        (lambda frames: fn.resize(frames, resize_shorter=50, dtype=types.FLOAT), True),
        (lambda frames: fn.resize(frames, resize_longer=77), True),
        (lambda frames: ops.Resize(device=DEVICE, resize_x=64, resize_y=48)(frames), True),
        (lambda frames: fn.resize(frames, size=(200, 260)), False),
        (lambda frames: fn.resize(frames, size=(48, -64)), False),
        (lambda frames: fn.resize(frames, size=40, roi_start=(0, 0), roi_end=(30, 30)), False),
        (lambda frames: fn.resize(frames, size=40, interp_type=types.INTERP_NN), False),
        (lambda frames: fn.resize(frames, resize_x=fn.random.uniform(range=(40, 60))), False),
        (lambda frames: fn.resize(fn.crop(frames, crop=(60, 60)), size=40), False),
        (flipping_call, False),
    ],
)
def test_a_resize_in_the_graph(resize, in_engine):
    """Frames that are also an output must reach the graph whole, so DALI resizes those."""
    found, expected = (arrays(resized(resize, whole).run()[0]) for whole in (False, True))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert np.abs(ours.astype(float) - theirs).mean() < 1
        assert np.array_equal(ours, theirs) != in_engine
    assert np.allclose(found[0][12:], [10, 20, 30], atol=0.01)


def test_a_resize_reports_the_size_that_the_frames_had():
    pipeline = resized(lambda frames: fn.resize(frames, size=(48, 64), save_attrs=True)[1])
    assert np.array_equal(arrays(pipeline.run()[0]), [(96, 128), (80, 144), (128, 96)])


def test_a_graph_that_asks_for_the_files_names_is_refused():
    with pytest.raises(dl.UsageError, match=r"source_info.*by their labels"):
        resized(lambda frames: fn.flip(frames).source_info()).build()
    dalis = resized(lambda _: fn.readers.file(files=FILES)[0].source_info(), also_whole=True)
    assert [name.tobytes().decode() for name in arrays(dalis.run()[0])] == FILES


def test_an_operator_keeps_the_list_that_it_was_given():
    files = FILES[:1]
    reader = ops.experimental.readers.Video(device=DEVICE, filenames=files, sequence_length=4)
    files += FILES
    with Pipeline(1, 1, DEVICE_ID) as pipeline:
        pipeline.set_outputs(reader(name="Reader"))
    assert pipeline.epoch_size("Reader") == 3


def test_copies_of_the_pipeline_resize_alike(manager):
    def pipeline():
        return resized(lambda frames: fn.resize(frames, size=(48, 64)))

    expected = np.stack(arrays(pipeline().run()[0]))
    with DALIGenericIterator(pipeline(), ["video"], reader_name="Reader") as iterator:
        assert np.array_equal(next(iterator)[0]["video"].cpu(), expected)
    assert np.array_equal(manager.add("data", pipeline()).run()[0].cpu(), expected)


def test_whole_frames_of_mixed_sizes(either_size):
    pipeline = reading(FILES, 3, reader=fn.experimental.readers.video)
    found = [
        (stamps(frames)[0], frames.shape[1:3])
        for _ in range(8)
        for frames in arrays(pipeline.run()[0])
    ]
    videos = [(0, 12, (96, 128)), (4, 16, (80, 144)), (5, 20, (128, 96))]
    assert found == [((n, at), size) for n, end, size in videos for at in range(0, end, 4)] * 2


def test_a_checkpoint(videos, either_size):
    def pipeline(**settings):
        settings |= {"enable_checkpointing": True}
        return reading(videos, 4, settings, fn.experimental.readers.video, random_shuffle=True)

    run(first := pipeline(), 2)
    second = pipeline(checkpoint=first.checkpoint())
    assert checked(*map(arrays, second.run())) == run(first, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pad_sequences": True}, "pad_sequences. Call fn.readers.video"),
        ({"pad_mode": "wrap"}, "pad_mode must be one of none, constant"),
        ({"pad_mode": "constant", "fill_value": 256}, "from 0 to 255, not 256"),
        ({"pad_mode": "constant", "fill_value": [1, 2]}, "fill_value has 2 values"),
        ({"file_list_format": "seconds"}, "one of timestamps, frames, not 'seconds'"),
        ({"file_list_rounding": "up"}, "file_list_rounding must be one of"),
        ({"sequence_length": 21}, 'spans 21 frames.*pad_mode="edge"'),
    ],
)
def test_arguments_that_cannot_work(arguments, message):
    with pytest.raises(dl.ConfigurationError, match=message):
        fn.experimental.readers.video(**{"filenames": FILES, "sequence_length": 4} | arguments)


def test_the_other_names_are_dalis():
    assert fn.experimental.debayer is nvidia.dali.fn.experimental.debayer
    assert fn.experimental.readers.fits is nvidia.dali.fn.experimental.readers.fits
    assert ops.experimental.readers.Fits is nvidia.dali.ops.experimental.readers.Fits
