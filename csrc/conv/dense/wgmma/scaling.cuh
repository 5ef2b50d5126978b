// float32 on float16 products, which have TF32's ten bits of mantissa at twice its rate.
//
// Each tensor of a chunk is multiplied by a power of two. If all its nonzero values are then normal
// float16 numbers, the chunk is exactly what TF32 would make of it. Any other chunk goes unscaled,
// in several *rounds* of a format with float32's range:
//
//   gathering    TF32, with half of the channels in each of two rounds
//   correlating  TF32 cannot be transposed, so each value is split into two bfloat16 numbers. Three
//                rounds multiply high by high, low by high, and high by low.
//
// Whenever the power changes, the consumers rescale their sums.
#pragma once

#include "conv/dense/wgmma/products.cuh"

namespace jaxconv::conv::wgmma {

inline constexpr int kRounds = kLayout.gathers() ? 2 : 3;

// Binary exponents: of float16's least normal numbers, of those that it never rounds to infinity,
// and of its largest.
inline constexpr int kHalfBottom = -14, kHalfSafeTop = 14, kHalfTop = 15;
inline constexpr int kMostExponent = 126;  // of a factor

__device__ __forceinline__ float power_of_two(int exponent) {
  return __int_as_float((exponent + 127) << 23);
}

// The exponents of the largest and of the least of some nonzero magnitudes.
struct Range {
  static constexpr int kBeyond = 1000;

  int top = -kBeyond, bottom = kBeyond;

  __device__ __forceinline__ bool is_empty() const { return top < bottom; }
  __device__ __forceinline__ Range operator|(Range other) const {
    return {max(top, other.top), min(bottom, other.bottom)};
  }
  __device__ __forceinline__ Range times(Range other) const {
    return is_empty() || other.is_empty() ? Range{}
                                          : Range{top + other.top + 1, bottom + other.bottom};
  }
  __device__ __forceinline__ Range scaled(int exponent) const {
    return is_empty() ? *this : Range{top + exponent, bottom + exponent};
  }
  __device__ __forceinline__ bool fits_half() const {
    return top <= kHalfSafeTop && bottom >= kHalfBottom;
  }

  // The exponent that takes its top there.
  __device__ __forceinline__ int exponent_for(int wanted) const {
    return max(min(wanted - top, kMostExponent), -kMostExponent);
  }
};

// Finds a Range from floats' bits.
struct Extremes {
  uint32_t most = 0, least = ~0u;  // The bits are doubled, which drops the sign.

  // Less one, so that zero wraps around.
  static __device__ __forceinline__ uint32_t rank(float value) {
    return 2 * __float_as_uint(value) - 1;
  }

  __device__ __forceinline__ void add(const Piece& piece) {
#pragma unroll
    for (float value : piece.value)
      most = max(most, 2 * __float_as_uint(value)), least = min(least, rank(value));
  }

  // Nothing fits an infinity or a NaN.
  __device__ __forceinline__ Range range() const {
    auto exponent = [](uint32_t doubled) {
      return doubled >> 24 == 255 ? Range::kBeyond
             : doubled >> 24      ? int(doubled >> 24) - 127
                                  : -149;
    };
    return most ? Range{exponent(most), exponent(least + 1)} : Range{};
  }
};

// Makes float16 of scaled values, and watches for any that it does not hold.
class Halver {
 public:
  __device__ __forceinline__ explicit Halver(int exponent)
      : exponent_(exponent), factor_(power_of_two(exponent)) {}

  __device__ __forceinline__ uint4 operator()(const Piece& values) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float even = values[2 * i], odd = values[2 * i + 1];
      least_ = __vimin3_u32(least_, Extremes::rank(even), Extremes::rank(odd));
      pairs[i] = cuda::Float16::pair(even * factor_, odd * factor_);
      most_ = cuda::larger_magnitudes(most_, pairs[i]);
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  // A NaN stays one.
  __device__ __forceinline__ bool was_lossless() const {
    constexpr uint32_t kInfinity = 0x7c00;
    const bool overflowed =
        (most_ & kInfinity) == kInfinity || (most_ >> 16 & kInfinity) == kInfinity;
    return !overflowed &&
           least_ >= Extremes::rank(power_of_two(max(kHalfBottom - exponent_, -kMostExponent)));
  }

 private:
  const int exponent_;
  const float factor_;
  uint32_t least_ = ~0u, most_ = 0;
};

// What one of the rounds holds of a piece.
__device__ __forceinline__ uint4 unscaled(const Piece& values, int round, bool is_target) {
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kRounds == 2) {
      words[i] = cuda::to_tf32(round ? values[4 + i] : values[i]);
    } else {
      auto part = [&](float value) {
        const float high = __uint_as_float(__float_as_uint(value) & 0xffff0000);
        // An infinity must meet only high parts, which are nonzero and have their values' signs.
        if (!(fabsf(value) <= 0x1.fffffep127f)) return round ? 0 : value;
        return round == 1 + is_target ? value - high : high;
      };
      words[i] = cuda::BFloat16::pair(part(values[2 * i]), part(values[2 * i + 1]));
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// Multiplies a lane's upper and lower rows by powers of two. Each may be beyond a float.
__device__ __forceinline__ void rescale(Sums& sums, int upper, int lower) {
#pragma unroll 1
  do {
    const int first = max(min(upper, kMostExponent), -kMostExponent),
              second = max(min(lower, kMostExponent), -kMostExponent);
    const float a = power_of_two(first), b = power_of_two(second);
#pragma unroll
    for (float4& s : sums) s = {s.x * a, s.y * a, s.z * b, s.w * b};
    upper -= first, lower -= second;
  } while (__any_sync(cuda::kAllLanes, upper | lower));
}

}  // namespace jaxconv::conv::wgmma
