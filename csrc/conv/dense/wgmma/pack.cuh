// Rounds and packs the weights for wgmma, from any layout. Latency bounds it.
//
// A block owns a few target channels. To standardise or scale them it takes all taps and slices,
// since it first finds each channel's moments or power of two. A thread keeps to one channel, and
// one piece of a row. Few long rows of float32 would leave most of the GPU idle, so those are cut
// into *stretches*, whose extremes a kernel before this one surveys.
#pragma once

#include "conv/dense/wgmma/fp8.cuh"
#include "conv/dense/wgmma/parts.cuh"
#include "conv/dense/wgmma/weight_row.cuh"

namespace jaxconv::conv::wgmma {

// A warp's 16 rows of sums hold its channels in this order, so that a lane has two neighbours.
__device__ __forceinline__ int row_of_channel(int channel) {
  return channel / 16 * 16 + channel % 2 * 8 + channel % 16 / 2;
}

class Packer {
  static constexpr bool kIsWhole = kLayout.packs_whole_rows();
  static constexpr int kRows = kLayout.packed_rows(), kPieces = kRowBytes / kPieceBytes;
  static constexpr int kUnits = kLayout.taps * kSlices,
                       kUnitsAtOnce = kPackThreads / (kRows * kPieces);
  static constexpr int kBlockUnits = kLayout.packed_units(),
                       kStretches = ceil_div(kUnits, kBlockUnits);
  static constexpr bool kAreRowsAdjacent = kLayout.target_pitch == 1;

 public:
  __device__ __forceinline__ explicit Packer(const Launch& launch) : launch_(launch) {
    unsigned thread = threadIdx.x, block = blockIdx.x;
    if (kAreRowsAdjacent)
      row_ = take(thread, kRows), piece_ = take(thread, kPieces);
    else
      piece_ = take(thread, kPieces), row_ = take(thread, kRows);
    row_ += take(block, kBand / kRows) * kRows;
    begin_ = take(block, kStretches) * kBlockUnits;
    end_ = lesser(begin_ + kBlockUnits, kUnits), begin_ += thread, band_ = block;
  }

  __device__ __forceinline__ void run() const {
    WeightRow weights(launch_.kernel, band_, row_);
    if constexpr (kStandardises) standardise(weights);
    auto round = [&](int unit, const Piece& values) {
      const auto piece = cuda::pack<Half>(values);
      store(unit, reinterpret_cast<const uint4&>(piece));
    };
    if constexpr (kIsScaled) {
      pack_scaled(weights);
    } else if constexpr (kIsFp8) {
      pack_fp8(weights);
    } else if constexpr (kIsWhole) {
      for_pieces(weights, round);
    } else {
#pragma unroll
      for (int i = 0; i < kBlockUnits; i += kUnitsAtOnce) {
        if (const int unit = begin_ + i; unit < end_) round(unit, weights.load_piece(unit, piece_));
      }
    }
  }

  __device__ __forceinline__ void survey() const {
    const Extremes found = extremes_of(WeightRow(launch_.kernel, band_, row_));
    if (piece_ == 0 && begin_ % kBlockUnits == 0) surveys()[begin_ / kBlockUnits] = found;
  }

 private:
  __device__ __forceinline__ RowScales& scales() const {
    return launch_.scales[(band_ * kBand + row_) / kScaledRows];
  }
  // Of its row's stretches.
  __device__ __forceinline__ Extremes* surveys() const {
    constexpr int kRowScales = kLayout.row_scales();
    return reinterpret_cast<Extremes*>(launch_.scales + kRowScales) +
           (band_ * kBand + row_) * kStretches;
  }

  __device__ __forceinline__ void standardise(WeightRow& weights) const {
    const int thread = begin_ * kPieces + piece_;
    const KernelNorm::Line line = weights.find_line<kPackThreads / kScaledRows>(
        launch_.neighbours.kernel_norm, row_ % kRows, thread);
    weights.standardise(line);
    if (kIsScaled && thread == 0)
      *kept_line(launch_, band_, row_) = {line.mean, line.rest, line.gain};
  }

  __device__ __forceinline__ void store(int unit, uint4 piece) const {
    const int tap = unit / kSlices;
    const Phase& phase = kPhases[kTaps[tap].phase];
    const int64_t index = int64_t(band_) * kUnits + phase.first_tap * kSlices +
                          unit % kSlices * phase.taps + tap - phase.first_tap;
    cuda::store_global(static_cast<char*>(launch_.workspace) + index * kWeightBytes +
                           swizzled(row_of_channel(row_), piece_),
                       piece);
  }

  template <class Body>
  __device__ __forceinline__ void for_pieces(const WeightRow& weights, Body&& body) const {
    constexpr int kAtOnce = 32 / kPieceChannels;
    for (int first = begin_; first < end_; first += kAtOnce * kUnitsAtOnce) {
      Piece pieces[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        pieces[i] = weights.load_piece(lesser(first + i * kUnitsAtOnce, end_ - 1), piece_);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kUnitsAtOnce < end_) body(first + i * kUnitsAtOnce, pieces[i]);
      }
    }
  }

  // Of its row, in this block's stretch. It also clears the scales.
  __device__ __forceinline__ Extremes extremes_of(const WeightRow& weights) const {
    Extremes* rows = reinterpret_cast<Extremes*>(cuda::dynamic_shared_memory());
    if (threadIdx.x < kRows) rows[threadIdx.x] = {};
    if (threadIdx.x == 0 && begin_ == 0) scales() = {};
    Extremes own;
    for_pieces(weights, [&](int, const auto& values) { own.add(values); });
    __syncthreads();
    Extremes& all = rows[row_ % kRows];
    if (own.most > all.most) atomicMax(&all.most, own.most);
    if (own.least < all.least) atomicMin(&all.least, own.least);
    __syncthreads();
    return all;
  }

  __device__ __forceinline__ Extremes surveyed() const {
    cuda::wait_for_previous_kernel();
    Extremes all;
#pragma unroll 8
    for (int i = 0; i < kStretches; ++i) {
      const uint2 one = __ldcg(reinterpret_cast<const uint2*>(surveys() + i));
      all = {max(all.most, one.x), min(all.least, one.y)};
    }
    return all;
  }

  __device__ __forceinline__ void pack_scaled(const WeightRow& weights) const {
    const Range range = (kStretches > 1 ? surveyed() : extremes_of(weights)).range();
    const int exponent = range.is_empty() ? 0 : range.exponent_for(kHalfSafeTop);
    const bool is_finite = range.top < Range::kBeyond;
    if (piece_ == 0 && begin_ == 0) scales().exponents[row_ % kRows] = exponent;
    uint32_t lossy_slices = 0;
    for_pieces(weights, [&](int unit, const auto& values) {
      Halver halver(exponent);
      store(unit, halver(values));
      if (!is_finite || !halver.was_lossless()) lossy_slices |= 1u << unit % kSlices % 32;
    });
    if (!lossy_slices) return;
    atomicOr(&scales().lossy_slices, lossy_slices);
    atomicMin(&scales().bottom,
              is_finite ? min(range.bottom + exponent, kHalfBottom) : -Range::kBeyond);
  }

  __device__ __forceinline__ void pack_fp8(const WeightRow& weights) const {
    // A float32 kernel is first rounded as the model says, as if XLA had cast it.
    auto cast = [](const Piece& values) { return cuda::unpack(cuda::pack<T>(values)); };
    uint32_t* largest = reinterpret_cast<uint32_t*>(cuda::dynamic_shared_memory());
    if (threadIdx.x < kRows) largest[threadIdx.x] = 0;
    float own = 0;
    for_pieces(weights, [&](int, const auto& values) { own = largest_finite(own, cast(values)); });
    __syncthreads();
    atomicMax(largest + row_ % kRows, __float_as_uint(own));
    __syncthreads();
    const float factor = power_of_two(fp8_exponent(largest[row_ % kRows]));
    for_pieces(weights,
               [&](int unit, const auto& values) { store(unit, to_fp8(cast(values), factor)); });
    if (threadIdx.x < kRows) scales().exponents[threadIdx.x] = fp8_exponent(largest[threadIdx.x]);
  }

  const Launch& launch_;
  int band_, row_, piece_, begin_, end_;
};

extern "C" __global__ void __launch_bounds__(kPackThreads)
    jaxconv_wgmma_survey(const __grid_constant__ Launch launch) {
  cuda::let_next_kernel_start();
  if constexpr (kLayout.stretches > 1) Packer(launch).survey();
}

extern "C" __global__ void __launch_bounds__(kPackThreads)
    jaxconv_wgmma_pack(const __grid_constant__ Launch launch) {
  cuda::let_next_kernel_start();
  Packer(launch).run();
  if constexpr (kLayout.measures()) clear_largest_of_samples(launch);
  if constexpr (kParts > 1) Parts(launch).clear_arrivals();
}

}  // namespace jaxconv::conv::wgmma
