// A block's row of partial sums for the neighbours, from those in its threads' registers.
#pragma once

#include "conv/cuda/moments.cuh"

namespace jaxconv::conv {

// A thread has kSize channels, and every kAcross-th has the same ones. Their sums pass through the
// start of shared memory. `channel_of` takes the block's channels to the tensor's, or to -1.
template <int kThreads, int kAcross, int kSize>
class BlockSums {
 public:
  __device__ __forceinline__ BlockSums(void* partial, int64_t row, int channels)
      : partial_(partial), row_(row), channels_(channels) {}

  template <class ChannelOf>
  __device__ __forceinline__ void write_moments(const RunningMoments<kSize>& moments,
                                                ChannelOf&& channel_of) const {
    add_up(
        channel_of, [&](int i) { return moments.of_channel(i); },
        [](PartialMoments own, PartialMoments first) { return MomentSums::of(own, first.centre); },
        [&](int channel, const MomentSums& total, PartialMoments first) {
          static_cast<PartialMoments*>(partial_)[row_ * channels_ + channel] =
              total.as_part(first.centre);
        });
  }

  template <class Prologue, class ChannelOf>
  __device__ __forceinline__ void write_sums(const Prologue& prologue,
                                             ChannelOf&& channel_of) const {
    constexpr int kRows = Prologue::kSummedRows;
    using Sums = cuda::Floats<greater(kRows, 1)>;
    auto of_channel = [&](int i) {
      Sums sums;
#pragma unroll
      for (int row = 0; row < kRows; ++row) sums[row] = prologue.sums(row)[i];
      return sums;
    };
    add_up(
        channel_of, of_channel, [](Sums own, Sums) { return own; },
        [&](int channel, const Sums& total, Sums) {
#pragma unroll
          for (int row = 0; row < kRows; ++row)
            static_cast<float*>(partial_)[(row_ * kRows + row) * channels_ + channel] = total[row];
        });
  }

 private:
  // For each channel, it adds up `widened(term, first)`, where `first` is the first thread's term.
  // Several lanes take turns at a channel's terms.
  template <class ChannelOf, class TermOf, class Widen, class Write>
  static __device__ __forceinline__ void add_up(ChannelOf&& channel_of, TermOf&& term,
                                                Widen&& widened, Write&& write) {
    constexpr int kColumns = kAcross * kSize, kTerms = kThreads / kAcross,
                  kWarps = kThreads / cuda::kWarp;
    constexpr int kWarpColumns = lesser(power_of_two_from(ceil_div(kColumns, kWarps)), cuda::kWarp);
    auto* table = reinterpret_cast<decltype(term(0))*>(cuda::dynamic_shared_memory());
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSize; ++i) table[i * kThreads + threadIdx.x] = term(i);
    __syncthreads();
    const int turn = threadIdx.x % cuda::kWarp / kWarpColumns;
#pragma unroll 1
    for (int first = cuda::warp_index() * kWarpColumns; first < kColumns;
         first += kWarps * kWarpColumns) {
      const unsigned column = first + threadIdx.x % kWarpColumns,
                     own = lesser(column, kColumns - 1u);
      const auto* terms = table + own / kAcross * kThreads + own % kAcross;
      decltype(widened(*terms, *terms)) total{};
#pragma unroll 4
      for (int i = turn; i < kTerms; i += cuda::kWarp / kWarpColumns)
        total += widened(terms[i * kAcross], *terms);
#pragma unroll
      for (int bit = kWarpColumns; bit < cuda::kWarp; bit *= 2)
        total += cuda::of_other_lane(total, bit);
      const int channel = channel_of(own % kAcross * kSize + own / kAcross);
      if (turn == 0 && column < kColumns && channel >= 0) write(channel, total, *terms);
    }
  }

  void* const partial_;
  const int64_t row_;
  const int channels_;
};

}  // namespace jaxconv::conv
