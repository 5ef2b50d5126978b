// A block's place in the matrix, and its columns' sums over the whole GPU, always in the same
// order.
//
// A thread has two jobs. It streams one vector of columns along the rows. And thread c is the
// *keeper* of the slab's channel c: it takes that channel's sums and works out its coefficients.
#pragma once

#include "device/cuda/numeric.cuh"
#include "norm/cuda/batch/shape.h"

namespace jaxconv::norm::batch {

struct Total {
  double first;  // see norm/shift.h
  float second;
};

template <int kVector, int kSpan>
class Block {
 public:
  __device__ explicit Block(const Launch& launch)
      : launch_(launch),
        l_(launch.layout),
        part_(blockIdx.x / l_.slabs),
        width_(l_.vectors * kVector / kSpan),
        first_channel_(blockIdx.x % l_.slabs * width_),
        column_(threadIdx.x % l_.vectors) {
    // The last rows come first, since the layer before left those in L2.
    const int lane = threadIdx.x / l_.vectors;
    const int row = launch.rows - 1 - (part_ * l_.lanes + lane);
    const bool has_rows = lane < l_.lanes && row >= 0 && first_column() < columns();
    steps_ = has_rows ? row / (l_.parts * l_.lanes) + 1 : 0;
    origin_ = int64_t(row) * columns() + first_column();
    stride_ = int64_t(l_.parts * l_.lanes) * columns();
  }

  __device__ int steps() const { return steps_; }
  __device__ int64_t offset(int step) const { return origin_ - step * stride_; }

  __device__ bool is_keeper() const {
    return threadIdx.x < width_ && first_channel_ + threadIdx.x < launch_.channels;
  }
  __device__ int kept_channel() const { return is_keeper() ? first_channel_ + threadIdx.x : 0; }
  // Of those that this thread streams.
  __device__ int own_channel(int i) const {
    return (min(first_column(), columns() - kVector) + i) / kSpan;
  }
  __device__ bool writes_sums() const { return is_keeper() && part_ == 0; }

  // From each keeper to the threads of its column.
  __device__ void share(float4 kept, float4 (&coefficients)[kVector]) const {
    auto entry = [&](unsigned c) -> float4& {  // without bank conflicts
      return table<float4>()[kSpan > 1 ? c : c % kVector * l_.vectors + c / kVector];
    };
    __syncthreads();
    if (threadIdx.x < width_) entry(threadIdx.x) = kept;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kVector; ++i) coefficients[i] = entry((column_ * kVector + i) / kSpan);
  }

  // From all threads of a column, in all parts, to its keepers. Parts meet in a mailbox whose
  // entries start out as a NaN that no sum can be, so the data is its own flag.
  __device__ Total total(const float2 (&sums)[kVector], int round = 0) const {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kVector; ++i) table<float2>()[i * kThreads + threadIdx.x] = sums[i];
    __syncthreads();
    const Total own = sum_down(l_.lanes * kSpan, [&](unsigned term, unsigned c) {
      const unsigned lane = term / kSpan, column = c * kSpan + term % kSpan;
      return table<float2>()[column % kVector * kThreads + lane * l_.vectors + column / kVector];
    });
    if (l_.parts == 1) return own;
    auto entry = [&](int part, int c) {
      return static_cast<float2*>(launch_.mailbox) + (round * l_.parts + part) * launch_.channels +
             first_channel_ + c;
    };
    if (is_keeper()) cuda::store_relaxed(entry(part_, threadIdx.x), {float(own.first), own.second});
    return sum_down(l_.parts, [&](int part, int c) { return cuda::load_relaxed(entry(part, c)); });
  }

 private:
  static constexpr int kEmpty = -1;

  __device__ int columns() const { return launch_.channels * kSpan; }
  __device__ int first_column() const { return first_channel_ * kSpan + column_ * kVector; }

  template <class Entry>
  static __device__ Entry* table() {
    return reinterpret_cast<Entry*>(cuda::dynamic_shared_memory());
  }

  // Waits for `term(row, channel)` in every row, and adds those up. All threads take turns at the
  // rows, and keepers get the sums.
  template <class Term>
  __device__ Total sum_down(int rows, Term&& term) const {
    constexpr int kLoads = 8, kMostTurns = 64;
    const int turns = min(kThreads / width_, kMostTurns), turn = threadIdx.x / width_,
              c = threadIdx.x % width_;
    const bool takes_part = turn < turns && first_channel_ + c < launch_.channels;
    Total sum{0, 0};
    auto add = [&](float2 one) { sum = {sum.first + one.x, sum.second + one.y}; };
#pragma unroll 1
    for (int row = turn; row < rows && takes_part;) {
      float2 terms[kLoads];
      bool is_complete = true;
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        terms[i] = row + i * turns < rows ? term(row + i * turns, c) : float2{0, 0};
#pragma unroll
      for (float2 one : terms)
        is_complete &= __float_as_int(one.x) != kEmpty && __float_as_int(one.y) != kEmpty;
      if (!is_complete) continue;
#pragma unroll
      for (float2 one : terms) add(one);
      row += kLoads * turns;
    }
    __syncthreads();
    table<float2>()[threadIdx.x] = {float(sum.first), sum.second};
    __syncthreads();
    for (int other = 1; other < turns && turn == 0; ++other)
      add(table<float2>()[other * width_ + c]);
    return sum;
  }

  const Launch& launch_;
  const Layout& l_;
  const int part_, width_, first_channel_, column_;
  int steps_;
  int64_t origin_, stride_;
};

}  // namespace jaxconv::norm::batch
