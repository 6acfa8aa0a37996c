// Decoding a job on the GPU's video engines, and finishing its frames straight into the batch.
#pragma once

#include <array>
#include <deque>
#include <exception>
#include <optional>
#include <utility>

#include "cuda.h"
#include "cuvid.h"
#include "job.h"

namespace core {

inline bool covers(const DecoderSpec& spec, const Job& job) {
  return spec.codec == job.nvdec_codec && spec.depth == job.format.depth &&
         spec.height >= job.format.height && spec.width >= job.format.width;
}

// A decoder that lasts from file to file, and from one pool to the next. One thread uses it at a
// time, with the context current.
class GpuDecoder {
 public:
  GpuDecoder(const Cuda& cuda, const cuvid::Library& library, void* kernel)
      : cuda_(cuda), library_(library), kernel_(kernel), stream_(cuda, make_stream(cuda)) {}

  // However it ends, nothing is written to the batch afterwards. Returns whether it has paused.
  // `spec` is null for a job that follows another.
  bool decode(const Job& job, const DecoderSpec* spec, Heartbeat& heartbeat) {
    if (spec && !covers(spec_, job)) {
      reset();
      spec_ = *spec;
    }
    try {
      run_ = Run{&job, &heartbeat, job.transforms()};
      upload_transforms();
      feed();
      stream_.wait();
      return progress_.paused;
    } catch (const Cancelled&) {
      parser_.reset();
      stream_.wait();
      throw;
    } catch (...) {
      stream_.wait();
      reset();
      throw;
    }
  }

 private:
  static constexpr int MOST_SURFACES = 32;
  static constexpr int SPARE_SURFACES = 2;
  static constexpr unsigned BLOCK_WIDTH = 32, BLOCK_HEIGHT = 8;
  static constexpr size_t LEAST_TRANSFORM_BYTES = 64 << 10;

  struct Wanted {
    int surface;
    std::vector<Target> targets;
  };

  // What belongs to the job under way.
  struct Run {
    const Job* job;
    Heartbeat* heartbeat;
    std::vector<TransformBlock> transforms;
    std::vector<void*> uploaded{};
    std::deque<Wanted> waiting{};
    size_t shown = 0, found = 0, written = 0;
    std::exception_ptr error{};
  };

  // What lasts from a job to the one that follows it.
  struct Progress {
    bool paused = false;
    bool ended = false;  // The parser takes no more packets, so `early` is all that is left.
    int fed = -1;        // The number of the last packet.
    int unshown = 0;     // Packets that were fed, less pictures that came.
    bool traced = true;  // Each packet was decoded, and shown from there when its turn came.
    int decoded = -1;    // The number of the last packet that had a picture.
    std::array<int, MOST_SURFACES> packet_of{};
    std::vector<int> early{};  // The surfaces that came after the job's last frame.
  };

  void reset() {
    parser_.reset();
    decoder_.reset();
    surfaces_ = 0;
  }

  void upload_transforms() {
    size_t size = 0;
    for (const auto& block : run_.transforms) size += block.bytes().size();
    if (size > transform_bytes_) {
      transform_bytes_ = 0;
      size = std::max(2 * size, LEAST_TRANSFORM_BYTES);
      transforms_ = make_owned(cuda_, cuda_.allocate, cuda_.free, size);
      transform_bytes_ = size;
    }
    auto* place = static_cast<unsigned char*>(transforms_.get());
    for (const auto& block : run_.transforms) {
      checked(cuda_.upload, place, block.bytes().data(), block.bytes().size(), stream_.get());
      run_.uploaded.push_back(place);
      place += block.bytes().size();
    }
  }

  void feed() {
    const Job& job = *run_.job;
    if (!job.is_sequel()) {
      if (progress_.paused && !progress_.ended) parser_.reset();
      progress_ = {};
    }
    if (!parser_) make_parser();
    for (int surface : std::exchange(progress_.early, {})) show(surface);
    for (int number = job.first_after(progress_.fed); !progress_.ended && !can_pause(); number++) {
      run_.heartbeat->check();
      progress_.ended = number == job.packets();
      cuvid::Packet packet{cuvid::END_OF_STREAM, 0, nullptr, 0};
      if (!progress_.ended) {
        job.read_packet(number, bytes_);
        packet = {cuvid::END_OF_PICTURE, bytes_.size(), bytes_.data(), 0};
        progress_.fed = job.numbers[number];
        progress_.unshown++;
      }
      int status = library_.parse(parser_.get(), &packet);
      if (run_.error) std::rethrow_exception(run_.error);
      require(!status, "the parser refused a packet");
      progress_.traced &= progress_.decoded == progress_.fed;
    }
    progress_.paused = can_pause() && !(progress_.ended && progress_.early.empty());
    require(!progress_.ended || run_.shown == job.outputs.size(),
            "fewer pictures came than were planned");
    while (!run_.waiting.empty()) finish_oldest();
    require(run_.written == job.targets.size(), "a picture is missing");
  }

  // The end of a job proves that its pictures were counted rightly. A pause needs another proof.
  bool can_pause() const {
    return run_.job->pauses && run_.found == run_.job->targets.size() &&
           (progress_.traced || (progress_.unshown == 0 && progress_.early.empty()));
  }

  void make_parser() {
    cuvid::ParserSettings settings{};
    settings.codec = spec_.codec;
    settings.surfaces = 1;
    settings.user = this;
    settings.on_sequence = callback<cuvid::Sequence, &GpuDecoder::on_sequence>;
    settings.on_picture = callback<cuvid::CodedPicture, &GpuDecoder::on_picture>;
    settings.on_display = callback<cuvid::ShownPicture, &GpuDecoder::on_display>;
    parser_ = make_owned(cuda_, library_.create_parser, library_.destroy_parser, &settings);
    sequence_ = {};
  }

  // An exception must not pass through the parser, so it waits until that has returned.
  template <class Event, int (GpuDecoder::*handle)(Event&)>
  static int callback(void* user, Event* event) {
    auto& self = *static_cast<GpuDecoder*>(user);
    if (self.run_.error) return 0;
    try {
      self.run_.heartbeat->check();
      return event ? (self.*handle)(*event) : 1;
    } catch (...) {
      self.run_.error = std::current_exception();
      return 0;
    }
  }

  void check_sequence() const {
    const cuvid::Sequence& found = sequence_;
    const Format& format = run_.job->format;
    require(found.chroma_format == cuvid::CHROMA_420 && found.extra_luma_bits == format.depth - 8 &&
                found.extra_chroma_bits == format.depth - 8,
            "its pictures have another format");
    if (found.left || found.top || found.right != format.width || found.bottom != format.height ||
        found.right > int(found.coded_width) || found.bottom > int(found.coded_height)) {
      using std::to_string;
      throw Failure("it sees the rows " + to_string(found.top) + " to " + to_string(found.bottom) +
                    " and the columns " + to_string(found.left) + " to " + to_string(found.right));
    }
  }

  // Returns the number of surfaces among which the parser may choose.
  int on_sequence(cuvid::Sequence& found) {
    while (!run_.waiting.empty()) finish_oldest();
    sequence_ = found;
    progress_.traced &= progress_.early.empty();
    check_sequence();
    int needed = std::min(MOST_SURFACES, found.least_surfaces + SPARE_SURFACES);
    if (needed > surfaces_ || int(found.coded_width) > spec_.width ||
        int(found.coded_height) > spec_.height) {
      surfaces_ = std::max(surfaces_, needed);
      spec_.width = std::max<int>(spec_.width, found.coded_width);
      spec_.height = std::max<int>(spec_.height, found.coded_height);
      make_decoder();
    } else if (found.coded_width != width_ || found.coded_height != height_) {
      unsigned width = found.coded_width, height = found.coded_height;
      cuvid::NewSize size{width, height, width, height, unsigned(surfaces_), {}};
      checked(library_.reconfigure, decoder_.get(), &size);
    }
    width_ = found.coded_width;
    height_ = found.coded_height;
    return surfaces_;
  }

  // It puts out whole coded pictures. Any other size would have the engine rescale them.
  void make_decoder() {
    cuvid::DecoderSettings settings{};
    settings.codec = spec_.codec;
    settings.chroma_format = cuvid::CHROMA_420;
    settings.extra_bits = spec_.depth - 8;
    settings.output_format = spec_.depth > 8 ? cuvid::P016 : cuvid::NV12;
    settings.flags = cuvid::PREFER_VIDEO_ENGINES;
    settings.width = settings.target_width = sequence_.coded_width;
    settings.height = settings.target_height = sequence_.coded_height;
    settings.max_width = spec_.width;
    settings.max_height = spec_.height;
    settings.surfaces = surfaces_;
    settings.output_surfaces = 1;
    decoder_.reset();
    decoder_ = make_owned(cuda_, library_.create_decoder, library_.destroy_decoder, &settings);
  }

  // A picture is finished as late as can be, so that the engine has work queued meanwhile.
  int on_picture(cuvid::CodedPicture& picture) {
    check_sequence();
    require(!picture.is_field && 0 <= picture.surface && picture.surface < surfaces_,
            "a picture is not as planned");
    auto is_there = [&](const Wanted& wanted) { return wanted.surface == picture.surface; };
    while (std::any_of(run_.waiting.begin(), run_.waiting.end(), is_there)) finish_oldest();
    auto& early = progress_.early;
    progress_.traced &= std::find(early.begin(), early.end(), picture.surface) == early.end();
    progress_.packet_of.at(picture.surface) = progress_.decoded = progress_.fed;
    checked(library_.decode, decoder_.get(), &picture);
    return 1;
  }

  int on_display(cuvid::ShownPicture& picture) {
    progress_.unshown--;
    show(picture.surface);
    return 1;
  }

  // The parser's timestamps are not to be trusted, so pictures are known by counting them.
  void show(int surface) {
    const Job& job = *run_.job;
    require(run_.shown < job.outputs.size(), "more pictures came than were planned");
    int packet = job.outputs[run_.shown++];
    progress_.traced &= size_t(surface) < MOST_SURFACES && progress_.packet_of[surface] == packet;
    if (job.pauses && run_.found == job.targets.size()) progress_.early.push_back(surface);
    auto targets = job.targets_of(packet);
    run_.found += targets.size();
    if (!targets.empty()) run_.waiting.push_back({surface, std::move(targets)});
  }

  void finish_oldest() {
    check_sequence();
    Wanted wanted = std::move(run_.waiting.front());
    run_.waiting.pop_front();
    cuvid::MapSettings settings{};
    settings.progressive = 1;
    settings.stream = stream_.get();
    void* address = nullptr;
    unsigned pitch = 0;
    checked(library_.map, decoder_.get(), wanted.surface, &address, &pitch, &settings);
    Owned<> mapped(address, [this](void* frame) { library_.unmap(decoder_.get(), frame); });
    // Some cards cannot tell, and then the status stays 0.
    cuvid::DecodeStatus decoded{};
    library_.status(decoder_.get(), wanted.surface, &decoded);
    require(decoded.status < cuvid::FIRST_ERROR_STATUS, "a picture is damaged");

    Picture picture = picture_at(static_cast<const unsigned char*>(address), pitch);
    for (Target& target : wanted.targets) {
      run_.heartbeat->check();
      const Transform& transform = run_.transforms.at(target.view).get();
      void* arguments[] = {&picture, &run_.uploaded[target.view], &target.address};
      checked(cuda_.launch, kernel_, (transform.width + BLOCK_WIDTH - 1) / BLOCK_WIDTH,
              (transform.height + BLOCK_HEIGHT - 1) / BLOCK_HEIGHT, 1, BLOCK_WIDTH, BLOCK_HEIGHT, 1,
              0, stream_.get(), arguments, nullptr);
      run_.written++;
    }
  }

  // A surface has a plane of luma, and then one of chroma pairs. Deep samples fill their top bits.
  Picture picture_at(const unsigned char* surface, int pitch) const {
    int wide = spec_.depth > 8;
    int64_t luma_rows = (height_ + 1) & ~1u;
    require(pitch >= int(width_ << wide), "a surface is too narrow");
    const unsigned char* chroma = surface + luma_rows * pitch;
    return {{surface, chroma, chroma + (1 << wide)}, {pitch, pitch, pitch}, 2, wide, wide ? 0 : 8};
  }

  Cuda cuda_;
  cuvid::Library library_;
  void* kernel_;
  Stream stream_;
  Owned<> transforms_, decoder_, parser_;
  size_t transform_bytes_ = 0;
  DecoderSpec spec_{-1, 0, 0, 0};
  cuvid::Sequence sequence_{};
  unsigned width_ = 0, height_ = 0;  // The coded size for which the decoder is set up.
  int surfaces_ = 0;
  std::vector<uint8_t> bytes_;
  Progress progress_;
  Run run_{nullptr, nullptr, {}};
};

}  // namespace core
