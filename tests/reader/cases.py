"""Random argument sets for the two readers, and what a reader does with one, as plain data.

A case is JSON: the reader's `arguments`, a `batch_size`, and the `lines` of its file_list.
Paths are relative to the folder that `make_videos` fills, which must be the working folder.
"""

from fractions import Fraction
from pathlib import Path

import numpy as np
from nvidia.dali import Pipeline, types

from .. import clips

VIDEOS = {
    "root/b/1.mp4": {"frames": 12},
    "root/b/10.mp4": {"frames": 23, "rate": 25},
    "root/b-c/2.mp4": {"frames": 5},
    "root/a/3.mp4": {"frames": 31, "rate": Fraction(30000, 1001)},
    "root/a/Z.mp4": {"frames": 17, "size": (80, 144)},
    "root/C/4.mp4": {"frames": 20, "size": (128, 96), "rate": 24},
    "root/loose.mp4": {"frames": 14, "ticks": range(15, 29)},
}
ENUMS = {"dtype", "image_type", "interp_type", "min_filter", "mag_filter"}
MOST_BATCHES = 40


def make_videos(folder):
    for number, (name, settings) in enumerate(VIDEOS.items()):
        clips.write(folder / name, number, **settings)
    (folder / "root/a-empty").mkdir()
    return folder


def random_case(random):
    def maybe(chance, name, *values):
        if random.random() < chance:
            arguments[name] = random.choice(values)

    arguments = {"sequence_length": random.choice([1, 2, 3, 4, 5, 8, 13])}
    case = {"batch_size": random.randint(1, 5), "arguments": arguments}
    names = random.sample(list(VIDEOS), random.randint(1, 4))
    source = random.choice(["filenames", "filenames", "file_list", "file_list", "file_root"])
    if source == "filenames":
        arguments["filenames"] = names
        maybe(0.8, "labels", [], [random.randint(0, 99) for _ in names])
    elif source == "file_list":
        maybe(0.5, "file_list_frame_num", True)
        maybe(0.6, "file_list_include_preceding_frame", True, False)
        in_frames = "file_list_frame_num" in arguments
        case["lines"] = [_line(random, name, in_frames) for name in names]
    else:
        arguments["file_root"] = "root"
    labelled = "labels" in arguments or "lines" in case
    maybe(0.8 if labelled else 0.03, "enable_frame_num", True, "scalar", "sequence", False, "none")
    maybe(0.6 if labelled else 0.03, "enable_timestamps", True)
    maybe(0.5, "step", -1, 2, 3, 5, 7, 20)
    maybe(0.4, "stride", 1, 2, 3)
    maybe(0.4, "pad_sequences", True)
    maybe(0.4, "pad_last_batch", True)
    maybe(0.3, "stick_to_shard", True)
    maybe(0.3, "dtype", "FLOAT")
    maybe(0.5 if "dtype" in arguments else 0.03, "normalized", True)
    maybe(0.15, "image_type", "YCbCr")
    maybe(0.5, "num_shards", 2, 3, 4)
    maybe(0.8, "shard_id", *range(arguments.get("num_shards", 1)))
    if random.random() < 0.35:
        case["resize"] = random_resize(random)
    return case


def random_resize(random):
    def side():
        return random.choice([random.randint(40, 160), round(random.uniform(40, 160), 2)])

    choices = [
        {"size": [side(), side()]}, {"size": side()}, {"size": [0, side()]},
        {"resize_x": side()}, {"resize_y": side()}, {"resize_x": side(), "resize_y": side()},
        {"resize_x": -side(), "resize_y": random.choice([1, -1]) * side()},
        {"resize_shorter": side()}, {"resize_longer": side()},
    ]  # fmt: skip
    resize = random.choice(choices)
    if not resize.keys() & {"resize_shorter", "resize_longer"} and random.random() < 0.5:
        resize["mode"] = random.choice(["default", "stretch", "not_larger", "not_smaller"])
    extras = [
        {"max_size": side()}, {"max_size": [side(), side()]}, {"subpixel_scale": False},
        {"roi_start": [8, 10.5], "roi_end": [70, 90]}, {"antialias": False},
        {"roi_start": [0.1, 0.9], "roi_end": [0.8, 0.2], "roi_relative": True},
        {"interp_type": random.choice(["INTERP_NN", "INTERP_LINEAR", "INTERP_CUBIC"])},
    ]  # fmt: skip
    return resize | (random.choice(extras) if random.random() < 0.6 else {})


def _line(random, name, in_frames):
    frames, rate = VIDEOS[name]["frames"], float(VIDEOS[name].get("rate", 30))
    start, end = sorted(random.uniform(0, frames) for _ in range(2))
    start = random.choice([start, start / 4, 0, start - frames])
    end = random.choice([end, frames - 0.6, 0, end - frames])
    digits = random.choice([0, 0, 1] if in_frames else [1, 2, 4])
    bounds = [f"{bound / (1 if in_frames else rate):.{digits}f}" for bound in (start, end)]
    return " ".join([name, str(random.randint(0, 99)), *bounds[: random.choice([0, 1, 2, 2, 2])]])


def pipeline_of(fn, case, device):
    given = case["arguments"] | case.get("resize", {})
    given = {key: getattr(types, value) if key in ENUMS else value for key, value in given.items()}
    if "lines" in case:
        path = Path("list.txt")
        path.write_text("".join(f"{line}\n" for line in case["lines"]))
        given["file_list"] = str(path)
    reader = fn.readers.video_resize if "resize" in case else fn.readers.video
    with Pipeline(case["batch_size"], 1, 0 if device == "gpu" else None, seed=1) as pipeline:
        outputs = reader(device=device, name="Reader", **given)
        pipeline.set_outputs(*(outputs if isinstance(outputs, list | tuple) else [outputs]))
    return pipeline


def observe(fn, case, device):
    """The facts of two epochs and a batch, and every sequence's levels. Or the error's text."""
    try:
        pipeline = pipeline_of(fn, case, device)
        meta = pipeline.reader_meta("Reader")
        shard = -(-meta["epoch_size"] // meta["number_of_shards"])
        samples = []
        for _ in range(min(MOST_BATCHES, 2 * -(-shard // case["batch_size"]) + 1)):
            outputs = pipeline.run()
            on_host = [output.as_cpu() for output in outputs]
            samples += zip(*([np.array(each) for each in batch] for batch in on_host), strict=True)
    except Exception as error:
        return {"error": str(error)}, []
    facts = {
        "meta": meta,
        "epoch_size": pipeline.epoch_size("Reader"),
        "outputs": [[str(output.dtype), output.layout()] for output in outputs],
        "shapes": [list(sample[0].shape) for sample in samples],
        "values": [[part.tolist() for part in sample[1:]] for sample in samples],
    }
    assert all(("GPU" in type(output).__name__) == (device == "gpu") for output in outputs)
    scaled = case["arguments"].get("normalized") and "dtype" in case["arguments"]
    return facts, [sample[0] * np.float32(255 if scaled else 1) for sample in samples]


def assert_same_facts(case, found, dalis):
    assert ("error" in found) == ("error" in dalis), (case, found.get("error"), dalis.get("error"))
    if "error" in found:
        return
    for key in ("meta", "epoch_size", "outputs", "shapes"):
        assert found[key] == dalis[key], (case, key)
    values = found["values"]
    for number, (ours, theirs) in enumerate(zip(values, dalis["values"], strict=True)):
        # DALI can garble the label and timestamps of a sequence that pad_last_batch repeats.
        repeated = values[max(0, number - 1) : number + 2].count(ours) > 1
        if not (repeated and case["arguments"].get("pad_last_batch")):
            assert ours == theirs, (case, f"sequence {number}")
