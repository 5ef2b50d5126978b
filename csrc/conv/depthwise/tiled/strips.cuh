// The arithmetic: a strip of positions against a run of taps, for one thread's channels.
//
// Each source value is loaded once for the whole run. With 7 taps, 196 of about 270 instructions
// are multiply-adds. Lengths of runs are compile-time, so no tap is ever padded with a zero.
#pragma once

#include "conv/depthwise/tiled/staging.cuh"

namespace jaxconv::conv::depthwise::tiled {

template <int kTaps = 1, class Body>
__device__ __forceinline__ void with_run_length(int taps, Body&& body) {
  if constexpr (kTaps < kRunTaps) {
    if (taps > kTaps) return with_run_length<kTaps + 1>(taps, body);
  }
  body(std::integral_constant<int, kTaps>{});
}

// A box in shared memory with the taps that slide over it.
template <class T, int kChannels>
struct Window {
  static constexpr int kSlab = kSlabLanes * kChannels;
  using Values = cuda::Floats<kChannels>;

  const T* data;  // this thread's channels of the first pixel
  const Box& box;
  const Range* ranges;
  int counts[kMaxRank], strides[kMaxRank];
  int per_lane;

  __device__ int lane_taps(int lane) const {
    return per_lane - (lane + (per_lane - 1) * strides[2] >= counts[2]);
  }

  __device__ const T* pixel(int plane, int row, int column) const {
    return data + ((plane - ranges[0].begin) * box.plane_pitch() +
                   (row - ranges[1].begin) * box.pitch + column) *
                      kSlab;
  }

  // Adds all taps to the strip at (plane, row, column). `weights` is [plane][row][lane][per_lane].
  __device__ __forceinline__ void gather(Values (&sums)[kStrip], const float* weights, int plane,
                                         int row, int column) const {
    plane *= strides[0], row *= strides[1];
    const int first_plane = max(ranges[0].begin - plane, 0),
              planes = min(ranges[0].end - plane, counts[0]) - first_plane;
    const int first_row = max(ranges[1].begin - row, 0),
              rows = min(ranges[1].end - row, counts[1]) - first_row;
    const int weight_pitch = strides[2] * per_lane * kSlab;
    weights += (first_plane * counts[1] + first_row) * weight_pitch;
    const T* corner = pixel(plane + first_plane, row + first_row, column);
#pragma unroll 1
    for (int lane = 0; lane < strides[2]; ++lane) {
      const int taps = lane_taps(lane);
#pragma unroll 1
      for (int start = 0; start < taps; start += kRunTaps) {
        const int first = (column + start) * strides[2] + lane;
        if (first >= ranges[2].end ||
            first + (kStrip + kRunTaps - 2) * strides[2] < ranges[2].begin)
          continue;
        with_run_length(taps - start, [&](auto length) {
#pragma unroll 1
          for (int i = 0; i < planes; ++i) {
            const T* source =
                corner + (i * box.plane_pitch() + lane * box.lane_pitch + start) * kSlab;
            const float* run =
                weights + i * counts[1] * weight_pitch + (lane * per_lane + start) * kSlab;
#pragma unroll 1
            for (int j = rows; j > 0; --j, source += box.pitch * kSlab, run += weight_pitch) {
              convolve_row<decltype(length)::value>(sums, source, run);
            }
          }
        });
      }
    }
  }

  // sums[tap] += partner[i] * source[i + tap]
  template <int kTaps>
  static __device__ __forceinline__ void correlate_row(Values (&sums)[kRunTaps], const T* source,
                                                       const T* partner) {
    Values factors[kStrip];
#pragma unroll
    for (int at = 0; at < kStrip + kTaps - 1; ++at) {
      if (at < kStrip) factors[at] = cuda::load<kChannels>(partner + at * kSlab);
      const Values value = cuda::load<kChannels>(source + at * kSlab);
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        if (0 <= at - tap && at - tap < kStrip) sums[tap].add_product(factors[at - tap], value);
      }
    }
  }

 private:
  // sums[i] += weights[tap] * source[i + tap]
  template <int kTaps>
  static __device__ __forceinline__ void convolve_row(Values (&sums)[kStrip], const T* source,
                                                      const float* run) {
    Values weights[kTaps];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) weights[tap] = cuda::load<kChannels>(run + tap * kSlab);
#pragma unroll
    for (int at = 0; at < kStrip + kTaps - 1; ++at) {
      const Values value = cuda::load<kChannels>(source + at * kSlab);
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        if (0 <= at - tap && at - tap < kStrip) sums[at - tap].add_product(weights[tap], value);
      }
    }
  }
};

}  // namespace jaxconv::conv::depthwise::tiled
