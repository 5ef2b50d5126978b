// y = activation(normalise(prologue(x + input_bias)) * scale + bias + residual), and its gradients.
// Host and device code.
//
// A batch norm is one sample with a group for each channel. Layer and RMS norms have one group and
// one position.
#pragma once

#include "device/divisor.h"
#include "device/stages.h"
#include "norm/statistics.h"

namespace jaxconv::norm {

// The parameters' gradients.
enum Gradient {
  kDscale,
  kDbias,
  kDinputBias,
  kDcoefficient,
  kDinputCoefficient = kDcoefficient + kMaxCoefficients,
  kGradients = kDinputCoefficient + kMaxCoefficients
};

// A bit for each of those that follow from dx.
inline constexpr int kSumsOfDx = 1 << kDinputBias | ((1 << kMaxCoefficients) - 1)
                                                        << kDinputCoefficient;

// activation(x + bias, coefficients), in float32.
struct Prologue : InputActivation {
  Parameter bias, coefficients[kMaxCoefficients];

  // As Parameter::shared_by, for all of its own.
  JAXCONV_INLINE int64_t samples_sharing(int64_t samples) const {
    for (const Parameter& one : coefficients) samples = one.shared_by(samples);
    return bias.shared_by(samples);
  }
};

// For each of them, rows of [channel] floats that are yet to be added up. Null if it is not wanted.
struct GradientSums {
  float* rows[kGradients];
};

// Data is [batch][positions][channels], or [batch][channels][positions], with any number of axes of
// positions. The latter may be *interleaved*, as a batch norm's with channels first is:
// [batch][outer positions][channels][inner positions].
struct Problem {
  bool backward;
  // Of x and dx, and of y, the residual and their gradients. If they differ, one is float32 and the
  // other has 16 bits.
  DType dtype, result_dtype;
  int64_t batch, positions, channels, groups;
  bool channels_last;
  bool takes_no_mean;  // as in RMS norm: it counts as 0, so the variance is the mean square
  Root<double> root;
  Prologue prologue;
  Parameter input_bias;  // Without an activation, it only moves the centre. With one, that has it.
  Epilogue epilogue;
  // The activation's input is this times the affine result, plus the residual. It is 0 where the
  // backward pass of a ReLU has y in the residual's place, since y has the same sign.
  float affine_weight;

  const void *x, *dy;
  StatisticsTable statistics;  // of each sample's groups: optional result, or backward's operand
  void* moments;               // [batch][groups][mean, variance]: optional result
  void* y;                     // A forward call that gives `moments` may lack it.
  Tensor dx, dresidual;
  // The gradient that x gets from its other readers, which is added to dx. It has y's dtype, and
  // never comes with a residual.
  Tensor dskip;
  Parameter dscale, dbias, dinput_bias, dcoefficients[kMaxCoefficients],
      dinput_coefficients[kMaxCoefficients];
  Divisor outer, middle, inner;  // Only an interleaved tensor has more than one outer position.

  JAXCONV_INLINE bool is_interleaved() const { return outer.value > 1; }
  // Where an element lies, from its index if the tensor were not interleaved.
  JAXCONV_INLINE int interleaved(int index) const {
    const int within = inner.take(index), run = outer.take(index), channel = middle.take(index);
    return ((index * outer.value + run) * middle.value + channel) * inner.value + within;
  }

  JAXCONV_INLINE int64_t group_channels() const { return channels / groups; }
  JAXCONV_INLINE int64_t group_size() const { return group_channels() * positions; }

  // The elements that a GPU's thread may move at once: 16 bytes, unless they are of several
  // channels, which each take registers for coefficients and their sums.
  JAXCONV_INLINE int widest_access(bool across_channels) const {
    const bool is_crowded =
        across_channels && (epilogue.program.coefficients || prologue.program.coefficients);
    return is_crowded || size_of(dtype) == 4 || size_of(result_dtype) == 4 ? 4 : 8;
  }

  JAXCONV_INLINE const Parameter& gradient(int i) const {
    return i == kDscale             ? dscale
           : i == kDbias            ? dbias
           : i == kDinputBias       ? dinput_bias
           : i < kDinputCoefficient ? dcoefficients[i - kDcoefficient]
                                    : dinput_coefficients[i - kDinputCoefficient];
  }
  // A bit for each that is wanted.
  JAXCONV_INLINE int wanted_gradients() const {
    int bits = 0;
    for (int i = 0; i < kGradients; ++i) bits |= bool(gradient(i)) << i;
    return bits;
  }
  JAXCONV_INLINE int gradient_count() const {
    int count = 0;
    for (int i = 0; i < kGradients; ++i) count += bool(gradient(i));
    return count;
  }
  // The longest run of samples that shares an instance of every parameter gradient.
  JAXCONV_INLINE int64_t samples_summed_together() const {
    int64_t samples = batch;
    for (int i = 0; i < kGradients; ++i) samples = gradient(i).shared_by(samples);
    return samples;
  }
};

}  // namespace jaxconv::norm
