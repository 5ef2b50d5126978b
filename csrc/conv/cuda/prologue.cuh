// The prologue that a kernel is compiled for, and its derivative. Only for NVRTC.
#pragma once

#include "conv/neighbours.h"
#include "device/cuda/activator.cuh"

namespace jaxconv::conv {

using cuda::kDerivativeProgram, cuda::kPrologueProgram;

// On kSize channels of an x of type T. Their parameters and their sums stay in registers.
template <class T, int kStages, int kSize>
class CompiledPrologue {
  using Values = cuda::Floats<kSize>;
  static constexpr bool kIsAffine = kStages & Neighbours::kAffine;
  static constexpr int kCoefficients = kPrologueProgram.coefficients,
                       kFirstCoefficient = kIsAffine * Prologue::kAffineRows,
                       kRows = kFirstCoefficient + kCoefficients;

 public:
  static constexpr int kSummedRows = kRows - kIsAffine;

  __device__ __forceinline__ explicit CompiledPrologue(const Prologue& prologue)
      : table_(prologue.table), activator_(prologue.slope), derivative_(prologue.slope) {}

  // Of a tensor with so many channels. `channel_of(i)` is the first of kRun in a row.
  template <int kRun, class ChannelOf>
  __device__ __forceinline__ void load(int sample, int channels, ChannelOf&& channel_of) {
    constexpr int kAtOnce = lesser(kRun, cuda::kVectorBytes / 4);
    using Word = cuda::Word<4 * kAtOnce>;
    const float* rows = static_cast<const float*>(table_.data);
    if (table_.instances > 1)
      rows += unsigned(sample) / unsigned(table_.samples_per_instance) * table_.size;
#pragma unroll
    for (int i = 0; i < kSize; i += kAtOnce) {
      const float* from = rows + channel_of(i / kRun * kRun) + i % kRun;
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
  __device__ __forceinline__ Values operator()(Values x) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) x[i] = activator_.value(input(x[i], i), coefficients(i));
    return x;
  }

  // Of the activation's input, for that of its result. As rounded, it joins the sums if it
  // `counts`.
  __device__ __forceinline__ Values gradient(const Values& x, Values dh, bool counts) {
    Coefficients terms[kSize] = {};
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      dh[i] = derivative_.gradient(input(x[i], i), dh[i], coefficients(i), terms[i]);
    const Values dz = cuda::unpack(cuda::pack<T>(dh));
#pragma unroll
    for (int i = 0; i < kSize && counts; ++i) {
      if constexpr (kIsAffine)
        sums_[0][i] = fmaf(dz[i], centred(x[i], i), sums_[0][i]), sums_[1][i] += dz[i];
#pragma unroll
      for (int k = 0; k < kCoefficients; ++k) sums_[2 * kIsAffine + k][i] += terms[i].value[k];
    }
    return dh;
  }

  __device__ __forceinline__ const Values& sums(int row) const { return sums_[row]; }

 private:
  // Folded into the bias, the offset would not cancel a constant channel exactly.
  __device__ __forceinline__ float centred(float x, int i) const {
    return x + rows_[Prologue::kOffset][i];
  }

  __device__ __forceinline__ float input(float x, int i) const {
    if constexpr (kIsAffine)
      return fmaf(centred(x, i), rows_[Prologue::kScale][i], rows_[Prologue::kBias][i]);
    return x;
  }

  __device__ __forceinline__ Coefficients coefficients(int i) const {
    Coefficients found{};
#pragma unroll
    for (int k = 0; k < kCoefficients; ++k) found.value[k] = rows_[kFirstCoefficient + k][i];
    return found;
  }

  const Parameter& table_;
  const cuda::CompiledActivator<T, kPrologueProgram> activator_;
  const cuda::CompiledActivator<T, kDerivativeProgram> derivative_;
  Values rows_[greater(kRows, 1)], sums_[greater(kSummedRows, 1)] = {};
};

}  // namespace jaxconv::conv
