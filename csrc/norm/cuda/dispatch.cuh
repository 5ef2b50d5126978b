#pragma once

#include "common/cuda/numeric.cuh"
#include "norm/cuda/kernels.h"

namespace jaxconv::norm {

// A thread's access: kVector elements of type T that span kChannels channels.
template <class Element, int kElements, int kChannelsSpanned>
struct Access {
  using T = Element;
  static constexpr int kVector = kElements, kChannels = kChannelsSpanned;
};

template <class Body>
void with_access(const Launch& launch, Body&& body) {
  cuda::with_dtype(launch.problem.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    constexpr int kFull = cuda::kVectorBytes / sizeof(T);
    if (launch.tiling.vector == 1) return body(Access<T, 1, 1>{});
    if (launch.problem.channels_last) return body(Access<T, kFull, kFull>{});
    body(Access<T, kFull, 1>{});
  });
}

}  // namespace jaxconv::norm
