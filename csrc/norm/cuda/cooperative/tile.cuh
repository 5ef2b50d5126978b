// A block's place in its subgrid, and its threads' places in the tile.
//
// A thread has two jobs. It streams the rows of one column, which is kChannels channels wide. And
// thread c is the *keeper* of the tile's channel c: it loads the parameters, takes the channel's
// sums and works out its coefficients. The others wait for the keepers, so their work is kept
// short: indices are 32-bit, and a unit's loads start during the unit before it.
#pragma once

#include "norm/cuda/cooperative/ring.cuh"
#include "norm/cuda/prologue.cuh"

namespace jaxconv::norm {

// Of x and dx, and of the other tensors.
using X = cuda::Element<kShape.dtype>;
using Y = cuda::Element<kShape.result_dtype>;
// A thread's access has kVector elements, which span kChannels channels.
constexpr int kVector = kShape.vector, kChannels = kShape.channels_last ? kVector : 1;

using ColumnPrologue = CompiledPrologue<kChannels>;

struct Unit {
  int run, turn;  // the sample is number `turn` of its run
  int sample, slab;
  int64_t origin;  // of this thread's rows; kNoUnit past the subgrid's last unit
};

// A keeper's parameters, on their way from memory.
struct KeptParameters {
  cuda::PendingElement scale, bias, input_bias;
};

struct Tile {
  const Problem& p;
  const Tiling& t;
  const SharedLayout layout;

  int subgrid, member, row_part;
  int first_channel, channels;  // within the slab
  int first_row, rows;
  int column, lane;
  int kept_group;  // within the slab

  __device__ Tile(const Problem& p, const Tiling& t) : p(p), t(t), layout(t) {
    subgrid = blockIdx.x % t.subgrids;
    member = blockIdx.x / t.subgrids;
    row_part = member / t.channel_parts;
    first_channel = (member - row_part * t.channel_parts) * t.tile_channels;
    channels = min(t.tile_channels, t.slab_channels() - first_channel);
    first_row = row_part * t.tile_rows;
    rows = min(t.tile_rows, t.rows - first_row);
    const unsigned inner = kShape.channels_last ? t.columns : t.lanes;
    column = kShape.channels_last ? threadIdx.x % inner : threadIdx.x / inner;
    lane = kShape.channels_last ? threadIdx.x / inner : threadIdx.x % inner;
    kept_group = is_keeper() ? (first_channel + threadIdx.x) / t.group_channels : 0;
  }

  template <int kTensors>
  __device__ Ring<X, Y, kVector, kTensors> ring(const void* const (&sources)[kTensors]) const {
    return {p, sources, t, table<char>(layout.ring), own_rows(), own_stride()};
  }

  // The rows that this thread streams, and the elements from one to the next.
  __device__ int own_rows() const {
    const bool active = column * kChannels < channels && lane < t.lanes && lane < rows;
    return active ? (rows - lane - 1) / t.lanes + 1 : 0;
  }
  __device__ int64_t own_stride() const { return t.lanes * row_stride(); }

  template <class Entry>
  __device__ Entry* table(int offset) const {
    return reinterpret_cast<Entry*>(cuda::dynamic_shared_memory() + offset);
  }

  // Per-channel tables are [channel within the column][column], so a warp reads without conflicts.
  __device__ float4& kept_entry(int offset) const {
    return table<float4>(offset)[threadIdx.x % kChannels * t.columns + threadIdx.x / kChannels];
  }

  __device__ void read_column(int offset, float4 (&entries)[kChannels]) const {
#pragma unroll
    for (int i = 0; i < kChannels; ++i)
      entries[i] = table<float4>(offset)[i * t.columns + min(column, t.columns - 1)];
  }

  // Subgrids take turns at the slabs of each run of samples.
  __device__ Unit first_unit() const { return located({0, 0, 0, subgrid}); }

  __device__ Unit after(Unit u) const {
    if (++u.turn == t.run) u.turn = 0, u.slab += t.subgrids;
    return located(u);
  }

  // Of a channel and a row of the tile.
  __device__ int64_t offset(const Unit& u, int channel, int row) const {
    const int64_t channel_stride = kShape.channels_last ? 1 : p.positions;
    return u.sample * (p.positions * p.channels) +
           (u.slab * t.slab_channels() + first_channel + channel) * channel_stride +
           (first_row + row) * row_stride();
  }

  __device__ int positions() const { return rows * (kVector / kChannels); }

  __device__ bool is_keeper() const { return int(threadIdx.x) < channels; }
  __device__ int kept_channel(const Unit& u) const {
    return u.slab * t.slab_channels() + first_channel + threadIdx.x;
  }
  __device__ KeptParameters kept_parameters(const Unit& u) const {
    auto of = [&](const Parameter& from) {
      return cuda::PendingElement::of(from, u.sample, kept_channel(u));
    };
    return {of(p.epilogue.scale), of(p.epilogue.bias), of(p.input_bias)};
  }
  // Those of this thread's column.
  __device__ void load_coefficients(const Unit& u, Coefficients (&own)[kChannels]) const {
#pragma unroll
    for (int i = 0; i < kChannels; ++i)
      own[i] = cuda::coefficients_of(p.epilogue, u.sample, own_channel(u) + i);
  }
  __device__ ColumnPrologue prologue(const Unit& u) const {
    ColumnPrologue own(p.prologue);
    own.load(u.sample, [&](int i) { return own_channel(u) + i; });
    return own;
  }

  // An index into the statistics.
  __device__ int64_t first_group(const Unit& u) const {
    return u.sample * p.groups + u.slab * t.slab_groups;
  }

 private:
  __device__ int own_channel(const Unit& u) const {
    return u.slab * t.slab_channels() + first_channel +
           min(column * kChannels, channels - kChannels);
  }

  __device__ int64_t row_stride() const { return kShape.channels_last ? p.channels : kVector; }

  __device__ Unit located(Unit u) const {
    int runs = u.slab;
    u.slab = t.slabs.take(runs);
    u.run += runs;
    u.sample = u.run * t.run + u.turn;
    u.origin = u.sample < p.batch ? offset(u, column * kChannels, lane) : kNoUnit;
    return u;
  }
};

}  // namespace jaxconv::norm
