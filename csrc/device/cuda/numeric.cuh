// Element types and vector loads on the device.
#pragma once

#include "device/cuda/ptx.cuh"
#include "device/parameter.h"

namespace jaxconv::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;
inline constexpr int kVectorBytes = 16;

// The shuffle tells the compiler that all lanes agree, so that loops over it need not reconverge.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
}

// That of the lane whose number differs in these bits.
template <class Value>
__device__ __forceinline__ Value of_other_lane(Value own, int bits) {
  uint32_t words[sizeof own / 4];
  memcpy(words, &own, sizeof own);
#pragma unroll
  for (uint32_t& word : words) word = __shfl_xor_sync(kAllLanes, word, bits);
  memcpy(&own, words, sizeof own);
  return own;
}

template <DType kDType>
using Element = std::conditional_t<
    kDType == DType::kFloat16, Float16,
    std::conditional_t<kDType == DType::kBFloat16, BFloat16,
                       std::conditional_t<kDType == DType::kFloat32, float, void>>>;

// kSize elements that move as one access.
template <class T, int kSize>
struct alignas(sizeof(T) * kSize) Packed {
  T element[kSize];
};

// kSize values in registers.
template <int kSize>
struct Floats {
  float value[kSize];

  __device__ __forceinline__ float& operator[](int i) { return value[i]; }
  __device__ __forceinline__ float operator[](int i) const { return value[i]; }

  __device__ __forceinline__ void operator+=(const Floats& other) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) value[i] += other[i];
  }

  __device__ __forceinline__ Floats operator*(float factor) const {
    Floats product;
#pragma unroll
    for (int i = 0; i < kSize; ++i) product[i] = value[i] * factor;
    return product;
  }

  __device__ __forceinline__ void add_product(const Floats& a, const Floats& b) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) value[i] = fmaf(a[i], b[i], value[i]);
  }
};

// Converts two elements at a time where there are pairs: one instruction each way.
template <class T, int kSize>
__device__ __forceinline__ Floats<kSize> unpack(const Packed<T, kSize>& packed) {
  Floats<kSize> floats;
  if constexpr (std::is_same_v<T, BFloat16> && kSize % 2 == 0) {
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      const uint32_t pair = reinterpret_cast<const uint32_t*>(&packed)[i / 2];
      floats[i] = __uint_as_float(pair << 16);
      floats[i + 1] = __uint_as_float(pair & 0xffff0000);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kSize; ++i) floats[i] = float(packed.element[i]);
  }
  return floats;
}

template <class T, int kSize>
__device__ __forceinline__ Packed<T, kSize> pack(const Floats<kSize>& floats) {
  Packed<T, kSize> packed;
  if constexpr (sizeof(T) == 2 && kSize % 2 == 0) {
#pragma unroll
    for (int i = 0; i < kSize; i += 2)
      reinterpret_cast<uint32_t*>(&packed)[i / 2] = T::pair(floats[i], floats[i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < kSize; ++i) packed.element[i] = T(floats[i]);
  }
  return packed;
}

// The built-in type of an access. Copying the struct instead would go element by element.
template <int kBytes>
using Word = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

template <int kSize, class T>
__device__ __forceinline__ Packed<T, kSize> load_packed(const T* from) {
  Packed<T, kSize> packed;
  using Access = Word<sizeof(packed)>;
  *reinterpret_cast<Access*>(&packed) = *reinterpret_cast<const Access*>(from);
  return packed;
}

template <int kSize, class T>
__device__ __forceinline__ Floats<kSize> load(const T* from) {
  return unpack(load_packed<kSize>(from));
}

// To global memory.
template <int kSize, class T>
__device__ __forceinline__ void store(T* to, const Floats<kSize>& floats) {
  const Packed<T, kSize> packed = pack<T>(floats);
  store_global(to, reinterpret_cast<const Word<sizeof(packed)>&>(packed));
}

// From global memory that no running kernel writes.
template <class Access>
__device__ __forceinline__ Access load_or_zero(const void* from, bool loads) {
  return loads ? __ldg(static_cast<const Access*>(from)) : Access{};
}

// An element of a parameter, whose dtype is known at run time only. Nothing waits for the load
// until the value is asked for.
struct PendingElement {
  uint32_t bits;

  // Of the instance that `sample` uses.
  static __device__ __forceinline__ PendingElement of(const Parameter& from, int sample,
                                                      int64_t channel) {
    if (!from) return {};
    if (from.instances > 1)
      channel += unsigned(sample) / unsigned(from.samples_per_instance) * from.size;
    return {from.dtype == DType::kFloat32 ? static_cast<const uint32_t*>(from.data)[channel]
                                          : static_cast<const uint16_t*>(from.data)[channel]};
  }

  // `otherwise` if there is no parameter.
  __device__ __forceinline__ float value(const Parameter& from, float otherwise) const {
    if (!from) return otherwise;
    Float16 half;
    half.bits = uint16_t(bits);
    if (from.dtype == DType::kFloat16) return float(half);
    return __uint_as_float(from.dtype == DType::kBFloat16 ? bits << 16 : bits);
  }
};

// The same for kSize channels, where both the first and the parameter's size are multiples of that.
template <int kSize>
struct PendingVector {
  alignas(kVectorBytes) uint32_t bits[kSize];

  static __device__ __forceinline__ PendingVector of(const Parameter& from, int sample,
                                                     int64_t channel) {
    constexpr int kFloats = lesser(kSize, kVectorBytes / 4);
    if (from.instances > 1)
      channel += unsigned(sample) / unsigned(from.samples_per_instance) * from.size;
    PendingVector pending{};
    auto copy = [&](auto word, int index, int element_bytes) {
      using Access = decltype(word);
      const char* first = static_cast<const char*>(from.data) + channel * element_bytes;
      reinterpret_cast<Access*>(pending.bits)[index] =
          reinterpret_cast<const Access*>(first)[index];
    };
    if (from.dtype != DType::kFloat32) return copy(Word<2 * kSize>{}, 0, 2), pending;
#pragma unroll
    for (int i = 0; i < kSize / kFloats; ++i) copy(Word<4 * kFloats>{}, i, 4);
    return pending;
  }

  __device__ __forceinline__ Floats<kSize> values(const Parameter& from) const {
    Floats<kSize> found;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const uint32_t own = from.dtype == DType::kFloat32 ? bits[i] : bits[i / 2] >> i % 2 * 16;
      found[i] = PendingElement{own}.value(from, 0);
    }
    return found;
  }
};

__device__ __forceinline__ void store_element(const Parameter& to, int64_t index, float value) {
  switch (to.dtype) {
    case DType::kFloat16: static_cast<Float16*>(to.data)[index] = Float16(value); break;
    case DType::kBFloat16: static_cast<BFloat16*>(to.data)[index] = BFloat16(value); break;
    case DType::kFloat32: static_cast<float*>(to.data)[index] = value; break;
    case DType::kFloat64:
    case DType::kByte: __builtin_unreachable();  // Every CUDA engine refuses them.
  }
}

}  // namespace jaxconv::cuda
