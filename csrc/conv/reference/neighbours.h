// A pass's work for its neighbours, in plain kernels around a plan that does not do it. Host and
// device code.
//
// A thread takes one channel of a *part* of a sample's positions. To standardise a kernel, its
// instances count as samples of one position.
#pragma once

#include "conv/neighbours.h"
#include "device/interpreter.h"
#include "device/moments.h"

namespace jaxconv::conv {

struct Apart {
  enum Job { kActivate, kMeasure, kDifferentiate, kStandardise };
  static constexpr int kPartPositions = 128;

  Job job;
  DType dtype;
  Neighbours neighbours;
  int64_t batch, positions, channels;
  const void* from;
  void* to;
  void* partial = nullptr;  // a row for each part
  int64_t kernel_size = 0, channel_pitch = 0;

  JAXCONV_INLINE int64_t sample_parts() const { return ceil_div(positions, kPartPositions); }
  JAXCONV_INLINE int64_t parts() const { return batch * sample_parts(); }
  JAXCONV_INLINE int64_t threads() const { return parts() * channels; }

  template <class T>
  JAXCONV_KERNEL_INLINE void run(int64_t thread) const {
    const int64_t part = thread / channels, channel = thread % channels;
    const int64_t sample = part / sample_parts(), first = part % sample_parts() * kPartPositions;
    const int64_t begin = (sample * positions + first) * channels + channel,
                  end = begin + lesser(positions - first, kPartPositions) * channels;
    if (job == kMeasure)
      static_cast<PartialMoments*>(partial)[thread] = moments_of<T>(begin, end);
    else if (job == kStandardise)
      standardise<T>(sample, channel);
    else
      through_prologue<T>(sample, part, channel, begin, end);
  }

 private:
  template <class T>
  static JAXCONV_KERNEL_INLINE float read(const void* tensor, int64_t at) {
    return float(static_cast<const T*>(tensor)[at]);
  }

  template <class T>
  JAXCONV_KERNEL_INLINE PartialMoments moments_of(int64_t begin, int64_t end) const {
    PartialMoments m{};
    for (int64_t at = begin; at < end; at += channels) m.centre += read<T>(from, at), ++m.count;
    m.centre /= m.count;
    for (int64_t at = begin; at < end; at += channels) {
      const float deviation = read<T>(from, at) - m.centre;
      m.deviations += deviation, m.squares += deviation * deviation;
    }
    return m;
  }

  template <class T>
  JAXCONV_KERNEL_INLINE void standardise(int64_t instance, int64_t channel) const {
    const int64_t first = instance * kernel_size + channel * channel_pitch,
                  count = kernel_size / channels;
    auto at = [&](int64_t i) { return first + KernelNorm::offset_of(i, channel_pitch, channels); };
    const float origin = read<T>(from, first);
    MomentSums sums;
    for (int64_t i = 0; i < count; ++i)
      sums += MomentSums::of({read<T>(from, at(i)), 0, 0, 1}, origin);
    const KernelNorm::Line line =
        neighbours.kernel_norm.line(sums.as_part(origin), instance, channel);
    for (int64_t i = 0; i < count; ++i) static_cast<T*>(to)[at(i)] = T(line(read<T>(from, at(i))));
  }

  // One channel's row of the table.
  struct Channel {
    float offset = 0, scale = 1, bias = 0;
    Coefficients coefficients{};
  };

  JAXCONV_KERNEL_INLINE Channel channel_of(int64_t sample, int64_t channel) const {
    const Prologue& p = neighbours.prologue;
    auto row = [&](int index) {
      return read<float>(p.table.data, p.table.offset(sample) + index * channels + channel);
    };
    Channel c = p.is_affine ? Channel{row(p.kOffset), row(p.kScale), row(p.kBias)} : Channel{};
    for (int i = 0; i < p.program.coefficients; ++i)
      c.coefficients.value[i] = row(p.is_affine * p.kAffineRows + i);
    return c;
  }

  // To normalise, each thread goes over all of its position's channels.
  template <class T>
  JAXCONV_KERNEL_INLINE void through_prologue(int64_t sample, int64_t part, int64_t channel,
                                              int64_t begin, int64_t end) const {
    const Neighbours& n = neighbours;
    const Prologue& p = n.prologue;
    const Interpreter activator(p.program, p.slope), derivative(p.derivative, p.slope);
    const Channel own = channel_of(sample, channel);
    Coefficients terms{}, unused;
    float sums[Prologue::kAffineRows] = {};
    for (int64_t at = begin; at < end; at += channels) {
      auto mean_of = [&](auto&& term) {
        double sum = 0;
        for (int64_t c = 0; c < channels; ++c) sum += term(at - channel + c, channel_of(sample, c));
        return float(sum / channels);
      };
      float mean = 0, inverse = 1;
      auto normal = [&](int64_t at, const Channel& c) {
        return (read<T>(job == kActivate ? from : n.x.data, at) + c.offset - mean) * inverse;
      };
      auto dz_of = [&](int64_t at, const Channel& c, Coefficients& sums) {
        const float z = fmaf(normal(at, c), c.scale, c.bias);
        return derivative.gradient(z, read<T>(from, at), c.coefficients, sums);
      };
      if (p.centres) mean = mean_of(normal);
      if (p.normalises) {
        const float variance = mean_of([&](auto... e) { return normal(e...) * normal(e...); });
        inverse = p.root.capped(1 / sqrtf(variance + p.root.epsilon));
      }
      if (void* h = job == kActivate ? to : n.activated.data) {
        const float z = fmaf(normal(at, own), own.scale, own.bias);
        static_cast<T*>(h)[at] = T(activator.value(z, own.coefficients));
      }
      if (job == kActivate) continue;
      float dx = dz_of(at, own, terms);
      const float dz = p.normalises ? dx : float(T(dx));
      if (p.normalises) {
        auto scaled = [&](int64_t at, const Channel& c) {
          return dz_of(at, c, unused = {}) * c.scale;
        };
        const float slope = mean_of([&](auto... e) { return scaled(e...) * normal(e...); });
        dx = dz * own.scale - (p.centres ? mean_of(scaled) : 0);
        dx = inverse * (dx - (p.root.is_capped(inverse) ? 0 : slope * normal(at, own)));
      }
      static_cast<T*>(to)[at] = T(n.dskip ? dx + read<T>(n.dskip.data, at) : dx);
      sums[p.kOffset] += dx, sums[p.kScale] += dz * normal(at, own), sums[p.kBias] += dz;
    }
    const int affine_rows = p.is_affine * p.kAffineRows, first = p.rows() - p.summed_rows();
    for (int row = first; n.sums && row < p.rows(); ++row) {
      static_cast<float*>(partial)[(part * p.summed_rows() + row - first) * channels + channel] =
          row < affine_rows ? sums[row] : terms.value[row - affine_rows];
    }
  }
};

}  // namespace jaxconv::conv
