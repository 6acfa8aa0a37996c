// The part of libnvcuvid's interface that the core uses. The driver keeps these layouts from one
// release to the next, and a test compares them with NVIDIA's headers.
#pragma once

#include <cstdint>

#include "support.h"

namespace core::cuvid {

constexpr int CHROMA_420 = 1;
constexpr int NV12 = 0, P016 = 1;
constexpr unsigned long PREFER_VIDEO_ENGINES = 4;
constexpr unsigned long END_OF_STREAM = 1, END_OF_PICTURE = 8;
constexpr int FIRST_ERROR_STATUS = 8;

// CUVIDEOFORMAT, as far as it is read.
struct Sequence {
  int codec;
  unsigned frame_rate[2];
  uint8_t progressive, extra_luma_bits, extra_chroma_bits, least_surfaces;
  unsigned coded_width, coded_height;
  int left, top, right, bottom;
  int chroma_format;
};

// CUVIDPICPARAMS, as far as it is read.
struct CodedPicture {
  int width_in_blocks, height_in_blocks, surface, is_field;
};

// CUVIDPARSERDISPINFO, as far as it is read.
struct ShownPicture {
  int surface;
};

// CUVIDSOURCEDATAPACKET
struct Packet {
  unsigned long flags, size;
  const uint8_t* data;
  int64_t timestamp;
};

// CUVIDPARSERPARAMS
struct ParserSettings {
  int codec;
  unsigned surfaces, clock_rate, error_threshold, display_delay, unused[5];
  void* user;
  int (*on_sequence)(void*, Sequence*);
  int (*on_picture)(void*, CodedPicture*);
  int (*on_display)(void*, ShownPicture*);
  void* unused_pointers[8];
};

// CUVIDDECODECREATEINFO
struct DecoderSettings {
  unsigned long width, height, surfaces;
  int codec, chroma_format;
  unsigned long flags, extra_bits, intra_only, max_width, max_height, reserved;
  short display_area[4];
  int output_format, deinterlacing;
  unsigned long target_width, target_height, output_surfaces;
  unsigned long unused[7];
};

// CUVIDRECONFIGUREDECODERINFO
struct NewSize {
  unsigned width, height, target_width, target_height, surfaces;
  unsigned unused[27];
};

// CUVIDPROCPARAMS
struct MapSettings {
  int progressive;
  unsigned unused[13];
  void* stream;
  void* unused_pointers[25];
};

// CUVIDGETDECODESTATUS
struct DecodeStatus {
  int status;
  unsigned unused[31];
  void* unused_pointers[8];
};

struct Library {
  Lookup lookup;
  Function<int(void**, ParserSettings*)> create_parser{lookup, "cuvidCreateVideoParser"};
  Function<int(void*)> destroy_parser{lookup, "cuvidDestroyVideoParser"};
  Function<int(void*, Packet*)> parse{lookup, "cuvidParseVideoData"};
  Function<int(void**, DecoderSettings*)> create_decoder{lookup, "cuvidCreateDecoder"};
  Function<int(void*)> destroy_decoder{lookup, "cuvidDestroyDecoder"};
  Function<int(void*, NewSize*)> reconfigure{lookup, "cuvidReconfigureDecoder"};
  Function<int(void*, CodedPicture*)> decode{lookup, "cuvidDecodePicture"};
  Function<int(void*, int, DecodeStatus*)> status{lookup, "cuvidGetDecodeStatus"};
  Function<int(void*, int, void**, unsigned*, MapSettings*)> map{lookup, "cuvidMapVideoFrame64"};
  Function<int(void*, void*)> unmap{lookup, "cuvidUnmapVideoFrame64"};
};

}  // namespace core::cuvid
