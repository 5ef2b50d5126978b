// The operands of a pass as FP8 holds them, for the reference on the CPU. They are float64 copies,
// since the largest value of a dtype may round to one that it lacks.
#pragma once

#include <cmath>
#include <vector>

#include "conv/reference/element.h"
#include "device/cpu/scalars.h"
#include "device/fp8.h"

namespace jaxconv::conv {

class Fp8Operands {
 public:
  template <class T>
  Fp8Operands(Tag<T>, const Pass& pass, const Tensors& tensors)
      : writes_output_(pass.writes == Writes::kOutput) {
    const Geometry& g = pass.geometry;
    const int64_t size = writes_output_ ? g.input_size() : g.output_size();
    const Reference<T> stored(pass, tensors);
    const T* output = static_cast<const T*>(tensors.output);
    source_ = rounded(
        pass.batch * size, pass.batch,
        [&](int64_t i) { return float(writes_output_ ? stored.input_at(i) : output[i]); },
        [&](int64_t i) { return i / size; },
        static_cast<const float*>(tensors.neighbours.largest.data));

    const int64_t channels = writes_output_ ? g.out_channels : g.in_channels;
    kernel_ = rounded(
        pass.instances * g.kernel_size(), pass.instances * channels,
        [&](int64_t i) { return float(stored.weight_at(i)); },
        [&](int64_t i) {
          const Geometry::Weight w = g.weight_at(i % g.kernel_size());
          return i / g.kernel_size() * channels + (writes_output_ ? w.output : w.input);
        });
  }

  Tensors tensors() {
    return {writes_output_ ? source_.data() : nullptr, kernel_.data(),
            writes_output_ ? nullptr : source_.data()};
  }

 private:
  // `scale_of` gives the number of the scale that an element has. Their `bounds` may be known.
  template <class Value, class ScaleOf>
  static std::vector<double> rounded(int64_t count, int64_t scales, Value value, ScaleOf scale_of,
                                     const float* bounds = nullptr) {
    std::vector<float> largest(scales);
    if (bounds) largest.assign(bounds, bounds + scales);
    for (int64_t i = 0; i < count && !bounds; ++i) {
      float& own = largest[scale_of(i)];
      if (std::isfinite(value(i))) own = greater(own, std::abs(value(i)));
    }
    std::vector<double> all(count);
    for (int64_t i = 0; i < count; ++i)
      all[i] = to_fp8(value(i), fp8_exponent(cpu::bit_cast<uint32_t>(largest[scale_of(i)])));
    return all;
  }

  static double to_fp8(double value, int exponent) {
    if (!std::isfinite(value)) return NAN;
    const int last_bit = greater(std::ilogb(value), kFp8Bottom - exponent) - kFp8Mantissa;
    return std::ldexp(std::nearbyint(std::ldexp(value, -last_bit)), last_bit);
  }

  bool writes_output_;
  std::vector<double> source_, kernel_;
};

}  // namespace jaxconv::conv
