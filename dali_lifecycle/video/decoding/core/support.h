// Errors, owned handles, and functions that are found at run time.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "interface.h"

namespace core {

struct Failure : std::runtime_error {
  explicit Failure(const std::string& message, Status status = FAILED)
      : std::runtime_error(message), status(status) {}
  Status status;
};

// The pool is closing, or has given this worker up.
struct Cancelled {};

inline void require(bool condition, const char* otherwise) {
  if (!condition) throw Failure(otherwise);
}

// A worker calls `check` after every call that may take long, before it touches its job again.
struct Heartbeat {
  std::atomic<bool> stopped{false};
  std::atomic<int> silent_ticks{0};

  void check() {
    silent_ticks = 0;
    if (stopped) throw Cancelled{};
  }
};

// A handle of a C library, with the call that frees it.
template <class T = void>
using Owned = std::unique_ptr<T, std::function<void(T*)>>;

template <class Signature>
class Function;

template <class Return, class... Arguments>
class Function<Return(Arguments...)> {
 public:
  Function(Lookup lookup, const char* name) : name(name) {
    void* address = nullptr;
    lookup(name, &address);
    if (!address) throw Failure(std::string("the function ") + name + " is missing");
    address_ = reinterpret_cast<Return (*)(Arguments...)>(address);
  }
  Return operator()(Arguments... arguments) const { return address_(arguments...); }

  const char* name;

 private:
  Return (*address_)(Arguments...);
};

}  // namespace core
