// Group norm, forward. Bound by memory: x is read once where a unit fits on the chip.
//
// A subgrid of blocks holds a unit in shared memory (tiling.h). Each thread keeps its column's
// sums, and later its coefficients, in registers. Sums are float32 about a shift (norm/shift.h);
// they are widened to float64 before shifts are undone, so a large mean costs no accuracy.
#include "norm/cuda/cooperative/sums.cuh"
#include "norm/shift.h"

namespace jaxconv::norm {

enum Tensor { kX, kResidual };

// What a keeper needs of a unit.
struct Kept {
  KeptParameters parameters;
  X values[3];

  __device__ void load(const Tile& tile, const Unit& unit) {
    if (!tile.is_keeper() || unit.origin == kNoUnit) return;
    parameters = tile.kept_parameters(unit);
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      values[i] = static_cast<const X*>(
          tile.p.x)[stored_at(tile.p, tile.offset(unit, threadIdx.x, (tile.rows - 1) * i / 2))];
    }
  }

  __device__ float shift(const Tile& tile, const Unit& unit) const {
    const int channel = tile.is_keeper() ? tile.kept_channel(unit) : 0;
    const auto prologue = prologue_of_channel(tile.p.prologue, unit.sample, channel);
    auto at = [&](int i) { return prologue(float(values[i]), 0); };
    return shift_among(at(0), at(1), at(2));
  }
};

// A thread's sums of (x - shift) and of its square, for the shifts that the keepers have shared.
struct Moments {
  float4 shifts[kChannels];
  float2 sums[kChannels] = {};

  __device__ __forceinline__ explicit Moments(const Tile& tile) {
    tile.read_column(tile.layout.before, shifts);
  }

  __device__ __forceinline__ void add(const cuda::Floats<kVector>& x) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float deviation = x[i] - shifts[i % kChannels].x;
      sums[i % kChannels].x += deviation;
      sums[i % kChannels].y += deviation * deviation;
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kResidentThreads / kThreads)
    jaxconv_norm_cooperative_forward(const __grid_constant__ Launch launch) {
  const Problem& p = launch.problem;
  const Tiling& t = launch.tiling;
  const Tile tile(p, t);
  const Sums sums(tile, launch.mailbox);
  const cuda::CompiledActivator<Y> activator(p.epilogue);
  auto ring = tile.ring({p.x, kShape.has_residual ? p.epilogue.residual.data : nullptr});

  Unit unit = tile.first_unit();
  Kept kept{};
  kept.load(tile, unit);
  ring.fill(unit.origin);
  sums.clear();
  while (unit.origin != kNoUnit) {
    const Unit next = tile.after(unit);
    const ColumnPrologue prologue = tile.prologue(unit);
    float shift = kept.shift(tile, unit);
    const float scale = kept.parameters.scale.value(p.epilogue.scale, 1);
    const float bias = kept.parameters.bias.value(p.epilogue.bias, 0);
    const float input_bias = kept.parameters.input_bias.value(p.input_bias, 0);
    if (tile.is_keeper()) tile.kept_entry(tile.layout.before).x = shift;
    __syncthreads();
    kept.load(tile, next);

    Moments moments(tile);
    ring.first_visit(unit.origin, next.origin,
                     [&](const auto& row) { moments.add(prologue(row[kX])); });
    double2 about_shift = sums.by_channel<double2>(moments.sums);
    // Each block has shifts of its own, so the rest of the subgrid need not know of this.
    if (__syncthreads_or(is_far_off<float>(about_shift.x, about_shift.y, tile.positions()))) {
      shift += float(about_shift.x) / tile.positions();
      if (tile.is_keeper()) tile.kept_entry(tile.layout.before).x = shift;
      __syncthreads();
      Moments again(tile);
#pragma unroll 2
      for (int row = 0; row < tile.own_rows(); ++row)
        again.add(prologue(cuda::load<kVector>(
            static_cast<const X*>(p.x) + stored_at(p, unit.origin + row * tile.own_stride()))));
      about_shift = sums.by_channel<double2>(again.sums);
    }

    Coefficients coefficients[kChannels];
    tile.load_coefficients(unit, coefficients);
    const double k = double(shift) + input_bias, count = tile.positions();
    const double2 total = sums.by_group(
        unit, {about_shift.x + count * k, about_shift.y + k * (2.0 * about_shift.x + count * k)});
    if (tile.is_keeper()) {
      const double exact_mean = p.takes_no_mean ? 0 : total.x * t.inverse_size;
      const double spread = total.y * t.inverse_size - exact_mean * exact_mean;
      const double variance = spread < 0 ? 0 : spread;
      const float mean = float(exact_mean);
      const float inverse_deviation =
          p.root.as<float>().capped(rsqrtf(float(variance + p.root.epsilon)));
      tile.kept_entry(tile.layout.after) = {mean - input_bias, inverse_deviation * scale, bias, 0};
      const bool starts_group =
          tile.first_channel + threadIdx.x == tile.kept_group * t.group_channels;
      if (tile.row_part == 0 && starts_group) {
        const int64_t group = tile.first_group(unit) + tile.kept_group;
        p.statistics.store<float>(group, {{mean, float(exact_mean - mean)}, inverse_deviation});
        if (p.moments) static_cast<float2*>(p.moments)[group] = {mean, float(variance)};
      }
    }
    __syncthreads();
    if (!p.y) {
      ring.fill(next.origin);
      unit = next;
      continue;
    }

    // y = activation((x - centre) * gain + bias + residual).
    float4 affine[kChannels];
    tile.read_column(tile.layout.after, affine);
    ring.second_visit(unit.origin, next.origin, [&](const auto& row) {
      auto z = prologue(row[kX]);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const float4 c = affine[i % kChannels];
        z[i] = fmaf(z[i] - c.x, c.y, c.z);
      }
      if (kShape.has_residual) z += row[kResidual];
#pragma unroll
      for (int i = 0; i < kVector; ++i) z[i] = activator.value(z[i], coefficients[i % kChannels]);
      cuda::store(static_cast<Y*>(p.y) + row.offset, z);
    });
    unit = next;
  }
}

}  // namespace jaxconv::norm
