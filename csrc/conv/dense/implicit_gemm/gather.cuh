// target[row, column] = sum over the depth of source[row + element] * weight[element, column].
//
// A block owns one tile, for some groups and a slice of their target channels, and takes the
// source's channels slice by slice. A warp keeps a stack of rows and a band of columns in
// registers; where rows are few, several split the depth. It reads the source with ldmatrix, and
// the packed weights through L1. Results leave through shared memory. Memory bounds thin layers,
// and shared memory's bandwidth the others.
#pragma once

#include "conv/dense/implicit_gemm/epilogue.cuh"

namespace jaxconv::conv::implicit_gemm {

inline constexpr int kSteps = kLayout.split_steps(), kStepsAhead = kLayout.steps_ahead();

// A thread writes its lane's part of one matrix, so that the product knows nothing of taps.
extern "C" __global__ void jaxconv_implicit_gemm_pack(const __grid_constant__ Launch launch) {
  const Layout& l = kLayout;
  cuda::let_next_kernel_start();
  const int64_t thread = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  unsigned rest = thread / kWarp;
  const int lane = threadIdx.x % kWarp, n = take(rest, kColumns),
            step = take(rest, l.depth_steps());
  const int slice = take(rest, l.source.slices()), band = take(rest, l.bands);
  const int column = (band * kColumns + n) * kMatrixColumns + lane / 4;
  Layout::Place phases = l.place_of_column(column);
  const bool has_column = column < l.columns() && phases.at[kLast] < l.axes[kLast].phases;
  for (int i = kLast - 1; i >= 0; --i) phases.at[i] += take(rest, l.axes[i].turns);
  const int target = take(rest, l.target.slices()) * l.target.slice + phases.channel;
  const int group = take(rest, l.groups);
  if (rest >= launch.instances) return;
  const Weight* kernel =
      static_cast<const Weight*>(launch.kernel) + int64_t(rest) * l.kernel_size() + l.first_tap;

  constexpr int kPerWord = 4 / sizeof(T);
  cuda::Packed<T, 2 * kPerWord> weights;
#pragma unroll
  for (int i = 0; i < 2 * kPerWord; ++i) {
    const int chunk = 2 * step + i / kPerWord;
    const int element = chunk * l.chunk_elements() + lane % 4 * kPerWord + i % kPerWord;
    const Layout::Place offsets = l.place_of_depth(element);
    const int tap = l.tap(offsets, phases), source = slice * l.source.slice + offsets.channel;
    const int out = l.transposed ? group * l.source.group_channels + source
                                 : group * l.target.group_channels + target;
    const bool exists = has_column && element < l.depth() && tap >= 0 &&
                        source < l.source.group_channels && target < l.target.group_channels;
    const int in = l.transposed ? target : source;
    weights.element[i] =
        exists ? T(kernel[out * l.out_pitch + tap * l.tap_pitch + in * l.in_pitch]) : T{};
  }
  static_cast<uint2*>(launch.weights)[thread] = reinterpret_cast<const uint2&>(weights);
}

class Gatherer {
 public:
  __device__ __forceinline__ explicit Gatherer(const Launch& launch) : launch_(launch) {
    const Layout& l = kLayout;
    unsigned rest = blockIdx.x;
    corner_.slice = take(rest, l.target.slices());
    corner_.group = take(rest, l.group_sets()) * l.block_groups;
    for (int i = kLast - 1; i >= 0; --i) corner_.turn[i] = take(rest, l.axes[i].turns);
    corner_.take_tile(rest);
    corner_.run = rest;
    corner_.sample = launch.sample_tiles.take(corner_.run) * l.source.sizes[kSamples];
    group_ = lesser(corner_.group + warp_.group, l.groups - 1);
  }

  __device__ __forceinline__ void run() {
    const Layout& l = kLayout;
    for_rounds<true>(
        launch_, l.source.slices(),
        [&](int slice) {
          Corner corner = corner_;
          return corner.slice = slice, corner;
        },
        [&](int slice, char*) {
          if (slice > 0) return;
          Finisher(launch_, corner_).prefetch();
          fill_table<true>(2 * l.depth_steps(),
                           [&](int i) { return l.depth_offset(i * l.chunk_elements()); });
          start_sums();
          cuda::wait_for_previous_kernel();
          begin_slice(0);
        },
        [&](int slice, const char* buffer) { multiply(slice, buffer); });
    if (l.splits > 1) add_splits();
    if (warp_.split == 0) apply_parameters(), round_into(cuda::dynamic_shared_memory());
    __syncthreads();
    Finisher(launch_, corner_).store(cuda::dynamic_shared_memory());
  }

 private:
  // The first of this lane's pair in a matrix.
  __device__ __forceinline__ int column(int n) const {
    return (warp_.band * kColumns + n) * kMatrixColumns + warp_.lane % 4 * 2;
  }
  __device__ __forceinline__ int row(int m, int within) const {
    return (warp_.stack * kRows + m) * kMatrixRows + within;
  }

  __device__ __forceinline__ void start_sums() {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) sums_[i / kColumns][i % kColumns] = {};
  }

  // Sums that started from a large bias would be rounded to its size at every step.
  __device__ __forceinline__ void apply_parameters() {
    auto channel_of = [&](int own) {
      const Box& box = kLayout.target;
      const int column = warp_.band * kLayout.warp_columns() + own;
      const int channel = corner_.slice * box.slice + kLayout.place_of_column(column).channel;
      return group_ * box.group_channels + lesser(channel, box.group_channels - 1);
    };
    cuda::apply_parameters(launch_.epilogue, kLayout.stages, corner_.run * launch_.samples,
                           channel_of, sums_);
  }

  __device__ __forceinline__ void request(int i) {
#pragma unroll
    for (int n = 0; n < kColumns; ++n)
      coming_[i][n] = __ldca(weights_ + (i * kColumns + n) * kWarp);
  }

  // Starts to load the weights of its first steps.
  __device__ __forceinline__ void begin_slice(int slice) {
    const Layout& l = kLayout;
    const int instance = kLayout.neighbours ? launch_.runs.quotient(corner_.run) : corner_.run;
    const int set = (instance * l.groups + group_) * l.target.slices() + corner_.slice;
    const int turn = corner_.turn[0] * l.axes[1].turns + corner_.turn[1];
    const int band = (set * l.turns() + turn) * l.bands + warp_.band;
    const int64_t matrix =
        band * l.matrices_per_band() + (slice * l.splits + warp_.split) * kSteps * kColumns;
    weights_ =
        cuda::opaque(static_cast<const uint2*>(launch_.weights) + matrix * kWarp + warp_.lane);
#pragma unroll
    for (int i = 0; i < kStepsAhead; ++i) request(i);
  }

  __device__ __forceinline__ void multiply(int slice, const char* buffer) {
    const Layout& l = kLayout;
    const char* rows[kRows];
#pragma unroll
    for (int m = 0; m < kRows; ++m) {
      rows[m] = buffer + warp_.group * l.source.group_pitch +
                l.row_offset(l.source, row(m, warp_.lane % kMatrixRows));
    }
    const int* offsets = table<true>() + 2 * kSteps * warp_.split + warp_.lane / kMatrixRows;
    constexpr int kMostUnrolledProducts = 160;
#pragma unroll(kSteps * kRows * kColumns <= kMostUnrolledProducts ? kSteps : 1)
    for (int first = 0; first < kSteps; first += kStepsAhead) {
      weights_ = cuda::opaque(weights_ + kStepsAhead * kColumns * kWarp);
#pragma unroll
      for (int i = 0; i < kStepsAhead; ++i) {
        if (kSteps % kStepsAhead && i >= kSteps % kStepsAhead && first + i >= kSteps) break;
        const int offset = offsets[2 * (first + i)];
        Operand<uint2> b[kColumns];
#pragma unroll
        for (int n = 0; n < kColumns; ++n) b[n] = coming_[i][n];
#pragma unroll
        for (int m = 0; m < kRows; ++m) add_products(sums_[m], cuda::ldmatrix(rows[m] + offset), b);
        if (first + i + kStepsAhead < kSteps) request(i);
      }
    }
    if (slice + 1 < l.source.slices()) begin_slice(slice + 1);
  }

  // Into the first.
  __device__ __forceinline__ void add_splits() {
    constexpr int kThreads = kLayout.threads() / kLayout.splits, kSums = kRows * kColumns;
    float4* const sums = &sums_[0][0];
    float4* const shared =
        reinterpret_cast<float4*>(cuda::dynamic_shared_memory()) + threadIdx.x % kThreads;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      if (warp_.split > 0) shared[((warp_.split - 1) * kSums + i) * kThreads] = sums[i];
    }
    __syncthreads();
#pragma unroll 1
    for (int other = 0; warp_.split == 0 && other < kLayout.splits - 1; ++other) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) add(sums[i], shared[(other * kSums + i) * kThreads]);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void round_into(char* shared) const {
    const Layout& l = kLayout;
    const Box& box = l.target;
    shared += warp_.group * box.group_pitch;
#pragma unroll
    for (int half = 0; half < 2 * kRows; ++half) {
      const int own = row(half / 2, half % 2 * kMatrixRows / 2 + warp_.lane / 4);
      char* start = shared + l.row_offset(box, own);
#pragma unroll
      for (int n = 0; n < kColumns; ++n) {
        const float4 sum = sums_[half / 2][n];
        const auto pair =
            cuda::pack<T>(half % 2 ? cuda::Floats<2>{sum.z, sum.w} : cuda::Floats<2>{sum.x, sum.y});
        const Layout::Place p = l.place_of_column(column(n));
        const int offset = p.at[0] * box.sides[0].pitch + p.at[1] * box.sides[1].pitch +
                           (p.at[kLast] * box.slice + p.channel) * sizeof(T);
        using Pair = cuda::Word<sizeof(pair)>;
        if (own < l.rows() && column(n) < l.columns())
          *reinterpret_cast<Pair*>(start + offset) = reinterpret_cast<const Pair&>(pair);
      }
    }
  }

  const Launch& launch_;
  const Warp warp_;
  Corner corner_{};
  int group_;             // A warp past the last group repeats it, and its results are dropped.
  const uint2* weights_;  // this lane's, of the first step that is not on its way
  uint2 coming_[kStepsAhead][kColumns];
  float4 sums_[kRows][kColumns];
};

extern "C" __global__ void __launch_bounds__(kLayout.threads(), kLayout.blocks)
    jaxconv_implicit_gemm_gather(const __grid_constant__ Launch launch) {
  if (launch.overlaps_next) cuda::let_next_kernel_start();
  Gatherer(launch).run();
}

}  // namespace jaxconv::conv::implicit_gemm
