// The few calls of the CUDA driver that the core makes.
#pragma once

#include <string>

#include "support.h"

namespace core {

// Calls a function of the driver or of NVDEC, and throws unless it succeeds.
template <class Signature, class... Arguments>
void checked(const Function<Signature>& function, Arguments... arguments) {
  constexpr int NO_MEMORY = 2;
  if (int status = function(arguments...)) {
    throw Failure(std::string(function.name) + " gave CUDA error " + std::to_string(status),
                  status == NO_MEMORY ? OUT_OF_MEMORY : FAILED);
  }
}

struct Cuda {
  Lookup lookup;
  void* context;
  Function<int(void*)> push_context{lookup, "cuCtxPushCurrent_v2"};
  Function<int(void**)> pop_context{lookup, "cuCtxPopCurrent_v2"};
  Function<int(int*)> exchange_capture_mode{lookup, "cuThreadExchangeStreamCaptureMode"};
  Function<int(void**, unsigned, int)> create_stream{lookup, "cuStreamCreateWithPriority"};
  Function<int(void*)> destroy_stream{lookup, "cuStreamDestroy_v2"};
  Function<int(void**, unsigned)> create_event{lookup, "cuEventCreate"};
  Function<int(void*)> destroy_event{lookup, "cuEventDestroy_v2"};
  Function<int(void*, void*)> record_event{lookup, "cuEventRecord"};
  Function<int(void*)> wait_for_event{lookup, "cuEventSynchronize"};
  Function<int(void**, size_t)> allocate{lookup, "cuMemAlloc_v2"};
  Function<int(void*)> free{lookup, "cuMemFree_v2"};
  Function<int(void**, size_t)> allocate_pinned{lookup, "cuMemAllocHost_v2"};
  Function<int(void*)> free_pinned{lookup, "cuMemFreeHost"};
  Function<int(void*, const void*, size_t, void*)> upload{lookup, "cuMemcpyHtoDAsync_v2"};
  Function<int(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
               void**, void**)>
      launch{lookup, "cuLaunchKernel"};
};

// Makes the context current on this thread for a while. The thread's calls then also leave alone a
// CUDA graph that the training thread may be capturing.
class ContextScope {
 public:
  explicit ContextScope(const Cuda& cuda) : cuda_(cuda) {
    cuda_.push_context(cuda_.context);
    cuda_.exchange_capture_mode(&capture_mode_);
  }
  ~ContextScope() {
    void* popped;
    cuda_.exchange_capture_mode(&capture_mode_);
    cuda_.pop_context(&popped);
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  static constexpr int RELAXED = 2;
  const Cuda& cuda_;
  int capture_mode_ = RELAXED;
};

// Makes a handle that any thread may free.
template <class Create, class Destroy, class... Arguments>
Owned<> make_owned(const Cuda& cuda, const Create& create, const Destroy& destroy,
                   Arguments... arguments) {
  void* handle = nullptr;
  checked(create, &handle, arguments...);
  return {handle, [cuda, destroy](void* made) {
            ContextScope scope(cuda);
            destroy(made);
          }};
}

using SharedStream = std::shared_ptr<void>;

// A stream whose work goes ahead of the model's. Each leaves the driver about half a MiB for good.
inline SharedStream make_stream(const Cuda& cuda) {
  constexpr unsigned NON_BLOCKING = 1;
  constexpr int URGENT = -5;
  return make_owned(cuda, cuda.create_stream, cuda.destroy_stream, NON_BLOCKING, URGENT);
}

// One thread's use of a stream, for which it waits asleep.
class Stream {
 public:
  Stream(const Cuda& cuda, SharedStream stream)
      : cuda_(cuda),
        stream_(std::move(stream)),
        event_(make_owned(cuda, cuda.create_event, cuda.destroy_event, SLEEPING_WITHOUT_TIMES)) {}

  void* get() const { return stream_.get(); }

  void wait() const {
    checked(cuda_.record_event, event_.get(), get());
    checked(cuda_.wait_for_event, event_.get());
  }

 private:
  static constexpr unsigned SLEEPING_WITHOUT_TIMES = 3;
  Cuda cuda_;
  SharedStream stream_;
  Owned<> event_;
};

}  // namespace core
