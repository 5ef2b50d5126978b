// Stands in for the header of that name in csrc.
#pragma once

#include "device/cuda/half.cuh"

namespace jaxconv::cuda {

inline char* dynamic_shared_memory() { return emulator::shared_memory; }

template <int kBytes, bool kSkipsL1>
void copy_async_or_clear(void* shared, const void* global, bool copies) {
  emulator::self().copies.start(
      [=] { copies ? std::memcpy(shared, global, kBytes) : std::memset(shared, 0, kBytes); });
}

inline void commit_copies() { emulator::self().copies.commit(); }

template <int kPending>
void wait_for_copies() {
  emulator::self().copies.wait(kPending);
}

template <class T>
T* opaque(T* global) {
  return global;
}

inline float pinned(float value) { return value; }

inline void prefetch_to_l2(const void*) {}

// Kernels run one after the other.
inline void let_next_kernel_start() { emulator::lets_next_start = true; }
inline void wait_for_previous_kernel() {}

template <class Word>
void store_global(void* global, Word value) {
  std::memcpy(global, &value, sizeof value);
}

template <int kPitch, class Word>
void store_row(char* first, int index, Word value) {
  if (index >= 0) store_global(first + int64_t(index) * kPitch, value);
}

inline void store_shared_if(bool stores, uint4* shared, uint4 value) {
  if (stores) *shared = value;
}

inline uint32_t low_halves(uint32_t first, uint32_t second) {
  return (first & 0xffff) | second << 16;
}

inline uint4 ldmatrix(const void* shared) {
  const auto rows = emulator::exchange(static_cast<const uint32_t*>(shared));
  const int lane = threadIdx.x % emulator::kLanes;
  auto pair = [&](int block) { return rows[8 * block + lane / 4][lane % 4]; };
  return {pair(0), pair(1), pair(2), pair(3)};
}

inline uint4 load_transposed_matrix(const void* shared) {
  const auto rows = emulator::exchange(static_cast<const uint16_t*>(shared));
  const int lane = threadIdx.x % emulator::kLanes;
  auto pair = [&](int block) {
    const int row = 8 * block + lane % 4 * 2;
    return rows[row][lane / 4] | uint32_t(rows[row + 1][lane / 4]) << 16;
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

inline uint32_t to_tf32(float value) {
  const uint32_t bits = __float_as_uint(value);
  return std::isfinite(value) ? (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fff : bits;
}

template <class T>
float4 mma(uint4 own_a, uint2 own_b, float4 sums) {
  const auto a = emulator::exchange(own_a);
  const auto b = emulator::exchange(own_b);
  const int lane = threadIdx.x % emulator::kLanes;
  for (int i = 0; i < 4 * 8; ++i) {
    const int sum = i / 8, word = i % 8;
    const T* left =
        reinterpret_cast<const T*>(&a[lane / 4 * 4 + word % 4].x + word / 4 * 2 + sum / 2);
    const T* right =
        reinterpret_cast<const T*>(&b[(lane % 4 * 2 + sum % 2) * 4 + word % 4].x + word / 4);
    for (int k = 0; k < 4 / sizeof(T); ++k) (&sums.x)[sum] += float(left[k]) * float(right[k]);
  }
  return sums;
}

inline float approximate_exp2(float x) { return std::exp2(x); }
inline float approximate_reciprocal(float x) { return 1 / x; }

}  // namespace jaxconv::cuda
