// The inner loop of both narrow kernels: each step loads operands into registers, and adds their
// products to the sums.
#pragma once

#include "common/cuda/sm90_warpgroup.cuh"
#include "conv/narrow/tiling.h"

namespace jaxconv::conv::narrow {

// kRun is 0 unless warps multiply in groups. `load` may be called once too often.
template <int kRun, bool kAhead, class Sums, class Load, class Add>
__device__ __forceinline__ void for_steps(int steps, Sums& sums, Load&& load, Add&& add) {
  if constexpr (kRun > 0) {
    // Loads cannot overlap a group's own products, since starting those takes about as long as they
    // do. So steps go in runs that are long enough for another group's loads.
    auto run = [&](auto length) {
      constexpr int kLength = decltype(length)::value;
      decltype(load()) operands[kLength];
#pragma unroll
      for (auto& one : operands) one = load();
      cuda::begin_products();
#pragma unroll
      for (const auto& one : operands) add(one);
      cuda::commit_products();
      cuda::wait_for_products(sums);
      steps -= kLength;
    };
#pragma unroll 1
    while (steps >= kRun) run(std::integral_constant<int, kRun>{});
#pragma unroll 1
    while (steps > 0) run(std::integral_constant<int, 1>{});
  } else if constexpr (kAhead) {
    // With few warps, each has to hide its own loads.
    if (steps <= 0) return;
    auto even = load();
#pragma unroll 1
    do {
      const auto odd = load();
      add(even);
      if (--steps == 0) break;
      even = load();
      add(odd);
    } while (--steps);
  } else {
#pragma unroll 1
    for (; steps > 0; --steps) add(load());
  }
}

}  // namespace jaxconv::conv::narrow
