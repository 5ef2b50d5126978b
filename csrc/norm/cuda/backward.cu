// Group norm, backward. Bound by memory: x and dy are read once where a unit fits on the chip.
//
// With d = x - centre and dz the gradient of the activation's input, which is recomputed, the two
// per-channel sums of dz and dz * d give everything: dbias, dscale, and dx = gain * dz + slope * d
// + offset. Nothing divides by the scale, which may be zero. Ownership is as in forward.cu.
#include "norm/cuda/dispatch.cuh"
#include "norm/cuda/sums.cuh"

namespace jaxconv::norm {
namespace {

enum Tensor { kX, kDy, kResidual };

template <int kVector>
struct Recomputed {
  cuda::Floats<kVector> d, dz;
};

// `affine` holds each channel's centre, gain and bias.
template <class T, int kVector, int kChannels, class Row>
__device__ __forceinline__ Recomputed<kVector> recompute(const Problem& p, const Row& row,
                                                         const float4 (&affine)[kChannels]) {
  Recomputed<kVector> r{row[kX], row[kDy]};
#pragma unroll
  for (int i = 0; i < kVector; ++i) r.d[i] -= affine[i % kChannels].x;
  if (p.activation == Activation::kNone) return r;
  cuda::Floats<kVector> z;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    z[i] = fmaf(r.d[i], affine[i % kChannels].y, affine[i % kChannels].z);
  }
  if (p.residual) z += row[kResidual];
  r.dz = cuda::activation_gradient<T>(p.activation, z, r.dz);
  return r;
}

// A keeper's contribution to a parameter gradient. Within a run of samples it adds to its own.
template <class TileType>
__device__ void contribute(float* partial_sums, const TileType& tile, const Unit& unit, float sum) {
  if (!partial_sums || !tile.is_keeper()) return;
  const int run = int(unit.sample) / tile.t.run;
  float& entry = partial_sums[(int64_t(run) * tile.t.row_parts + tile.row_part) * tile.p.channels +
                              tile.kept_channel(unit)];
  entry = unit.sample == run * tile.t.run ? sum : entry + sum;
}

template <class T, int kVector, int kChannels>
__global__ void __launch_bounds__(kMaxThreads, kBackwardResidentThreads / kMaxThreads)
    team_backward(const __grid_constant__ Launch launch) {
  const Problem& p = launch.problem;
  const Tile<kVector, kChannels> tile(p, launch.tiling);
  const Sums sums(tile, launch.mailbox);
  auto ring = tile.template ring<T>({p.x, p.dy, p.residual});

  Unit unit = tile.unit(0);
  sums.start_around([&] { ring.fill(unit.origin); });
  for (int n = 1; unit.origin != kNoUnit; unit = tile.unit(n++)) {
    const int64_t next_origin = tile.unit(n).origin;
    float scale = 0, inverse_deviation = 0;
    if (tile.is_keeper()) {
      const int64_t channel = tile.kept_channel(unit);
      const float2 statistics =
          static_cast<const float2*>(p.statistics)[tile.first_group(unit) + tile.kept_group()];
      inverse_deviation = statistics.y;
      scale = cuda::load_channel(p.scale, unit.sample, channel, 1);
      tile.template table<float4>(tile.layout.before)[threadIdx.x] = {
          statistics.x - cuda::load_channel(p.input_bias, unit.sample, channel, 0),
          inverse_deviation * scale, cuda::load_channel(p.bias, unit.sample, channel, 0), 0};
    }
    __syncthreads();

    // Up: the sums of dz and dz * d.
    float4 affine[kChannels];
    tile.read_column(tile.layout.before, affine);
    float2 products[kChannels] = {};
    ring.wait_until_filled();
    ring.prefetch(next_origin, launch.tiling.prefetched);
    ring.ascend(unit.origin, [&](const auto& row) {
      const auto [d, dz] = recompute<T, kVector>(p, row, affine);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        products[i % kChannels].x += dz[i];
        products[i % kChannels].y += dz[i] * d[i];
      }
      if (p.dresidual) cuda::store(static_cast<T*>(p.dresidual) + row.offset, dz);
    });

    const float2 channel = sums.by_channel(products);
    const float dbias = channel.x, dscale = channel.y * inverse_deviation;
    contribute(launch.bias_sums, tile, unit, dbias);
    contribute(launch.scale_sums, tile, unit, dscale);
    if (!p.dx && !launch.input_bias_sums) {
      ring.fill(next_origin);
      continue;
    }
    const double2 group = sums.by_group(unit, {double(scale) * dbias, double(scale) * dscale});
    if (tile.is_keeper()) {
      const float weight = -inverse_deviation / float(p.positions * tile.group_channels);
      tile.template table<float4>(tile.layout.after)[threadIdx.x] = {
          weight * float(group.y) * inverse_deviation, weight * float(group.x), 0, 0};
    }
    __syncthreads();

    // Down: dx, whose sum is the gradient of the input bias.
    float4 line[kChannels];
    tile.read_column(tile.layout.after, line);
    float2 dx_sums[kChannels] = {};
    ring.descend(unit.origin, next_origin, [&](const auto& row) {
      const auto [d, dz] = recompute<T, kVector>(p, row, affine);
      cuda::Floats<kVector> dx;
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const int c = i % kChannels;
        dx[i] = fmaf(dz[i], affine[c].y, fmaf(d[i], line[c].x, line[c].y));
        dx_sums[c].x += dx[i];
      }
      if (p.dx) cuda::store(static_cast<T*>(p.dx) + row.offset, dx);
    });
    if (launch.input_bias_sums) {
      contribute(launch.input_bias_sums, tile, unit, sums.by_channel(dx_sums).x);
    }
  }
}

}  // namespace

void launch_backward(const Launch& launch, const Context& context) {
  with_access(launch, [&](auto access) {
    using A = decltype(access);
    cuda::launch(team_backward<typename A::T, A::kVector, A::kChannels>,
                 grid_of(launch.problem, launch.tiling), context, launch);
  });
}

}  // namespace jaxconv::norm
