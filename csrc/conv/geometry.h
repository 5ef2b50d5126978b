// Where a convolution's windows lie. jaxconv/_conv/geometry.py has the same for Python.
#pragma once

#include "runtime/call.h"

namespace jaxconv::conv {

inline constexpr int kMaxRank = 3;

struct Axis {
  int64_t input = 1, output = 1, kernel = 1, stride = 1, dilation = 1, pad_low = 0, pad_high = 0;

  // The distance from a window's first tap to its last.
  JAXCONV_INLINE int64_t reach() const { return (kernel - 1) * dilation; }
  // The outputs that the other fields give. Not positive if no window fits.
  int64_t windows() const {
    return floor_div(pad_low + input + pad_high - reach() - 1, stride) + 1;
  }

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
  // Data is [batch][channels][positions]. Only for a call with no epilogue.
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
  int64_t narrower_side() const { return lesser(group_inputs(), group_outputs()); }
  int64_t wider_side() const { return greater(group_inputs(), group_outputs()); }
  // Whether both sides of a group are whole 16-byte vectors.
  bool is_aligned(DType dtype) const {
    return group_inputs() * size_of(dtype) % 16 == 0 && group_outputs() * size_of(dtype) % 16 == 0;
  }
  int64_t strides() const { return axes[0].stride * axes[1].stride * axes[2].stride; }

  // One channel in and out per group, and a kernel that has them side by side.
  bool is_depthwise() const {
    return in_channels == groups && out_channels == groups && layout == KernelLayout::kKio;
  }

  // Elements of one sample or instance.
  JAXCONV_INLINE int64_t input_size() const { return input_positions() * in_channels; }
  JAXCONV_INLINE int64_t output_size() const { return output_positions() * out_channels; }
  JAXCONV_INLINE int64_t kernel_size() const { return out_channels * taps() * group_inputs(); }

  // The tap and the two channels of an element of the kernel. Channels count through all groups.
  struct Weight {
    int64_t tap, input, output;
  };
  JAXCONV_INLINE Weight weight_at(int64_t index) const {
    const bool oki = layout == KernelLayout::kOki;
    const int64_t inputs = group_inputs();
    const int64_t output = oki ? index / inputs / taps() : index % out_channels;
    const int64_t rest = oki ? index % (taps() * inputs) : index / out_channels;
    return {rest / inputs, output / group_outputs() * inputs + rest % inputs, output};
  }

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

// The rank, the strides and the padding, from a call's attributes.
Geometry parse_steps(const Call& call);
// One more field, from an attribute with an entry of at least `least` for each axis.
void read_axes(const Call& call, const char* name, int64_t Axis::* field, int64_t least,
               Geometry& g);
// Sets each axis's input, and works out its output from the other fields.
void place_windows(Geometry& g, const int64_t* inputs);

// The taps of an axis that reach a position. They and their sources are evenly spaced, and sources
// ascend. Strides never insert zeros.
struct Taps {
  int64_t count, first_tap, tap_step, first_source, source_step;

  JAXCONV_INLINE int64_t tap(int64_t i) const { return first_tap + i * tap_step; }
  JAXCONV_INLINE int64_t source(int64_t i) const { return first_source + i * source_step; }

  // Only those with a source in [-slack, extent).
  JAXCONV_INLINE Taps within(int64_t extent, int64_t slack = 0) const {
    const int64_t begin = greater(-floor_div(first_source + slack, source_step), 0);
    const int64_t end = lesser(floor_div(extent - 1 - first_source, source_step) + 1, count);
    return {greater(end - begin, 0), tap(begin), tap_step, source(begin), source_step};
  }
};

// For an output position if `forward`, whose sources are inputs; else the other way round.
JAXCONV_INLINE Taps taps_at(const Axis& axis, bool forward, int64_t position) {
  if (forward) return {axis.kernel, 0, 1, axis.source(position, 0), axis.dilation};
  int64_t period = 1;  // of the taps that land on a multiple of the stride
  while (period * axis.dilation % axis.stride && period < axis.kernel) ++period;
  for (int64_t tap = axis.kernel - 1; tap >= greater(axis.kernel - period, 0); --tap) {
    const int64_t scaled = position - axis.source(0, tap);
    if (scaled % axis.stride) continue;
    return {tap / period + 1, tap, -period, scaled / axis.stride,
            greater(period * axis.dilation / axis.stride, 1)};
  }
  return {0, 0, 1, 0, 1};
}

}  // namespace jaxconv::conv
