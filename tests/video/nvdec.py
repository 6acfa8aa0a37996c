"""A stand-in for the CUDA driver and NVDEC where there is no GPU, and a watch on either.

FFmpeg decodes behind NVDEC's interface, and g++ compiles the real kernel for the CPU, so the core
runs the code that it runs on a card.
"""

import ctypes
import itertools
import struct
import subprocess
from ctypes import CFUNCTYPE, c_int, c_size_t, c_uint, c_void_p

import av
import numpy as np

from dali_lifecycle.video.decoding.capabilities import CODECS
from dali_lifecycle.video.decoding.native import SOURCES
from dali_lifecycle.video.scanning.container import padded_packet

LAUNCHER = """
#include <string.h>
#define __CUDACC_RTC__
#define __device__
#define __global__
struct Place { unsigned x, y; };
static thread_local Place blockIdx, blockDim, threadIdx;
#include "pixels.h"
extern "C" int launch(void*, unsigned columns, unsigned rows, unsigned, unsigned width,
                      unsigned height, unsigned, unsigned, void*, void** arguments, void**) {
  for (unsigned y = 0; y < rows * height; y++) {
    for (unsigned x = 0; x < columns * width; x++) {
      blockIdx = {x / width, y / height}, threadIdx = {x % width, y % height};
      blockDim = {width, height};
      core::finish_picture(*(core::Picture*)arguments[0], *(core::Transform**)arguments[1],
                           *(unsigned char**)arguments[2]);
    }
  }
  return 0;
}
extern "C" int succeed() { return 0; }
"""
INVALID = 1
Callback = CFUNCTYPE(c_int, c_void_p, ctypes.c_char_p)


def compile_kernel(folder):
    command = ["g++", "-O2", "-fwrapv", "-shared", "-fPIC", f"-I{SOURCES}", "-xc++", "-", "-o"]
    subprocess.run([*command, folder / "kernel.so"], input=LAUNCHER.encode(), check=True)
    return ctypes.CDLL(str(folder / "kernel.so"))


def read(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def write(address, value, kind=c_void_p):
    kind.from_address(address).value = value


class Parser:
    """Like the real one, it has a picture decoded when its packet comes, and shows it later."""

    def __init__(self, settings):
        codec, self._user, *callbacks = read("i36x4P", settings)
        self._codec = {number: name for name, number in CODECS.items()}[codec]
        self._on_sequence, self._on_picture, self._on_display = map(Callback, callbacks)
        self._context = self._sequence = self._surfaces = self._count = None
        self._numbers, self._unshown = itertools.count(), {}

    def parse(self, data):
        context = self._context = self._context or av.CodecContext.create(self._codec, "r")
        if not context.is_open:
            context.thread_count = 1  # The thread sanitizer cannot follow FFmpeg's threads.
        if not data:
            self._context, shown = None, all(map(self._show, context.decode(None)))
            self._unshown.clear()
            return shown
        packet = padded_packet(data)
        packet.pts = next(self._numbers)
        frames = context.decode(packet)
        return self._decode(packet.pts, context) and all(map(self._show, frames))

    def _decode(self, number, context):
        extra, size = context.format.components[0].bits - 8, (context.width, context.height)
        coded = [side + -side % (1 if self._codec == "vp9" else 16) for side in size]
        sequence = struct.pack("12x4B7i", 1, extra, extra, 5, *coded, 0, 0, *size, 1)
        if sequence != self._sequence:
            self._sequence, self._count = sequence, self._on_sequence(self._user, sequence)
            self._surfaces = itertools.cycle(range(self._count))
        if not self._count:
            return False
        if len(self._unshown) == self._count:  # The oldest packet had no picture to show.
            del self._unshown[min(self._unshown)]
        taken = [surface for surface, _ in self._unshown.values()]
        surface = next(surface for surface in self._surfaces if surface not in taken)
        self._unshown[number] = surface, (picture := [])
        return self._on_picture(self._user, struct.pack("8x2iP", surface, 0, id(picture)))

    def _show(self, frame):
        surface, picture = self._unshown.pop(frame.pts)
        picture.append(frame)
        return self._on_display(self._user, struct.pack("i", surface))


class Decoder:
    """Like the real one, it reuses its surfaces, and refuses sizes that it was not made for."""

    def __init__(self, settings):
        *self.size, _, _, _, _, extra, _, width, height = read("3L2i5L", settings)
        self.largest, self._kind = (width, height), np.uint16 if extra else np.uint8
        self.surfaces, self.mapped = {}, None

    def map(self, surface):
        (frame,) = self.surfaces[surface]
        width, height = (side + side % 2 for side in self.size)
        samples = np.full((height * 3 // 2, width + 6), 77, self._kind)
        luma, blue, red = (
            np.frombuffer(plane, self._kind).reshape(plane.height, -1)[:, : plane.width]
            for plane in frame.planes
        )
        samples[: len(luma), : luma.shape[1]] = luma
        for first, chroma in enumerate((blue, red)):
            samples[height : height + len(chroma), first : 2 * chroma.shape[1] : 2] = chroma
        self.mapped = samples << 6 if self._kind is np.uint16 else samples
        return self.mapped


class Driver:
    """Its methods are the driver's functions. Those that are left out do nothing."""

    def __init__(self, kernel):
        self._kernel, self._callbacks, self.objects = kernel, {}, {}

    def address_of(self, name):
        function = self._kernel.launch if name == "cuLaunchKernel" else self._kernel.succeed
        if method := getattr(self, name, None):
            kinds = [c_size_t] * (method.__code__.co_argcount - 1)
            function = self._callbacks.setdefault(name, CFUNCTYPE(c_int, *kinds)(method))
        return ctypes.cast(function, c_void_p).value

    def _make(self, result, thing, handle=None):
        self.objects[handle or id(thing)] = thing
        write(result, handle or id(thing))
        return 0

    def _free(self, handle):
        return INVALID if self.objects.pop(handle, None) is None else 0

    def _allocate(self, result, size):
        memory = np.empty(size, np.uint8)
        return self._make(result, memory, memory.ctypes.data)

    def _make_token(self, result):
        return self._make(result, object())

    cuMemAlloc_v2 = cuMemAllocHost_v2 = _allocate
    cuStreamCreateWithPriority = cuEventCreate = _make_token
    cuMemFree_v2 = cuMemFreeHost = cuStreamDestroy_v2 = cuEventDestroy_v2 = _free
    cuvidDestroyVideoParser = cuvidDestroyDecoder = _free

    def cuMemcpyHtoDAsync_v2(self, target, source, size):
        ctypes.memmove(target, source, size)
        return 0

    def cuvidCreateVideoParser(self, result, settings):
        return self._make(result, Parser(settings))

    def cuvidParseVideoData(self, parser, packet):
        _, size, data = read("LLP", packet)
        try:
            return 0 if self.objects[parser].parse(ctypes.string_at(data, size)) else INVALID
        except av.FFmpegError:
            return INVALID

    def cuvidCreateDecoder(self, result, settings):
        return self._make(result, Decoder(settings))

    def cuvidReconfigureDecoder(self, handle, settings):
        decoder = self.objects[handle]
        decoder.size = read("2I", settings)
        return INVALID if np.greater(decoder.size, decoder.largest).any() else 0

    def cuvidDecodePicture(self, handle, picture):
        surface, _, frames = read("8x2iP", picture)
        self.objects[handle].surfaces[surface] = ctypes.cast(frames, ctypes.py_object).value
        return 0

    def cuvidMapVideoFrame64(self, handle, surface, address, pitch):
        samples = self.objects[handle].map(c_int(surface).value)
        write(address, samples.ctypes.data)
        write(pitch, samples.strides[0], c_uint)
        return 0


class Watched:
    """The real driver or the stand-in, with a count of its decoders and a hook on some calls."""

    def __init__(self, address_of):
        self._address_of, self._callbacks = address_of, []
        self._statuses = {"cuvidCreateDecoder": [], "cuvidDestroyDecoder": []}
        self.hooks = {}
        """By a function's name. A hook is given the call, and returns its status."""
        self.packets = []
        """The size of each that was parsed."""

    @property
    def made(self):
        return self._statuses["cuvidCreateDecoder"].count(0)

    @property
    def alive(self):
        return self.made - len(self._statuses["cuvidDestroyDecoder"])

    def address_of(self, name):
        address = self._address_of(name)
        if name not in (*self._statuses, "cuvidParseVideoData"):
            return address
        kind = CFUNCTYPE(c_int, c_size_t, c_size_t)

        def watched(first, second):
            if name == "cuvidParseVideoData":
                self.packets.append(read("LL", second)[1])
            status = self.hooks.get(name, lambda call: call())(lambda: kind(address)(first, second))
            self._statuses.get(name, []).append(status)
            return status

        self._callbacks.append(kind(watched))
        return ctypes.cast(self._callbacks[-1], c_void_p).value
