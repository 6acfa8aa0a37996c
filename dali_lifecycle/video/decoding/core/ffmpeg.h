// Decoding a job with the libavcodec that PyAV brings.
//
// Anything unusual fails the job. Python then decodes it with PyAV, and finds what is damaged.
#pragma once

#include <cerrno>
#include <cstdint>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "job.h"
#include "upload.h"

namespace core {

// The leading fields of FFmpeg's structures. FFmpeg allocates them, so the rest may be left out.
struct AVPacket {
  void* buffer;
  int64_t pts, dts;
  uint8_t* data;
  int size;
};

struct AVFrame {
  uint8_t* data[8];
  int linesize[8];
  uint8_t** extended_data;
  int width, height, nb_samples, format;
  int unused_type_and_aspect[3];
  int64_t pts;
  char unused_times_and_buffers[132];
  int flags;
  int color_range, color_primaries, color_trc, colorspace, chroma_location;
  int64_t best_effort_timestamp;
  void* metadata;
  int decode_error_flags;
};

struct Ffmpeg {
  Lookup lookup;
  Function<unsigned()> codec_version{lookup, "avcodec_version"};
  Function<unsigned()> util_version{lookup, "avutil_version"};
  Function<void*(const char*)> find_decoder{lookup, "avcodec_find_decoder_by_name"};
  Function<void*(void*)> new_context{lookup, "avcodec_alloc_context3"};
  Function<void(void**)> free_context{lookup, "avcodec_free_context"};
  Function<int(void*, const char*, const char*, int)> set_option{lookup, "av_opt_set"};
  Function<int(void*, void*, void*)> open{lookup, "avcodec_open2"};
  Function<int(void*, AVPacket*)> send{lookup, "avcodec_send_packet"};
  Function<int(void*, AVFrame*)> receive{lookup, "avcodec_receive_frame"};
  Function<void(void*)> flush{lookup, "avcodec_flush_buffers"};
  Function<AVPacket*()> new_packet{lookup, "av_packet_alloc"};
  Function<void(AVPacket**)> free_packet{lookup, "av_packet_free"};
  Function<AVFrame*()> new_frame{lookup, "av_frame_alloc"};
  Function<void(AVFrame**)> free_frame{lookup, "av_frame_free"};
  Function<int(const char*)> find_format{lookup, "av_get_pix_fmt"};

  template <class T>
  static Owned<T> owned(T* made, Function<void(T**)> free) {
    if (!made) throw std::bad_alloc();
    return {made, [free](T* handle) { free(&handle); }};
  }

  // Throws unless this is a release whose structures lie as declared above.
  void check_layout() const {
    unsigned codec = codec_version() >> 16, util = util_version() >> 16;
    if (!(codec == 62 && util == 60) && !(codec == 63 && util == 61)) {
      throw Failure("it does not know libavcodec " + std::to_string(codec));
    }
    constexpr int UNSPECIFIED = 2;
    auto frame = owned(new_frame(), free_frame);
    auto packet = owned(new_packet(), free_packet);
    require(frame->extended_data == frame->data && frame->format == -1 && frame->pts == INT64_MIN &&
                frame->colorspace == UNSPECIFIED && frame->best_effort_timestamp == INT64_MIN &&
                packet->pts == INT64_MIN && packet->dts == INT64_MIN,
            "FFmpeg's structures are not as it expects");
  }
};

// Belongs to one thread.
class CpuDecoder {
 public:
  // With `cuda`, the batches lie on the GPU.
  CpuDecoder(const Ffmpeg& av, const std::optional<Cuda>& cuda, const SharedStream& uploads)
      : av_(av),
        packet_(av.owned(av.new_packet(), av.free_packet)),
        frame_(av.owned(av.new_frame(), av.free_frame)) {
    if (cuda) uploader_.emplace(*cuda, uploads);
  }

  // Returns whether it has paused.
  bool decode(const Job& job, Heartbeat& heartbeat) {
    auto transforms = job.transforms();
    // A job that ends early frees the decoder, with whatever it still holds.
    Pause before = std::exchange(pause_, {});
    if (!job.is_sequel()) before = {take_context(job)};
    Owned<> context = std::move(before.context);
    int format = av_.find_format(job.pixel_format.c_str());
    std::set<int64_t> unseen(job.numbers.begin(), job.numbers.end());
    // Damage shows only when a picture comes out, so a pause waits for all that the frames may
    // depend on, also for those that are shown later.
    std::set<int64_t> awaited;
    for (int packet : job.outputs) {
      if (job.pauses && packet <= job.targets.back().packet) awaited.insert(packet);
    }
    std::vector<Owned<AVFrame>> early;
    size_t written = 0;
    auto take = [&](Owned<AVFrame>& picture) {
      const AVFrame& frame = *picture;
      require(!(frame.flags & CORRUPT) && !frame.decode_error_flags, "a picture is damaged");
      require(unseen.erase(frame.pts), "a picture belongs to no packet");
      require(frame.height == job.format.height && frame.width == job.format.width &&
                  frame.format == format,
              "a picture has another size or format");
      awaited.erase(frame.pts);
      if (job.pauses && written == job.targets.size()) {
        early.push_back(std::exchange(picture, av_.owned(av_.new_frame(), av_.free_frame)));
      }
      for (const Target& target : job.targets_of(frame.pts)) {
        heartbeat.check();
        write(frame, job.format, transforms.at(target.view).get(), target.address);
        written++;
      }
    };
    if (uploader_) uploader_->discard();
    for (auto& picture : before.early) take(picture);
    int next = job.first_after(before.fed);
    bool ended = before.ended;
    for (; !ended && !(job.pauses && awaited.empty()); next++) {
      ended = next == job.packets();
      heartbeat.check();
      require(av_.send(context.get(), packet(job, next)) >= 0, "FFmpeg refused a packet");
      while (receive(context.get())) take(frame_);
    }
    require(written == job.targets.size(), "a picture is missing");
    heartbeat.check();
    if (uploader_) uploader_->flush();
    if (!ended || !early.empty()) {
      int fed = next && !ended ? std::max(before.fed, job.numbers[next - 1]) : before.fed;
      pause_ = {std::move(context), std::move(early), fed, ended};
      return true;
    }
    // The MPEG and JPEG decoders remember the quirks of an encoder from one file to the next. Where
    // a VP8 packet ends early, the decoder shows what its buffer held before, without a word.
    if (job.decoder.rfind("mpeg", 0) != 0 && job.decoder != "mjpeg" && job.decoder != "vp8") {
      av_.flush(context.get());
      context_ = std::move(context);
    }
    return false;
  }

 private:
  static constexpr int CORRUPT = 1, END_OF_FILE = -0x20464f45, PADDING = 64;

  struct Pause {
    Owned<> context{};
    std::vector<Owned<AVFrame>> early{};  // They came out after the job's last frame.
    int fed = -1;                         // The number of the last packet.
    bool ended = false;                   // It takes no more packets, so `early` is all it has.
  };

  Owned<> take_context(const Job& job) {
    auto key = std::make_tuple(job.decoder, job.pixel_format, job.reorder_depth, job.preamble);
    if (context_ && key == made_for_) return std::move(context_);
    context_.reset();
    made_for_ = key;
    void* codec = av_.find_decoder(job.decoder.c_str());
    require(codec, "FFmpeg lacks the decoder");
    Owned<> context = av_.owned(av_.new_context(codec), av_.free_context);
    auto set = [&](const char* name, const std::string& value) {
      require(av_.set_option(context.get(), name, value.c_str(), 0) >= 0, "an option is unknown");
    };
    // These are the settings of the PyAV route, so that both see the same pictures and damage.
    set("threads", "1");
    set("flags", "+bitexact+unaligned");
    set("has_b_frames", std::to_string(job.reorder_depth));
    set("codec_tag", std::to_string(job.codec_tag));
    set("max_pixels", std::to_string(MAX_SIDE * MAX_SIDE / 2));
    // These decoders mark the damage that they log, and PyAV's logger would wait for the GIL.
    set("log_level_offset", "64");
    // Perhaps only the container says so, and H.264's pixel format depends on it.
    if (job.pixel_format.rfind("yuvj", 0) == 0) set("color_range", "pc");
    if (job.decoder == "hevc" || job.decoder == "mjpeg") set("err_detect", "explode");
    require(av_.open(context.get(), codec, nullptr) >= 0, "FFmpeg cannot open the decoder");
    return context;
  }

  // Past the last packet it gives null, for which the decoder gives up the pictures that it holds.
  AVPacket* packet(const Job& job, int number) {
    if (number == job.packets()) return nullptr;
    job.read_packet(number, bytes_);
    packet_->size = bytes_.size();
    bytes_.resize(bytes_.size() + PADDING);
    packet_->data = bytes_.data();
    packet_->pts = job.numbers[number];
    return packet_.get();
  }

  bool receive(void* context) {
    int status = av_.receive(context, frame_.get());
    require(status >= 0 || status == -EAGAIN || status == END_OF_FILE, "FFmpeg found damage");
    return status >= 0;
  }

  void write(const AVFrame& decoded, const Format& format, const Transform& transform,
             uint64_t address) {
    Picture picture = planar_picture(decoded.data, decoded.linesize, format);
    if (uploader_) {
      uploader_->add(picture, transform, address);
    } else {
      auto* frame = reinterpret_cast<unsigned char*>(address);
      finish_picture(picture, transform, transform.channel_step, frame);
    }
  }

  Ffmpeg av_;
  Owned<AVPacket> packet_;
  Owned<AVFrame> frame_;
  Owned<> context_;
  Pause pause_;
  std::tuple<std::string, std::string, int, std::vector<uint8_t>> made_for_;
  std::vector<uint8_t> bytes_;
  std::optional<Uploader> uploader_;
};

}  // namespace core
