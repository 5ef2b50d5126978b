// y = activation(conv(x, w) + bias + residual), and its gradients. The residual's is left to XLA.
#pragma once

#include "device/activation.h"
#include "runtime/call.h"

namespace jaxconv::conv {

inline constexpr int kMaxRank = 3;

struct Axis {
  int64_t input = 1, output = 1, kernel = 1, stride = 1, dilation = 1, pad_low = 0, pad_high = 0;

  // Where an output reads its input for a tap. The result may lie in the padding.
  JAXCONV_INLINE int64_t source(int64_t position, int64_t tap) const {
    return position * stride + tap * dilation - pad_low;
  }
};

// "oki" is [out channels][taps][in channels per group]; "kio" is [taps][in][out].
enum class KernelLayout { kOki, kKio };

// An ordinary strided convolution. Lower ranks have trivial leading axes.
struct Geometry {
  int rank;
  Axis axes[kMaxRank];
  int64_t in_channels, out_channels, groups;
  KernelLayout layout;
  // Data is [batch][channels][positions]. Only for a bare depthwise conv whose last stride is 1.
  bool planar;

  JAXCONV_INLINE int64_t input_positions() const {
    return axes[0].input * axes[1].input * axes[2].input;
  }
  JAXCONV_INLINE int64_t output_positions() const {
    return axes[0].output * axes[1].output * axes[2].output;
  }
  JAXCONV_INLINE int64_t taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
  JAXCONV_INLINE int64_t group_inputs() const { return in_channels / groups; }
  JAXCONV_INLINE int64_t group_outputs() const { return out_channels / groups; }

  // One channel in and out per group, and a kernel that has them side by side.
  bool is_depthwise() const {
    return in_channels == groups && out_channels == groups && layout == KernelLayout::kKio;
  }

  // Elements of one sample or instance.
  JAXCONV_INLINE int64_t input_size() const { return input_positions() * in_channels; }
  JAXCONV_INLINE int64_t output_size() const { return output_positions() * out_channels; }
  JAXCONV_INLINE int64_t kernel_size() const { return out_channels * taps() * group_inputs(); }

  // All that tells one geometry from another, for caches.
  Shape key() const {
    Shape key{in_channels, out_channels, groups, int(layout), planar};
    for (const Axis& a : axes)
      key.insert(key.end(), {a.input, a.kernel, a.stride, a.dilation, a.pad_low, a.pad_high});
    return key;
  }

  // One field of the real axes.
  Shape per_axis(int64_t Axis::* field) const {
    Shape values;
    for (int i = kMaxRank - rank; i < kMaxRank; ++i) values.push_back(axes[i].*field);
    return values;
  }
};

struct Numerics {
  bool tf32;           // float32 products may round to TF32
  bool deterministic;  // the same bits from run to run
  bool autotune;       // timing may choose among plans
};

struct Problem {
  bool backward;
  // If so, y is the input gradient of `geometry`: x lies on its output side and y on its input
  // side.
  bool transposed;
  Geometry geometry;
  DType dtype;
  int64_t batch;
  Activation activation;
  Numerics numerics;

  // What the call has. Unless it runs, the addresses below are all null and cannot tell.
  bool wants_dx, has_saved, has_residual;

  const void *x, *residual, *dy;
  Parameter w, bias;
  // The activation's input: an optional result, and backward's operand. For ReLU, y does as well.
  void* saved;
  void *y, *dx;
  Parameter dw, dbias;

  JAXCONV_INLINE int64_t y_positions() const {
    return transposed ? geometry.input_positions() : geometry.output_positions();
  }
  JAXCONV_INLINE int64_t y_channels() const {
    return transposed ? geometry.in_channels : geometry.out_channels;
  }
  bool recomputes_activation() const {
    return backward && activation != Activation::kNone && !has_saved;
  }
};

// Checks all that memory safety depends on.
Problem parse_problem(const Call& call, bool backward);

// A few lines of JAX that make the same call.
std::string reproduction(const Problem& problem);

}  // namespace jaxconv::conv
