// The core's C interface, which native.py calls through ctypes. It needs no Python headers, so one
// build serves every Python. A function that can fail returns a message, or null for success.
#include "pool.h"

#define EXPORT extern "C" [[gnu::visibility("default")]]

using namespace core;

namespace {

using PoolHandle = std::shared_ptr<Pool>;

template <class Work>
const char* guarded(Work work) noexcept {
  static thread_local char message[256];
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof message, "%s", error.what());
    return message;
  }
}

}  // namespace

// A checksum of the sources that this was built from, by which Python notices an outdated build.
EXPORT uint32_t source_checksum() { return SOURCE_CHECKSUM; }

EXPORT const char* check_ffmpeg(Lookup lookup) {
  return guarded([&] { Ffmpeg{lookup}.check_layout(); });
}

// Writes one frame in host memory, from planes that PyAV has decoded.
EXPORT const char* finish_frame(const unsigned char* const* planes, const int* pitches,
                                const Format* format, const View* view, unsigned char* frame) {
  return guarded([&] {
    TransformBlock block(*view, *format);
    finish_picture(planar_picture(planes, pitches, *format), block.get(), view->channel_step,
                   frame);
  });
}

EXPORT const char* pool_create(const PoolSettings* settings, PoolHandle** pool) {
  return guarded([&] { *pool = new PoolHandle(std::make_shared<Pool>(*settings)); });
}

// The pool takes over `spare`, which may be null.
EXPORT const char* pool_add_decoder(PoolHandle* pool, const DecoderSpec* specs, int count,
                                    GpuDecoder* spare) {
  std::unique_ptr<GpuDecoder> owned(spare);
  return guarded([&] { (*pool)->add_decoder({specs, specs + count}, std::move(owned)); });
}

EXPORT const char* pool_submit(PoolHandle* pool, const JobRequest* jobs, int count, int urgent) {
  return guarded([&] { (*pool)->submit(jobs, count, urgent); });
}

EXPORT const char* pool_set_helpers(PoolHandle* pool, int count) {
  return guarded([&] { (*pool)->set_helpers(count); });
}

EXPORT const char* pool_replace_stalled(PoolHandle* pool, int ticks) {
  return guarded([&] { (*pool)->replace_stalled(ticks); });
}

EXPORT int pool_wait(PoolHandle* pool, double seconds, clockid_t trainer, Result* results,
                     int capacity) {
  return (*pool)->wait(seconds, trainer, results, capacity);
}

EXPORT void pool_wake(PoolHandle* pool) { (*pool)->wake(); }

EXPORT void pool_totals(PoolHandle* pool, Totals* totals) { *totals = (*pool)->totals(); }

EXPORT void pool_stop(PoolHandle* pool) { (*pool)->stop(); }

EXPORT int pool_close(PoolHandle* pool, double seconds) { return (*pool)->close(seconds); }

EXPORT GpuDecoder* pool_release_decoder(PoolHandle* pool, int number) {
  return (*pool)->release_decoder(number).release();
}

EXPORT void pool_free(PoolHandle* pool) { delete pool; }

EXPORT void decoder_free(GpuDecoder* decoder) { delete decoder; }
