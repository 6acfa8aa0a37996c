// The way of frames that the CPU has finished into a batch on the GPU.
#pragma once

#include <vector>

#include "cuda.h"
#include "finish.h"

namespace core {

// Belongs to one thread. It takes no GPU memory, because the frames wait in pinned host memory.
class Uploader {
 public:
  Uploader(const Cuda& cuda, SharedStream stream) : cuda_(cuda), stream_(cuda, std::move(stream)) {}

  void add(const Picture& picture, const Transform& transform, uint64_t address) {
    int64_t plane = int64_t(transform.height) * transform.width * transform.itemsize;
    int64_t frame = plane * transform.channels;
    used_ += -used_ & 7;  // Values of any size may follow one another.
    if (used_ + frame > capacity_) flush();
    if (frame > capacity_) {
      capacity_ = 0;
      pinned_.reset();
      int64_t size = std::max(frame, LEAST_BYTES);
      pinned_ = make_owned(cuda_, cuda_.allocate_pinned, cuda_.free_pinned, size);
      capacity_ = size;
    }
    // In the layout CTHW, a frame's three channels lie far apart.
    int64_t step = std::max<int64_t>(plane, transform.channel_step);
    finish_picture(picture, transform, std::min<int64_t>(plane, transform.channel_step), at(used_));
    for (int channel = 0; channel < transform.channels;
         channel++, address += step, used_ += plane) {
      if (copies_.empty() || copies_.back().address + copies_.back().size != address ||
          copies_.back().offset + copies_.back().size != used_) {
        copies_.push_back({address, used_, 0});
      }
      copies_.back().size += plane;
    }
  }

  // When it returns, every frame that was added is in its batch.
  void flush() {
    if (copies_.empty()) return;
    for (const Copy& copy : copies_) {
      checked(cuda_.upload, reinterpret_cast<void*>(copy.address), at(copy.offset), copy.size,
              stream_.get());
    }
    stream_.wait();
    discard();
  }

  void discard() {
    copies_.clear();
    used_ = 0;
  }

 private:
  struct Copy {
    uint64_t address;
    int64_t offset, size;
  };
  static constexpr int64_t LEAST_BYTES = 4 << 20;

  unsigned char* at(int64_t offset) { return static_cast<unsigned char*>(pinned_.get()) + offset; }

  Cuda cuda_;
  Stream stream_;
  Owned<> pinned_;
  int64_t capacity_ = 0, used_ = 0;
  std::vector<Copy> copies_;
};

}  // namespace core
