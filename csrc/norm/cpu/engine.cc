// Group norm on the CPU. A first sweep over some tiles sums, the sums become coefficients in
// float64, and a second sweep writes the result while the tiles are still in a cache.
//
// If a slab of groups fits a core's own cache, each thread takes slabs through all samples alone.
// Otherwise all threads share the tiles of a wave of samples, which fits the common cache.
#include "norm/engine.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "device/cpu/parallel.h"
#include "device/cpu/scalars.h"
#include "norm/cpu/rows.h"
#include "norm/cpu/tile.h"
#include "norm/shift.h"

namespace jaxconv::norm {
namespace {

constexpr int64_t kWaveBytes = 4 << 20, kTileBytes = 128 << 10;
// A tile's sums are in the accumulator's dtype, so their length is bounded to keep them accurate.
constexpr int64_t kLeastRows = 64, kMostRows = 512, kMostPositionsPerChannel = 1024;
// A wave's tables take at most this fraction of the input, unless it is a single sample.
constexpr int kInputBytesPerTableByte = 32;

// A slab of one sample is at most this large, and there must be this many to keep threads busy.
constexpr int64_t kSlabBytes = 512 << 10, kLeastSlabs = 4, kCacheLine = 64;

// The widest slab that qualifies, preferably of several cache lines a row; or all groups.
int64_t choose_slab(const Problem& p) {
  constexpr int64_t kWideEnough = 16 * kCacheLine;
  int64_t best = p.groups;
  for (int64_t groups = 1; groups * kLeastSlabs <= p.groups; ++groups) {
    const int64_t bytes = groups * p.group_size() * size_of(p.dtype);
    const int64_t line = p.channels_last ? bytes / p.positions : bytes;
    if (bytes > kSlabBytes) break;
    if (line < 4 * kCacheLine || (p.channels_last && line % kCacheLine)) continue;
    best = groups;
    if (line >= kWideEnough) break;
  }
  return best;
}

struct Cut {
  int64_t slab_groups;
  int64_t tile_positions, tile_channels, chunks;
  int64_t table_rows;  // per sample: the coefficients, then two rows of sums for each chunk
  int64_t wave;        // samples

  explicit Cut(const Problem& p) : slab_groups(choose_slab(p)) {
    const int64_t element = size_of(p.dtype), tile = kTileBytes / element;
    tile_positions =
        lesser(p.positions, p.channels_last ? std::clamp(tile / p.channels, kLeastRows, kMostRows)
                                            : kMostPositionsPerChannel);
    tile_channels = p.channels_last ? p.channels : ceil_div(tile, tile_positions);
    chunks = ceil_div(p.positions, tile_positions);
    table_rows = kCoefficients + 2 * chunks;
    const int64_t sample = p.positions * p.channels * element;
    const int64_t affordable = p.batch * sample / (kInputBytesPerTableByte * table_bytes(p));
    wave = std::clamp<int64_t>(lesser(kWaveBytes / sample, affordable), 1,
                               slab_groups < p.groups ? 1 : p.batch);
  }

  int64_t table_bytes(const Problem& p) const {
    return table_rows * p.channels * size_of(accumulator_of(p.dtype));
  }
};

// Runs one slab. Slabs use different columns of the same tables.
template <class T>
class Runner {
  using Real = cpu::RealOf<T>;

 public:
  Runner(const Problem& p, const Cut& cut, int64_t slab, double* totals, void* tables,
         const Context& context)
      : p_(p),
        cut_(cut),
        context_(context),
        first_group_(slab * cut.slab_groups),
        end_group_(lesser(first_group_ + cut.slab_groups, p.groups)),
        totals_(totals),
        tables_(static_cast<Real*>(tables)) {}

  void run() {
    for (first_ = 0; first_ < p_.batch; first_ += cut_.wave) {
      samples_ = lesser(cut_.wave, p_.batch - first_);
      p_.backward ? backward() : forward();
    }
  }

 private:
  void forward() {
    for_samples([&](int64_t n) { choose_shifts(n); });
    sweep(Sweep::kMoments);
    std::atomic<bool> has_moved = false;
    for_samples([&](int64_t n) {
      if (correct_shifts(n)) has_moved = true;
    });
    if (has_moved) sweep(Sweep::kMoments);
    for_samples([&](int64_t n) {
      for (int64_t group = first_group_; group < end_group_; ++group) normalise(n, group);
    });
    if (p_.y) sweep(Sweep::kOutput);
  }

  void backward() {
    for_samples([&](int64_t n) {
      for (int64_t g = first_group_; g < end_group_; ++g)
        set_affine(n, g, statistics(n, g).mean.value, statistics(n, g).inverse_deviation);
    });
    sweep(Sweep::kProducts);
    double* totals = totals_;
    accumulate(p_.dbias, totals, [&](int64_t n, int64_t c) { return sum(n, 0, c); });
    accumulate(p_.dscale, totals, [&](int64_t n, int64_t c) {
      return products(n, c) * statistics(n, c / p_.group_channels()).inverse_deviation;
    });
    if (!p_.dx && !p_.dinput_bias) return;
    for_samples([&](int64_t n) {
      for (int64_t group = first_group_; group < end_group_; ++group) set_line(n, group);
    });
    sweep(Sweep::kGradient);
    accumulate(p_.dinput_bias, totals, [&](int64_t n, int64_t c) { return sum(n, 0, c); });
  }

  void choose_shifts(int64_t n) {
    const T* x = static_cast<const T*>(p_.x) + n * p_.positions * p_.channels;
    for (int64_t c = first_channel_; c < end_channel_; ++c) {
      auto at = [&](int64_t i) {
        return Real(x[p_.channels_last ? i * p_.channels + c : c * p_.positions + i]);
      };
      row(n, kCentre)[c] = shift_among(at(0), at(p_.positions / 2), at(p_.positions - 1));
    }
  }

  // A tile may hold a whole channel, so a group of one is always summed again.
  bool correct_shifts(int64_t n) {
    bool has_moved = false;
    for (int64_t c = first_channel_; c < end_channel_; ++c) {
      const double deviations = sum(n, 0, c);
      if (group_channels_ > 1 && !is_far_off<double>(deviations, sum(n, 1, c), p_.positions))
        continue;
      row(n, kCentre)[c] += deviations / p_.positions, has_moved = true;
    }
    return has_moved;
  }

  void normalise(int64_t n, int64_t group) {
    auto shift = [&](int64_t c) {
      return row(n, kCentre)[c] + cpu::load_channel(p_.input_bias, n, c, 0);
    };
    const double origin = shift(begin(group));
    double first = 0, second = 0;  // about the origin
    for (int64_t c = begin(group); c < begin(group + 1); ++c) {
      const double k = shift(c) - origin, deviations = sum(n, 0, c);
      first += deviations + p_.positions * k;
      second += sum(n, 1, c) + k * (2 * deviations + p_.positions * k);
    }
    first /= p_.group_size();
    const double centre = p_.takes_no_mean ? -origin : first;  // also about the origin
    const double spread = second / p_.group_size() - centre * (2 * first - centre);
    const Real mean = origin + centre, variance = spread < 0 ? 0 : spread;
    const Real inverse_deviation =
        p_.root.capped(1 / std::sqrt((spread < 0 ? 0 : spread) + p_.root.epsilon));
    const Real remainder = (origin - mean) + centre;
    p_.statistics.store<Real>(n * p_.groups + group, {{mean, remainder}, inverse_deviation});
    if (p_.moments) pair(p_.moments, n, group)[0] = mean, pair(p_.moments, n, group)[1] = variance;
    set_affine(n, group, mean, inverse_deviation);
  }

  void set_affine(int64_t n, int64_t group, Real mean, Real inverse_deviation) {
    for (int64_t c = begin(group); c < begin(group + 1); ++c) {
      row(n, kCentre)[c] = mean - cpu::load_channel(p_.input_bias, n, c, 0);
      row(n, kGain)[c] = inverse_deviation * cpu::load_channel(p_.epilogue.scale, n, c, 1);
      row(n, kBias)[c] = cpu::load_channel(p_.epilogue.bias, n, c, 0);
    }
  }

  void set_line(int64_t n, int64_t group) {
    double offset = 0, slope = 0;
    for (int64_t c = begin(group); c < begin(group + 1); ++c) {
      offset -= row(n, kGain)[c] * sum(n, 0, c);
      slope -= row(n, kGain)[c] * products(n, c);
    }
    if (p_.takes_no_mean) offset = 0;
    const double inverse_deviation = statistics(n, group).inverse_deviation;
    slope *=
        p_.root.as<Real>().is_capped(inverse_deviation) ? 0 : inverse_deviation * inverse_deviation;
    for (int64_t c = begin(group); c < begin(group + 1); ++c) {
      row(n, kOffset)[c] = (offset - slope * remainder(n, c)) / p_.group_size();
      row(n, kSlope)[c] = slope / p_.group_size();
    }
  }

  // Of a channel's centre.
  Real remainder(int64_t n, int64_t c) const {
    const Real input_bias = cpu::load_channel(p_.input_bias, n, c, 0);
    return statistics(n, c / group_channels_).mean.plus(-input_bias).remainder;
  }

  // The sum of dz times x's distance from its exact mean.
  double products(int64_t n, int64_t c) const {
    return sum(n, 1, c) - remainder(n, c) * sum(n, 0, c);
  }

  // Adds the wave's samples to a gradient in order, using the next row of `totals`.
  template <class Term>
  void accumulate(const Parameter& gradient, double*& totals, Term&& term) {
    if (!gradient) return;
    for (int64_t n = first_; n < first_ + samples_; ++n) {
      for (int64_t c = first_channel_; c < end_channel_; ++c) totals[c] += term(n, c);
      if ((n + 1) % gradient.samples_per_instance) continue;
      for (int64_t c = first_channel_; c < end_channel_; ++c) {
        cpu::store_element(gradient, gradient.offset(n) + c, std::exchange(totals[c], 0));
      }
    }
    totals += p_.channels;
  }

  template <class Body>
  void for_samples(Body&& body) {
    constexpr int64_t kChannelsPerTask = 4096;  // Less is not worth waking a thread for.
    const int64_t step = ceil_div(kChannelsPerTask, p_.channels);
    cpu::parallel_for(context_, ceil_div(samples_, step), [&](int64_t task) {
      for (int64_t i = task * step; i < lesser(task * step + step, samples_); ++i) body(first_ + i);
    });
  }

  void sweep(Sweep which) {
    const int64_t strips = ceil_div(end_channel_ - first_channel_, cut_.tile_channels);
    cpu::with_best_isa([&](auto isa) {
      cpu::parallel_for(context_, samples_ * strips * cut_.chunks, [&](int64_t task) {
        const int64_t n = first_ + task / (strips * cut_.chunks), chunk = task % cut_.chunks;
        const int64_t position = chunk * cut_.tile_positions;
        const int64_t channel = task / cut_.chunks % strips * cut_.tile_channels + first_channel_;
        sweep_tile<decltype(isa)::value>(
            which, p_,
            {n, position, lesser(position + cut_.tile_positions, p_.positions), channel,
             lesser(channel + cut_.tile_channels, end_channel_), row(n, 0),
             row(n, kCoefficients + 2 * chunk)});
      });
    });
  }

  int64_t begin(int64_t group) const { return group * group_channels_; }

  Real* row(int64_t n, int64_t index) const {
    return tables_ + ((n - first_) * cut_.table_rows + index) * p_.channels;
  }

  // The last sweep's first or second sum of a channel.
  double sum(int64_t n, int which, int64_t c) const {
    double total = 0;
    for (int64_t chunk = 0; chunk < cut_.chunks; ++chunk)
      total += row(n, kCoefficients + 2 * chunk + which)[c];
    return total;
  }

  Real* pair(void* table, int64_t n, int64_t group) const {
    return static_cast<Real*>(table) + 2 * (n * p_.groups + group);
  }
  Statistics<Real> statistics(int64_t n, int64_t group) const {
    return p_.statistics.load<Real>(n * p_.groups + group);
  }

  const Problem& p_;
  const Cut& cut_;
  const Context& context_;
  const int64_t first_group_, end_group_, group_channels_ = p_.group_channels();
  const int64_t first_channel_ = begin(first_group_), end_channel_ = begin(end_group_);
  double* totals_;
  Real* tables_;
  int64_t first_ = 0, samples_ = 0;  // of the wave
};

CallPlan plan(const Problem& p) {
  if (rows::takes(p)) return {{"simd-rows"}, "", rows::workspace_size(p)};
  const Cut cut(p);
  const int64_t totals = p.gradient_count() * p.channels * sizeof(double);
  return {
      {"simd"},
      "",
      {round_up(totals, kWorkspaceAlignment), ceil_div(cut.wave * cut.table_bytes(p), p.batch)}};
}

void run(const Problem& p, Workspace workspace, const Context& context) {
  // A program of 0.1.0 may have less workspace than the rows need.
  if (rows::takes(p) && rows::fits(p, workspace)) return rows::run(p, workspace, context);
  const Cut cut(p);
  double* totals = workspace.take<double>(p.gradient_count() * p.channels);
  std::fill_n(totals, p.gradient_count() * p.channels, 0);
  void* tables = workspace.take(cut.wave * cut.table_bytes(p));
  const int64_t slabs = ceil_div(p.groups, cut.slab_groups);
  const Context alone{Platform::kCpu};
  cpu::best_isa();  // It may throw, which a task must not.
  cpu::with_dtype(p.dtype, [&](auto tag) {
    cpu::parallel_for(context, slabs, [&](int64_t slab) {
      Runner<typename decltype(tag)::Type>(p, cut, slab, totals, tables,
                                           slabs > 1 ? alone : context)
          .run();
    });
  });
}

}  // namespace

const Engine kCpuEngine{plan, run};

}  // namespace jaxconv::norm
