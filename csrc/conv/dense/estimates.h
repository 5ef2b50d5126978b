// How the implicit-GEMM engines rank their candidates without running them.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include "device/arithmetic.h"

namespace jaxconv::conv {

// A candidate with the cost model's estimate.
template <class Launch>
struct Rated {
  Launch launch;
  double cycles;
  std::string name;
};

// What one block asks of its multiprocessor for one tile, in cycles.
struct Load {
  double tensor_cores, shared_memory, instructions, l2, dram;
  double latency;  // if the block were alone

  // Until `blocks` blocks on one multiprocessor have each done one tile. The busiest resource
  // bounds the time, and the others delay it the more the closer they come.
  double cycles(double blocks) const {
    double sum = latency * latency * latency;
    for (double each : {tensor_cores, shared_memory, instructions, l2, dram})
      sum += blocks * blocks * blocks * each * each * each;
    return std::cbrt(sum);
  }
};

// Samples, and three axes of positions.
using Sizes = std::array<int, 4>;

// The tile of up to `room` of `all` for which the count of tiles times `cost(tile)` is least.
template <class Cost>
Sizes best_tile(const Sizes& all, int room, Cost&& cost) {
  Sizes sizes, best{};
  double least = INFINITY;
  auto search = [&](auto& self, int axis, int room, double tiles) -> void {
    if (axis < 0) {
      if (const double total = tiles * cost(sizes); total < least) least = total, best = sizes;
      return;
    }
    const bool is_last = std::all_of(&all[0], &all[axis], [](int size) { return size == 1; });
    for (int most = lesser(room, all[axis]); most > 0; most = is_last ? 0 : sizes[axis] - 1) {
      const int count = ceil_div(all[axis], most);
      sizes[axis] = ceil_div(all[axis], count);
      self(self, axis - 1, room / sizes[axis], tiles * count);
    }
  };
  search(search, 3, room, 1);
  return best;
}

}  // namespace jaxconv::conv
