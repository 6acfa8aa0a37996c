// The core's C interface, which native.py calls through ctypes. It needs no Python headers, so one
// build serves every Python. No exception leaves it: a function returns a message, or null for
// success.
#include <fcntl.h>
#include <sys/stat.h>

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
  } catch (...) {
    return "an unknown exception was thrown";
  }
}

Pool& opened(PoolHandle* pool) {
  require(pool, "the pool is closed");
  return **pool;
}

}  // namespace

// A checksum of the sources that this was built from, by which Python notices an outdated build.
EXPORT uint32_t source_checksum() noexcept { return SOURCE_CHECKSUM; }

// Fails unless Python gives a record of interface.h the size that it has here.
EXPORT const char* check_size(const char* record, int size) {
  return guarded([&] {
    const std::map<std::string, int> sizes{
        {"View", sizeof(View)},     {"Target", sizeof(Target)},
        {"Format", sizeof(Format)}, {"JobHeader", sizeof(JobHeader)},
        {"Result", sizeof(Result)}, {"DecoderSpec", sizeof(DecoderSpec)},
        {"Totals", sizeof(Totals)}, {"PoolSettings", sizeof(PoolSettings)}};
    if (sizes.at(record) != size) {
      throw Failure(std::string("its ") + record + " has " + std::to_string(sizes.at(record)) +
                    " bytes, and Python's has " + std::to_string(size));
    }
  });
}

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

// Reads a piece of each of some files. `places` has each one's path and memory, and `spans` its
// start and size. Only a piece that came whole from a regular file gets that file's version: its
// size, mtime and ctime. Python reads the others again, and finds out what is wrong.
EXPORT const char* read_pieces(char* const (*places)[2], const int64_t (*spans)[2], int count,
                               uint64_t (*versions)[3]) {
  auto nanoseconds = [](timespec time) {
    return uint64_t(time.tv_sec) * 1000000000 + time.tv_nsec;
  };
  for (int n = 0; n < count; n++) {
    // Without O_NONBLOCK, opening a pipe would wait for a writer for ever.
    int file = open(places[n][0], O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (file < 0) continue;
    struct stat status;
    if (pread(file, places[n][1], spans[n][1], spans[n][0]) == spans[n][1] &&
        fstat(file, &status) == 0 && S_ISREG(status.st_mode)) {
      versions[n][0] = status.st_size;
      versions[n][1] = nanoseconds(status.st_mtim);
      versions[n][2] = nanoseconds(status.st_ctim);
    }
    close(file);
  }
  return nullptr;
}

EXPORT const char* pool_create(const PoolSettings* settings, PoolHandle** pool) {
  return guarded([&] { *pool = new PoolHandle(std::make_shared<Pool>(*settings)); });
}

// The pool takes over `spare`, which may be null.
EXPORT const char* pool_add_decoder(PoolHandle* pool, const DecoderSpec* specs, int count,
                                    GpuDecoder* spare) {
  std::unique_ptr<GpuDecoder> owned(spare);
  return guarded([&] { opened(pool).add_decoder({specs, specs + count}, std::move(owned)); });
}

EXPORT const char* pool_submit(PoolHandle* pool, const JobRequest* jobs, int count, int urgent) {
  return guarded([&] { opened(pool).submit(jobs, count, urgent); });
}

EXPORT const char* pool_set_helpers(PoolHandle* pool, int count) {
  return guarded([&] { opened(pool).set_helpers(count); });
}

EXPORT const char* pool_replace_stalled(PoolHandle* pool, int ticks) {
  return guarded([&] { opened(pool).replace_stalled(ticks); });
}

EXPORT const char* pool_wait(PoolHandle* pool, double seconds, clockid_t trainer, Result* results,
                             int capacity, int* count) {
  return guarded([&] { *count = opened(pool).wait(seconds, trainer, results, capacity); });
}

EXPORT const char* pool_wake(PoolHandle* pool) {
  return guarded([&] { opened(pool).wake(); });
}

EXPORT const char* pool_totals(PoolHandle* pool, Totals* totals) {
  return guarded([&] { *totals = opened(pool).totals(); });
}

EXPORT const char* pool_stop(PoolHandle* pool) {
  return guarded([&] { opened(pool).stop(); });
}

EXPORT const char* pool_close(PoolHandle* pool, double seconds, int* stuck) {
  return guarded([&] { *stuck = opened(pool).close(seconds); });
}

EXPORT const char* pool_release_decoder(PoolHandle* pool, int number, GpuDecoder** decoder) {
  return guarded([&] { *decoder = opened(pool).release_decoder(number).release(); });
}

EXPORT const char* pool_free(PoolHandle* pool) {
  return guarded([&] { delete pool; });
}

EXPORT const char* decoder_free(GpuDecoder* decoder) {
  return guarded([&] { delete decoder; });
}

// Whether a thread that was given up still has this job. Its pool may be gone.
EXPORT const char* job_is_abandoned(int64_t ticket, int* answer) {
  return guarded([&] { *answer = abandoned_jobs().has(ticket); });
}
