// sums[element, column] = sum over rows of source[row + element] * target[row, column].
//
// A block owns a piece of the depth, for some groups and a slice of each tensor's channels, and
// walks over its part of one instance's tiles. A warp keeps a stack of the piece and a band of
// columns in registers, and splits take turns at the rows. In the end, the sums of all splits and
// phases that belong to one weight are added up in shared memory. The bounds are as in gather.cuh.
#pragma once

#include "conv/dense/implicit_gemm/block.cuh"

namespace jaxconv::conv::implicit_gemm {

class Correlator {
 public:
  __device__ __forceinline__ explicit Correlator(const Launch& launch) : launch_(launch) {
    const Layout& l = kLayout;
    unsigned rest = blockIdx.x;
    first_element_ = take(rest, l.pieces()) * l.piece_step();
    source_slice_ = take(rest, l.source.slices()), target_slice_ = take(rest, l.target.slices());
    first_group_ = take(rest, l.group_sets()) * l.block_groups;
    instance_ = sums_row_ = rest;
    part_ = launch.parts.take(instance_);

    // ldmatrix cannot transpose 32-bit values, so there each lane loads its own.
    const int lane = warp_.lane;
#pragma unroll
    for (int m = 0; m < kRows; ++m) {
      const int element = kIsFloat ? lane / 4 * 2 : lane / 8 % 2 * 8;
      elements_[m] = warp_.group * l.source.group_pitch +
                     l.depth_offset(first_element_ + element_of(m) + element);
    }
#pragma unroll
    for (int n = 0; n < kColumns; ++n) {
      const int column = column_of(n) + (kIsFloat ? lane / 4 : lane / 16 * kMatrixColumns);
      columns_[n] = l.source.bytes + warp_.group * l.target.group_pitch +
                    (column < l.columns() ? column : 0) * sizeof(T);
    }
  }

  __device__ __forceinline__ void run() {
    const Layout& l = kLayout;
    fill_table<false>(l.row_steps() * l.step_elements(),
                      [&](int row) { return l.row_offset(l.source, row); });
    for_rounds<false>(
        launch_, launch_.parts.quotient(tiles() - part_ + launch_.parts.value - 1),
        [&](int round) { return corner_of(round, source_slice_); },
        [&](int round, char* buffer) {
          Mover<false>(launch_, corner_of(round, target_slice_))
              .fetch(launch_.target, buffer + l.source.bytes);
        },
        [&](int, const char* buffer) {
#pragma unroll 2
          for (int step = warp_.split; step < l.row_steps(); step += l.splits)
            multiply(step * l.step_elements(), buffer);
        });
    cuda::wait_for_previous_kernel();  // which may still read the workspace
    leave();
  }

 private:
  __device__ __forceinline__ int tiles() const {
    return launch_.runs.value * launch_.sample_tiles.value * kLayout.tiles();
  }

  // The last tiles come first, since the kernel before has left those in L2.
  __device__ __forceinline__ Corner corner_of(int round, int slice) const {
    Corner corner{};
    unsigned rest = tiles() - 1 - part_ - round * launch_.parts.value;
    corner.take_tile(rest);
    int run = rest;
    if (kLayout.neighbours) rest = launch_.sample_tiles.take(run);
    corner.run = kLayout.neighbours ? instance_ * launch_.runs.value + run : instance_;
    corner.sample = rest * kLayout.source.sizes[kSamples];
    corner.group = first_group_, corner.slice = slice;
    return corner;
  }

  __device__ __forceinline__ int element_of(int m) const {
    return (warp_.stack * kRows + m) * kMatrixRows;
  }
  __device__ __forceinline__ int column_of(int n) const {
    return (warp_.band * kColumns + n) * kMatrixColumns;
  }

  // Rows past the tile's repeat its last, with a target of zero.
  __device__ __forceinline__ void multiply(int first_row, const char* buffer) {
    constexpr int kTileRows = kLayout.rows();
    constexpr bool kIsRagged = kTileRows % kLayout.step_elements();
    const int lane = warp_.lane, pair = first_row + lane % 4 * 2;
    auto targets = [&](int row) {
      return buffer +
             (kIsRagged ? lesser(row, kTileRows - 1) : row) * kLayout.target.sides[kLast].pitch;
    };
    auto mask = [&](int row) { return !kIsRagged || row < kTileRows ? ~0u : 0; };
    Operand<uint2> b[kColumns];
    if constexpr (kIsFloat) {
      auto load = [&](int row, int n) {
        return *reinterpret_cast<const uint32_t*>(targets(row) + columns_[n]) & mask(row);
      };
#pragma unroll
      for (int n = 0; n < kColumns; ++n) b[n] = uint2{load(pair, n), load(pair + 1, n)};
      const int2 rows = *reinterpret_cast<const int2*>(table<false>() + pair);
#pragma unroll
      for (int m = 0; m < kRows; ++m) {
        const uint2 even = *reinterpret_cast<const uint2*>(buffer + rows.x + elements_[m]);
        const uint2 odd = *reinterpret_cast<const uint2*>(buffer + rows.y + elements_[m]);
        add_products(sums_[m], uint4{even.x, even.y, odd.x, odd.y}, b);
      }
    } else {
      const uint32_t upper = cuda::low_halves(mask(pair), mask(pair + 1));
      const uint32_t lower = cuda::low_halves(mask(pair + 8), mask(pair + 9));
#pragma unroll
      for (int n = 0; n < kColumns; n += 2) {
        const uint4 two =
            cuda::load_transposed_matrix(targets(first_row + lane % 16) + columns_[n]);
        b[n] = uint2{two.x & upper, two.y & lower};
        if (n + 1 < kColumns) b[n + 1] = uint2{two.z & upper, two.w & lower};
      }
      const char* row = buffer + table<false>()[first_row + lane / 16 * 8 + lane % 8];
#pragma unroll
      for (int m = 0; m < kRows; ++m)
        add_products(sums_[m], cuda::load_transposed_matrix(row + elements_[m]), b);
    }
  }

  __device__ __forceinline__ void leave() const {
    const Layout& l = kLayout;
    constexpr int kPitch = kLayout.exit_pitch(), kPiece = kLayout.piece_depth();
    float* const shared = reinterpret_cast<float*>(cuda::dynamic_shared_memory());
    float* mine = shared + (warp_.split * l.block_groups + warp_.group) * kPiece * kPitch +
                  warp_.lane / 4 * (kIsFloat ? 2 : 1) * kPitch + warp_.lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) {
      const float4 sum = sums_[i / kColumns][i % kColumns];
      float* to = mine + element_of(i / kColumns) * kPitch + column_of(i % kColumns);
      *reinterpret_cast<float2*>(to) = {sum.x, sum.y};
      *reinterpret_cast<float2*>(to + (kIsFloat ? 1 : kMatrixRows / 2) * kPitch) = {sum.z, sum.w};
    }
    // Each element's weight in the first phase, if all the other phases have it too.
    const ProductAxis& walk = l.axes[kLast];
    const int shift = l.phase_elements() / l.source.slice;  // offsets from one phase to the next
    fill_table<false>(l.piece_step(), [&](int i) {
      const Layout::Place p = l.place_of_depth(first_element_ + i);
      const int tap = l.tap(p, {}), in = source_slice_ * l.source.slice + p.channel;
      const bool exists = first_element_ + i < l.depth() && in < l.source.group_channels &&
                          p.at[kLast] + (walk.phases - 1) * shift < walk.offsets && tap >= 0;
      return exists ? l.first_tap + tap * l.tap_pitch + in * l.in_pitch : -1;
    });
    __syncthreads();

    // Neighbouring threads write neighbouring weights. Where those are taps, their sums lie in one
    // bank, so a warp spreads over a few outputs too.
    constexpr bool kAreTapsLast =
        kLayout.tap_pitch * kLayout.tap_pitch == 1 && kLayout.in_pitch > 1;
    constexpr int kOutputs = kLayout.block_groups * kLayout.target.slice;
    constexpr int kElements = kLayout.piece_step(),
                  kSlice = kAreTapsLast ? kLayout.source.slice : 1;
    constexpr int kAcross = kLayout.out_pitch == 1 ? kOutputs
                            : kAreTapsLast         ? lesser(kOutputs & -kOutputs, 4)
                                                   : 1;
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < round_up(kElements, kSlice) * kOutputs; i += l.threads()) {
      unsigned rest = i, group = take(rest, kAcross);
      int element = take(rest, ceil_div(kElements, kSlice)) * kSlice;
      element += take(rest, kSlice), group += rest * kAcross;
      if (kElements % kSlice && element >= kElements) continue;
      const int column = take(group, l.target.slice), index = table<false>()[element];
      const int out = target_slice_ * l.target.slice + column;
      if (index < 0 || out >= l.target.group_channels || first_group_ + group >= l.groups) continue;
      const float* terms = shared + (group * kPiece + element) * kPitch + column;
      float sum = 0;
#pragma unroll 4
      for (unsigned term = 0; term < l.splits * walk.phases; ++term) {
        sum += terms[term / walk.phases * l.block_groups * kPiece * kPitch +
                     term % walk.phases * (l.phase_elements() * kPitch + l.target.slice)];
      }
      const int64_t at = int64_t(sums_row_) * l.kernel_size() + index +
                         ((first_group_ + group) * l.target.group_channels + out) * l.out_pitch;
      if (launch_.parts.value > 1)
        static_cast<float*>(launch_.kernel)[at] = sum;
      else
        static_cast<Weight*>(launch_.kernel)[at] = Weight(sum);
    }
  }

  const Launch& launch_;
  const Warp warp_;
  int first_element_, source_slice_, target_slice_, first_group_, instance_, part_, sums_row_;
  int elements_[kRows], columns_[kColumns];  // this lane's, from a row's start in a buffer
  float4 sums_[kRows][kColumns] = {};
};

extern "C" __global__ void __launch_bounds__(kLayout.threads(), kLayout.blocks)
    jaxconv_implicit_gemm_correlate(const __grid_constant__ Launch launch) {
  Correlator(launch).run();
}

}  // namespace jaxconv::conv::implicit_gemm
