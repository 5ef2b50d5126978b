// Chooses how the cooperative kernels cut up a problem.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "norm/cuda/cooperative/launch.h"

namespace jaxconv::norm {
namespace {

constexpr int kAccessBytes = 16;
// Channels first, this many threads read a channel's consecutive rows.
constexpr int kCoalescedLanes = 16;
// Cutting rows finer than this costs more in exchange than it gains in parallelism.
constexpr int kMinRowsPerThread = 4;
// The workspace should stay below this fraction of the input. To that end, blocks add up the
// gradients of small samples in runs.
constexpr int kInputBytesPerWorkspaceByte = 22;

// The cost model, in microseconds on an H100. Only ratios matter, so it serves other GPUs too.
constexpr double kBytesPerMicrosecond = 3e6, kMultiprocessorBytesPerMicrosecond = 23e3;
// What a block loses on each unit, and more in a subgrid. It waits longer beside a second block.
constexpr double kLostAlone = 0.9, kLostInSubgrid = 0.5, kLostPerDoubling = 0.45;
constexpr double kLostBesideAnother = 1.85;
// Rows that are read twice cost this share of a first read, while they stay within this much of L2.
constexpr double kL2Share = 0.95, kL2Bytes = 20e6;
// Reading a slab in contiguous pieces of this many bytes takes twice as long. The loss falls with
// the square of their length, and pieces that split sectors also waste part of one. It is less for
// whole DRAM bursts whose neighbours other subgrids read at the same time, until the subgrids drift
// apart.
constexpr double kHalfSpeedPiece = 22, kHalfSpeedPieceInCompany = 15.5, kDriftPerRound = 0.3;
// Rows shorter than a cache line lose this share more.
constexpr double kShortRowWaste = 0.05;
constexpr int kSectorBytes = 32, kBurstBytes = 64, kLineBytes = 128;

// The tensors that are read besides x.
int other_reads(const Problem& p) { return p.backward + (p.epilogue.residual || p.dskip); }

// Shared memory for one row of every thread.
int slot_bytes(const Problem& p, const Tiling& t) {
  auto bytes = [&](DType dtype) { return kThreads * std::max(t.vector * size_of(dtype), 4); };
  return bytes(p.dtype) + other_reads(p) * bytes(p.result_dtype);
}

int run_length(const Problem& p) {
  const int64_t wanted = ceil_div(p.gradient_count() * sizeof(float) * kInputBytesPerWorkspaceByte,
                                  p.positions * size_of(p.dtype));
  const int64_t together = p.samples_summed_together();
  for (int64_t run = std::max<int64_t>(wanted, 1); run <= std::min(together, 4 * wanted); ++run) {
    if (together % run == 0) return int(run);
  }
  return 1;
}

class Planner {
 public:
  Planner(const Problem& problem, const cuda::Device& device, int64_t workspace,
          const Overrides& overrides)
      : p_(problem), device_(device), workspace_(workspace), overrides_(overrides) {
    base_.vector = vector_size(p_);
    base_.rows = int(p_.channels_last ? p_.positions : p_.positions / base_.vector);
    base_.run = run_length(p_);
    base_.group_channels = int(p_.group_channels());
    base_.inverse_size = 1.0 / p_.group_size();
    channels_per_column_ = p_.channels_last ? base_.vector : 1;
  }

  std::optional<Tiling> choose() {
    for (blocks_ = 1; blocks_ * kThreads <= kResidentThreads; ++blocks_) {
      if (overrides_.blocks_per_multiprocessor && blocks_ != overrides_.blocks_per_multiprocessor)
        continue;
      capacity_ = blocks_ * device_.multiprocessors;
      for (int groups = 1; groups <= std::min<int64_t>(p_.groups, kThreads); ++groups) {
        if (p_.groups % groups || groups * p_.group_channels() % channels_per_column_) continue;
        if (!overrides_.slab_groups || groups == overrides_.slab_groups) consider_slab(groups);
      }
    }
    return best_;
  }

 private:
  int64_t jobs(const Tiling& t) const { return p_.batch / t.run * t.slabs.value; }

  void consider_slab(int groups) {
    Tiling t = base_;
    t.slab_groups = groups;
    t.slabs = int(p_.groups / groups);
    if (!split_channels(t)) return;
    t.slots = (device_.shared_bytes_per_block(blocks_) - SharedLayout(t).ring) / slot_bytes(p_, t);
    if (t.slots < kRingChunks) return;
    // Subgrids that just hold a unit, smaller ones that read some rows twice, and larger ones.
    const int64_t most = capacity_ / t.channel_parts;
    const int64_t holding = overrides_.is_alone ? 1 : ceil_div(t.rows, t.lanes * t.slots);
    for (int quarters : {4, 3, 6}) {
      if (overrides_.subgrid_quarters && quarters != overrides_.subgrid_quarters) continue;
      const int64_t least = std::min(ceil_div(quarters * holding, 4), most);
      t.subgrids = int(ceil_div(jobs(t), ceil_div(jobs(t), most / least)));
      const int64_t worthwhile = t.rows / (t.lanes * kMinRowsPerThread);
      consider(t, least);
      consider(t, std::max(least, std::min(most / t.subgrids, worthwhile)));
    }
  }

  void consider(Tiling t, int64_t row_parts) {
    if (overrides_.is_alone && row_parts * t.channel_parts > 1) return;
    for (set_row_parts(t, row_parts); workspace_bytes(p_, t) > workspace_;
         set_row_parts(t, t.row_parts / 2)) {
      if (t.row_parts == 1) return;
    }
    const int steps = ceil_div(t.tile_rows, t.lanes);
    t.chunk_rows = steps <= t.slots ? ceil_div(steps, kRingChunks) : t.slots / kRingChunks;
    t.chunks = std::max(ceil_div(steps, t.chunk_rows), kRingChunks);
    t.slots = std::min(steps, t.chunk_rows * kRingChunks);
    if (const double time = microseconds(t, steps); time < best_time_) best_time_ = time, best_ = t;
  }

  double microseconds(const Tiling& t, int steps) const {
    const int element = size_of(p_.dtype), reads = 1 + other_reads(p_);
    const double tensor = double(p_.batch) * p_.positions * p_.channels * element;
    const int64_t rounds = ceil_div(jobs(t), t.subgrids) * t.run,
                  grid = t.subgrids * t.subgrid_size();
    const int64_t load = ceil_div(grid, device_.multiprocessors);

    const double twice = reads * (1 - double(t.slots) / steps);
    const double in_l2 = std::min(kL2Bytes * rounds / (twice * tensor + 1), 1.0);
    const double passes = reads + 1 + twice * (1 - in_l2 * (1 - kL2Share));
    const int64_t piece =
        element * (p_.channels_last ? t.tile_channels : int64_t(t.tile_rows) * t.vector);
    const bool whole = p_.channels_last && t.tile_channels == p_.channels;
    const double split = piece % kSectorBytes ? 0.5 * kSectorBytes / piece : 0;
    const bool in_company = piece % kBurstBytes == 0 && t.subgrids >= t.slabs.value;
    const double half_speed =
        in_company ? std::min(kHalfSpeedPieceInCompany + kDriftPerRound * rounds, kHalfSpeedPiece)
                   : kHalfSpeedPiece;
    const double short_rows = p_.channels_last && piece < kLineBytes ? kShortRowWaste : 0;
    const double waste = whole ? 0 : std::pow(half_speed / piece, 2) + split + short_rows;

    const double memory = tensor * passes * (1 + waste) / kBytesPerMicrosecond;
    const double busiest = double(rounds) * load * steps * kThreads * kAccessBytes * (reads + 1) /
                           kMultiprocessorBytesPerMicrosecond;
    const double lost = (kLostAlone + (t.subgrid_size() > 1) * kLostInSubgrid +
                         kLostPerDoubling * std::log2(t.subgrid_size())) *
                        (load > 1 ? kLostBesideAnother : 1);
    const bool frugal = workspace_bytes(p_, t) * kInputBytesPerWorkspaceByte <= tensor;
    return (std::max(memory, busiest) + rounds * lost) * (frugal ? 1 : 1.5);
  }

  // One thread looks after each of a tile's channels, which caps their number.
  bool split_channels(Tiling& t) const {
    const int64_t columns = t.slab_groups * p_.group_channels() / channels_per_column_;
    const int64_t most = kThreads / channels_per_column_;
    if (ceil_div(columns, most) > capacity_) return false;
    int64_t wanted = most;
    if (!p_.channels_last) {
      const int64_t lanes = std::clamp<int64_t>(t.rows / kMinRowsPerThread, 1, kCoalescedLanes);
      wanted = std::max(kThreads / lanes, ceil_div(columns, capacity_));
    }
    t.columns = int(ceil_div(columns, ceil_div(columns, wanted)));
    t.channel_parts = int(ceil_div(columns, t.columns));
    t.tile_channels = t.columns * channels_per_column_;
    t.lanes = kThreads / t.columns;
    if (!p_.channels_last && t.lanes > 2) t.lanes -= t.lanes % 2;  // whole sectors
    return true;
  }

  void set_row_parts(Tiling& t, int64_t parts) const {
    t.tile_rows = ceil_div(t.rows, parts);
    if (!p_.channels_last) t.tile_rows = round_up(t.tile_rows, 2);  // whole sectors
    t.row_parts = int(ceil_div(t.rows, t.tile_rows));
  }

  const Problem& p_;
  const cuda::Device& device_;
  const int64_t workspace_;
  const Overrides& overrides_;
  Tiling base_{};
  int channels_per_column_;
  int blocks_;        // per multiprocessor
  int64_t capacity_;  // blocks that are resident at once
  std::optional<Tiling> best_;
  double best_time_ = 1e300;
};

}  // namespace

int vector_size(const Problem& p) {
  return int(std::gcd(p.channels_last ? p.channels : p.positions / p.outer.value,
                      p.widest_access(p.channels_last)));
}

std::optional<Tiling> choose_tiling(const Problem& problem, const cuda::Device& device,
                                    int64_t workspace_bytes, const Overrides& overrides) {
  return Planner(problem, device, workspace_bytes, overrides).choose();
}

cuda::Grid grid_of(const Problem& p, const Tiling& t) {
  return {int64_t(t.subgrids) * t.subgrid_size(), kThreads,
          SharedLayout(t).ring + t.slots * slot_bytes(p, t), t.subgrid_size() > 1};
}

int64_t mailbox_entries(const Problem& p, const Tiling& t) {
  return t.subgrid_size() == 1 ? 0 : p.batch * p.groups * (t.subgrid_size() + 1);
}

int64_t partial_rows(const Problem& p, const Tiling& t) { return p.batch / t.run * t.row_parts; }

int64_t workspace_bytes(const Problem& p, const Tiling& t) {
  const int64_t partials = p.gradient_count() * partial_rows(p, t) * p.channels;
  return mailbox_entries(p, t) * sizeof(double2) + partials * sizeof(float);
}

}  // namespace jaxconv::norm
