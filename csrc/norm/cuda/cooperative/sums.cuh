// Pairs of sums on their way from threads to channels to groups, always in the same order.
//
// Blocks of a subgrid meet in a mailbox in global memory. Entries start out as a NaN that no sum
// can be, so the data is its own flag: one store and one polled load, with no fence or atomic.
// Unlike a cluster, a subgrid can span the whole GPU, and needs nothing newer than sm_80.
#pragma once

#include "norm/cuda/cooperative/tile.cuh"

namespace jaxconv::norm {

class Sums {
  // A thread polls this many entries at once.
  static constexpr int kPolls = 4;
  static constexpr int kWarps = kThreads / cuda::kWarp;
  static constexpr int64_t kEmpty = -1;

 public:
  __device__ Sums(const Tile& tile, double2* mailbox)
      : tile_(tile), t_(tile.t), mailbox_(mailbox) {}

  // Empties the tables and the mailbox. It is best called while the first loads are in flight.
  __device__ void clear() const {
    for (int i = threadIdx.x; i < kWarps * t_.tile_channels; i += kThreads) {
      warp_sums()[i] = {0, 0};
    }
    if (t_.subgrid_size() == 1) return;
    const int64_t entries = tile_.p.batch * tile_.p.groups * (t_.subgrid_size() + 1);
    const double empty = __longlong_as_double(kEmpty);
#pragma unroll 1
    for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < entries; i += gridDim.x * kThreads) {
      mailbox_[i] = {empty, empty};
    }
    cuda::sync_grid();
  }

  // Adds up the threads of each column. Keepers get their channel's sums.
  template <class Total = float2>
  __device__ Total by_channel(float2 (&sums)[kChannels]) const {
    const bool interleaved = kShape.channels_last;
    const int lane = threadIdx.x % cuda::kWarp, stride = interleaved ? t_.columns : 1;
    // The threads from this one to the warp's end that may be in its column.
    const int reach = min(cuda::kWarp - lane, interleaved ? cuda::kWarp : t_.lanes - tile_.lane);
    for (int distance = stride; distance < cuda::kWarp; distance *= 2) {
#pragma unroll
      for (float2& sum : sums) {
        const float x = __shfl_down_sync(cuda::kAllLanes, sum.x, distance);
        const float y = __shfl_down_sync(cuda::kAllLanes, sum.y, distance);
        if (distance < reach) sum = {sum.x + x, sum.y + y};
      }
    }
    const bool leads = lane < stride || (!interleaved && tile_.lane == 0);
    if (leads && tile_.column < t_.columns) {
      float2* row = warp_sums() + threadIdx.x / cuda::kWarp * t_.tile_channels;
#pragma unroll
      for (int i = 0; i < kChannels; ++i) row[tile_.column * kChannels + i] = sums[i];
    }
    __syncthreads();
    Total total{0, 0};
    if (tile_.is_keeper()) {
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const float2 sum = warp_sums()[warp * t_.tile_channels + threadIdx.x];
        total = {total.x + sum.x, total.y + sum.y};
      }
    }
    return total;
  }

  // Adds up the keepers' `terms` over each group and the whole subgrid. Keepers get their group's
  // sums.
  __device__ double2 by_group(const Unit& unit, double2 terms) const {
    double2* channel_sums = tile_.table<double2>(tile_.layout.channel_sums);
    double2* group_sums = tile_.table<double2>(tile_.layout.group_sums);
    if (tile_.is_keeper()) channel_sums[threadIdx.x] = terms;
    __syncthreads();

    const Subwarp subwarp(t_.slab_groups);
    const bool has_group = subwarp.index < t_.slab_groups;
    double2 sum{0, 0};
    if (has_group) {
      const int begin = subwarp.index * t_.group_channels - tile_.first_channel;
      const int end = min(begin + t_.group_channels, tile_.channels);
      for (int c = max(begin, 0) + subwarp.rank; c < end; c += subwarp.size)
        add(sum, channel_sums[c]);
    }
    sum = subwarp.total(sum);
    if (t_.subgrid_size() > 1) sum = exchange(unit, subwarp, sum);
    if (has_group && subwarp.rank == 0) group_sums[subwarp.index] = sum;
    __syncthreads();
    return group_sums[tile_.kept_group];
  }

 private:
  // The threads of a warp that work on one of `count` items.
  struct Subwarp {
    int size, index, rank;

    __device__ explicit Subwarp(int count) {
      const int bits = min(__clz(count - 1) - __clz(kThreads - 1), 5);
      size = 1 << bits;
      index = threadIdx.x >> bits;
      rank = threadIdx.x & (size - 1);
    }

    __device__ double2 total(double2 sum) const {
      for (int distance = size / 2; distance > 0; distance /= 2) {
        add(sum, {__shfl_xor_sync(cuda::kAllLanes, sum.x, distance),
                  __shfl_xor_sync(cuda::kAllLanes, sum.y, distance)});
      }
      return sum;
    }
  };

  static __device__ void add(double2& sum, double2 term) { sum = {sum.x + term.x, sum.y + term.y}; }

  static __device__ void post(double2* entry, double2 sum) {
    auto not_empty = [](double v) { return __double_as_longlong(v) == kEmpty ? -v : v; };
    cuda::store_relaxed(entry, {not_empty(sum.x), not_empty(sum.y)});
  }

  // Waits for entries [begin, end) in steps of `step`, and adds them up.
  static __device__ double2 collect(const double2* entries, int begin, int end, int step) {
    double2 sum{0, 0};
    for (int i = begin; i < end;) {
      double2 polled[kPolls];
#pragma unroll
      for (int j = 0; j < kPolls; ++j) {
        polled[j] = i + j * step < end ? cuda::load_relaxed(entries + i + j * step) : double2{0, 0};
      }
      bool complete = true;
#pragma unroll
      for (double2 entry : polled) {
        complete &=
            __double_as_longlong(entry.x) != kEmpty && __double_as_longlong(entry.y) != kEmpty;
      }
      if (!complete) continue;
#pragma unroll
      for (double2 entry : polled) add(sum, entry);
      i += kPolls * step;
    }
    return sum;
  }

  // A group has one entry per member, and one for their total.
  __device__ double2 exchange(const Unit& unit, const Subwarp& subwarp, double2 sum) const {
    const int members = t_.subgrid_size();
    auto entries = [&](int group) {
      return mailbox_ + (tile_.first_group(unit) + group) * (members + 1);
    };
    const bool has_group = subwarp.index < t_.slab_groups;
    if (has_group && subwarp.rank == 0) post(entries(subwarp.index) + tile_.member, sum);

    // In a small subgrid, everyone reads everything.
    if (members <= 2 * kPolls * subwarp.size || t_.slab_groups == 1) {
      return subwarp.total(
          collect(entries(subwarp.index), subwarp.rank, has_group ? members : 0, subwarp.size));
    }
    // In a large one, members take turns at adding up a group for all.
    const Subwarp adders(ceil_div(t_.slab_groups, members));
    const int group = tile_.member + adders.index * members;
    const bool adds = group < t_.slab_groups;
    sum = adders.total(collect(entries(group), adders.rank, adds ? members : 0, adders.size));
    if (adds && adders.rank == 0) post(entries(group) + members, sum);
    return collect(entries(subwarp.index) + members, 0, has_group && subwarp.rank == 0, 1);
  }

  // [warp][channel]. Entries of columns that a warp does not have stay zero.
  __device__ float2* warp_sums() const { return tile_.table<float2>(tile_.layout.warp_sums); }

  const Tile& tile_;
  const Tiling& t_;
  double2* const mailbox_;
};

}  // namespace jaxconv::norm
