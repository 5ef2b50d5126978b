// What a convolution does for the layers beside it, so that they need no pass over memory of their
// own. Host and device code. jaxconv/_neighbours makes norms of these parts.
//
//   forward  It reads x through a *prologue*, and gives the *moments* of each channel of y.
//            It may also standardise the kernel.
//   dw       It reads x through the prologue again, or what dx has written.
//   dx       It takes its result back through the prologue's activation, and sums that.
#pragma once

#include "conv/kernel_norm.h"
#include "device/stages.h"

namespace jaxconv::conv {

// activation((x + offset) * scale + bias, coefficients), rounded to x's dtype. Padding stays zero.
struct Prologue : InputActivation {
  enum Row { kOffset, kScale, kBias, kAffineRows };

  bool is_affine = false;  // If not, it is only the activation.
  // float32 rows of a value for each channel: the affine ones, if any, and then the coefficients.
  Parameter table;
  // A layer or RMS norm, which goes between the offset and the scale. It spans one position.
  bool normalises = false, centres = false;
  Root<float> root = {};

  JAXCONV_INLINE explicit operator bool() const { return is_affine || activates(); }
  JAXCONV_INLINE int rows() const { return is_affine * kAffineRows + program.coefficients; }
  // Of the table's gradient, which lacks the offset's unless it normalises.
  JAXCONV_INLINE int summed_rows() const { return rows() - (is_affine && !normalises); }
};

// Those of one pass.
struct Neighbours {
  Prologue prologue;
  Parameter moments;  // float32 [channel][mean, variance, what rounding dropped of the mean]
  // For FP8, which then need not measure the prologue's result: a float32 for each sample that none
  // of its finite magnitudes exceeds.
  Tensor largest;
  KernelNorm kernel_norm;

  // The pass that writes dx has x. What it stores is the gradient of the activation's input, plus
  // `dskip`. The sums are of that gradient as rounded: only then does a norm's backward pass cancel
  // their errors. A prologue that normalises goes on, to the gradient of x itself.
  Tensor x, dskip;
  Parameter sums;    // the table's gradient
  Tensor activated;  // It may also write the prologue's result, so that dw need not make that.

  enum Stage {
    kPrologue = 1,
    kAffine = 2,
    kMoments = 4,
    kGradient = 8,
    kSkip = 16,
    kSums = 32,
    kActivated = 64,
    kLargest = 128,
    kNormalises = 256,
    kCentres = 512,
    kKernelNorm = 1024
  };

  JAXCONV_INLINE int stages() const {
    return (x ? kGradient : kPrologue * bool(prologue)) | kAffine * prologue.is_affine |
           kMoments * bool(moments) | kSkip * bool(dskip) | kSums * bool(sums) |
           kActivated * bool(activated) | kLargest * bool(largest) |
           kNormalises * prologue.normalises | kCentres * prologue.centres |
           kKernelNorm * bool(kernel_norm);
  }
  JAXCONV_INLINE explicit operator bool() const { return stages(); }

  // As Parameter::shared_by, for all of its own.
  JAXCONV_INLINE int64_t samples_sharing(int64_t samples) const {
    return prologue.table.shared_by(moments.shared_by(sums.shared_by(samples)));
  }

  // The floats for each channel that a part of the positions leaves, to be added up by another
  // kernel.
  JAXCONV_INLINE int partial_floats() const {
    return moments ? 4 : sums ? prologue.summed_rows() : 0;
  }
};

}  // namespace jaxconv::conv
