// The records that Python and the core exchange. native.py declares the same ones.
#pragma once

#include <cstdint>

#include "pixels.h"

namespace core {

// Gives the address of a function of FFmpeg or of the driver, or null.
// It is Python, and where that raises it returns no usable value, so the address is written.
using Lookup = void (*)(const char* name, void** address);

// What one axis of the result takes from a plane: the stretch from `start` to `end`. The filter
// reads no sample outside [low, high).
struct Span {
  double start, end;
  int32_t low, high;
};

enum Interpolation : int32_t { BILINEAR, BICUBIC, NEAREST };

// How a decoded picture becomes a frame of one clip. Index 0 is for luma, and 1 for chroma.
struct View {
  Span rows[2], columns[2];
  // Where a value goes, in bytes from the frame's address. These steps also rotate and mirror.
  int64_t origin, row_step, column_step, channel_step;
  // Python keeps these two alive. Either may be null.
  const uint64_t* table;  // For each channel and each of 256 levels, the bits of its value.
  const Tones* tones;
  int32_t height, width;  // Of the result, before any rotation.
  int32_t channels, itemsize;
  Interpolation interpolation;
  Levels levels;
};

// One frame to write.
struct Target {
  int64_t packet;  // Its number in the video.
  int64_t view;
  uint64_t address;
};

// How a planar format stores its samples.
struct Format {
  int32_t height, width, depth;
  int32_t chroma_row_shift, chroma_column_shift;
};

// What a decoder must know of a stream, whatever the size of its pictures.
struct Codec {
  char decoder[32], pixel_format[32];
  int64_t tag, reorder_depth;
  int64_t length_bytes;  // Of the length before each unit of H.264 or HEVC; 0 with start codes.
};

// Packets from a key frame on, and the frames to make of them. These follow it in memory, in turn:
// - as int64_t, each packet's number in the video, each one's offset, and each one's size;
// - as int64_t, the packets whose pictures come out, in that order, for NVDEC and for pauses;
// - the targets, the views and the preamble.
//
// A job that `pauses` has more packets than its frames need. Its decoder stops as soon as it has
// those frames. A sequel, which `follows` that job, goes on from there with later frames. Where
// the decoder gives those frames only at the end of the packets, it keeps the pictures after them.
struct JobHeader {
  int64_t nvdec_codec;  // -1 keeps the job on the CPU.
  int64_t ticket;
  int64_t follows;  // A ticket, or -1.
  int64_t pauses;
  int64_t group;                  // Python is woken when a group's last job ends.
  int64_t data_start, data_size;  // The offsets that `data` covers.
  int32_t packet_count, output_count, target_count, view_count, preamble_size;
  Format format;
  Codec codec;
};

// The core copies all but `data`, which Python keeps until the job is reported.
struct JobRequest {
  const JobHeader* header;
  const uint8_t* data;
};

enum Status : int32_t { DONE, FAILED, OUT_OF_MEMORY, STALLED, NOTHING_TO_FOLLOW };

struct Result {
  int64_t ticket;
  Status status;
  int32_t on_gpu;
  char message[112];
};

// The largest pictures that a hardware decoder is made for.
struct DecoderSpec {
  int32_t codec, depth, height, width;
};

struct PoolSettings {
  Lookup lookup;
  void* context;  // Of CUDA; null where batches lie in host memory.
  void* kernel;   // Null without hardware decoders.
  int32_t threads;
  int32_t knows_ffmpeg;  // If not, the CPU threads fail each job, and so leave it to Python.
};

// Index 0 is for the CPU, and 1 for the GPU.
struct Totals {
  int64_t busy_nanoseconds[2];
};

}  // namespace core
