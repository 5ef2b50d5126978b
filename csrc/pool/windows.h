// The pooling kernels of both back ends. Bound by memory, as long as overlapping windows hit a
// cache.
//
// A thread owns one vector of channels at one position of the tensor that is written, and keeps it
// in registers. So the backward pass *gathers* from the windows over its position: it needs no
// atomics and no zeros, and its sums have a fixed order. All indices count vectors.
#pragma once

#include <type_traits>

#include "device/divisor.h"
#include "pool/problem.h"

namespace jaxconv::pool {

// Of a byte.
JAXCONV_INLINE int count_bits(int byte) {
  const int pairs = byte - (byte >> 1 & 0x55), nibbles = (pairs & 0x33) + (pairs >> 2 & 0x33);
  return (nibbles + (nibbles >> 4)) & 0xf;
}

struct Span {
  int begin, end;
};

struct Line {
  Divisor input, output, stride;
  int kernel, padding;

  JAXCONV_INLINE int start(int window) const { return window * stride.value - padding; }

  JAXCONV_INLINE Span inputs_of(int window) const {
    return {greater(start(window), 0), lesser(start(window) + kernel, input.value)};
  }

  JAXCONV_INLINE Span windows_over(int position) const {
    const int reached = position + padding;
    return {stride.quotient(greater(reached - kernel + stride.value, 0)),
            lesser(stride.quotient(reached) + 1, output.value)};
  }
};

struct Point {
  int along[conv::kMaxRank];
};

struct Windows {
  Line lines[conv::kMaxRank];
  Divisor columns;  // vectors at each position
  int count;        // of the vectors to write
  bool takes_mean;
  double factor;
  const void* source;
  void *target, *choice;

  explicit Windows(const Problem& p)
      : columns(int(p.columns())),
        count(int(p.backward ? p.input_vectors() : p.output_vectors())),
        takes_mean(p.reduction == Reduction::kMean),
        factor(p.factor),
        source(p.source),
        target(p.target),
        choice(p.choice) {
    for (int i = 0; i < conv::kMaxRank; ++i) {
      const conv::Axis& a = p.geometry.axes[i];
      lines[i] = {int(a.input), int(a.output), int(a.stride), int(a.kernel), int(a.pad_low)};
    }
  }

  JAXCONV_INLINE int tap(const Point& position, const Point& window) const {
    int tap = 0;
    for (int i = 0; i < conv::kMaxRank; ++i)
      tap = tap * lines[i].kernel + position.along[i] - lines[i].start(window.along[i]);
    return tap;
  }

  // What each of a window's taps counts for in a sum or a mean.
  template <class Real>
  JAXCONV_INLINE Real weight(const Point& window) const {
    if (!takes_mean) return Real(factor);
    int taps = 1;
    for (int i = 0; i < conv::kMaxRank; ++i) {
      const Span inside = lines[i].inputs_of(window.along[i]);
      taps *= greater(inside.end - inside.begin, 0);
    }
    return Real(factor) / taps;
  }
};

// `Memory` loads and stores vectors, and their choices as the bytes of an integer.
template <class Memory, bool kIsBackward, Reduction kReduction>
class Thread {
  using Real = typename Memory::Real;
  using Values = typename Memory::Values;
  static constexpr int kVector = Memory::kVector;
  static constexpr bool kIsShared = kReduction == Reduction::kSharedMax,
                        kIsMax = kIsShared || kReduction == Reduction::kMax;

 public:
  JAXCONV_KERNEL_INLINE Thread(const Windows& w, int index) : w_(w), index_(index) {
    column_ = w.columns.take(index);
    for (int i = conv::kMaxRank - 1; i >= 0; --i)
      own_.along[i] = (kIsBackward ? w.lines[i].input : w.lines[i].output).take(index);
    sample_ = index;
  }

  JAXCONV_KERNEL_INLINE void run() const {
    Memory::store(w_.target, index_, kIsBackward ? gradient() : kIsMax ? maximum() : sum());
  }

 private:
  // Over the inputs of the thread's window or, going backward, the windows over its position.
  template <class Body>
  JAXCONV_KERNEL_INLINE void for_each_source(Body&& body) const {
    Span spans[conv::kMaxRank];
    int sizes[conv::kMaxRank];
    for (int i = 0; i < conv::kMaxRank; ++i) {
      const Line& line = w_.lines[i];
      spans[i] = kIsBackward ? line.windows_over(own_.along[i]) : line.inputs_of(own_.along[i]);
      sizes[i] = (kIsBackward ? line.output : line.input).value;
    }
    for (int d = spans[0].begin; d < spans[0].end; ++d) {
      for (int h = spans[1].begin; h < spans[1].end; ++h) {
        const int row = ((sample_ * sizes[0] + d) * sizes[1] + h) * sizes[2];
        for (int i = spans[2].begin; i < spans[2].end; ++i)
          body(Point{{d, h, i}}, (row + i) * w_.columns.value + column_);
      }
    }
  }

  // As in lax, the first of equal taps is chosen unless they share, and the padding is minus
  // infinity.
  JAXCONV_KERNEL_INLINE Values maximum() const {
    Values best;
    int taps[kVector] = {};
    for (int c = 0; c < kVector; ++c) best[c] = -Real(__builtin_huge_valf());
    for_each_source([&](const Point& position, int index) {
      const Values x = Memory::load(w_.source, index);
      const int tap = w_.tap(position, own_);
      for (int c = 0; c < kVector; ++c) {
        const bool wins = !(x[c] <= best[c]) & (best[c] == best[c]);  // A NaN wins, and stays.
        if constexpr (kIsShared)
          taps[c] = (wins ? 0 : taps[c]) | ((wins ? x[c] : best[c]) == x[c]) << tap;
        else
          taps[c] = wins ? tap : taps[c];
        best[c] = wins ? x[c] : best[c];
      }
    });
    if (w_.choice) {
      uint64_t choices = 0;
      for (int c = 0; c < kVector; ++c) choices |= uint64_t(taps[c]) << 8 * c;
      Memory::store_choices(w_.choice, index_, choices);
    }
    return best;
  }

  JAXCONV_KERNEL_INLINE Values sum() const {
    Values total{};
    for_each_source([&](const Point&, int index) {
      const Values x = Memory::load(w_.source, index);
      for (int c = 0; c < kVector; ++c) total[c] += x[c];
    });
    const Real weight = w_.weight<Real>(own_);
    for (int c = 0; c < kVector; ++c) total[c] *= weight;
    return total;
  }

  JAXCONV_KERNEL_INLINE Values gradient() const {
    Values total{};
    for_each_source([&](const Point& window, int index) {
      const Values dy = Memory::load(w_.source, index);
      if constexpr (kIsMax) {
        const uint64_t choices = Memory::load_choices(w_.choice, index);
        const int tap = w_.tap(own_, window);
        for (int c = 0; c < kVector; ++c)
          total[c] += share_of(tap, uint8_t(choices >> 8 * c), dy[c]);
      } else {
        const Real weight = w_.weight<Real>(window);
        for (int c = 0; c < kVector; ++c) total[c] += dy[c] * weight;
      }
    });
    return total;
  }

  static JAXCONV_KERNEL_INLINE Real share_of(int tap, int choice, Real dy) {
    if constexpr (!kIsShared) return choice == tap ? dy : 0;
    return choice >> tap & 1 ? dy / count_bits(choice) : 0;
  }

  const Windows& w_;
  const int index_;
  int sample_, column_;
  Point own_;
};

// Calls `body` with the Tag of the problem's Thread, for elements of type T.
template <template <class, int> class Memory, class T, class Body>
void with_thread(const Problem& p, Body&& body) {
  auto with_flag = [](bool flag, auto&& then) {
    flag ? then(std::true_type{}) : then(std::false_type{});
  };
  with_flag(p.vector() > 1, [&](auto is_wide) {
    using Access = Memory<T, decltype(is_wide)::value ? 16 / sizeof(T) : 1>;
    with_flag(p.backward, [&](auto is_backward) {
      constexpr bool kIsBackward = decltype(is_backward)::value;
      if (p.reduction == Reduction::kMax)
        return body(Tag<Thread<Access, kIsBackward, Reduction::kMax>>{});
      if (p.is_max()) return body(Tag<Thread<Access, kIsBackward, Reduction::kSharedMax>>{});
      body(Tag<Thread<Access, kIsBackward, Reduction::kSum>>{});
    });
  });
}

}  // namespace jaxconv::pool
