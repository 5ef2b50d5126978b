// The prologue that a kernel is compiled for, and its derivative. Only for NVRTC.
#pragma once

#include "conv/neighbours.h"
#include "device/cuda/activator.cuh"

namespace jaxconv::conv {

using cuda::kDerivativeProgram, cuda::kPrologueProgram;

// On kSize channels of an x of type T. Their parameters and their sums stay in registers.
//
// If it normalises, kLanes neighbouring lanes hold all of a position's channels, and the whole warp
// must take each step together.
template <class T, int kStages, int kSize, int kLanes = 1>
class CompiledPrologue {
  using Values = cuda::Floats<kSize>;
  static constexpr bool kIsAffine = kStages & Neighbours::kAffine,
                        kNormalises = kStages & Neighbours::kNormalises,
                        kCentres = kStages & Neighbours::kCentres;
  static constexpr int kCoefficients = kPrologueProgram.coefficients,
                       kFirstCoefficient = kIsAffine * Prologue::kAffineRows,
                       kRows = kFirstCoefficient + kCoefficients,
                       kFirstSummed = kIsAffine && !kNormalises;

 public:
  static constexpr int kSummedRows = kRows - kFirstSummed;

  __device__ __forceinline__ explicit CompiledPrologue(const Prologue& prologue)
      : prologue_(prologue), activator_(prologue.slope), derivative_(prologue.slope) {}

  // Of a tensor with so many channels. `channel_of(i)` is the first of kRun in a row, or -1 if the
  // tensor lacks those.
  template <int kRun, class ChannelOf>
  __device__ __forceinline__ void load(int sample, int channels, ChannelOf&& channel_of) {
    constexpr int kAtOnce = lesser(kRun, cuda::kVectorBytes / 4);
    using Word = cuda::Word<4 * kAtOnce>;
    const Parameter& table = prologue_.table;
    const float* rows = static_cast<const float*>(table.data);
    if (table.instances > 1)
      rows += unsigned(sample) / unsigned(table.samples_per_instance) * table.size;
    share_ = 1.0f / channels;
#pragma unroll
    for (int i = 0; i < kSize; i += kAtOnce) {
      const int first = channel_of(i / kRun * kRun);
      const float* from = rows + max(first, 0) + i % kRun;
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) exists_[i + j] = first >= 0;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const Word word = *reinterpret_cast<const Word*>(from + row * channels);
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j)
          rows_[row][i + j] = reinterpret_cast<const float*>(&word)[j];
      }
    }
  }

  // It is yet to be rounded.
  __device__ __forceinline__ Values operator()(const Values& x) const {
    Values h = normal(x).values;
#pragma unroll
    for (int i = 0; i < kSize; ++i) h[i] = activator_.value(input(h[i], i), coefficients(i));
    return h;
  }

  // What the pass stores, for the gradient of the result. It joins the sums if it `counts`.
  __device__ __forceinline__ Values gradient(const Values& x, Values dh, bool counts) {
    const Normal n = normal(x);
    Coefficients terms[kSize] = {};
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      dh[i] = derivative_.gradient(input(n.values[i], i), dh[i], coefficients(i), terms[i]);
    const Values dz = kNormalises ? dh : cuda::unpack(cuda::pack<T>(dh));
    if constexpr (kNormalises) dh = through_norm(n, dz);
#pragma unroll
    for (int i = 0; i < kSize && counts; ++i) {
      if constexpr (kNormalises) sums_[Prologue::kOffset][i] += dh[i];
      if constexpr (kIsAffine) {
        sums_[Prologue::kScale][i] = fmaf(dz[i], n.values[i], sums_[Prologue::kScale][i]);
        sums_[Prologue::kBias][i] += dz[i];
      }
#pragma unroll
      for (int k = 0; k < kCoefficients; ++k) sums_[kFirstCoefficient + k][i] += terms[i].value[k];
    }
    return dh;
  }

  __device__ __forceinline__ const Values& sums(int row) const { return sums_[kFirstSummed + row]; }

 private:
  // What the scale multiplies.
  struct Normal {
    Values values;
    float inverse_deviation;
  };

  // Folded into the bias, the offset would not cancel a constant channel exactly.
  __device__ __forceinline__ Normal normal(Values x) const {
    if constexpr (kIsAffine) x += rows_[Prologue::kOffset];
    if constexpr (!kNormalises) return {x};
    const float mean = kCentres ? mean_of([&](int i) { return x[i]; }) : 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) x[i] -= mean;
    const float variance = mean_of([&](int i) { return x[i] * x[i]; });
    const float inverse = prologue_.root.capped(rsqrtf(variance + prologue_.root.epsilon));
    return {x * inverse, inverse};
  }

  __device__ __forceinline__ Values through_norm(const Normal& n, Values dz) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) dz[i] *= rows_[Prologue::kScale][i];
    const float level = kCentres ? mean_of([&](int i) { return dz[i]; }) : 0;
    float slope = mean_of([&](int i) { return dz[i] * n.values[i]; });
    if (prologue_.root.is_capped(n.inverse_deviation)) slope = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) dz[i] -= fmaf(n.values[i], slope, level);
    return dz * n.inverse_deviation;
  }

  // Of `term(i)`, over a position's channels.
  template <class Term>
  __device__ __forceinline__ float mean_of(Term&& term) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (exists_[i]) sum += term(i);
    }
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2) sum += __shfl_xor_sync(cuda::kAllLanes, sum, bit);
    return __fmul_rn(sum, share_);
  }

  __device__ __forceinline__ float input(float normal, int i) const {
    if constexpr (kIsAffine)
      return fmaf(normal, rows_[Prologue::kScale][i], rows_[Prologue::kBias][i]);
    return normal;
  }

  __device__ __forceinline__ Coefficients coefficients(int i) const {
    Coefficients found{};
#pragma unroll
    for (int k = 0; k < kCoefficients; ++k) found.value[k] = rows_[kFirstCoefficient + k][i];
    return found;
  }

  const Prologue& prologue_;
  const cuda::CompiledActivator<T, kPrologueProgram> activator_;
  const cuda::CompiledActivator<T, kDerivativeProgram> derivative_;
  Values rows_[greater(kRows, 1)], sums_[greater(kRows, 1)] = {};
  bool exists_[kSize];
  float share_;  // of one channel in a mean
};

}  // namespace jaxconv::conv
