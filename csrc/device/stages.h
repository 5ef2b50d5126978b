// What a call does around its core, which is a convolution or a normalisation:
//
//   y = activation((core(prologue(x)) + offset) * scale + bias + residual, coefficients)
//
// jaxconv/_stages describes the same, under the names of the call's buffers.
#pragma once

#include "device/parameter.h"
#include "device/program.h"

namespace jaxconv {

// A buffer of y's shape that a call may lack. While it is planned, it has no address yet.
struct Tensor {
  void* data = nullptr;
  bool exists = false;

  JAXCONV_INLINE explicit operator bool() const { return exists; }
};

// The activation of a prologue. Each op has its own way to give that its parameters.
struct InputActivation {
  Program program = {}, derivative = {};  // Only a pass that goes back through it has the latter.
  double slope = 0;                       // of a leaky ReLU

  JAXCONV_INLINE bool activates() const {
    return program.size || program.name != Activation::kNone;
  }
};

struct Epilogue {
  Parameter scale, bias;
  Tensor residual;
  Program program = {};  // the activation
  // The activation's input: an extra result going forward, and an operand going backward. There,
  // ReLU has y instead.
  Tensor preactivation;
  double slope = 0;  // of a leaky ReLU
  // Only with a scale. Folded into the bias, it would cancel the core's result less exactly.
  Parameter offset;
  Parameter coefficients[kMaxCoefficients];  // of the program

  enum Stage {
    kScale = 1,
    kBias = 2,
    kResidual = 4,
    kActivation = 8,  // one with a name
    kPreactivation = 16,
    kOffset = 32,
    kExpression = 64,  // one with steps
    kAll = 127
  };

  JAXCONV_INLINE bool activates() const { return stages() & (kActivation | kExpression); }
  JAXCONV_INLINE int stages() const {
    return kScale * bool(scale) | kBias * bool(bias) | kResidual * bool(residual) |
           kActivation * (program.name != Activation::kNone) | kExpression * bool(program.size) |
           kPreactivation * bool(preactivation) | kOffset * bool(offset);
  }
  JAXCONV_INLINE explicit operator bool() const { return stages(); }

  // As Parameter::shared_by, for all of its own.
  JAXCONV_INLINE int64_t samples_sharing(int64_t samples) const {
    for (const Parameter& one : coefficients) samples = one.shared_by(samples);
    return offset.shared_by(scale.shared_by(bias.shared_by(samples)));
  }

  // An engine names the stages that it does, so it declines a new one without being touched.
  JAXCONV_INLINE bool has_only(int known) const { return !(stages() & ~known); }
};

}  // namespace jaxconv
