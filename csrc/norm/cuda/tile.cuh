// A block's place in its team, and its threads' places in the tile.
//
// A thread has two jobs. It streams the rows of one column, which is kChannels channels wide. And
// thread c is the *keeper* of the tile's channel c: it loads the parameters, takes the channel's
// sums and works out its coefficients.
#pragma once

#include "norm/cuda/ring.cuh"

namespace jaxconv::norm {

struct Unit {
  int64_t sample;
  int slab;
  int64_t origin;  // of this thread's rows; kNoUnit past the team's last unit
};

template <int kVector, int kChannels>
struct Tile {
  const Problem& p;
  const Tiling& t;
  const SharedLayout layout;

  int team, member, row_part;
  int group_channels, slab_channels;
  int first_channel, channels;  // within the slab
  int64_t first_row, rows;
  int column, lane;
  int64_t channel_stride, row_stride;

  __device__ Tile(const Problem& p, const Tiling& t) : p(p), t(t), layout(t) {
    // Teams alternate, so blocks that share a multiprocessor tend to be in different phases.
    team = blockIdx.x % t.teams;
    member = blockIdx.x / t.teams;
    row_part = member / t.channel_parts;
    group_channels = int(p.group_channels());
    slab_channels = t.slab_groups * group_channels;
    first_channel = member % t.channel_parts * t.tile_channels;
    channels = min(t.tile_channels, slab_channels - first_channel);
    first_row = row_part * t.tile_rows;
    rows = lesser(t.tile_rows, t.rows - first_row);
    column = p.channels_last ? threadIdx.x % t.columns : threadIdx.x / t.lanes;
    lane = p.channels_last ? threadIdx.x / t.columns : threadIdx.x % t.lanes;
    channel_stride = p.channels_last ? 1 : p.positions;
    row_stride = p.channels_last ? p.channels : kVector;
  }

  template <class T, int kTensors>
  __device__ Ring<T, kVector, kTensors> ring(const void* const (&sources)[kTensors]) const {
    const bool active = column * kChannels < channels && lane < t.lanes && lane < rows;
    return {sources, t, table<char>(layout.ring), active ? int(ceil_div(rows - lane, t.lanes)) : 0,
            t.lanes * row_stride};
  }

  template <class Entry>
  __device__ Entry* table(int offset) const {
    return reinterpret_cast<Entry*>(cuda::dynamic_shared_memory() + offset);
  }

  // The entries of a per-channel table that belong to this thread's column.
  __device__ void read_column(int offset, float4 (&entries)[kChannels]) const {
    const float4* first = table<float4>(offset) + min(column, t.columns - 1) * kChannels;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) entries[i] = first[i];
  }

  // The team's n-th unit.
  __device__ Unit unit(int n) const {
    const int64_t job = team + int64_t(n / t.run) * t.teams, run = job / t.slabs;
    Unit u{run * t.run + n % t.run, int(job - run * t.slabs), kNoUnit};
    if (u.sample < p.batch) u.origin = offset(u, column * kChannels, lane);
    return u;
  }

  // Of a channel and a row of the tile.
  __device__ int64_t offset(const Unit& u, int channel, int64_t row) const {
    return u.sample * p.positions * p.channels +
           (u.slab * int64_t(slab_channels) + first_channel + channel) * channel_stride +
           (first_row + row) * row_stride;
  }

  __device__ int64_t positions() const { return rows * (kVector / kChannels); }

  __device__ bool is_keeper() const { return int(threadIdx.x) < channels; }
  __device__ int64_t kept_channel(const Unit& u) const {
    return u.slab * int64_t(slab_channels) + first_channel + threadIdx.x;
  }
  // Within the slab.
  __device__ int kept_group() const { return (first_channel + threadIdx.x) / group_channels; }
  // An index into the statistics.
  __device__ int64_t first_group(const Unit& u) const {
    return u.sample * p.groups + u.slab * t.slab_groups;
  }
};

}  // namespace jaxconv::norm
