// Depthwise convolution with channels first, and positions of the last axis along the vector. Bound
// by unaligned loads from L1, one for each multiply-add.
#include "conv/depthwise/cpu/kernels.h"
#include "conv/geometry.h"
#include "device/cpu/simd.h"

namespace jaxconv::conv {
namespace {

constexpr int kVectors = 4;  // independent sums
// The kernel's gradient takes this many taps through a plane while it is in the cache, and adds its
// vectors to float64 totals after this many steps.
constexpr int kTapsAtOnce = 64, kStepsPerTotal = 64;

// A tensor as rows along its last axis.
template <class T>
struct Rows {
  using Data = cpu::Simd<T>;
  const T* data;
  int64_t width, size;

  // Positions from `first` on of the row at `offset`, with zeros past its ends.
  JAXCONV_INLINE typename Data::V load(int64_t offset, int64_t first) const {
    const int64_t at = offset + first;
    if (first >= 0 && first + Data::kLanes <= width) return Data::load(data + at);
    if (at >= 0 && at + Data::kLanes <= size)
      return Data::between(Data::load(data + at), -first, width - first);
    typename Data::V value{};
    for (int64_t i = greater(-first, 0); i < lesser(width - first, Data::kLanes); ++i)
      value[i] = typename Data::Real(data[at + i]);
    return value;
  }
};

template <class T>
__attribute__((flatten, noinline)) void gather(const Pass& pass, const Tensors& tensors,
                                               int64_t sample, int64_t channel) {
  using Data = cpu::Simd<T>;
  const Geometry g = pass.geometry;
  const bool forward = pass.writes == Writes::kOutput;
  const auto from = forward ? &Axis::input : &Axis::output,
             to = forward ? &Axis::output : &Axis::input;
  const Axis &depth = g.axes[0], &height = g.axes[1], &width = g.axes[2];
  const int64_t plane = sample * g.in_channels + channel, extent = width.*to;
  const Rows<T> source{static_cast<const T*>(forward ? tensors.input : tensors.output), width.*from,
                       pass.batch * (forward ? g.input_size() : g.output_size())};
  const T* kernel = static_cast<const T*>(tensors.kernel) +
                    sample / pass.samples_per_instance() * g.kernel_size() + channel;
  T* result = static_cast<T*>(forward ? tensors.output : tensors.input) +
              plane * depth.*to * height.*to * extent;
  const Taps wide = taps_at(width, forward, 0);

  for (int64_t d = 0; d < depth.*to; ++d) {
    const Taps deep = taps_at(depth, forward, d).within(depth.*from);
    for (int64_t h = 0; h < height.*to; ++h, result += extent) {
      const Taps high = taps_at(height, forward, h).within(height.*from);
      for (int64_t first = 0; first < extent; first += kVectors * Data::kLanes) {
        typename Data::V sums[kVectors] = {};
        for (int64_t i = 0; i < deep.count; ++i) {
          for (int64_t j = 0; j < high.count; ++j) {
            const int64_t row =
                ((plane * depth.*from + deep.source(i)) * height.*from + high.source(j)) *
                source.width;
            const T* weights =
                kernel + (deep.tap(i) * height.kernel + high.tap(j)) * width.kernel * g.in_channels;
            for (int64_t k = 0; k < wide.count; ++k) {
              const auto weight = typename Data::Real(weights[wide.tap(k) * g.in_channels]);
#pragma GCC unroll 4
              for (int v = 0; v < kVectors; ++v) {
                const int64_t at = first + v * Data::kLanes;
                if (at < extent) sums[v] += weight * source.load(row, at + wide.source(k));
              }
            }
          }
        }
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const int64_t at = first + v * Data::kLanes;
          Data::for_each(at, lesser(at + Data::kLanes, extent),
                         [&](int64_t, auto lanes) { Data::store(result + at, sums[v], lanes); });
        }
      }
    }
  }
}

// One tap's gradient from one plane.
template <class T>
__attribute__((flatten, noinline)) double correlate_plane(const Geometry& g, const T* x,
                                                          const T* dy, int64_t plane, int64_t tap) {
  using Data = cpu::Simd<T>;
  const Axis depth = g.axes[0], height = g.axes[1], width = g.axes[2];
  const int64_t shift = width.source(0, tap % width.kernel);
  const int64_t deep = tap / width.kernel / height.kernel,
                high = tap / width.kernel % height.kernel;
  double total = 0;
  typename Data::V sum{};
  int steps = 0;
  for (int64_t d = 0; d < depth.output; ++d) {
    for (int64_t h = 0; h < height.output; ++h) {
      const int64_t from_d = depth.source(d, deep), from_h = height.source(h, high);
      if (from_d < 0 || from_d >= depth.input || from_h < 0 || from_h >= height.input) continue;
      const int64_t x_row = ((plane * depth.input + from_d) * height.input + from_h) * width.input;
      const T* dy_row = dy + ((plane * depth.output + d) * height.output + h) * width.output;
      // Only the positions whose source is inside, so that neither load needs a mask in front.
      Data::for_each(greater(-shift, 0), lesser(width.input - shift, width.output),
                     [&](int64_t at, auto lanes) {
                       sum += Data::load(dy_row + at, lanes) *
                              Data::load(x + x_row + at + shift, lanes);
                       if (++steps % kStepsPerTotal == 0)
                         total += Data::total(sum), sum = typename Data::V{};
                     });
    }
  }
  return total + Data::total(sum);
}

template <class T>
void correlate(const Pass& pass, const Tensors& tensors, int64_t instance, int64_t channel) {
  const Geometry& g = pass.geometry;
  const T *x = static_cast<const T*>(tensors.input), *dy = static_cast<const T*>(tensors.output);
  T* gradient = static_cast<T*>(tensors.kernel) + instance * g.kernel_size() + channel;
  const int64_t samples = pass.samples_per_instance();
  for (int64_t first = 0; first < g.taps(); first += kTapsAtOnce) {
    const int64_t taps = lesser(g.taps() - first, kTapsAtOnce);
    double totals[kTapsAtOnce] = {};
    for (int64_t n = instance * samples; n < (instance + 1) * samples; ++n) {
      for (int64_t i = 0; i < taps; ++i)
        totals[i] += correlate_plane(g, x, dy, n * g.in_channels + channel, first + i);
    }
    for (int64_t i = 0; i < taps; ++i)
      gradient[(first + i) * g.in_channels] = T(cpu::RealOf<T>(totals[i]));
  }
}

}  // namespace

template <>
void run_plane<cpu::kThisIsa>(const Pass& pass, const Tensors& tensors, int64_t index,
                              int64_t channel) {
  cpu::with_dtype(pass.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    (pass.writes == Writes::kKernel ? correlate<T> : gather<T>)(pass, tensors, index, channel);
  });
}

}  // namespace jaxconv::conv
