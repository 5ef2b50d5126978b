// Where a convolution's windows lie. jaxconv/_conv/geometry.py has the same for Python.
#pragma once

#include "conv/gather.h"
#include "runtime/call.h"

namespace jaxconv::conv {

inline constexpr int kMaxRank = 3;

struct Axis {
  int64_t input = 1, output = 1, kernel = 1, stride = 1, dilation = 1, pad_low = 0, pad_high = 0;
  int64_t mode = kZeros;  // of the padding
  int64_t repeats = 1;    // So many positions of the input in a row are one that is stored.

  // The distance from a window's first tap to its last.
  JAXCONV_INLINE int64_t reach() const { return (kernel - 1) * dilation; }
  // The outputs that the other fields give. Not positive if no window fits.
  int64_t windows() const {
    return floor_div(pad_low + input + pad_high - reach() - 1, stride) + 1;
  }

  // If so, its input's gradient is a convolution of dy, with the same kind of padding.
  bool is_invertible() const {
    return repeats == 1 && (mode == kZeros || (mode == kWrap && output * stride == input));
  }

  // Where an output reads its input for a tap. The result may lie in the padding.
  JAXCONV_INLINE int64_t source(int64_t position, int64_t tap) const {
    return position * stride + tap * dilation - pad_low;
  }
  // Whether a tap meets only zeros of the padding, as on a small map.
  bool is_dead(int64_t tap) const {
    return mode == kZeros && (source(output - 1, tap) < 0 || source(0, tap) >= input);
  }
};

// The order of a kernel's axes: "o" is the output channels, "i" the input channels of a group, "k"
// the taps, and "r" the taps reversed, as a transposed convolution has them.
enum class KernelLayout { kOki, kKio, kOik, kRoi, kIor };
inline constexpr const char* kKernelLayoutNames[] = {"oki", "kio", "oik", "roi", "ior"};
KernelLayout parse_kernel_layout(const std::string& name);

// In elements: where a kernel's first tap lies, and from one tap or channel to the next.
struct KernelPitches {
  int64_t first, tap, input, output;
};

// An ordinary strided convolution. Lower ranks have trivial leading axes.
struct Geometry {
  int rank;
  Axis axes[kMaxRank];
  int64_t in_channels, out_channels, groups;
  KernelLayout layout;
  // Data is [batch][channels][positions]. Only for a call with no epilogue.
  bool planar;
  // The input may be *joined*: its first `head` positions along an axis lie in a tensor of their
  // own. The channels are axis kMaxRank.
  int join_axis;
  int64_t head;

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

  bool pads_with_zeros() const { return (axes[0].mode | axes[1].mode | axes[2].mode) == kZeros; }
  JAXCONV_INLINE int64_t repeats() const {
    return axes[0].repeats * axes[1].repeats * axes[2].repeats;
  }
  // Whether the input, as far as it is not padding, is one tensor as that is stored.
  JAXCONV_INLINE bool is_stored_whole() const { return !head && repeats() == 1; }

  // The elements of a joined input from one position of an axis to the next.
  JAXCONV_INLINE int64_t input_pitch(int axis) const {
    int64_t pitch = axis < kMaxRank ? in_channels : 1;
    for (int i = axis + 1; i < kMaxRank; ++i) pitch *= axes[i].input;
    return pitch;
  }
  // As `index_in_part` takes them, in elements.
  JAXCONV_INLINE int64_t join_head() const { return head * input_pitch(join_axis); }
  JAXCONV_INLINE int64_t join_period() const { return input_pitch(join_axis - 1); }
  int64_t head_channels() const { return join_axis == kMaxRank ? head : 0; }

  // One channel in and out per group, and a kernel that has them side by side.
  bool is_depthwise() const {
    return in_channels == groups && out_channels == groups && layout == KernelLayout::kKio;
  }

  // Elements of one sample or instance.
  JAXCONV_INLINE int64_t input_size() const { return input_positions() * in_channels; }
  JAXCONV_INLINE int64_t output_size() const { return output_positions() * out_channels; }
  JAXCONV_INLINE int64_t kernel_size() const { return out_channels * taps() * group_inputs(); }

  JAXCONV_INLINE KernelPitches pitches() const {
    const int64_t k = taps(), i = group_inputs(), o = out_channels;
    switch (layout) {
      case KernelLayout::kOki: return {0, i, 1, k * i};
      case KernelLayout::kKio: break;
      case KernelLayout::kOik: return {0, 1, k, i * k};
      case KernelLayout::kRoi: return {(k - 1) * o * i, -o * i, 1, i};
      case KernelLayout::kIor: return {k - 1, -1, o * k, k};
    }
    return {0, i * o, o, 1};
  }

  // The tap and the two channels of an element of the kernel. Channels count through all groups.
  struct Weight {
    int64_t tap, input, output;
  };
  JAXCONV_INLINE Weight weight_at(int64_t index) const {
    const KernelPitches p = pitches();
    const int64_t inputs = group_inputs(), output = index / p.output % out_channels;
    const int64_t tap = p.tap > 0 ? index / p.tap % taps() : taps() - 1 - index / -p.tap % taps();
    return {tap, output / group_outputs() * inputs + index / p.input % inputs, output};
  }

  // All that tells one geometry from another, for caches.
  Shape key() const {
    Shape key{in_channels, out_channels, groups, int(layout), planar, join_axis, head};
    for (const Axis& a : axes)
      key.insert(key.end(), {a.input, a.kernel, a.stride, a.dilation, a.pad_low, a.pad_high, a.mode,
                             a.repeats});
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
