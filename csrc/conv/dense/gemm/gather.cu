// target[pixel, channel] = sum over units of source[pixel's window + unit] * kernel[unit, channel].
//
// A block stays on its multiprocessor and takes one slab of one tile after another, fetching ahead.
// A warp owns some of the tile's pixels and one band, in registers. It reads the source with
// ldmatrix, where each lane names the row of its own pixel. The kernel is in shared memory if it
// fits, and else comes through L1. Results leave through shared memory, so that stores are
// coalesced. Groups and thin layers are bound by memory; from 32 x 32 channels on, shared memory's
// bandwidth bounds it.
#include "conv/dense/gemm/gather.h"

#include "conv/dense/gemm/staging.cuh"
#include "conv/dense/gemm/steps.cuh"
#include "device/cuda/epilogue.cuh"

namespace jaxconv::conv::gemm {
namespace {

// One buffer's worth of a block's work.
struct Stage {
  int job, phase, slice;

  __device__ __forceinline__ Stage next(const Gather& g) const {
    if (slice + 1 < g.tiling.bands.slices.value) return {job, phase, slice + 1};
    if (phase + 1 < g.phase_count) return {job, phase + 1, 0};
    return {job + g.blocks, 0, 0};
  }
  __device__ __forceinline__ int slab(const Tiling& t) const {
    int rest = job;
    return t.bands.slabs.take(rest);
  }
  __device__ __forceinline__ Shift shift(const Gather& g) const { return g.phases[phase].shift; }
  __device__ __forceinline__ TileIndex tile(const Tiling& t) const {
    return {t, t.bands.slabs.quotient(job)};
  }
};

// Whether results need nothing more once they have left the registers.
__device__ __forceinline__ bool is_finished(const Gather& g) {
  return g.result == g.target &&
         (!g.epilogue.activates() || g.epilogue.program.name == Activation::kRelu);
}

// One copy serves all warp tiles, which keeps the build short.
template <class T>
__device__ __noinline__ void store_by_threads(const Gather& g, char* shared, Stage stage) {
  const Box box = g.tiling.target;
  const TileIndex tile = stage.tile(g.tiling);
  const Span channels = g.tiling.target_channels(stage.slab(g.tiling));
  const Activation activation = g.epilogue.program.name;
  T *target = static_cast<T*>(g.target), *finished = static_cast<T*>(g.result);
  const bool whole = has_whole_chunks<T>(box);
  if (whole && is_finished(g)) {
    return for_each_chunk<4>(box, tile, stage.shift(g), channels, shared, target,
                             [](char* from, T* at, int elements) {
                               if (elements > 0)
                                 cuda::store_global(at, *reinterpret_cast<const uint4*>(from));
                             });
  }
  for_each_chunk<1>(box, tile, stage.shift(g), channels, shared, target,
                    [&](char* from, T* at, int elements) {
                      if (elements <= 0) return;
                      auto put = [&](T* to, const cuda::Packed<T, kUnit>& chunk) {
                        if (whole)
                          return cuda::store_global(to, reinterpret_cast<const uint4&>(chunk));
#pragma unroll
                        for (int i = 0; i < kUnit; ++i) {
                          if (i < elements) to[i] = chunk.element[i];
                        }
                      };
                      const auto chunk = cuda::load_packed<kUnit>(reinterpret_cast<const T*>(from));
                      if (target != finished) put(at, chunk);
                      auto z = cuda::unpack(chunk);
                      cuda::activate<T>(activation, g.epilogue.slope, &z);
                      put(finished + (at - target), cuda::pack<T>(z));
                    });
}

template <class T, int kRows, int kColumns, int kAtOnce>
class Gatherer {
 public:
  __device__ __forceinline__ explicit Gatherer(const Gather& g)
      : g_(g),
        t_(g.tiling),
        lane_(threadIdx.x % kWarp),
        band_(cuda::warp_index() * t_.bands.per_slab / g.warps),
        first_pixel_(cuda::warp_index() % (g.warps / t_.bands.per_slab) * kRows * kStep) {
#pragma unroll
    for (int m = 0; m < kRows; ++m) {
      windows_[m] = t_.window_offset(first_pixel_ + m * kStep + lane_ % kStep) +
                    t_.source.chunk_offset(band_ * t_.bands.source_step / kUnit);
    }
  }

  __device__ __forceinline__ void run() {
    char* const shared = cuda::dynamic_shared_memory();
    char* const results = shared + g_.results_start();
    const Feeder<T> feeder(shared + g_.arrivals_start(), t_.source.mapped_bytes,
                           !is_mapped(t_.source));
    Stage stage{int(blockIdx.x), 0, 0}, coming = stage;
    // The first rounds only fetch.
    for (unsigned round = 0; stage.job < g_.jobs; ++round, coming = coming.next(g_)) {
      char* const buffer = shared + round % kBuffers * t_.source.bytes;
      if (round == kBuffers) fetch_tables(stage);
      if (round >= kBuffers) {
        if (stage.slice == 0) clear();
        feeder.wait(round - kBuffers);
        multiply<false>(stage, buffer);
        if constexpr (kColumns == 1) contain_non_finite(stage, buffer);
        if (threadIdx.x == 0) cuda::wait_for_stored_boxes();
        __syncthreads();
      }
      feeder.start(round, coming.job < g_.jobs, [&] {
        feeder.fetch(round, t_.source, g_.source, g_.source_map, coming.tile(t_),
                     t_.source_channels(coming.slab(t_), coming.slice), buffer);
      });
      if (round < kBuffers) continue;
      if (stage.slice + 1 == t_.bands.slices.value) {
        round_into(results, stage);
        cuda::publish_to_tma();
        __syncthreads();
        store(results, stage);
      }
      stage = stage.next(g_);
    }
    if (threadIdx.x == 0) cuda::wait_for_stored_boxes();
  }

 private:
  struct Operands {
    uint4 pixels[kRows];
    uint2 kernel[kColumns];
    uint64_t described_kernel;  // in its place, for a group of warps
  };

  __device__ __forceinline__ void fetch_tables(Stage stage) const {
    char* const shared = cuda::dynamic_shared_memory();
    cuda::wait_for_previous_kernel();
    const uint32_t* weights = g_.weights + stage.slab(t_) * g_.weights_per_slab();
#pragma unroll 1
    for (int i = 4 * threadIdx.x; g_.holds_weights && i < g_.weights_per_slab();
         i += 4 * blockDim.x)
      cuda::copy_async<kChunkBytes>(shared + g_.weights_start() + 4 * i, weights + i);
#pragma unroll 1
    for (int i = threadIdx.x; i < g_.unit_offset_count(); i += blockDim.x)
      cuda::copy_async<4>(shared + g_.offsets_start() + 4 * i, g_.unit_offsets + i);
    cuda::commit_copies();
    cuda::wait_for_copies<0>();
    cuda::publish_to_tma();
    __syncthreads();
  }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) sums_[i / kColumns][i % kColumns] = {};
  }

  // If kMasked, only the channels of lanes that are `chosen` take part, as sources and as targets.
  template <bool kMasked>
  __device__ __forceinline__ void multiply(Stage stage, const char* shared, bool chosen = true) {
    const Bands& b = t_.bands;
    constexpr int kStepWeights = kColumns * kWarp;
    const char* const tables = cuda::dynamic_shared_memory();
    const uint2* weights = reinterpret_cast<const uint2*>(tables + g_.weights_start());
    if (!kAtOnce && !g_.holds_weights) {
      const int slab = g_.jobs_per_instance.quotient(stage.job) * b.slabs.value + stage.slab(t_);
      weights = reinterpret_cast<const uint2*>(g_.weights + slab * g_.weights_per_slab());
    }
    const int run = (band_ * g_.phase_count + stage.phase) * b.slices.value + stage.slice;
    weights += run * g_.most_steps * kStepWeights + (kAtOnce ? 0 : lane_);
    const int* offsets = reinterpret_cast<const int*>(tables + g_.offsets_start()) +
                         stage.phase * g_.most_steps * 2 + lane_ / kStep;

    // Past the last step, this loads that one's operands again.
    const int steps = g_.phases[stage.phase].steps, last = greater(steps - 1, 0);
    int step = 0, offset = *offsets;
    auto load = [&] {
      Operands o;
      const uint2* kernel = weights + uint64_t(unsigned(step)) * kStepWeights;
      if constexpr (kAtOnce) {
        o.described_kernel = cuda::wgmma_descriptor(kChunkBytes, kUnit * kChunkBytes,
                                                    2 * kUnit * kChunkBytes, kernel);
      } else {
#pragma unroll
        for (int n = 0; n < kColumns; ++n) o.kernel[n] = cuda::load_early(kernel + n * kWarp);
      }
#pragma unroll
      for (int m = 0; m < kRows; ++m)
        o.pixels[m] = cuda::ldmatrix(shared + t_.source.swizzled(windows_[m] + offset));
      step = lesser(step + 1, last);
      offset = offsets[2 * step];
      return o;
    };
    auto add = [&](const Operands& o) {
#pragma unroll
      for (int m = 0; m < kRows; ++m) {
        if constexpr (kAtOnce) {
          cuda::wgmma<T, kColumns, false>(o.pixels[m], o.described_kernel, sums_[m]);
        } else {
          const bool counts = !kMasked || chosen;
#pragma unroll
          for (int n = 0; n < kColumns; ++n) {
            const float4 sum =
                cuda::mma<T>(counts ? o.pixels[m] : uint4{}, o.kernel[n], sums_[m][n]);
            if (counts) sums_[m][n] = sum;
          }
        }
      }
    };
    for_steps<(kAtOnce > 0), WarpTile{kRows, kColumns}.blocks() == 1>(steps, sums_, load, add);
  }

  // The zeros between merged groups turn one group's infinity or NaN into the others'. If there is
  // any, start again, one group at a time.
  __device__ __forceinline__ void contain_non_finite(Stage stage, const char* shared) {
    if (t_.bands.sources == t_.group_sources) return;
    float total = 0;
#pragma unroll
    for (int m = 0; m < kRows; ++m) total += sums_[m][0].x + sums_[m][0].z;
    if (__all_sync(cuda::kAllLanes, isfinite(total))) return;
    clear();
#pragma unroll 1
    for (int first = 0; first < kUnit; first += t_.group_sources)
      multiply<true>(stage, shared, unsigned(lane_ % 4 * 2 - first) < t_.group_sources);
  }

  __device__ __forceinline__ void round_into(char* shared, Stage stage) {
    const Box& box = t_.target;
    const int first = band_ * t_.bands.target_step + lane_ % 4 * 2,
              pixel = first_pixel_ + lane_ / 4;
    if (g_.epilogue.offset || g_.epilogue.scale || g_.epilogue.bias) {
      const Span channels = t_.target_channels(stage.slab(t_));
      const int sample = g_.jobs_per_instance.quotient(stage.job) * box.extent[0];
      auto channel_of = [&](int column) {
        return lesser(channels.first + band_ * t_.bands.target_step + column, channels.end - 1);
      };
      cuda::apply_parameters(g_.epilogue, g_.epilogue.stages(), sample, channel_of, sums_);
    }
    if (g_.epilogue.program.name == Activation::kRelu && is_finished(g_))
      cuda::activate<T, 4, kRows * kColumns>(Activation::kRelu, 0,
                                             reinterpret_cast<cuda::Floats<4>*>(sums_));
    const int row = pixel * box.pixel_pitch + first % kUnit * sizeof(T);
#pragma unroll
    for (int n = 0; n < kColumns; ++n) {
      // The swizzle repeats every 8 pixels.
      char* column = shared + box.swizzled(row + box.chunk_offset(first / kUnit + n));
#pragma unroll
      for (int m = 0; m < kRows; ++m) {
        const float4 sum = sums_[m][n];
        char* to = column + m * kStep * box.pixel_pitch;
        put_pair(to, sum.x, sum.y);
        put_pair(to + kStep / 2 * box.pixel_pitch, sum.z, sum.w);
      }
    }
  }

  static __device__ __forceinline__ void put_pair(char* shared, float even, float odd) {
    const auto pair = cuda::pack<T>(cuda::Floats<2>{even, odd});
    *reinterpret_cast<uint32_t*>(shared) = reinterpret_cast<const uint32_t&>(pair);
  }

  __device__ __forceinline__ void store(char* shared, Stage stage) const {
    if (!is_mapped(t_.target) || !is_finished(g_)) return store_by_threads<T>(g_, shared, stage);
    if (threadIdx.x != 0) return;
    for_each_panel<T>(
        t_.target, stage.tile(t_), stage.shift(g_), t_.target_channels(stage.slab(t_)).first,
        shared, [&](char* from, const auto& at) { cuda::store_box(from, g_.target_map, at); });
  }

  const Gather& g_;
  const Tiling& t_;
  const int lane_, band_, first_pixel_;
  int windows_[kRows];  // in the buffer, for the pixels whose rows this lane names
  float4 sums_[kRows][kColumns] = {};
};

template <class T, int kRows, int kColumns, int kAtOnce>
__global__ void __launch_bounds__(kMaxWarps* kWarp, (WarpTile{kRows, kColumns, kAtOnce}.blocks()))
    gather(const __grid_constant__ Gather g) {
  if constexpr (cuda::kIsSm90 || !kAtOnce) Gatherer<T, kRows, kColumns, kAtOnce>(g).run();
}

}  // namespace

void run(const Gather& planned, const Tensors& tensors, Workspace workspace,
         const Context& context) {
  Gather g = planned;
  g.source = g.transposed ? tensors.output : tensors.input;
  g.epilogue = tensors.epilogue;
  g.result = g.transposed ? tensors.input : tensors.output;
  g.target = g.epilogue.preactivation ? g.epilogue.preactivation.data : g.result;
  g.kernel = tensors.kernel;
  const Tiling& t = g.tiling;
  if (t.source.mapped_bytes) g.source_map = map_of(t.source, g.source, g.dtype, g.instances);
  if (t.target.mapped_bytes) g.target_map = map_of(t.target, g.target, g.dtype, g.instances);
  cuda::Grid grid{g.blocks, g.warps * kWarp, g.shared_bytes()};
  grid.overlaps = cuda::current_device().capability == 90;
  g.unit_offsets = workspace.take<int>(g.unit_offset_count());
  g.weights = workspace.take<uint32_t>(g.weight_count());
  pack(g, context);
  cuda::with_dtype(g.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if constexpr (sizeof(T) == 2) {
      cuda::with_index<0, std::size(kGatherTiles)>(g.warp_tile, [&](auto index) {
        constexpr WarpTile kTile = kGatherTiles[decltype(index)::value];
        cuda::launch(gather<T, kTile.rows, kTile.columns, kTile.at_once>, grid, context, g);
      });
    }
  });
}

}  // namespace jaxconv::conv::gemm
