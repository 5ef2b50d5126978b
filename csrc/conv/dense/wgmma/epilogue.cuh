// Takes a consumer's sums through the epilogue, in float32, and straight to global memory.
//
// A lane has two neighbouring channels, so their parameters take few registers, and a warp writes
// whole sectors. Each lane works out the pixels of every 32nd column, and shuffles pass those on.
#pragma once

#include "conv/dense/wgmma/products.cuh"
#include "device/cuda/activator.cuh"

namespace jaxconv::conv::wgmma {

// One band of a tile of the target.
struct Patch {
  int instance, tile, phase, group, band;
};

class Finisher {
  static constexpr int kStages = kLayout.stages, kColumns = kLayout.tile_columns();
  static constexpr int kBatches = ceil_div(kColumns, kWarp),
                       kBatchColumns = kWarp / 4;  // of a lane
  static constexpr int kPixelBytes = kGroups * kTargetChannels * sizeof(T);
  using Pair = cuda::Floats<2>;
  using Pending = cuda::PendingVector<2>;
  using Word = cuda::Word<2 * sizeof(T)>;

 public:
  __device__ __forceinline__ Finisher(const Launch& launch, const Patch& patch)
      : launch_(launch), patch_(patch) {}

  // Starts to bring the residual into L2.
  __device__ __forceinline__ void prefetch() const {
    if (!(kStages & Epilogue::kResidual) || patch_.band * kBand >= kTargetChannels) return;
    const T* first = static_cast<const T*>(launch_.epilogue.residual.data) +
                     patch_.group * kTargetChannels + patch_.band * kBand;
    for (int column = threadIdx.x % kWarpgroup; column < kColumns; column += kWarpgroup) {
      const int pixel = pixel_of(column);
      for (int c = 0; c < lesser(kBand, kTargetChannels - patch_.band * kBand) && pixel >= 0;
           c += 128 / sizeof(T))
        cuda::prefetch_to_l2(reinterpret_cast<const char*>(first + c) +
                             int64_t(pixel) * kPixelBytes);
    }
  }

  __device__ __forceinline__ void run(const Sums& sums) const {
    constexpr int kSamples = kLayout.samples;
    const Epilogue& e = launch_.epilogue;
    const int lane = threadIdx.x % kWarp,
              own = patch_.band * kBand + threadIdx.x % kWarpgroup / 4 * 2;
    const int channel = patch_.group * kTargetChannels + lesser(own, kTargetChannels - 2),
              sample = patch_.instance * kSamples;
    auto own_channels = [&](void* tensor) {
      return static_cast<char*>(tensor) + channel * sizeof(T);
    };
    auto store = [&](void* tensor, int pixel, const Pair& values) {
      const auto packed = cuda::pack<T>(values);
      cuda::store_row<kPixelBytes>(own_channels(tensor), pixel,
                                   reinterpret_cast<const Word&>(packed));
    };

    // A batch's residuals are on their way while the one before is written.
    int pixels[2] = {};
    Word residuals[2][kBatchColumns] = {};
    auto pixel_in = [&](int batch, int i) {
      const int pixel = __shfl_sync(cuda::kAllLanes, pixels[batch % 2],
                                    i / 2 * kGroupColumns + lane % 4 * 2 + i % 2);
      return kTargetChannels % (kBands * kBand) == 0 || own < kTargetChannels ? pixel : -1;
    };
    auto request_batch = [&](int batch) {
      pixels[batch % 2] = pixel_of(batch * kWarp + lane);
#pragma unroll
      for (int i = 0; i < kBatchColumns && (kStages & Epilogue::kResidual); ++i)
        cuda::load_row<kPixelBytes>(own_channels(e.residual.data), pixel_in(batch, i),
                                    residuals[batch % 2][i]);
    };
    auto request = [&](int stage, const Parameter& from) {
      return kStages & stage ? Pending::of(from, sample, channel) : Pending{};
    };

    const Pending coming[] = {request(Epilogue::kOffset, e.offset),
                              request(Epilogue::kScale, e.scale), request(Epilogue::kBias, e.bias)};
    request_batch(0);
    const Coefficients coefficients[] = {cuda::coefficients_of(e, sample, channel),
                                         cuda::coefficients_of(e, sample, channel + 1)};
    const Pair offset = coming[0].values(e.offset), scale = coming[1].values(e.scale),
               bias = coming[2].values(e.bias);
    const cuda::CompiledActivator<T> activator(e);
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      if (batch + 1 < kBatches) request_batch(batch + 1);
#pragma unroll
      for (int i = 0; i < kBatchColumns; ++i) {
        const int group = batch * kWarp / kGroupColumns + i / 2;
        if (group * kGroupColumns >= kColumns) break;
        Pair z = i % 2 ? Pair{sums[group].y, sums[group].w} : Pair{sums[group].x, sums[group].z};
        if (kStages & Epilogue::kOffset) z += offset;
        if (kStages & Epilogue::kScale) z = {z[0] * scale[0], z[1] * scale[1]};
        if (kStages & Epilogue::kBias) z += bias;
        if (kStages & Epilogue::kResidual)
          z += cuda::unpack(reinterpret_cast<const cuda::Packed<T, 2>&>(residuals[batch % 2][i]));
        const Pair y{activator.value(z[0], coefficients[0]),
                     activator.value(z[1], coefficients[1])};
        const int pixel = pixel_in(batch, i);
        if (kStages & Epilogue::kPreactivation) store(e.preactivation.data, pixel, z);
        store(launch_.target, pixel, y);
      }
    }
  }

 private:
  __device__ __forceinline__ int pixel_of(int column) const {
    constexpr int kTilePitch = kLayout.tile_pitch();
    return pixel_at<false>(patch_.instance, patch_.tile * kTilePitch + position_of_column(column),
                           kPhases[patch_.phase].origin);
  }

  const Launch& launch_;
  const Patch& patch_;
};

}  // namespace jaxconv::conv::wgmma
