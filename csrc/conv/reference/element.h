// The convolution as its definition reads, one element of the result at a time, summed in float64.
// It takes any pass, on the CPU and on the GPU, and is the last resort on both.
#pragma once

#include <type_traits>

#include "conv/engine.h"

namespace jaxconv::conv {

template <class T>
class Reference {
 public:
  Reference(const Pass& pass, const Tensors& tensors)
      : pass_(pass),
        input_(static_cast<T*>(tensors.input)),
        kernel_(tensors.kernel),
        output_(static_cast<T*>(tensors.output)),
        head_(static_cast<const T*>(tensors.head)),
        pitches_(pass.geometry.pitches()) {}

  JAXCONV_INLINE bool writes_kernel() const { return pass_.writes == Writes::kKernel; }

  JAXCONV_INLINE int64_t elements() const {
    if (writes_kernel()) return pass_.instances * g().kernel_size();
    return pass_.batch * (pass_.writes == Writes::kInput ? g().input_size() : g().output_size());
  }

  // Part `part` of an element's sum. Only a kernel element, whose sum is long, has several parts.
  JAXCONV_KERNEL_INLINE double sum(int64_t element, int part = 0, int parts = 1) const {
    if (writes_kernel()) return kernel_element(element, part, parts);
    return pass_.writes == Writes::kInput ? input_element(element) : output_element(element);
  }

  JAXCONV_KERNEL_INLINE void store(int64_t element, double sum) const {
    T* result = writes_kernel()                  ? static_cast<T*>(kernel_)
                : pass_.writes == Writes::kInput ? input_
                                                 : output_;
    if (writes_kernel() && pass_.has_wide_kernel)
      static_cast<float*>(kernel_)[element] = float(sum);
    else
      result[element] = T(Real(sum));
  }

  JAXCONV_KERNEL_INLINE T weight_at(int64_t index) const {
    return pass_.has_wide_kernel ? T(static_cast<float*>(kernel_)[index])
                                 : static_cast<T*>(kernel_)[index];
  }

  // By its index in the whole input, which may be joined or repeated.
  JAXCONV_KERNEL_INLINE T input_at(int64_t index) const {
    if (g().is_stored_whole()) return input_[index];
    if (bool is_head; g().head) {
      index = index_in_part(index, g().join_head(), g().join_period(), is_head);
      return is_head ? head_[index] : input_[index];
    }
    int64_t stored = index / g().input_size();
    for (int i = 0; i < kMaxRank; ++i) {
      const Axis& a = g().axes[i];
      stored = (stored * a.input + index / g().input_pitch(i) % a.input) / a.repeats;
    }
    return input_[stored * g().in_channels + index % g().in_channels];
  }

 private:
  using Real = std::conditional_t<sizeof(T) == 8, double, float>;

  struct Point {
    int64_t at[kMaxRank];
  };

  JAXCONV_INLINE const Geometry& g() const { return pass_.geometry; }

  static JAXCONV_KERNEL_INLINE double product(T a, T b) { return double(Real(a)) * Real(b); }

  JAXCONV_KERNEL_INLINE Point unravel(int64_t index, int64_t Axis::* extent) const {
    const int64_t height = g().axes[1].*extent, width = g().axes[2].*extent;
    return {{index / width / height, index / width % height, index % width}};
  }

  // The input position that an output reads for a tap, or -1 in the padding.
  JAXCONV_KERNEL_INLINE int64_t source(const Point& output, const Point& tap) const {
    int64_t index = 0;
    for (int i = 0; i < kMaxRank; ++i) {
      const Axis& axis = g().axes[i];
      const int64_t at = mapped(axis.source(output.at[i], tap.at[i]), axis.input, int(axis.mode));
      if (at < 0 || at >= axis.input) return -1;
      index = index * axis.input + at;
    }
    return index;
  }

  // The output position that reads an input for a tap, or -1 if none does.
  JAXCONV_KERNEL_INLINE int64_t reader(const Point& input, const Point& tap) const {
    int64_t index = 0;
    for (int i = 0; i < kMaxRank; ++i) {
      const Axis& axis = g().axes[i];
      const int64_t scaled =
          mapped(input.at[i] - axis.source(0, tap.at[i]), axis.input, int(axis.mode));
      if (scaled < 0 || scaled % axis.stride || scaled / axis.stride >= axis.output) return -1;
      index = index * axis.output + scaled / axis.stride;
    }
    return index;
  }

  JAXCONV_KERNEL_INLINE int64_t kernel_index(int64_t out, int64_t tap, int64_t in) const {
    return pitches_.first + tap * pitches_.tap + in * pitches_.input + out * pitches_.output;
  }

  JAXCONV_KERNEL_INLINE T input_at(int64_t sample, int64_t position, int64_t channel) const {
    return input_at(sample * g().input_size() + (g().planar
                                                     ? channel * g().input_positions() + position
                                                     : position * g().in_channels + channel));
  }
  JAXCONV_KERNEL_INLINE T output_at(int64_t sample, int64_t position, int64_t channel) const {
    return output_[sample * g().output_size() + (g().planar
                                                     ? channel * g().output_positions() + position
                                                     : position * g().out_channels + channel)];
  }

  struct Place {
    int64_t sample, position, channel;
  };

  JAXCONV_KERNEL_INLINE Place place_of(int64_t element, int64_t positions, int64_t channels) const {
    const int64_t sample = element / (positions * channels),
                  rest = element % (positions * channels);
    if (g().planar) return {sample, rest % positions, rest / positions};
    return {sample, rest / channels, rest % channels};
  }

  JAXCONV_KERNEL_INLINE int64_t kernel_of(int64_t sample) const {
    return sample / pass_.samples_per_instance() * g().kernel_size();
  }

  JAXCONV_KERNEL_INLINE double output_element(int64_t element) const {
    const auto [sample, position, out] =
        place_of(element, g().output_positions(), g().out_channels);
    const int64_t inputs = g().group_inputs();
    const Point at = unravel(position, &Axis::output);
    const int64_t first = out / g().group_outputs() * inputs;
    const int64_t w = kernel_of(sample);
    double sum = 0;
    for (int64_t tap = 0; tap < g().taps(); ++tap) {
      const int64_t from = source(at, unravel(tap, &Axis::kernel));
      for (int64_t in = 0; from >= 0 && in < inputs; ++in) {
        sum +=
            product(input_at(sample, from, first + in), weight_at(w + kernel_index(out, tap, in)));
      }
    }
    return sum;
  }

  JAXCONV_KERNEL_INLINE double input_element(int64_t element) const {
    const auto [sample, position, channel] =
        place_of(element, g().input_positions(), g().in_channels);
    const int64_t inputs = g().group_inputs(), outputs = g().group_outputs();
    const int64_t in = channel % inputs, first = channel / inputs * outputs;
    const Point at = unravel(position, &Axis::input);
    const int64_t w = kernel_of(sample);
    double sum = 0;
    for (int64_t tap = 0; tap < g().taps(); ++tap) {
      const int64_t from = reader(at, unravel(tap, &Axis::kernel));
      for (int64_t out = first; from >= 0 && out < first + outputs; ++out) {
        sum += product(output_at(sample, from, out), weight_at(w + kernel_index(out, tap, in)));
      }
    }
    return sum;
  }

  JAXCONV_KERNEL_INLINE double kernel_element(int64_t element, int part, int parts) const {
    const auto [number, channel, out] = g().weight_at(element % g().kernel_size());
    const Point tap = unravel(number, &Axis::kernel);
    const int64_t samples = pass_.samples_per_instance();
    const int64_t first = element / g().kernel_size() * samples;
    double sum = 0;
    for (int64_t at = part; at < g().output_positions(); at += parts) {
      const int64_t from = source(unravel(at, &Axis::output), tap);
      for (int64_t n = first; from >= 0 && n < first + samples; ++n) {
        sum += product(input_at(n, from, channel), output_at(n, at, out));
      }
    }
    return sum;
  }

  Pass pass_;
  T* input_;
  void* kernel_;
  T* output_;
  const T* head_;
  KernelPitches pitches_;
};

}  // namespace jaxconv::conv
