#include "conv/cpu/epilogue.h"
#include "device/cpu/simd.h"

namespace jaxconv::conv {
namespace {

// So many rows are read side by side, which the prefetcher still follows.
constexpr int kRowsAtOnce = 8;

template <class T, class Activator>
__attribute__((flatten, noinline)) void run(const Problem& p, const Rows& rows,
                                            Activator activator) {
  using Data = cpu::Simd<T>;
  using Real = typename Data::Real;
  const Epilogue& e = p.epilogue;
  const int64_t channels = p.y_channels();
  const bool activated = e.activates();
  T* z = static_cast<T*>(rows.z);

  auto load = [&](const Parameter& from, int64_t c, auto lanes, Real otherwise = 0) {
    auto values = Data::splat(otherwise);
    if (!from) return values;
    const int64_t first = from.offset(rows.begin / p.y_positions()) + c;
    if (from.dtype == p.dtype) return Data::load(static_cast<const T*>(from.data) + first, lanes);
    for (int i = 0; i < lesser(channels - c, Data::kLanes); ++i)
      values[i] = static_cast<const float*>(from.data)[first + i];
    return values;
  };
  for (int64_t top = rows.begin; top < rows.end; top += kRowsAtOnce) {
    const int64_t end = lesser(top + kRowsAtOnce, rows.end) * channels;
    Data::for_each(0, channels, [&](int64_t c, auto lanes) {
      const auto offset = load(e.offset, c, lanes), scale = load(e.scale, c, lanes, 1),
                 bias = load(e.bias, c, lanes);
      typename Data::V sum{};
      for (int64_t at = top * channels + c; at < end; at += channels) {
        if (!p.backward) {
          auto value = (Data::load(z + at, lanes) + offset) * scale + bias;
          if (e.residual) value += Data::load(static_cast<const T*>(e.residual.data) + at, lanes);
          if (e.preactivation) Data::store(z + at, value, lanes);
          Data::store(static_cast<T*>(p.y) + at, activator.value(value), lanes);
          continue;
        }
        auto dz = Data::load(static_cast<const T*>(p.dy) + at, lanes);
        if (activated) {
          dz = activator.gradient(
              e.preactivation ? Data::load(static_cast<const T*>(e.preactivation.data) + at, lanes)
                              : Data::load(z + at, lanes) + bias,
              dz);
          Data::store(z + at, dz, lanes);
        }
        sum += dz;
      }
      if (Real* sums = static_cast<Real*>(rows.bias_sums)) {
        cpu::Simd<Real>::store(sums + c, cpu::Simd<Real>::load(sums + c, lanes) + sum, lanes);
      }
    });
  }
}

}  // namespace

template <>
void run_epilogue<cpu::kThisIsa>(const Problem& p, const Rows& rows) {
  cpu::with_dtype(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    with_activation<cpu::Simd<T>>(p.epilogue.program.name, p.epilogue.slope,
                                  [&](auto activator) { run<T>(p, rows, activator); });
  });
}

}  // namespace jaxconv::conv
