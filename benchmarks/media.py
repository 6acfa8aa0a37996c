"""Sound in each sample, and folders of JPEG frames, beside their peers. Needs a GPU.

python benchmarks/make_collections.py FOOTAGE kinetics
python benchmarks/media.py [part of a case's name ...]

The peers need torchcodec and torchvision.
"""

import io
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random

import av
import numpy as np
import peers
import torch
from harness import DATA, linked, main
from real_data import CLIPS, FRAMING, draw, random_crop, steady, strided

from dali_lifecycle import Audio, ClipSource, PipelineManager, VideoSet, VideoSource

ORIGINALS = 24
PATHS = 4000
FOLDER_FRAMES = 96
SOUND_SECONDS, SOUND_RATE = 2, 16000
SECONDS = 2


def music():
    """10 s of stereo AAC at 44.1 kHz and 128 kbit/s, as YouTube serves it, in an MP4 file."""
    times = np.arange(441_000) / 44100
    noise = np.random.default_rng(0).normal(0, 0.03, (2, len(times)))
    samples = noise + sum(np.sin(2 * np.pi * pitch * times) for pitch in (220, 277, 330)) / 6
    frame = av.AudioFrame.from_ndarray(samples.astype(np.float32), "fltp", "stereo")
    frame.sample_rate, frame.pts = 44100, 0
    with av.open(data := io.BytesIO(), "w", format="mp4") as file:
        stream = file.add_stream("aac", 44100, {"b": "128k", "aac_coder": "fast"}, layout="stereo")
        file.mux(stream.encode(frame) + stream.encode())
    return data.getvalue()


def add_sound(sound, original, target):
    with (
        av.open(original) as pictures,
        av.open(io.BytesIO(sound)) as track,
        av.open(target, "w", format="mp4") as file,
    ):
        packets = []
        for source in (pictures, track):
            stream = file.add_stream_from_template(source.streams[0])
            for packet in (packet for packet in source.demux() if packet.size):
                packet.stream = stream
                packets.append(packet)
        file.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))


def extract_frames(original, folder):
    folder.mkdir(exist_ok=True)
    with av.open(original) as file:
        encoder, stream = av.CodecContext.create("mjpeg", "w"), file.streams.video[0]
        encoder.width, encoder.height, encoder.pix_fmt = stream.width, stream.height, "yuvj420p"
        encoder.time_base, encoder.thread_count = stream.time_base, 1
        encoder.options = {"qmin": "3", "qmax": "3"}
        for number, frame in enumerate(itertools.islice(file.decode(stream), FOLDER_FRAMES)):
            (folder / f"{number:05}.jpg").write_bytes(b"".join(map(bytes, encoder.encode(frame))))


def derived(name, suffix, make):
    """Links to what `make` has made of some of the kinetics videos."""
    if not (originals := sorted((DATA / "kinetics").glob("*.mp4"))):
        raise SystemExit("Run benchmarks/make_collections.py first.")
    originals = originals[:: max(1, len(originals) // ORIGINALS)]
    targets = [DATA / name / f"{original.stem}{suffix}" for original in originals]
    if not (done := DATA / name / "done").exists():
        done.parent.mkdir(exist_ok=True)
        with ThreadPoolExecutor() as threads:
            list(threads.map(make(), originals, targets))
        done.touch()
    return linked(targets, DATA / f"{name}-links", PATHS)


with_sound = partial(derived, "kinetics-sound", ".mp4", lambda: partial(add_sound, music()))
folders = partial(derived, "kinetics-frames", "", lambda: extract_frames)


def prepare():
    return {"with sound": len(with_sound()), "folders": len(folders())}


def ours(source):
    with PipelineManager() as manager:
        batches = itertools.chain.from_iterable(itertools.repeat(manager.add("data", source)))
        result = steady((batch["video"] for batch in batches), SECONDS)
    report = manager.reports[-1]
    shares = {stage: round(busy / report.seconds, 2) for stage, busy in report.busy_seconds.items()}
    return result | {"busy": shares}


def our_clips(sound):
    def sample(video, rng):
        frames = strided(video, rng)
        audio = Audio(video, video.time_of(frames[0]), SOUND_SECONDS, rate=SOUND_RATE)
        return {"video": random_crop(video, rng, frames)} | ({"sound": audio} if sound else {})

    return ours(ClipSource(VideoSet(with_sound()), sample, batch_size=8, shuffle=True))


def our_frames():
    return ours(VideoSource(folders(), batch_size=8, shuffle=True, **CLIPS["kinetics"], **FRAMING))


def data_loader(videos, read):
    """A worker for each core reads and crops, and the batches are uploaded."""

    class Samples(torch.utils.data.IterableDataset):
        def __iter__(self):
            random = Random(torch.utils.data.get_worker_info().id)
            while True:
                video = random.choice(videos)
                frames, *rest = read(video, draw("kinetics", video.frames, random))
                yield peers.crop_224(frames, random), *rest

    workers = len(os.sched_getaffinity(0))
    loader = torch.utils.data.DataLoader(Samples(), 8, num_workers=workers, pin_memory=True)
    uploaded = ([part.cuda(non_blocking=True) for part in batch] for batch in loader)
    return steady((batch[0] for batch in uploaded), SECONDS, warm_up=2)


def torchcodec_read(device, video, frames):
    from torchcodec.decoders import AudioDecoder

    start, length = video.time_of(frames[0]), SOUND_SECONDS * SOUND_RATE
    decoder = AudioDecoder(video.path, sample_rate=SOUND_RATE, num_channels=1)
    sound = decoder.get_samples_played_in_range(start, start + SOUND_SECONDS).data
    sound = torch.nn.functional.pad(sound, (0, length - sound.shape[1]))
    return peers._torchcodec_read(video.path, frames, device), sound.to(device)


def torchcodec_cpu():
    import torchcodec  # noqa: F401 (Or each worker would import it.)

    return data_loader(VideoSet(with_sound()), partial(torchcodec_read, "cpu"))


def torchcodec_gpu():
    from torchcodec.decoders import set_nvdec_cache_capacity

    def read(path, frames):
        return torchcodec_read("cuda", by_path[path], frames)[0]

    set_nvdec_cache_capacity(200)
    videos = VideoSet(with_sound())
    by_path = {video.path: video for video in videos}
    batches = peers.on_threads(lambda _: read, videos, partial(draw, "kinetics"), peers.crop_224)
    return steady(batches, SECONDS)


def torchvision_frames():
    from torchvision.io import decode_jpeg, read_file

    def read(video, frames):
        files = [read_file(f"{video.path}/{frame:05}.jpg") for frame in frames]
        # The decoder writes each pixel's channels side by side, and they are quickest kept so.
        pictures = [picture.permute(1, 2, 0) for picture in decode_jpeg(files)]
        return (torch.stack(pictures).permute(0, 3, 1, 2),)

    return data_loader(VideoSet(folders()), read)


CASES = {
    "prepare": prepare,
    "no sound, ClipSource": partial(our_clips, False),
    "sound, ClipSource": partial(our_clips, True),
    "sound, torchcodec GPU": torchcodec_gpu,
    "sound, torchcodec CPU": torchcodec_cpu,
    "frames, VideoSource": our_frames,
    "frames, torchvision": torchvision_frames,
}

if __name__ == "__main__":
    main(CASES, timeout=20)
