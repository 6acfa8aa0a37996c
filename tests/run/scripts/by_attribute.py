"""Many ways to drive DALI's readers: DEVICE H264 VP9 BROKEN. DALI's CPU reader takes no H.264."""

import json
import multiprocessing
import sys
from contextlib import suppress
from pathlib import Path

import nvidia.dali as dali
from nvidia.dali.experimental import dynamic
from nvidia.dali.fn.readers import video_resize
from nvidia.dali.pipeline.experimental import pipeline_def as experimental_pipeline_def
from nvidia.dali.plugin.pytorch import DALIClassificationIterator, DALIRaggedIterator

device, h264, vp9, broken = sys.argv[1:]
SETTINGS = {"batch_size": 3, "num_threads": 1, "device_id": 0 if device == "gpu" else None}


def clips(reader, files=(h264,), **arguments):
    @dali.pipeline_def(**SETTINGS)
    def graph():
        video, label = reader(
            device=device, filenames=list(files), labels=[7] * len(files), sequence_length=4,
            name="Reader", **arguments,
        )  # fmt: skip
        return video, label

    return graph()


@dali.pipeline_def(**SETTINGS, enable_conditionals=True)
def flipped():
    video = dali.fn.readers.video(device=device, filenames=[h264], sequence_length=4)
    if dali.fn.random.coin_flip(dtype=dali.types.BOOL):
        video = dali.fn.flip(video)
    return video


@experimental_pipeline_def(batch_size=3, num_threads=1, device_id=None, debug=True)
def debugged():
    return dali.fn.experimental.readers.video(filenames=[vp9], sequence_length=4)


@dali.pipeline_def(batch_size=3, num_threads=1, device_id=None)
def listed(file_list):
    return dali.fn.experimental.readers.video(file_list=file_list, sequence_length=4)[0]


class Pairs(DALIClassificationIterator):
    def __init__(self, pipeline):
        super().__init__(pipeline, reader_name="Reader", auto_reset=True)
        self.name = "pairs"

    def __next__(self):
        (batch,) = super().__next__()
        return list(batch["data"].shape), batch["label"].flatten().tolist()


def shape(pipeline):
    return list(pipeline.run()[0].shape()[0])


def child():
    sys.exit(shape(clips(dali.fn.readers.video))[0])


def main():
    found = {}
    for method in ("fork", "spawn", "forkserver"):
        process = multiprocessing.get_context(method).Process(target=child)
        process.start()
        process.join()
        found[method] = process.exitcode

    pairs = Pairs(clips(dali.fn.readers.video))
    found["subclass"] = [*pairs, *pairs]
    found["isinstance"] = isinstance(pairs, dali.plugin.pytorch.DALIGenericIterator)
    ragged = DALIRaggedIterator(clips(dali.fn.video_reader), ["a", "b"], reader_name="Reader")
    found["ragged"] = len(list(ragged))
    first, second = (Pairs(clips(dali.fn.readers.video, [h264] * 8)) for _ in range(2))
    found["zipped"] = len(list(zip(first, second, strict=True))), len(first.manager.live)
    next(pairs)
    found["live after them"] = len(first.manager.live)
    found["resized"] = shape(clips(video_resize, size=[24, 32]))
    found["experimental"] = shape(clips(dali.fn.experimental.readers.video))
    found["conditionals"] = shape(flipped())
    found["with a broken file"] = clips(dali.fn.readers.video, [h264, broken]).epoch_size("Reader")

    with suppress(RuntimeError):  # DALI's debug mode fails without a GPU, once it reads.
        debugged().run()
    reader = dynamic.experimental.readers.Video(filenames=[vp9], sequence_length=4, device="cpu")
    found["dynamic"] = list(next(iter(reader.next_epoch()))[0].shape)
    Path("list.txt").write_text(f"{vp9} cat\n")
    found["text as a label"] = shape(listed("list.txt"))
    dali.ops.decoders.Video(), dali.ops.decoders.Video()
    try:
        clips(dali.fn.readers.video).serialize(filename="graph.dali")
    except RuntimeError as error:
        found["serialize"] = str(error)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
