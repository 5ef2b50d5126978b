// target[channel, column] = sum over taps and source channels of weight * source[column + tap].
//
// Persistent blocks take turns at the tiles. One warpgroup fills the ring with a box for each slice
// and view. Others multiply, each with a band of a tile in registers: two or three bands of one
// tile, or one band of alternate tiles. They run out of step, so that one's epilogue hides behind
// the others' products. The tensor cores bound it, or for a window of few taps L2. For few tiles,
// see parts.cuh.
#include "conv/dense/wgmma/carry.cuh"
#include "conv/dense/wgmma/epilogue.cuh"
#include "conv/dense/wgmma/pack.cuh"
#include "conv/dense/wgmma/producer.cuh"

namespace jaxconv::conv::wgmma {

inline constexpr int kSteps = kSlice / kStepDepth;

class Chunks {
 public:
  __device__ __forceinline__ explicit Chunks(const Launch& launch) : launch_(launch) {
    if constexpr (kParts > 1) {
      const Patch p = patch_of(item_);
      slice_ = p.first_chunk() / kPhases[p.phase].views;
      view_ = p.first_chunk() % kPhases[p.phase].views;
    }
  }

  __device__ __forceinline__ bool next(Chunk& chunk) {
    if (item_ >= kItems) return false;
    const Patch p = patch_of(item_);
    const Phase& phase = kPhases[p.phase];
    chunk.sources[0].place(launch_, p.run, p.tile, p.group, slice_,
                           kViews[kViewCount == 1 ? 0 : phase.first_view + view_].origin);
    chunk.starts_sums = slice_ * phase.views + view_ == p.first_chunk();
    chunk.run = p.run, chunk.group = p.group, chunk.slice = slice_, chunk.band = band_among_all(p);
    if (++view_ == phase.views) view_ = 0, ++slice_;
    if (kParts == 1 ? slice_ == kSlices : slice_ * phase.views + view_ == p.first_chunk(1))
      slice_ = 0, item_ += gridDim.x;
    return true;
  }

 private:
  const Launch& launch_;
  int item_ = blockIdx.x, slice_ = 0, view_ = 0;
};

class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Launch& launch, int warp)
      : launch_(launch), turns_{warp / 4}, feed_(launch, turns_, warp) {}

  __device__ __forceinline__ void run() {
    if (!kAlternates && turns_.consumer) await_turn();
#pragma unroll 1
    for (int item = turns_.first(); item < kItems; item += turns_.step()) {
      const Patch patch = turns_.patch(item);
      Finisher finisher(launch_, patch);
      if (kAlternates && item != blockIdx.x)
        await_turn(),
            ring_.count = __shfl_sync(cuda::kAllLanes, control().handed_over[turns_.consumer], 0);
      multiply(item, patch);
      if (kParts > 1 && !Parts(launch_).add_up(sums_)) return cuda::wait_for_copies<0>();
      finisher.finish(sums_, feed_);
    }
  }

 private:
  __device__ __forceinline__ void await_turn() {
    control().turns[turns_.consumer].wait(parity_), parity_ ^= 1;
  }

  __device__ __forceinline__ void multiply(int item, const Patch& patch) {
    const Phase& phase = kPhases[patch.phase];
    const int begin = patch.first_chunk(), end = patch.first_chunk(1);
    int2 of_weights{};  // the exponents of this lane's channels
    if (kConverts) {
      const int row = threadIdx.x % kWarpgroup / 4 * 2;
      const RowScales& scales = launch_.scales[(band_among_all(patch) * kBand + row) / kScaledRows];
      of_weights = __ldcg(reinterpret_cast<const int2*>(scales.exponents + row % kScaledRows));
    }
    Format held{};  // of the sums
    auto convert_sums = [&](Format to) {
      const int weights = (to.round == kScaled) - (held.round == kScaled),
                rest = to.exponent - held.exponent;
      if (kIsScaled && (weights | rest))
        rescale(sums_, rest + weights * of_weights.x, rest + weights * of_weights.y);
      held = to;
    };
    Carry carry;
    // This pins the zeros. Moved in among the products, they make ptxas run those one at a time.
    clear(sums_), await(sums_);
#pragma unroll 1
    for (int chunk = begin, slice = begin / phase.views, index = begin % phase.views;
         chunk < end;) {
      const Format format = ring_.await_data();
      const bool ends_chunk = format.round == kScaled || format.round == kRounds - 1;
      if (kAlternates && ends_chunk && chunk + 1 == end && item + gridDim.x < kItems) hand_over();
      if (chunk == begin) held = format;
      convert_sums(format);
      const View& view = kViews[kViewCount == 1 ? 0 : phase.first_view + index];
      constexpr int kGroupRows = kLayout.group_rows;
      const Matrix box(ring_.data(), kGroupRows);
      format.round == kScaled ? multiply_packed(view, box, carry)
                              : multiply_tf32(view, box, patch, slice, format.round);
      ring_.release();
      if (!ends_chunk) continue;
      if (!kAlternates && turns_.consumer + 1 < kConsumers && chunk == begin && item == blockIdx.x)
        control().turns[turns_.consumer + 1].arrive();
      ++chunk;
      if (++index == phase.views) index = 0, ++slice;
    }
    convert_sums({});
    if (kIsFp8) carry.add_to(sums_), unscale_fp8(launch_, patch, of_weights, sums_);
  }

  // The other consumer may now wait for the slot behind this one.
  __device__ __forceinline__ void hand_over() const {
    Ring next = ring_;
    next.advance();
    if (threadIdx.x % kWarpgroup == 0) control().handed_over[!turns_.consumer] = next.count;
    control().turns[!turns_.consumer].arrive();
  }

  __device__ __forceinline__ void multiply_packed(const View& view, Matrix box, Carry& carry) {
    const int end = view.first_tap + view.taps;
    if (!kLayout.carries) return multiply_taps(view.first_tap, end, box);
#pragma unroll 1
    for (int first = view.first_tap; first < end; first += Carry::kTaps) {
      const int taps = min(end - first, Carry::kTaps);
      carry.make_room(taps, sums_);
      multiply_taps(first, first + taps, box);
    }
  }

  // While the other consumer is in its epilogue, this one must keep the tensor cores busy alone.
  // Each branch in a tap costs a tenth of that time, so most taps take a loop that has no other.
  __device__ __forceinline__ void multiply_taps(int first, int end, Matrix box) {
    auto multiply = [&](int tap) {
      const Matrix b = box + kTaps[tap].offset * kRowBytes, a = feed_.await_weights();
      begin_products();
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        add_product<Operand>(sums_, a + step * kStepBytes, b + step * kStepBytes);
      end_products<1>();
    };
#pragma unroll 1
    for (int tap = first; tap < end;) {
      multiply(tap);
      if (tap++ > first) feed_.refill(2);
#pragma unroll 1
      for (const int last = tap + (kTapCount > kViewCount ? feed_.reserve_weights(end - tap) : 0);
           tap < last; ++tap)
        multiply(tap), feed_.refill_with_weights(2);
    }
    await(sums_);
    feed_.refill(1);
  }

  // The weights come from the kernel itself, and the packed ones are passed over.
  __device__ __forceinline__ void multiply_tf32(const View& view, Matrix box, const Patch& patch,
                                                int slice, int round) {
    if constexpr (kIsScaled) {
      const int row = threadIdx.x % kWarpgroup / 4 * 2, first = round * 4 + threadIdx.x % 4;
      const int band = band_among_all(patch);
      WeightRow upper(launch_.kernel, band, row), lower(launch_.kernel, band, row + 1);
      auto line_of = [&](int row) {
        const float4 kept = __ldcg(kept_line(launch_, band, row));
        return KernelNorm::Line{kept.x, kept.y, kept.z};
      };
      if (kStandardises) upper.standardise(line_of(row)), lower.standardise(line_of(row + 1));
      const int end = view.first_tap + view.taps;
      float coming[4 * kSteps];
      auto load = [&](int tap) {
#pragma unroll
        for (int i = 0; i < 4 * kSteps; ++i)
          coming[i] =
              float((i % 2 ? lower : upper)
                        .load<1>(tap, slice, channel_at(i / 2 * kPieceChannels + first, kSlice))
                        .element[0]);
      };
      load(view.first_tap);
#pragma unroll 1
      for (int tap = view.first_tap; tap < end; ++tap) {
        uint4 a[kSteps];
#pragma unroll
        for (int i = 0; i < 4 * kSteps; ++i) (&a[i / 4].x)[i % 4] = cuda::to_tf32(coming[i]);
        load(lesser(tap + 1, end - 1));
        const Matrix b = box + kTaps[tap].offset * kRowBytes;
        begin_products();
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          add_tf32_product(sums_, a[step], b + step * kStepBytes);
        end_products<0>();
        await(sums_);
        if (round == 0) feed_.await_weights(), feed_.refill(1);
      }
    }
  }

  const Launch& launch_;
  const Turns turns_;
  Feed feed_;
  Ring ring_;
  int parity_ = 0;  // of its next turn
  Sums sums_;
};

extern "C" __global__ void __launch_bounds__(kLayout.threads(), 1)
    jaxconv_wgmma_gather(const __grid_constant__ Launch launch) {
  if (launch.overlaps_next) cuda::let_next_kernel_start();
  take_roles<Consumer, Chunks>(launch, kAlternates ? kWarpgroup / kWarp : kConsumerWarps);
}

}  // namespace jaxconv::conv::wgmma
