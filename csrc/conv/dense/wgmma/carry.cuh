// Keeps long sums of FP8 products in float32.
//
// The tensor cores cut each such product off about 13 bits below the sum that it joins, so a large
// sum swallows them. At least every kMostFp8Products, a sum's leading bits therefore move out, and
// only its exact remainder stays. They are a bfloat16, since a second float32 would cost a third of
// a tile's columns, and with those the weights' reuse.
#pragma once

#include "conv/dense/wgmma/products.cuh"

namespace jaxconv::conv::wgmma {

class Carry {
 public:
  static constexpr int kTaps = kMostFp8Products / kSlice;

  // For at most kTaps more. No product may be running.
  __device__ __forceinline__ void make_room(int taps, Sums& sums) {
    if ((taps_ += taps) <= kTaps) return;
    taps_ = taps;
    add_to(sums);
    for_pairs(sums, [&](int i, float& a, float& b) {
      leading_[i] = cuda::pack<cuda::BFloat16, 2>({a, b});
      const auto moved = cuda::unpack(leading_[i]);
      a -= moved[0], b -= moved[1];
    });
  }

  __device__ __forceinline__ void add_to(Sums& sums) const {
    if (!kLayout.carries) return;
    for_pairs(sums, [&](int i, float& a, float& b) {
      const auto held = cuda::unpack(leading_[i]);
      a += held[0], b += held[1];
    });
  }

 private:
  static constexpr int kPairs = sizeof(Sums) / sizeof(float2);

  template <class Body>
  static __device__ __forceinline__ void for_pairs(Sums& sums, Body&& body) {
#pragma unroll
    for (int i = 0; i < kPairs; i += 2)
      body(i, sums[i / 2].x, sums[i / 2].y), body(i + 1, sums[i / 2].z, sums[i / 2].w);
  }

  cuda::Packed<cuda::BFloat16, 2> leading_[kPairs] = {};
  int taps_ = 0;  // since the last move
};

}  // namespace jaxconv::conv::wgmma
