// Depthwise convolution, with channels along the vector. Bound by loads, one for each multiply-add,
// which mostly hit L1. Nothing is copied or padded: taps that fall outside are skipped.
//
// The output and the input's gradient keep a strip of positions in registers while they go through
// the taps. The kernel's gradient keeps a strip of taps while it goes through the positions.
#include "conv/depthwise/cpu/kernels.h"
#include "conv/geometry.h"
#include "device/cpu/simd.h"

namespace jaxconv::conv {
namespace {

// Enough independent sums to hide the latency of a multiply-add, in half of AVX2's registers.
constexpr int kStrip = 8;
// The kernel's gradient goes through all channels of about this much of a row before moving on.
constexpr int64_t kChunkBytes = 16 << 10;

// sums[i] += factor * row[first + i * step], for each i below `count` that stays within the row.
template <class T, int kCount, class V, class Lanes>
JAXCONV_INLINE void add_products(V (&sums)[kCount], V factor, const T* row, int64_t channels,
                                 int64_t first, int64_t step, int64_t extent, Lanes lanes) {
  const bool inside = first >= 0 && first + (kCount - 1) * step < extent;
  if (inside) {
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i)
      sums[i] += factor * cpu::Simd<T>::load(row + (first + i * step) * channels, lanes);
    return;
  }
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) {
    const int64_t at = first + i * step;
    if (uint64_t(at) < uint64_t(extent))
      sums[i] += factor * cpu::Simd<T>::load(row + at * channels, lanes);
  }
}

template <class T>
__attribute__((flatten, noinline)) void gather(const Pass& pass, const Stretch& s) {
  using Data = cpu::Simd<T>;
  const Geometry& g = pass.geometry;
  const bool forward = pass.writes == Writes::kOutput;
  const auto from = forward ? &Axis::input : &Axis::output,
             to = forward ? &Axis::output : &Axis::input;
  const Axis &depth = g.axes[0], &height = g.axes[1], &width = g.axes[2];
  const int64_t channels = g.in_channels, extent = width.*from;
  const T* source = static_cast<const T*>(forward ? s.tensors.input : s.tensors.output);
  const T* kernel = static_cast<const T*>(s.tensors.kernel);
  T* result = static_cast<T*>(forward ? s.tensors.output : s.tensors.input) +
              (s.outer[0] * height.*to + s.outer[1]) * width.*to * channels;
  const Taps deep = taps_at(depth, forward, s.outer[0]).within(depth.*from);
  const Taps high = taps_at(height, forward, s.outer[1]).within(height.*from);

  // Going backward, positions a stride apart use the same taps on consecutive sources.
  const int64_t spacing = forward ? 1 : width.stride, step = forward ? width.stride : 1;
  for (int64_t start = s.begin; start < s.end; start += kStrip * spacing) {
    for (int64_t first = start; first < lesser(start + spacing, s.end); ++first) {
      const Taps wide = taps_at(width, forward, first).within(extent, (kStrip - 1) * step);
      Data::for_each(s.first_channel, s.end_channel, [&](int64_t c, auto lanes) {
        typename Data::V sums[kStrip] = {};
        for (int64_t i = 0; i < deep.count; ++i) {
          for (int64_t j = 0; j < high.count; ++j) {
            const T* row =
                source + (deep.source(i) * height.*from + high.source(j)) * extent * channels + c;
            const T* weights =
                kernel + (deep.tap(i) * height.kernel + high.tap(j)) * width.kernel * channels + c;
            for (int64_t k = 0; k < wide.count; ++k) {
              add_products(sums, Data::load(weights + wide.tap(k) * channels, lanes), row, channels,
                           wide.source(k), step, extent, lanes);
            }
          }
        }
#pragma GCC unroll 8
        for (int i = 0; i < kStrip; ++i) {
          const int64_t at = first + i * spacing;
          if (at < s.end) Data::store(result + at * channels + c, sums[i], lanes);
        }
      });
    }
  }
}

// Adds positions [begin, end) of one row to kCount taps, from `tap` on.
template <class T, int kCount>
__attribute__((flatten, noinline)) void correlate_row(const Axis width, int64_t channels,
                                                      const Stretch& s, const T* x, const T* dy,
                                                      cpu::RealOf<T>* totals, int64_t tap,
                                                      int64_t begin, int64_t end) {
  using Wide = cpu::Simd<cpu::RealOf<T>>;
  Wide::for_each(s.first_channel, s.end_channel, [&](int64_t c, auto lanes) {
    typename Wide::V sums[kCount] = {};
    for (int64_t at = begin; at < end; ++at) {
      add_products(sums, cpu::Simd<T>::load(dy + at * channels + c, lanes), x + c, channels,
                   width.source(at, tap), width.dilation, width.input, lanes);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) {
      auto* total = totals + (tap + i) * channels + c;
      Wide::store(total, Wide::load(total, lanes) + sums[i], lanes);
    }
  });
}

template <class T>
void correlate(const Pass& pass, const Stretch& s) {
  constexpr decltype(&correlate_row<T, 1>) kByCount[kStrip] = {
      correlate_row<T, 1>, correlate_row<T, 2>, correlate_row<T, 3>, correlate_row<T, 4>,
      correlate_row<T, 5>, correlate_row<T, 6>, correlate_row<T, 7>, correlate_row<T, 8>};
  const Geometry& g = pass.geometry;
  const Axis &depth = g.axes[0], &height = g.axes[1], &width = g.axes[2];
  const int64_t channels = g.in_channels;
  const T* dy = static_cast<const T*>(s.tensors.output) +
                (s.outer[0] * height.output + s.outer[1]) * width.output * channels;
  const Taps deep = taps_at(depth, true, s.outer[0]).within(depth.input);
  const Taps high = taps_at(height, true, s.outer[1]).within(height.input);
  const int64_t chunk =
      greater(kChunkBytes / ((s.end_channel - s.first_channel) * int64_t(sizeof(T))), 2 * kStrip);

  for (int64_t begin = s.begin; begin < s.end; begin += chunk) {
    for (int64_t i = 0; i < deep.count; ++i) {
      for (int64_t j = 0; j < high.count; ++j) {
        const T* x = static_cast<const T*>(s.tensors.input) +
                     (deep.source(i) * height.input + high.source(j)) * width.input * channels;
        auto* totals = static_cast<cpu::RealOf<T>*>(s.tensors.kernel) +
                       (deep.tap(i) * height.kernel + high.tap(j)) * width.kernel * channels;
        for (int64_t tap = 0; tap < width.kernel; tap += kStrip) {
          kByCount[lesser(width.kernel - tap, kStrip) - 1](width, channels, s, x, dy, totals, tap,
                                                           begin, lesser(begin + chunk, s.end));
        }
      }
    }
  }
}

}  // namespace

template <>
void run_stretch<cpu::kThisIsa>(const Pass& pass, const Stretch& stretch) {
  cpu::with_dtype(pass.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    pass.writes == Writes::kKernel ? correlate<T>(pass, stretch) : gather<T>(pass, stretch);
  });
}

}  // namespace jaxconv::conv
