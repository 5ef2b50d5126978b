// target[pixel, channel] = sum over units of source[pixel's window + unit] * kernel[unit, channel].
//
// A block stays on its multiprocessor and takes one slab of one tile after another, fetching ahead.
// A warp owns some of the tile's pixels and one band, in registers. It reads the source with
// ldmatrix, where each lane names the row of its own pixel, and the kernel through L1, in an order
// that `pack` prepares. Results leave through shared memory, so that stores are coalesced. Groups
// and thin layers are bound by memory; from 32 x 32 channels on, the tensor cores bound it.
#include "conv/narrow/gather.h"

#include "conv/narrow/staging.cuh"

namespace jaxconv::conv::narrow {
namespace {

constexpr int kPackThreads = 256;

// Returns n % divisor, and leaves n / divisor.
__device__ __forceinline__ int take(unsigned& n, unsigned divisor) {
  const int rest = n % divisor;
  n /= divisor;
  return rest;
}

struct Unit {
  int tap, channel, offset;

  __device__ __forceinline__ Unit(const Gather& g, const Phase& phase, unsigned unit) {
    const Box& box = g.tiling.source;
    channel = take(unit, g.tiling.bands.slice / kUnit) * kUnit;
    tap = 0, offset = box.chunk_offset(channel / kUnit);
    for (int i = kMaxRank - 1, taps = 1; i >= 0; taps *= g.kernel_extent[i--]) {
      const Phase::Taps& t = phase.taps[i];
      const int j = take(unit, t.count);
      tap += (t.first + j * t.step) * taps;
      offset += (t.place + j * t.place_step) * box.pitch(1 + i);
    }
  }
};

// A thread writes one pair of weights. What pads a band, a slice or a merged group is zero.
__global__ void __launch_bounds__(kPackThreads) pack(const __grid_constant__ Gather g) {
  const Tiling& t = g.tiling;
  cuda::let_next_kernel_start();
  const unsigned thread = blockIdx.x * kPackThreads + threadIdx.x;
  if (unsigned rest = thread; thread < g.unit_offset_count()) {
    const int unit = take(rest, 2 * g.most_steps);
    const Phase& phase = g.phases[rest];
    g.unit_offsets[thread] = phase.units ? Unit(g, phase, lesser(unit, phase.units - 1)).offset : 0;
  }
  if (thread >= g.weight_count()) return;

  unsigned rest = thread;
  const int half = take(rest, 2), pair = take(rest, 4), column = take(rest, t.bands.width);
  const int unit_index = 2 * take(rest, g.most_steps) + half;
  const int slice = take(rest, t.bands.slices.value);
  const Phase& phase = g.phases[take(rest, g.phase_count)];
  const int band = take(rest, t.bands.per_slab), slab = take(rest, t.bands.slabs.value);

  const Span targets = t.target_channels(slab);
  const int target = targets.first + band * t.bands.target_step + column;
  uint32_t bits = 0;
  if (unit_index < phase.units && column < t.bands.target_step && target < targets.end) {
    const Unit unit(g, phase, unit_index);
    const int taps = g.kernel_extent[0] * g.kernel_extent[1] * g.kernel_extent[2];
    const int group = target / t.group_targets;
    const uint16_t* kernel =
        static_cast<const uint16_t*>(g.kernel) + rest * t.target.channels * taps * t.group_sources;
    for (int i = 0; i < 2; ++i) {
      const int source = t.source_channels(slab, slice).first + band * t.bands.source_step +
                         unit.channel + 2 * pair + i;
      const unsigned in_group = source - group * t.group_sources;
      if (in_group >= t.group_sources) continue;
      const int at = g.transposed
                         ? (source * taps + unit.tap) * t.group_targets + target % t.group_targets
                         : (target * taps + unit.tap) * t.group_sources + in_group;
      bits |= uint32_t(kernel[at]) << 16 * i;
    }
  }
  g.weights[thread] = bits;
}

// One buffer's worth of a block's work.
struct Stage {
  int job, phase, slice;

  __device__ __forceinline__ Stage next(const Gather& g) const {
    if (slice + 1 < g.tiling.bands.slices.value) return {job, phase, slice + 1};
    if (phase + 1 < g.phase_count) return {job, phase + 1, 0};
    return {job + int(gridDim.x), 0, 0};
  }
  __device__ __forceinline__ int slab(const Tiling& t) const {
    int rest = job;
    return t.bands.slabs.take(rest);
  }
  __device__ __forceinline__ TileIndex tile(const Tiling& t) const {
    return {t, t.bands.slabs.quotient(job)};
  }
};

template <class T, int kRows, int kColumns>
class Gatherer {
 public:
  __device__ __forceinline__ explicit Gatherer(const Gather& g)
      : g_(g),
        t_(g.tiling),
        lane_(threadIdx.x % kWarp),
        band_(cuda::warp_index() % t_.bands.per_slab),
        first_pixel_(cuda::warp_index() / t_.bands.per_slab * kRows * kStep) {
#pragma unroll
    for (int m = 0; m < kRows; ++m) {
      windows_[m] = t_.window_offset(first_pixel_ + m * kStep + lane_ % kStep) +
                    t_.source.chunk_offset(band_ * t_.bands.source_step / kUnit);
    }
  }

  __device__ __forceinline__ void run() {
    char* const shared = cuda::dynamic_shared_memory();
    char* const results = shared + kBuffers * t_.source.bytes;
    const Feeder<T> feeder(shared + g_.buffer_bytes(), t_.source.mapped_bytes,
                           !is_mapped(t_.source));
    Stage stage{int(blockIdx.x), 0, 0}, coming = stage;
    // The first rounds only fetch.
    for (unsigned round = 0; stage.job < g_.jobs; ++round, coming = coming.next(g_)) {
      char* const buffer = shared + round % kBuffers * t_.source.bytes;
      if (round == kBuffers) cuda::wait_for_previous_kernel();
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
        cuda::publish_to_bulk_copies();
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
  };

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) sums_[i / kColumns][i % kColumns] = {};
  }

  // If kMasked, only the channels of lanes that are `chosen` take part, as sources and as targets.
  template <bool kMasked>
  __device__ __forceinline__ void multiply(Stage stage, const char* shared, bool chosen = true) {
    const Bands& b = t_.bands;
    const int slab = g_.jobs_per_instance.quotient(stage.job) * b.slabs.value + stage.slab(t_);
    const int run = ((slab * b.per_slab + band_) * g_.phase_count + stage.phase) * b.slices.value;
    const uint2* weights = reinterpret_cast<const uint2*>(g_.weights) + lane_ +
                           (run + stage.slice) * g_.most_steps * kColumns * kWarp;
    const int* offsets = g_.unit_offsets + stage.phase * g_.most_steps * 2 + lane_ / kStep;

    // Loads one step's operands. Past the last step, it loads that one's again.
    int steps = g_.phases[stage.phase].steps, offset = *offsets;
    unsigned step = 0;
    const unsigned last = greater(steps - 1, 0);
    auto load = [&] {
      Operands operands;
      const uint2* kernel = weights + uint64_t(step) * kColumns * kWarp;
#pragma unroll
      for (int n = 0; n < kColumns; ++n) operands.kernel[n] = cuda::load_early(kernel + n * kWarp);
#pragma unroll
      for (int m = 0; m < kRows; ++m)
        operands.pixels[m] = cuda::load_matrix(shared + t_.source.swizzled(windows_[m] + offset));
      step = lesser(step + 1, last);
      offset = cuda::load_early(offsets + uint64_t(step) * 2);
      return operands;
    };
    auto add = [&](const Operands& operands) {
      const bool counts = !kMasked || chosen;
#pragma unroll
      for (int m = 0; m < kRows; ++m) {
#pragma unroll
        for (int n = 0; n < kColumns; ++n) {
          const float4 sum = cuda::multiply_add<T>(counts ? operands.pixels[m] : uint4{},
                                                   operands.kernel[n], sums_[m][n]);
          if (counts) sums_[m][n] = sum;
        }
      }
    };

    for_steps<WarpTile{kRows, kColumns}.blocks() == 1>(steps, load, add);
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
    if (const Parameter& bias = g_.finish.bias) {
      const Span channels = t_.target_channels(stage.slab(t_));
      const int sample = g_.jobs_per_instance.quotient(stage.job) * box.extent[0];
      auto bias_of = [&](int column) {
        return cuda::load_bias<1>(bias, sample,
                                  lesser(channels.first + column, channels.end - 1))[0];
      };
#pragma unroll
      for (int n = 0; n < kColumns; ++n) {
        const float even = bias_of(first + n * kUnit), odd = bias_of(first + n * kUnit + 1);
#pragma unroll
        for (int m = 0; m < kRows; ++m) {
          float4& sum = sums_[m][n];
          sum = {sum.x + even, sum.y + odd, sum.z + even, sum.w + odd};
        }
      }
    }
    if (g_.finish.activation == Activation::kRelu && g_.finish.result == g_.target) {
#pragma unroll
      for (int i = 0; i < kRows * kColumns; ++i) {
        constexpr auto relu = cuda::Math<T>::relu;
        float4& sum = sums_[i / kColumns][i % kColumns];
        sum = {relu(sum.x), relu(sum.y), relu(sum.z), relu(sum.w)};
      }
    }
    const int row = pixel * box.pixel_pitch + first % kUnit * sizeof(T);
#pragma unroll
    for (int n = 0; n < kColumns; ++n) {
      if (n * kUnit >= t_.bands.target_step) break;
      // The swizzle repeats every 8 pixels.
      char* column = shared + box.swizzled(row + box.chunk_offset(first / kUnit + n));
#pragma unroll
      for (int m = 0; m < kRows; ++m) {
        if (first_pixel_ + m * kStep >= box.pixels) break;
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
    Shift shift;
#pragma unroll
    for (int i = 0; i < kAxes; ++i) shift.along[i] = g_.phases[stage.phase].shift[i];
    const TileIndex tile = stage.tile(t_);
    const Span channels = t_.target_channels(stage.slab(t_));
    T *target = static_cast<T*>(g_.target), *finished = static_cast<T*>(g_.finish.result);
    const bool whole = has_whole_chunks<T>(t_.target);
    const bool is_finished = target == finished && g_.finish.activation <= Activation::kRelu;
    if (is_finished && is_mapped(t_.target)) {
      if (threadIdx.x != 0) return;
      return for_each_panel<T>(
          t_.target, tile, shift, channels.first, shared,
          [&](char* from, const auto& at) { cuda::store_box(from, g_.target_map, at); });
    }
    if (is_finished && whole) {
      return for_each_chunk<4>(t_.target, tile, shift, channels, shared, target,
                               [](char* from, T* at, int elements) {
                                 if (elements > 0)
                                   cuda::store_global(at, *reinterpret_cast<const uint4*>(from));
                               });
    }
    for_each_chunk<1>(t_.target, tile, shift, channels, shared, target,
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
                        auto chunk = cuda::load_packed<kUnit>(reinterpret_cast<const T*>(from));
                        if (target != finished) put(at, chunk);
                        with_activation<cuda::Math<T>>(g_.finish.activation, [&](auto activator) {
                          chunk = cuda::pack<T>(cuda::activate(activator, cuda::unpack(chunk)));
                        });
                        put(finished + (at - target), chunk);
                      });
  }

  const Gather& g_;
  const Tiling& t_;
  const int lane_, band_, first_pixel_;
  int windows_[kRows];  // in the buffer, for the pixels whose rows this lane names
  float4 sums_[kRows][kColumns] = {};
};

template <class T, int kRows, int kColumns>
__global__ void __launch_bounds__(kMaxWarps* kWarp, (WarpTile{kRows, kColumns}.blocks()))
    gather(const __grid_constant__ Gather g) {
  Gatherer<T, kRows, kColumns>(g).run();
}

}  // namespace

void run(const Gather& planned, const Tensors& tensors, Workspace workspace,
         const Context& context) {
  Gather g = planned;
  g.source = g.transposed ? tensors.output : tensors.input;
  g.target = g.transposed ? tensors.input : tensors.output;
  g.kernel = tensors.kernel;
  g.finish = tensors.finish.result ? tensors.finish : Finish{g.target};
  const Tiling& t = g.tiling;
  if (t.source.mapped_bytes) g.source_map = map_of(t.source, g.source, g.dtype, g.instances);
  if (t.target.mapped_bytes) g.target_map = map_of(t.target, g.target, g.dtype, g.instances);
  cuda::Grid grid{g.blocks, g.warps * kWarp, g.shared_bytes()};
  grid.overlaps = cuda::current_device().capability == 90;
  g.unit_offsets = workspace.take<int>(g.unit_offset_count());
  g.weights = workspace.take<uint32_t>(g.weight_count());
  cuda::launch(pack, {ceil_div(g.weight_count(), kPackThreads), kPackThreads}, context, g);
  cuda::with_dtype(g.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if constexpr (sizeof(T) == 2) {
      with_index<0, std::size(kGatherTiles)>(g.warp_tile, [&](auto index) {
        constexpr WarpTile kTile = kGatherTiles[decltype(index)::value];
        cuda::launch(gather<T, kTile.rows, kTile.columns>, grid, context, g);
      });
    }
  });
}

}  // namespace jaxconv::conv::narrow
