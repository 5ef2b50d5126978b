// The activations that a kernel is compiled for, with their steps unrolled. Only for NVRTC.
#pragma once

#include "device/cuda/epilogue.cuh"

#ifndef JAXCONV_PROLOGUE
#define JAXCONV_PROLOGUE
#define JAXCONV_DERIVATIVE
#endif

namespace jaxconv::cuda {

inline constexpr Program kPrologueProgram{JAXCONV_PROLOGUE}, kDerivativeProgram{JAXCONV_DERIVATIVE};
inline constexpr Program kProgram{JAXCONV_PROGRAM};  // the epilogue's
inline constexpr int kCoefficients = kProgram.coefficients;
inline constexpr bool kHasSteps = kProgram.size > 0;
inline constexpr Activation kActivationName = kProgram.name;

// For results of type T. What a kernel does not use of the coefficients and their sums costs it
// nothing.
template <class T, const Program& kCode = kProgram>
class CompiledActivator {
  static constexpr Activation kName = kCode.name;
  static constexpr int kSize = kCode.size, kTerms = kCode.coefficients;

 public:
  __device__ __forceinline__ explicit CompiledActivator(double slope)
      : named_(activator_of<kName, Math<T>>(slope)) {}
  __device__ __forceinline__ explicit CompiledActivator(const Epilogue& epilogue)
      : CompiledActivator(epilogue.slope) {}

  __device__ __forceinline__ float value(float z, const Coefficients& coefficients) const {
    Coefficients unused{};
    return kSize ? run(z, 0, coefficients, unused) : named_.value(z);
  }

  // The gradient of z. It adds a term to the sums of each coefficient's.
  __device__ __forceinline__ float gradient(float z, float dy, const Coefficients& coefficients,
                                            Coefficients& sums) const {
    return kSize ? run(z, dy, coefficients, sums) : named_.gradient(z, dy);
  }

 private:
  template <int kIndex = 0>
  static __device__ __forceinline__ void run_steps(float* values) {
    if constexpr (kIndex < kSize) {
      constexpr ProgramStep kStep = kCode.steps[kIndex];
      constexpr int kA = kStep.operand(0), kB = kStep.operand(1), kC = kStep.operand(2);
      if constexpr (kStep.operation() == Operation::kConstant) {
        constexpr int kBits = kCode.constants[kA];
        values[kFirstStep + kIndex] = __int_as_float(kBits);
      } else {
        values[kFirstStep + kIndex] =
            operate<kStep.operation()>(values[kA], values[kB], values[kC]);
      }
      run_steps<kIndex + 1>(values);
    }
  }

  template <int kIndex = 0>
  static __device__ __forceinline__ void add_terms(const float* values, Coefficients& sums) {
    if constexpr (kIndex < kTerms) {
      constexpr int kTerm = kCode.results[1 + kIndex];
      sums.value[kIndex] += values[kTerm];
      add_terms<kIndex + 1>(values, sums);
    }
  }

  static __device__ __forceinline__ float run(float z, float dy, const Coefficients& coefficients,
                                              Coefficients& sums) {
    constexpr int kResult = kCode.results[0];
    float values[kFirstStep + kSize] = {z, dy};
#pragma unroll
    for (int i = 0; i < kTerms; ++i) values[kFirstCoefficient + i] = coefficients.value[i];
    run_steps(values);
    add_terms(values, sums);
    return values[kResult];
  }

  const Activator<kName, Math<T>> named_;
};

// Those of one channel.
template <int kCount = kCoefficients, class Stage>
__device__ __forceinline__ Coefficients coefficients_of(const Stage& stage, int sample,
                                                        int64_t channel) {
  Coefficients found{};
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    found.value[i] = load_parameter<1>(stage.coefficients[i], sample, channel)[0];
  return found;
}

}  // namespace jaxconv::cuda
