"""A script with its own pipelines, run with DALI's iterator and with ours. Needs a GPU.

python benchmarks/plugin.py [video] [images]

Each case runs the script for two epochs with either import, and its training half alone. Rates
leave out each epoch's first three batches. Memory is counted from after a first short use, which
loads code that stays. The images need nvImageCodec and nvJPEG, which DALI's wheel requires.
"""

import statistics
import time
from functools import partial

import av
import numpy as np
import torch
from harness import DATA, Peak, collection, gpu_mib, main, video
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin import pytorch as dali

from dali_lifecycle import release_memory
from dali_lifecycle.plugin import pytorch as ours

UNTIMED_BATCHES = 3


@pipeline_def(batch_size=8, num_threads=4, device_id=0, seed=16)
def clips(file_list, shuffle):
    """8 clips of 25 float frames at 720p."""
    frames, label = fn.readers.video(
        device="gpu",
        file_list=file_list,
        file_list_frame_num=True,
        file_list_include_preceding_frame=False,
        sequence_length=25,
        dtype=types.FLOAT,
        random_shuffle=shuffle,
        initial_fill=16,
        pad_last_batch=True,
        name="Reader",
    )
    return fn.resize(frames, size=(224, 224)), label


@pipeline_def(batch_size=256, num_threads=8, device_id=0, seed=16)
def images(files, shuffle):
    data, label = fn.readers.file(
        files=files, random_shuffle=shuffle, pad_last_batch=True, name="Reader"
    )
    pictures = fn.resize(fn.decoders.image_random_crop(data, device="mixed"), size=(224, 224))
    return fn.crop_mirror_normalize(pictures, mirror=fn.random.coin_flip(), std=255.0), label


def clip_list(count):
    """Clips that start at the video's five key frames in turn."""
    path = DATA / f"plugin-{count}.txt"
    rows = enumerate(collection("720p", count))
    path.write_text("".join(f"{file} {n} {n % 5 * 60} {n % 5 * 60 + 25}\n" for n, file in rows))
    return str(path)


def jpegs(count):
    """64 different pictures of 640x360, repeated."""
    paths = [DATA / f"picture-{number}.jpg" for number in range(64)]
    with av.open(str(video("360p"))) as file:
        for path, frame in zip(paths, file.decode(video=0), strict=False):
            encoder = av.CodecContext.create("mjpeg", "w")
            encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, "yuvj420p"
            encoder.time_base, encoder.qmax = frame.time_base, 4
            (packet,) = [*encoder.encode(frame.reformat(format="yuvj420p")), *encoder.encode()]
            path.write_bytes(bytes(packet))
    return [str(paths[number % len(paths)]) for number in range(count)]


def checksum(batch):
    """Sums of each sample's bits, of all values and of a scattered few, without a large copy."""
    bits = batch["data"].flatten(1).view(torch.int32)
    sums = [part.sum(1, dtype=torch.int32) for part in (bits, bits[:, ::997].contiguous())]
    return torch.stack(sums), batch["label"].clone()


def one_epoch(iterator):
    """The checksums, and the samples a second."""
    sums, samples = [], 0
    for number, (batch,) in enumerate(iterator, 1):
        sums.append(checksum(batch))
        if number == UNTIMED_BATCHES:
            torch.cuda.synchronize()
            started = time.perf_counter()
        samples += len(batch["label"]) * (number > UNTIMED_BATCHES)
    torch.cuda.synchronize()
    rate = samples / (time.perf_counter() - started) if samples else None
    iterator.reset()
    return np.concatenate([part.cpu().flatten().numpy() for pair in sums for part in pair]), rate


def script(module, factories, epochs):
    """The first factory trains. Gives the checksums, the training rates and the MiB."""
    release_memory()
    before = gpu_mib()
    options = {"reader_name": "Reader", "last_batch_policy": module.LastBatchPolicy.PARTIAL}
    with Peak() as peak:
        pipelines = [factory() for factory in factories]
        iterators = [module.DALIGenericIterator(p, ["data", "label"], **options) for p in pipelines]
        made = gpu_mib() - before
        passes = [one_epoch(iterator) for _ in range(epochs) for iterator in iterators]
    if module is ours:
        for iterator in iterators:
            iterator.teardown()
    memory = {"made": round(made), "peak": peak.mib, "left": round(gpu_mib() - before)}
    sums, rates = zip(*passes, strict=True)
    return np.concatenate(sums), list(rates[:: len(factories)]), memory


def compare(pipeline, data, train_size, val_size):
    train, val = partial(pipeline, data(train_size), True), partial(pipeline, data(val_size), False)
    first_use = script(ours, [val], 1)[2]
    _, rate_alone, alone = script(ours, [train], 2)
    sums, rates, both = script(ours, [train, val], 2)
    _, dali_rate_alone, dali_alone = script(dali, [train], 2)
    dali_sums, dali_rates, dali_both = script(dali, [train, val], 2)
    rates, dali_rates = rate_alone + rates, dali_rate_alone + dali_rates
    return {
        "same batches": bool(np.array_equal(sums, dali_sums)),
        "MiB after making the iterators": both["made"],
        "peak MiB": {
            "ours": both["peak"],
            "ours, training alone": alone["peak"],
            "DALI": dali_both["peak"],
            "DALI, training alone": dali_alone["peak"],
        },
        "MiB left": both["left"],
        "MiB left by the first use": first_use["left"],
        "samples/s": {"ours": list(map(round, rates)), "DALI": list(map(round, dali_rates))},
        "ratio of medians": round(statistics.median(rates) / statistics.median(dali_rates), 3),
    }


CASES = {
    "video": partial(compare, clips, clip_list, 92, 12),
    "images": partial(compare, images, jpegs, 30_000, 2_000),
}

if __name__ == "__main__":
    main(CASES)
