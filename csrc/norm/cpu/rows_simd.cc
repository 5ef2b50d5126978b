// A thread finishes one row before the next, so memory is read once and later visits hit its cache.
#include <cmath>
#include <utility>

#include "device/cpu/activator.h"
#include "norm/cpu/elements.h"
#include "norm/cpu/rows.h"

namespace jaxconv::norm::rows {
namespace {

using Wide = cpu::Simd<float>;
using V = Wide::V;

template <class T>
class Row {
 public:
  JAXCONV_INLINE Row(const Problem& p, int64_t sample, int64_t group)
      : p_(p),
        activator_(p.epilogue),
        size_(p.group_channels()),
        first_(group * size_),
        origin_(sample * p.channels),
        index_(sample * p.groups + group),
        scale_(instance(p.epilogue.scale, sample)),
        bias_(instance(p.epilogue.bias, sample)),
        input_bias_(instance(p.input_bias, sample)) {}

  // The mean is found twice, the second time about the first, so a large one costs no accuracy.
  JAXCONV_INLINE void forward() const {
    V first{}, second{};
    if (!p_.takes_no_mean) for_each([&](int64_t c, auto lanes) { first += about(0, c, lanes); });
    const float shift = mean_of(std::exchange(first, V{}));
    for_each([&](int64_t c, auto lanes) {
      const V d = about(shift, c, lanes);
      first += d, second += d * d;
    });
    const float rest = p_.takes_no_mean ? 0 : mean_of(first);
    const float spread = mean_of(second) - rest * rest, variance = spread < 0 ? 0 : spread;
    const auto root = p_.root.as<float>();
    const float inverse_deviation = root.capped(1 / std::sqrt(variance + root.epsilon));
    const auto mean = Rounded<float>::sum(shift, rest);
    p_.statistics.store<float>(index_, {mean, inverse_deviation});
    if (float* pairs = static_cast<float*>(p_.moments))
      pairs[2 * index_] = mean.value, pairs[2 * index_ + 1] = variance;
    if (!p_.y) return;
    for_each([&](int64_t c, auto lanes) {
      const V normal = (about(shift, c, lanes) - rest) * inverse_deviation;
      store(p_.y, p_.result_dtype, c, activator_.value(preactivation(normal, c, lanes)), lanes);
    });
  }

  JAXCONV_INLINE void backward(const Stretch& s) const {
    const Statistics<float> found = p_.statistics.load<float>(index_);
    const float inverse_deviation = found.inverse_deviation;
    auto recompute = [&](int64_t c, auto lanes) {
      const V normal =
          (about(found.mean.value, c, lanes) - found.mean.remainder) * inverse_deviation;
      const V dy = load(p_.dy, p_.result_dtype, c, lanes);
      return std::pair{normal, activator_.gradient(preactivation(normal, c, lanes), dy)};
    };
    V first{}, second{};  // of the gradient of `normal`, and of its product with `normal`
    for_each([&](int64_t c, auto lanes) {
      const auto [normal, dz] = recompute(c, lanes);
      const V dnormal = dz * parameter(scale_, 1, c, lanes);
      first += dnormal, second += dnormal * normal;
      accumulate(s.bias_sums, c, dz, lanes);
      accumulate(s.scale_sums, c, dz * normal, lanes);
      if (p_.dresidual) store(p_.dresidual.data, p_.result_dtype, c, dz, lanes);
    });
    if (!p_.dx && !p_.dinput_bias) return;
    const float offset = p_.takes_no_mean ? 0 : mean_of(first);
    const float slope = p_.root.as<float>().is_capped(inverse_deviation) ? 0 : mean_of(second);
    for_each([&](int64_t c, auto lanes) {
      const auto [normal, dz] = recompute(c, lanes);
      const V dnormal = dz * parameter(scale_, 1, c, lanes);
      V dx = inverse_deviation * (dnormal - (normal * slope + offset));
      accumulate(s.input_bias_sums, c, dx, lanes);
      if (p_.dskip) dx += load(p_.dskip.data, p_.dtype, c, lanes);
      if (p_.dx) store(p_.dx.data, p_.dtype, c, dx, lanes);
    });
  }

 private:
  struct Instance {
    const void* data;  // null for a parameter that the call lacks
    DType dtype;
  };

  static JAXCONV_INLINE Instance instance(const Parameter& of, int64_t sample) {
    if (!of) return {};
    return {static_cast<const char*>(of.data) + of.offset(sample) * size_of(of.dtype), of.dtype};
  }

  template <class Body>
  JAXCONV_INLINE void for_each(Body&& body) const {
    Wide::for_each(first_, first_ + size_, body);
  }

  JAXCONV_INLINE float mean_of(V sums) const { return Wide::total(sums) / size_; }

  template <class Known, class Lanes>
  static JAXCONV_INLINE V element(const void* from, DType dtype, int64_t at, Lanes lanes) {
    return with_elements<Known>(dtype, [&](auto tag) {
      using Element = typename decltype(tag)::Type;
      return cpu::Simd<Element>::load(static_cast<const Element*>(from) + at, lanes);
    });
  }

  template <class Lanes>
  JAXCONV_INLINE V load(const void* from, DType dtype, int64_t c, Lanes lanes) const {
    return element<T>(from, dtype, origin_ + c, lanes);
  }

  template <class Lanes>
  JAXCONV_INLINE void store(void* to, DType dtype, int64_t c, V value, Lanes lanes) const {
    with_elements<T>(dtype, [&](auto tag) {
      using Element = typename decltype(tag)::Type;
      cpu::Simd<Element>::store(static_cast<Element*>(to) + origin_ + c, value, lanes);
    });
  }

  template <class Lanes>
  static JAXCONV_INLINE V parameter(Instance from, float otherwise, int64_t c, Lanes lanes) {
    return from.data ? element<Mixed>(from.data, from.dtype, c, lanes) : Wide::splat(otherwise);
  }

  // x + input_bias - centre, and zeros in the lanes past the row's end.
  template <class Lanes>
  JAXCONV_INLINE V about(float centre, int64_t c, Lanes lanes) const {
    const V moved = centre - parameter(input_bias_, 0, c, lanes);
    return Wide::keep(load(p_.x, p_.dtype, c, lanes) - moved, lanes);
  }

  template <class Lanes>
  JAXCONV_INLINE V preactivation(V normal, int64_t c, Lanes lanes) const {
    const V z = normal * parameter(scale_, 1, c, lanes) + parameter(bias_, 0, c, lanes);
    if (!p_.epilogue.residual) return z;
    return z * p_.affine_weight + load(p_.epilogue.residual.data, p_.result_dtype, c, lanes);
  }

  template <class Lanes>
  static JAXCONV_INLINE void accumulate(float* sums, int64_t c, V term, Lanes lanes) {
    if (sums) Wide::store(sums + c, Wide::load(sums + c, lanes) + term, lanes);
  }

  const Problem& p_;
  const cpu::AnyActivator<float> activator_;
  const int64_t size_, first_;  // the channels
  const int64_t origin_, index_;
  const Instance scale_, bias_, input_bias_;
};

template <class T>
__attribute__((flatten, noinline)) void run_rows(const Problem p, const Stretch stretch) {
  for (int64_t sample = stretch.first_sample; sample < stretch.end_sample; ++sample) {
    for (int64_t group = 0; group < p.groups; ++group) {
      const Row<T> row(p, sample, group);
      p.backward ? row.backward(stretch) : row.forward();
    }
  }
}

}  // namespace

template <>
void run_stretch<cpu::kThisIsa>(const Problem& p, const Stretch& stretch) {
  const bool is_float32 = p.dtype == DType::kFloat32 && p.result_dtype == DType::kFloat32;
  is_float32 ? run_rows<float>(p, stretch) : run_rows<Mixed>(p, stretch);
}

}  // namespace jaxconv::norm::rows
