#include "norm/cuda/tiling.h"

#include <algorithm>
#include <vector>

namespace jaxconv::norm {
namespace {

constexpr int kAccessBytes = 16;
// A slab this wide uses whole cache lines; half of it still uses whole DRAM bursts.
constexpr int kCoalescedBytes = 128, kSectorBytes = 32;
// Channels first, this many threads read a channel's consecutive rows.
constexpr int kCoalescedLanes = 16;
// Cutting rows finer than this costs more in exchange than it gains in parallelism.
constexpr int kMinRowsPerThread = 4;
// Partial sums may take this fraction of the input before blocks add up runs of samples.
constexpr int kInputBytesPerPartialByte = 28;
// About what DRAM delivers during one exchange.
constexpr int kPrefetchedChunks = 1;

int vector_size(const Problem& p) {
  const int full = kAccessBytes / size_of(p.dtype);
  return (p.channels_last ? p.channels : p.positions) % full == 0 ? full : 1;
}

// Shared memory for one row of every thread.
int slot_bytes(const Problem& p, const Tiling& t) {
  const int tensors = 1 + p.backward + p.has_residual;
  return tensors * t.threads * std::max(t.vector * size_of(p.dtype), 4);
}

int run_length(const Problem& p) {
  const int64_t wanted = ceil_div(p.gradient_count() * sizeof(float) * kInputBytesPerPartialByte,
                                  p.positions * size_of(p.dtype));
  const int64_t together = p.samples_summed_together();
  for (int64_t run = std::max<int64_t>(wanted, 1); run <= std::min(together, 4 * wanted); ++run) {
    if (together % run == 0) return int(run);
  }
  return 1;
}

class Planner {
 public:
  Planner(const Problem& problem, const cuda::Device& device, const Overrides& overrides)
      : p_(problem), overrides_(overrides) {
    base_.vector = vector_size(p_);
    base_.threads = overrides.threads ? overrides.threads : kMaxThreads;
    base_.rows = p_.channels_last ? p_.positions : p_.positions / base_.vector;
    base_.run = run_length(p_);
    base_.group_channels = int(p_.group_channels());
    base_.inverse_size = 1.0 / p_.group_size();
    channels_per_column_ = p_.channels_last ? base_.vector : 1;
    int blocks = kResidentThreads / base_.threads;
    if (overrides.blocks_per_multiprocessor) {
      blocks = std::min(blocks, overrides.blocks_per_multiprocessor);
    }
    // Cards with little shared memory trade blocks for room.
    constexpr int kLeastSharedBytesPerThread = 280;
    while (blocks > 1 &&
           device.shared_bytes_per_block(blocks) < kLeastSharedBytesPerThread * base_.threads) {
      --blocks;
    }
    capacity_ = blocks * device.multiprocessors;
    shared_bytes_ = device.shared_bytes_per_block(blocks);
  }

  // Takes the narrowest slab that coalesces, then widens it while a single block holds it and
  // there are enough units to fill the device.
  std::optional<Tiling> choose(int64_t workspace) const {
    std::optional<Tiling> best;
    bool coalesced = false;
    for (int groups = 1; groups <= std::min<int64_t>(p_.groups, base_.threads); ++groups) {
      const int64_t channels = groups * p_.group_channels();
      if (p_.groups % groups || channels % channels_per_column_) continue;
      if (overrides_.slab_groups && groups != overrides_.slab_groups) continue;
      const std::optional<Tiling> t = with_slab(groups, workspace);
      if (!t) continue;
      if (coalesced) {
        const bool fills_device = 4 * jobs(*t) >= 3 * capacity_;
        if (t->team_size() > 1 || !fits(*t) || !fills_device) break;
        if (!coalesces(*t)) continue;
      }
      if (best && t->channel_parts > best->channel_parts && best->slab_groups > 1) break;
      best = t;
      coalesced = coalesces(*t);
    }
    return best;
  }

 private:
  int64_t jobs(const Tiling& t) const { return p_.batch / t.run * t.slabs; }

  bool fits(const Tiling& t) const { return t.tile_rows <= int64_t(t.slots) * t.lanes; }

  bool coalesces(const Tiling& t) const {
    if (!p_.channels_last) return true;
    const int64_t bytes = t.slab_groups * p_.group_channels() * size_of(p_.dtype);
    if (bytes % kSectorBytes) return bytes >= 3 * kCoalescedBytes / 2;
    // Where doubling the slab would push the unit off the chip, half a line is the better deal.
    const bool fills_chip = 2 * t.team_size() > capacity_ && t.tile_rows * 2 > t.slots * t.lanes;
    return bytes >= kCoalescedBytes || (2 * bytes >= kCoalescedBytes && fills_chip && fits(t));
  }

  std::optional<Tiling> with_slab(int groups, int64_t workspace) const {
    Tiling t = base_;
    t.slab_groups = groups;
    t.slabs = int(p_.groups / groups);
    if (!split_channels(t)) return std::nullopt;
    t.slots = (shared_bytes_ - SharedLayout(t).ring) / slot_bytes(p_, t);
    if (t.slots < kRingChunks) return std::nullopt;
    split_rows(t);
    while (workspace_bytes(p_, t) > workspace) {
      if (t.row_parts == 1) return std::nullopt;
      set_row_parts(t, t.row_parts / 2);
    }
    const int steps = ceil_div(t.tile_rows, t.lanes);
    t.chunk_rows = fits(t) ? ceil_div(steps, kRingChunks) : t.slots / kRingChunks;
    t.chunks = std::max(ceil_div(steps, t.chunk_rows), kRingChunks);
    t.slots = std::min(steps, t.chunk_rows * kRingChunks);
    t.prefetched = overrides_.prefetched < 0 ? kPrefetchedChunks : overrides_.prefetched;
    return t;
  }

  // One thread looks after each of a tile's channels, which caps their number.
  bool split_channels(Tiling& t) const {
    const int64_t columns = t.slab_groups * p_.group_channels() / channels_per_column_;
    const int64_t most = t.threads / channels_per_column_;
    if (ceil_div(columns, most) > capacity_) return false;
    int64_t wanted = most;
    if (!p_.channels_last) {
      const int64_t lanes = std::clamp<int64_t>(t.rows / kMinRowsPerThread, 1, kCoalescedLanes);
      wanted = std::max(t.threads / lanes, ceil_div(columns, capacity_));
    }
    t.columns = int(ceil_div(columns, ceil_div(columns, wanted)));
    t.channel_parts = int(ceil_div(columns, t.columns));
    t.tile_channels = t.columns * channels_per_column_;
    t.lanes = t.threads / t.columns;
    if (!p_.channels_last && t.lanes > 2) t.lanes -= t.lanes % 2;  // whole sectors
    return true;
  }

  // As few blocks per unit as hold it, and then as many more as are left over.
  void split_rows(Tiling& t) const {
    const int64_t most = capacity_ / t.channel_parts;
    const int64_t least = std::min(ceil_div(int64_t(t.rows), t.lanes * t.slots), most);
    const int64_t rounds = ceil_div(jobs(t), most / least);
    t.teams = int(ceil_div(jobs(t), rounds));
    const int64_t worthwhile = t.rows / (t.lanes * kMinRowsPerThread);
    const bool stay_alone = least == 1 && 3 * t.teams > most;
    set_row_parts(t, stay_alone ? 1 : std::max(least, std::min(most / t.teams, worthwhile)));
  }

  void set_row_parts(Tiling& t, int64_t parts) const {
    t.tile_rows = ceil_div(t.rows, parts);
    if (!p_.channels_last) t.tile_rows = round_up(t.tile_rows, 2);  // whole sectors
    t.row_parts = int(ceil_div(t.rows, t.tile_rows));
  }

  const Problem& p_;
  const Overrides& overrides_;
  Tiling base_{};
  int channels_per_column_;
  int64_t capacity_;  // blocks that are resident at once
  int shared_bytes_;  // per block
};

}  // namespace

std::optional<Tiling> choose_tiling(const Problem& problem, const cuda::Device& device,
                                    int64_t workspace_bytes, const Overrides& overrides) {
  return Planner(problem, device, overrides).choose(workspace_bytes);
}

cuda::Grid grid_of(const Problem& p, const Tiling& t) {
  return {int64_t(t.teams) * t.team_size(), t.threads,
          SharedLayout(t).ring + t.slots * slot_bytes(p, t), t.team_size() > 1};
}

int64_t mailbox_entries(const Problem& p, const Tiling& t) {
  return t.team_size() == 1 ? 0 : p.batch * p.groups * (t.team_size() + 1);
}

int64_t partial_rows(const Problem& p, const Tiling& t) { return p.batch / t.run * t.row_parts; }

int64_t workspace_bytes(const Problem& p, const Tiling& t) {
  const int64_t partials = p.gradient_count() * partial_rows(p, t) * p.channels;
  return mailbox_entries(p, t) * sizeof(double2) + partials * sizeof(float);
}

}  // namespace jaxconv::norm
