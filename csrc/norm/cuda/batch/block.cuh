// A block's place in the matrix, and its columns' sums over the whole GPU, always in the same
// order.
//
// A thread has two jobs. It streams one vector of channels along the rows. And thread c is the
// *keeper* of the slab's channel c: it takes that channel's sums and works out its coefficients.
#pragma once

#include "device/cuda/numeric.cuh"
#include "norm/cuda/batch/shape.h"

namespace jaxconv::norm::batch {

template <int kVector>
class Block {
 public:
  __device__ explicit Block(const Launch& launch)
      : launch_(launch),
        l_(launch.layout),
        part_(blockIdx.x / l_.slabs),
        width_(l_.vectors * kVector),
        first_channel_(blockIdx.x % l_.slabs * width_),
        column_(threadIdx.x % l_.vectors) {
    // The last rows come first, since the layer before left those in L2.
    const int lane = threadIdx.x / l_.vectors, channel = first_channel_ + column_ * kVector;
    const int row = launch.positions - 1 - (part_ * l_.lanes + lane);
    const bool has_rows = lane < l_.lanes && row >= 0 && channel < launch.channels;
    steps_ = has_rows ? row / (l_.parts * l_.lanes) + 1 : 0;
    origin_ = int64_t(row) * launch.channels + channel;
    stride_ = int64_t(l_.parts * l_.lanes) * launch.channels;
  }

  __device__ int steps() const { return steps_; }
  __device__ int64_t offset(int step) const { return origin_ - step * stride_; }

  __device__ bool is_keeper() const {
    return threadIdx.x < width_ && first_channel_ + threadIdx.x < launch_.channels;
  }
  __device__ int kept_channel() const { return is_keeper() ? first_channel_ + threadIdx.x : 0; }
  // The first that this thread streams.
  __device__ int own_channel() const {
    return min(first_channel_ + column_ * kVector, launch_.channels - kVector);
  }
  __device__ bool writes_sums() const { return is_keeper() && part_ == 0; }

  // From each keeper to the threads of its column.
  __device__ void share(float4 kept, float4 (&coefficients)[kVector]) const {
    __syncthreads();
    if (threadIdx.x < width_)
      table<float4>()[threadIdx.x % kVector * l_.vectors + threadIdx.x / kVector] = kept;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kVector; ++i) coefficients[i] = table<float4>()[i * l_.vectors + column_];
  }

  // From all threads of a column, in all parts, to its keepers. Parts meet in a mailbox whose
  // entries start out as a NaN that no sum can be, so the data is its own flag.
  __device__ float2 total(const float2 (&sums)[kVector], int round = 0) const {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kVector; ++i) table<float2>()[i * kThreads + threadIdx.x] = sums[i];
    __syncthreads();
    const float2 own = sum_down(l_.lanes, [&](int lane, int c) {
      return table<float2>()[c % kVector * kThreads + lane * l_.vectors + c / kVector];
    });
    if (l_.parts == 1) return own;
    auto entry = [&](int part, int c) {
      return static_cast<float2*>(launch_.mailbox) + (round * l_.parts + part) * launch_.channels +
             first_channel_ + c;
    };
    if (is_keeper()) cuda::store_relaxed(entry(part_, threadIdx.x), own);
    return sum_down(l_.parts, [&](int part, int c) { return cuda::load_relaxed(entry(part, c)); });
  }

 private:
  static constexpr int kEmpty = -1;

  template <class Entry>
  static __device__ Entry* table() {
    return reinterpret_cast<Entry*>(cuda::dynamic_shared_memory());
  }

  // Waits for `term(row, channel)` in every row, and adds those up. All threads take turns at the
  // rows, and keepers get the sums.
  template <class Term>
  __device__ float2 sum_down(int rows, Term&& term) const {
    constexpr int kLoads = 8;
    const int turns = kThreads / width_, turn = threadIdx.x / width_, c = threadIdx.x % width_;
    const bool takes_part = turn < turns && first_channel_ + c < launch_.channels;
    float2 sum{0, 0};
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
      for (float2 one : terms) sum = {sum.x + one.x, sum.y + one.y};
      row += kLoads * turns;
    }
    __syncthreads();
    table<float2>()[threadIdx.x] = sum;
    __syncthreads();
    for (int other = 1; other < turns && turn == 0; ++other) {
      const float2 one = table<float2>()[other * width_ + c];
      sum = {sum.x + one.x, sum.y + one.y};
    }
    return sum;
  }

  const Launch& launch_;
  const Layout& l_;
  const int part_, width_, first_channel_, column_;
  int steps_;
  int64_t origin_, stride_;
};

}  // namespace jaxconv::norm::batch
