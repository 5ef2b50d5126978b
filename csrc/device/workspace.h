#pragma once

#include <cstdint>

#include "device/arithmetic.h"
#include "device/error.h"

namespace jaxconv {

inline constexpr int64_t kWorkspaceAlignment = 256;

// How much scratch memory to declare. It is affine in the batch size, so that an exported program
// with a symbolic batch can declare it too.
struct WorkspaceSize {
  int64_t fixed = 0, per_sample = 0;

  int64_t bytes(int64_t batch) const { return fixed + per_sample * batch; }

  // Room for both at once, with the slack that aligning the second one costs.
  WorkspaceSize operator+(WorkspaceSize other) const {
    const int64_t slack = other.bytes(1) ? kWorkspaceAlignment : 0;
    return {fixed + other.fixed + slack, per_sample + other.per_sample};
  }

  // Room for either.
  WorkspaceSize operator|(WorkspaceSize other) const {
    return {greater(fixed, other.fixed), greater(per_sample, other.per_sample)};
  }
};

// The scratch memory of one call. Passed by value: what a callee takes is free again on return.
class Workspace {
 public:
  Workspace() = default;
  Workspace(void* data, int64_t bytes) : data_(static_cast<char*>(data)), bytes_(bytes) {}

  void* data() const { return data_; }
  int64_t bytes() const { return bytes_; }

  template <class T = char>
  T* take(int64_t count) {
    const int64_t wanted = count * int64_t(sizeof(T));
    require(wanted <= bytes_, "the workspace has ", bytes_, " bytes left, but ", wanted,
            " are needed");
    T* taken = reinterpret_cast<T*>(data_);
    const int64_t step = lesser(round_up(wanted, kWorkspaceAlignment), bytes_);
    if (data_) data_ += step;
    bytes_ -= step;
    return taken;
  }

 private:
  char* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace jaxconv
