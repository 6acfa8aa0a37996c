"""The other loaders, each tuned. They give batches of clips, given a function that draws frames."""

import ctypes
import itertools
import os
import queue
import threading
from random import Random

import torch
from torch.nn.functional import interpolate

THREADS = 14
BATCH_SIZE = 8


def crop_224(frames, random):
    """The short side to 256 and a random crop, as one resize of the region that is kept."""
    height, width = frames.shape[-2:]
    side = round(min(height, width) * 224 / 256)
    top, left = random.randint(0, height - side), random.randint(0, width - side)
    return resized(frames[..., top : top + side, left : left + side], (224, 224))


def resized(frames, size):
    if frames.shape[-2:] == size:
        return frames
    source = frames.half() if frames.is_cuda else frames
    return interpolate(source, size, mode="bilinear", antialias=not frames.is_cuda).byte()


def on_threads(make_reader, videos, draw, finish, batch_size=BATCH_SIZE):
    """Each thread has a stream and a reader. `videos` have a path and a number of frames."""
    clips = queue.Queue(2 * batch_size)

    def work(seed):
        try:
            stream, random = torch.cuda.Stream(), Random(seed)
            torch.cuda.set_stream(stream)
            stream.synchronize()  # Makes the context current on this thread.
            read = make_reader(stream)
            while True:
                video = random.choice(videos)
                clip = finish(read(video.path, draw(video.frames, random)), random).contiguous()
                stream.synchronize()
                clips.put(clip)
        except Exception as error:
            clips.put(error)

    for seed in range(THREADS):
        threading.Thread(target=work, args=(seed,), daemon=True).start()
    by_shape = {}
    while True:
        if isinstance(clip := clips.get(), Exception):
            raise clip
        by_shape.setdefault(clip.shape, []).append(clip)
        if len(by_shape[clip.shape]) == batch_size:
            yield torch.stack(by_shape.pop(clip.shape))


def pynvvideocodec(videos, draw, finish=crop_224):
    """One SimpleDecoder a thread, made for the largest frame and pointed at file after file."""
    import PyNvVideoCodec as nvc

    def make_reader(stream):
        context = ctypes.c_void_p()
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
        decoder = nvc.SimpleDecoder(
            videos[0].path,
            cuda_context=context.value,
            cuda_stream=stream.cuda_stream,
            max_width=-(-max(video.width for video in videos) // 16) * 16,
            max_height=-(-max(video.height for video in videos) // 16) * 16,
            output_color_type=nvc.OutputColorType.RGBP,
        )

        def read(path, frames):
            decoder.reconfigure_decoder(path)
            found = decoder.get_batch_frames_by_index(frames)
            return torch.stack([torch.from_dlpack(frame) for frame in found])

        return read

    return on_threads(make_reader, videos, draw, finish)


def _torchcodec_read(path, frames, device):
    from torchcodec.decoders import VideoDecoder

    mode = "approximate" if path.endswith(".mp4") else "exact"
    decoder = VideoDecoder(path, device=device, seek_mode=mode, num_ffmpeg_threads=1)
    return decoder.get_frames_at(frames).data


def torchcodec_gpu(videos, draw, finish=crop_224, batch_size=BATCH_SIZE):
    from torchcodec.decoders import set_nvdec_cache_capacity

    set_nvdec_cache_capacity(200)
    return on_threads(
        lambda stream: lambda path, frames: _torchcodec_read(path, frames, "cuda"),
        videos, draw, finish, batch_size,
    )  # fmt: skip


def spdl(videos, draw, finish, size, batch_size=BATCH_SIZE):
    """Its NVDEC decoder, which scales in the engine. Its manual advises three demuxers at most."""
    import spdl.io

    demuxers, rates = threading.Semaphore(3), {video.path: video.fps for video in videos}
    allocator = torch.cuda.caching_allocator_alloc, torch.cuda.caching_allocator_delete

    def make_reader(stream):
        config = spdl.io.cuda_config(0, stream=stream.cuda_stream, allocator=allocator)

        def read(path, frames):
            window = frames[0] / rates[path], (frames[-1] + 0.5) / rates[path]
            with demuxers:
                packets = spdl.io.demux_video(path, timestamp=window)
            decoded = spdl.io.decode_packets_nvdec(
                packets, device_config=config, scale_height=size[0], scale_width=size[1]
            )
            return spdl.io.to_torch(decoded)[:: frames[1] - frames[0]]

        return read

    return on_threads(make_reader, videos, draw, finish, batch_size)


def torchcodec_cpu(videos, draw, finish=crop_224, device="cuda"):
    """A DataLoader with a worker for each core decodes and resizes, and uploads the batches."""

    class Clips(torch.utils.data.IterableDataset):
        def __iter__(self):
            random = Random(torch.utils.data.get_worker_info().id)
            for _ in itertools.count():
                video = random.choice(videos)
                yield finish(
                    _torchcodec_read(video.path, draw(video.frames, random), "cpu"), random
                )

    workers, on_gpu = len(os.sched_getaffinity(0)), device == "cuda"
    loader = torch.utils.data.DataLoader(
        Clips(), BATCH_SIZE, num_workers=workers, pin_memory=on_gpu
    )
    return (batch.to(device, non_blocking=True) for batch in loader)
