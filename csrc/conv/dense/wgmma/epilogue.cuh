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
    auto parameter = [&](int stage, const Parameter& from) {
      return kStages & stage ? cuda::load_parameter<2>(from, sample, channel) : Pair{};
    };
    const Pair offset = parameter(Epilogue::kOffset, e.offset),
               scale = parameter(Epilogue::kScale, e.scale),
               bias = parameter(Epilogue::kBias, e.bias);
    const Coefficients coefficients[] = {cuda::coefficients_of(e, sample, channel),
                                         cuda::coefficients_of(e, sample, channel + 1)};
    const cuda::CompiledActivator<T> activator(e);
    auto at = [&](void* tensor, int pixel) {
      return reinterpret_cast<T*>(cuda::opaque(static_cast<char*>(tensor) + channel * sizeof(T)) +
                                  uint64_t(uint32_t(pixel)) * kPixelBytes);
    };

    // A batch's residuals are on their way while the one before is written.
    int pixels[2] = {};
    Word residuals[2][kBatchColumns];
    auto pixel_in = [&](int batch, int i) {
      const int pixel = __shfl_sync(cuda::kAllLanes, pixels[batch % 2],
                                    i / 2 * kGroupColumns + lane % 4 * 2 + i % 2);
      return kTargetChannels % (kBands * kBand) == 0 || own < kTargetChannels ? pixel : -1;
    };
#pragma unroll
    for (int batch = -1; batch < kBatches; ++batch) {
      if (const int next = batch + 1; next < kBatches) {
        pixels[next % 2] = pixel_of(next * kWarp + lane);
#pragma unroll
        for (int i = 0; i < kBatchColumns && (kStages & Epilogue::kResidual); ++i) {
          const int pixel = pixel_in(next, i);
          residuals[next % 2][i] = cuda::load_or_zero<Word>(at(e.residual.data, pixel), pixel >= 0);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatchColumns && batch >= 0; ++i) {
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
        if (pixel >= 0 && (kStages & Epilogue::kPreactivation))
          cuda::store(at(e.preactivation.data, pixel), z);
        if (pixel >= 0) cuda::store(at(launch_.target, pixel), y);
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
