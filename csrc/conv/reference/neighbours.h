// A pass's work for its neighbours, in plain kernels around a plan that does not do it. Host and
// device code.
//
// A thread takes one channel of a *part* of a sample's positions.
#pragma once

#include "conv/neighbours.h"
#include "device/interpreter.h"
#include "device/moments.h"

namespace jaxconv::conv {

struct Apart {
  enum Job { kActivate, kMeasure, kDifferentiate };
  static constexpr int kPartPositions = 128;

  Job job;
  DType dtype;
  Neighbours neighbours;
  int64_t batch, positions, channels;
  const void* from;
  void* to;
  void* partial = nullptr;  // a row for each part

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
  JAXCONV_KERNEL_INLINE void through_prologue(int64_t sample, int64_t part, int64_t channel,
                                              int64_t begin, int64_t end) const {
    const Neighbours& n = neighbours;
    const Prologue& p = n.prologue;
    const Interpreter activator(p.program, p.slope), derivative(p.derivative, p.slope);
    auto row = [&](int index) {
      return read<float>(p.table.data, p.table.offset(sample) + index * channels + channel);
    };
    const float offset = p.is_affine ? row(p.kOffset) : 0, scale = p.is_affine ? row(p.kScale) : 1,
                bias = p.is_affine ? row(p.kBias) : 0;
    Coefficients coefficients{}, terms{};
    for (int i = 0; i < p.program.coefficients; ++i)
      coefficients.value[i] = row(p.is_affine * p.kAffineRows + i);
    float affine[2] = {};
    for (int64_t at = begin; at < end; at += channels) {
      const float centred = read<T>(job == kActivate ? from : n.x.data, at) + offset;
      const float z = fmaf(centred, scale, bias);
      if (void* h = job == kActivate ? to : n.activated.data)
        static_cast<T*>(h)[at] = T(activator.value(z, coefficients));
      if (job == kActivate) continue;
      const float exact = derivative.gradient(z, read<T>(from, at), coefficients, terms),
                  dz = float(T(exact));
      static_cast<T*>(to)[at] = T(n.dskip ? exact + read<T>(n.dskip.data, at) : dz);
      affine[0] += dz * centred, affine[1] += dz;
    }
    for (int i = 0; n.sums && i < p.summed_rows(); ++i) {
      static_cast<float*>(partial)[(part * p.summed_rows() + i) * channels + channel] =
          i < 2 * p.is_affine ? affine[i] : terms.value[i - 2 * p.is_affine];
    }
  }
};

}  // namespace jaxconv::conv
