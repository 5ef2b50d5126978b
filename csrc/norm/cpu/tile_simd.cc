// A norm's passes over a tile, bound by memory. A *column* is a run of vectors that share their
// coefficients, which stay in registers along with the sums: a few positions of a vector of
// channels if channels come last, and else all positions of one channel.
#include "device/cpu/activator.h"
#include "norm/cpu/elements.h"
#include "norm/cpu/tile.h"

namespace jaxconv::norm {
namespace {

// Channels last: so many rows are read side by side.
constexpr int kRowsPerColumn = 8;
// Channels first: how far ahead memory is asked for. Channels last, it is the next rows.
constexpr int kPrefetchBytes = 2048;

template <class T, Sweep kSweep>
class Column {
  using Data = cpu::Simd<cpu::RealOf<T>>;
  using V = typename Data::V;

 public:
  V first{}, second{};  // the sums

  template <class Load>
  JAXCONV_INLINE Column(const Problem& p, Load&& coefficient)
      : p_(p),
        activator_(p.epilogue),
        centre_(coefficient(kCentre)),
        gain_(coefficient(kGain)),
        bias_(coefficient(kBias)),
        slope_(coefficient(kSlope)),
        offset_(coefficient(kOffset)) {}

  template <class Lanes>
  JAXCONV_INLINE void visit(int64_t at, Lanes lanes, int64_t ahead) {
    auto load = [&](const void* from, DType dtype) {
      return with_elements<T>(dtype, [&](auto tag) {
        using Element = typename decltype(tag)::Type;
        __builtin_prefetch(static_cast<const Element*>(from) + at + ahead, 0, 2);
        return cpu::Simd<Element>::load(static_cast<const Element*>(from) + at, lanes);
      });
    };
    auto store = [&](void* to, DType dtype, V value) {
      with_elements<T>(dtype, [&](auto tag) {
        using Element = typename decltype(tag)::Type;
        __builtin_prefetch(static_cast<Element*>(to) + at + ahead, 1, 2);
        cpu::Simd<Element>::store(static_cast<Element*>(to) + at, value, lanes);
      });
    };
    const V d = Data::keep(load(p_.x, p_.dtype) - centre_, lanes);
    if constexpr (kSweep == Sweep::kMoments) {
      first += d, second += d * d;
      return;
    }
    V z = d * gain_ + bias_;
    if (p_.epilogue.residual)
      z = z * typename Data::Real(p_.affine_weight) +
          load(p_.epilogue.residual.data, p_.result_dtype);
    if constexpr (kSweep == Sweep::kOutput)
      return store(p_.y, p_.result_dtype, activator_.value(z));
    const V dz = activator_.gradient(z, load(p_.dy, p_.result_dtype));
    if constexpr (kSweep == Sweep::kProducts) {
      first += dz, second += dz * d;
      if (p_.dresidual) store(p_.dresidual.data, p_.result_dtype, dz);
    } else {
      const V dx = dz * gain_ + (d * slope_ + offset_);
      first += Data::keep(dx, lanes);
      if (p_.dx) store(p_.dx.data, p_.dtype, p_.dskip ? dx + load(p_.dskip.data, p_.dtype) : dx);
    }
  }

 private:
  const Problem& p_;
  const cpu::AnyActivator<cpu::RealOf<T>> activator_;
  const V centre_, gain_, bias_, slope_, offset_;
};

template <class T, Sweep kSweep>
__attribute__((flatten, noinline)) void run(const Problem p, const CpuTile tile) {
  using Real = cpu::RealOf<T>;
  using Wide = cpu::Simd<Real>;
  const Real* table = static_cast<const Real*>(tile.table);
  Real *firsts = static_cast<Real*>(tile.sums), *seconds = firsts + p.channels;
  const int64_t origin = tile.sample * p.positions * p.channels;
  constexpr bool kSums = kSweep != Sweep::kOutput;

  if (!p.channels_last) {
    for (int64_t c = tile.first_channel; c < tile.end_channel; ++c) {
      Column<T, kSweep> column(p,
                               [&](int row) { return Wide::splat(table[row * p.channels + c]); });
      const int64_t line = origin + c * p.positions;
      Wide::for_each(line + tile.first_position, line + tile.end_position,
                     [&](int64_t at, auto lanes) {
                       column.visit(at, lanes, kPrefetchBytes / size_of(p.dtype));
                     });
      if (kSums) firsts[c] = Wide::total(column.first), seconds[c] = Wide::total(column.second);
    }
    return;
  }
  const int64_t ahead = kRowsPerColumn * p.channels;
  for (int64_t top = tile.first_position; top < tile.end_position; top += kRowsPerColumn) {
    const int64_t bottom = lesser(top + kRowsPerColumn, tile.end_position);
    Wide::for_each(tile.first_channel, tile.end_channel, [&](int64_t c, auto lanes) {
      Column<T, kSweep> column(
          p, [&](int row) { return Wide::load(table + row * p.channels + c, lanes); });
      for (int64_t row = top; row < bottom; ++row)
        column.visit(origin + row * p.channels + c, lanes, ahead);
      if (!kSums) return;
      if (top != tile.first_position) {
        column.first += Wide::load(firsts + c, lanes);
        column.second += Wide::load(seconds + c, lanes);
      }
      Wide::store(firsts + c, column.first, lanes);
      Wide::store(seconds + c, column.second, lanes);
    });
  }
}

}  // namespace

template <>
void sweep_tile<cpu::kThisIsa>(Sweep sweep, const Problem& p, const CpuTile& tile) {
  with_data(p, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    switch (sweep) {
      case Sweep::kMoments: return run<T, Sweep::kMoments>(p, tile);
      case Sweep::kOutput: return run<T, Sweep::kOutput>(p, tile);
      case Sweep::kProducts: return run<T, Sweep::kProducts>(p, tile);
      case Sweep::kGradient: return run<T, Sweep::kGradient>(p, tile);
    }
  });
}

}  // namespace jaxconv::norm
