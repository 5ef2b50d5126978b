// Group norm, forward. Bound by memory: x is read once where a unit fits on the chip.
//
// A team of blocks holds a unit in shared memory (tiling.h). Each thread keeps its column's sums,
// and later its coefficients, in registers. Sums are float32 about a shift taken from the data;
// they are widened to float64 before shifts are undone, so a large mean costs no accuracy.
#include "norm/cuda/dispatch.cuh"
#include "norm/cuda/sums.cuh"

namespace jaxconv::norm {
namespace {

enum Tensor { kX, kResidual };

// The median of three of the kept channel's values, which one outlier cannot spoil.
template <class T, class TileType>
__device__ float typical_value(const TileType& tile, const Unit& unit) {
  auto at = [&](int64_t row) {
    return float(static_cast<const T*>(tile.p.x)[tile.offset(unit, threadIdx.x, row)]);
  };
  const float a = at(0), b = at(tile.rows / 2), c = at(tile.rows - 1);
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

template <class T, int kVector, int kChannels>
__global__ void __launch_bounds__(kMaxThreads, kForwardResidentThreads / kMaxThreads)
    team_forward(const __grid_constant__ Launch launch) {
  const Problem& p = launch.problem;
  const Tile<kVector, kChannels> tile(p, launch.tiling);
  const Sums sums(tile, launch.mailbox);
  auto ring = tile.template ring<T>({p.x, p.residual});

  Unit unit = tile.unit(0);
  sums.start_around([&] { ring.fill(unit.origin); });
  for (int n = 1; unit.origin != kNoUnit; ++n) {
    const Unit next = tile.unit(n);
    float shift = 0, scale = 0, bias = 0, input_bias = 0;
    if (tile.is_keeper()) {
      const int64_t channel = tile.kept_channel(unit);
      shift = typical_value<T>(tile, unit);
      scale = cuda::load_channel(p.scale, unit.sample, channel, 1);
      bias = cuda::load_channel(p.bias, unit.sample, channel, 0);
      input_bias = cuda::load_channel(p.input_bias, unit.sample, channel, 0);
      tile.template table<float4>(tile.layout.before)[threadIdx.x].x = shift;
    }
    __syncthreads();

    // Up: the sums of (x - shift) and of its square.
    float4 shifts[kChannels];
    tile.read_column(tile.layout.before, shifts);
    float2 moments[kChannels] = {};
    ring.wait_until_filled();
    ring.prefetch(next.origin, launch.tiling.prefetched);
    ring.ascend(unit.origin, [&](const auto& row) {
      const auto x = row[kX];
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const float deviation = x[i] - shifts[i % kChannels].x;
        moments[i % kChannels].x += deviation;
        moments[i % kChannels].y += deviation * deviation;
      }
    });

    const float2 about_shift = sums.by_channel(moments);
    const double k = double(shift) + input_bias, count = double(tile.positions());
    const double2 total = sums.by_group(
        unit, {about_shift.x + count * k, about_shift.y + k * (2.0 * about_shift.x + count * k)});
    if (tile.is_keeper()) {
      const double size = double(p.positions * tile.group_channels), exact_mean = total.x / size;
      const double variance = total.y / size - exact_mean * exact_mean;
      const float mean = float(exact_mean);
      const float inverse_deviation = float(rsqrt((variance < 0 ? 0 : variance) + p.epsilon));
      tile.template table<float4>(tile.layout.after)[threadIdx.x] = {
          mean - input_bias, inverse_deviation * scale, bias, 0};
      const bool starts_group = (tile.first_channel + threadIdx.x) % tile.group_channels == 0;
      if (p.statistics && tile.row_part == 0 && starts_group) {
        static_cast<float2*>(p.statistics)[tile.first_group(unit) + tile.kept_group()] = {
            mean, inverse_deviation};
      }
    }
    __syncthreads();

    // Down: y = activation((x - centre) * gain + bias + residual).
    float4 affine[kChannels];
    tile.read_column(tile.layout.after, affine);
    ring.descend(unit.origin, next.origin, [&](const auto& row) {
      auto z = row[kX];
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const float4 c = affine[i % kChannels];
        z[i] = fmaf(z[i] - c.x, c.y, c.z);
      }
      if (p.residual) z += row[kResidual];
      cuda::store(static_cast<T*>(p.y) + row.offset, cuda::activate<T>(p.activation, z));
    });
    unit = next;
  }
}

}  // namespace

void launch_forward(const Launch& launch, const Context& context) {
  with_access(launch, [&](auto access) {
    using A = decltype(access);
    cuda::launch(team_forward<typename A::T, A::kVector, A::kChannels>,
                 grid_of(launch.problem, launch.tiling), context, launch);
  });
}

}  // namespace jaxconv::norm
