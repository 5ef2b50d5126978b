// Group norm, backward. Bound by memory: x and dy are read once where a unit fits on the chip.
//
// With d = x - centre and dz the gradient of the activation's input, which is recomputed, the two
// per-channel sums of dz and dz * d give everything: dbias, dscale, and dx = gain * dz + slope * d
// + offset. Nothing divides by the scale, which may be zero. Ownership is as in forward.cuh.
#include "norm/cuda/cooperative/sums.cuh"

namespace jaxconv::norm {

enum Tensor { kX, kDy, kResidual, kDskip = kResidual };

using Finer = std::conditional_t<(sizeof(X) > sizeof(Y)), X, Y>;

__device__ constexpr bool wants(int gradient) { return kShape.wanted_gradients >> gradient & 1; }

struct Recomputed {
  cuda::Floats<kVector> d, dz;
};

// `affine` holds each channel's centre, and the gain and the bias of z. It adds to `sums`.
template <class Row>
__device__ __forceinline__ Recomputed recompute(const Problem& p, const Row& row,
                                                const ColumnPrologue& prologue,
                                                const float4 (&affine)[kChannels],
                                                const Coefficients (&coefficients)[kChannels],
                                                Coefficients (&sums)[kChannels]) {
  const cuda::CompiledActivator<Finer> activator(p.epilogue);
  Recomputed r{prologue(row[kX]), row[kDy]};
  cuda::Floats<kVector> z;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const float4 c = affine[i % kChannels];
    r.d[i] -= c.x;
    z[i] = fmaf(r.d[i], c.y, c.z);
  }
  if (kShape.has_residual) {
    z = z * p.affine_weight;
    z += row[kResidual];
  }
#pragma unroll
  for (int i = 0; i < kVector; ++i)
    r.dz[i] = activator.gradient(z[i], r.dz[i], coefficients[i % kChannels], sums[i % kChannels]);
  return r;
}

// What a keeper needs of a unit.
struct Kept {
  KeptParameters parameters;
  Statistics<float> statistics;

  __device__ void load(const Tile& tile, const Unit& unit) {
    if (!tile.is_keeper() || unit.origin == kNoUnit) return;
    parameters = tile.kept_parameters(unit);
    statistics = tile.p.statistics.load<float>(tile.first_group(unit) + tile.kept_group);
  }
};

// A keeper's share of a parameter gradient, added up over a run of samples.
struct Share {
  float total = 0;

  __device__ void add(const Tile& tile, const Unit& unit, float sum, float* partial_sums) {
    total = unit.turn == 0 ? sum : total + sum;
    if (!tile.is_keeper() || unit.turn + 1 < tile.t.run) return;
    const int64_t row = int64_t(unit.run) * tile.t.row_parts + tile.row_part;
    partial_sums[row * tile.p.channels + tile.kept_channel(unit)] = total;
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kResidentThreads / kThreads)
    jaxconv_norm_cooperative_backward(const __grid_constant__ Launch launch) {
  const Problem& p = launch.problem;
  const Tiling& t = launch.tiling;
  const Tile tile(p, t);
  const Sums sums(tile, launch.mailbox);
  const void* added = kShape.has_dskip      ? p.dskip.data
                      : kShape.has_residual ? p.epilogue.residual.data
                                            : nullptr;
  auto ring = tile.ring({p.x, p.dy, added});
  Share shares[kGradients];
  Unit unit = tile.first_unit(), next;
  auto add_share = [&](int gradient, float sum) {
    if (wants(gradient)) shares[gradient].add(tile, unit, sum, launch.sums.rows[gradient]);
  };
  auto add_shares = [&](int first, const Coefficients(&own)[kChannels]) {
#pragma unroll
    for (int k = 0; k < kMaxCoefficients; k += 2) {
      if (!wants(first + k) && !wants(first + k + 1)) continue;
      float2 pairs[kChannels];
#pragma unroll
      for (int i = 0; i < kChannels; ++i) pairs[i] = {own[i].value[k], own[i].value[k + 1]};
      const float2 pair = sums.by_channel(pairs);
      add_share(first + k, pair.x), add_share(first + k + 1, pair.y);
      __syncthreads();
    }
  };
  Kept kept{};
  kept.load(tile, unit);
  ring.fill(unit.origin);
  sums.clear();
  for (; unit.origin != kNoUnit; unit = next) {
    next = tile.after(unit);
    const float scale = kept.parameters.scale.value(p.epilogue.scale, 1),
                inverse_deviation = kept.statistics.inverse_deviation;
    const auto centre =
        kept.statistics.mean.plus(-kept.parameters.input_bias.value(p.input_bias, 0));
    if (tile.is_keeper()) {
      tile.kept_entry(tile.layout.before) = {centre.value, inverse_deviation * scale,
                                             kept.parameters.bias.value(p.epilogue.bias, 0), 0};
    }
    __syncthreads();
    kept.load(tile, next);

    Coefficients coefficients[kChannels], coefficient_sums[kChannels] = {};
    tile.load_coefficients(unit, coefficients);
    ColumnPrologue prologue = tile.prologue(unit);

    // The sums of dz and dz * d.
    float4 affine[kChannels];
    tile.read_column(tile.layout.before, affine);
    float2 products[kChannels] = {};
    ring.first_visit(unit.origin, next.origin, [&](const auto& row) {
      const auto [d, dz] = recompute(p, row, prologue, affine, coefficients, coefficient_sums);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        products[i % kChannels].x += dz[i];
        products[i % kChannels].y += dz[i] * d[i];
      }
      if (kShape.wants_dresidual) cuda::store(static_cast<Y*>(p.dresidual.data) + row.offset, dz);
    });
    add_shares(kDcoefficient, coefficient_sums);
    const float2 channel = sums.by_channel(products);
    const float dbias = channel.x,
                dscale = fmaf(-centre.remainder, dbias, channel.y) * inverse_deviation;
    add_share(kDbias, dbias);
    add_share(kDscale, dscale);
    if (!kShape.wants_dx && !(kShape.wanted_gradients & kSumsOfDx)) {
      ring.fill(next.origin);
      continue;
    }
    const double2 group = sums.by_group(unit, {double(scale) * dbias, double(scale) * dscale});
    if (tile.is_keeper()) {
      const float weight = -inverse_deviation * float(t.inverse_size);
      const bool is_capped = p.root.as<float>().is_capped(inverse_deviation);
      const float slope = is_capped ? 0 : weight * float(group.y) * inverse_deviation;
      const float offset = p.takes_no_mean ? 0 : weight * float(group.x);
      tile.kept_entry(tile.layout.after) = {slope, fmaf(-centre.remainder, slope, offset), 0, 0};
    }
    __syncthreads();

    // dx, whose sum is the gradient of the input bias.
    float4 line[kChannels];
    tile.read_column(tile.layout.after, line);
    float2 dx_sums[kChannels] = {};
    ring.second_visit(unit.origin, next.origin, [&](const auto& row) {
      const auto [d, dz] = recompute(p, row, prologue, affine, coefficients, coefficient_sums);
      cuda::Floats<kVector> dx = row[kX];
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const int c = i % kChannels;
        dx[i] =
            prologue.gradient(dx[i], fmaf(dz[i], affine[c].y, fmaf(d[i], line[c].x, line[c].y)), c);
        dx_sums[c].x += dx[i];
      }
      if (kShape.has_dskip) dx += row[kDskip];
      if (kShape.wants_dx) cuda::store(static_cast<X*>(p.dx.data) + row.offset, dx);
    });
    add_shares(kDinputCoefficient, prologue.sums());
    if (wants(kDinputBias)) add_share(kDinputBias, sums.by_channel(dx_sums).x);
  }
}

}  // namespace jaxconv::norm
