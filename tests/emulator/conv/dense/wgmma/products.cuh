// Stands in for the header of that name in csrc. Each thread works out its own sums.
#pragma once

#include "conv/dense/wgmma/stream.cuh"

namespace jaxconv::conv::wgmma {

using Sums = float4[JAXCONV_COLUMNS / kGroupColumns];

struct Matrix {
  int start, group_bytes, block_bytes;

  Matrix(const void* shared, int group_rows, int block_bytes = 16)
      : start(int(static_cast<const char*>(shared) - emulator::shared_memory)),
        group_bytes(group_rows * kRowBytes),
        block_bytes(block_bytes) {}

  Matrix operator+(unsigned bytes) const {
    Matrix moved = *this;
    return moved.start += bytes, moved;
  }

  template <class Element>
  float at(int row, int column) const {
    const int byte = column * sizeof(Element);
    const int address = start + row / 8 * group_bytes + row % 8 * kRowBytes +
                        byte / kRowBytes * block_bytes + byte % kRowBytes;
    return float(*reinterpret_cast<const Element*>(emulator::shared_memory +
                                                   (address ^ (address >> 7 & 7) << 4)));
  }
};

// a(0 or 1, k) gives the thread's upper or lower row, and b(k, column) the other matrix.
template <int kDepth, class A, class B>
void start_product(Sums& c, A a, B b) {
  emulator::self().products.start([&c, a, b, first = threadIdx.x % 4 * 2] {
    for (int k = 0; k < kDepth; ++k) {
      const float upper = a(0, k), lower = a(1, k);
      int column = first;
      for (float4& s : c) {
        const float even = b(k, column), odd = b(k, column + 1);
        s = {s.x + upper * even, s.y + upper * odd, s.z + lower * even, s.w + lower * odd};
        column += kGroupColumns;
      }
    }
  });
}

// As Hopper is reported to add FP8 products: each term, and the result, is cut off 13 bits below
// the largest.
inline float add_shortened(float sum, const float* a, const float* b) {
  auto last_bit = [](float largest) { return std::ldexp(1.f, std::ilogb(largest) - 13); };
  float largest = std::fabs(sum), exact = sum;
  for (int k = 0; k < kStepDepth; ++k)
    largest = max(largest, std::fabs(a[k] * b[k])), exact += a[k] * b[k];
  if (std::isnan(exact) || !largest) return exact;
  const float unit = last_bit(largest);
  int units = int(sum / unit);
  for (int k = 0; k < kStepDepth; ++k) units += int(a[k] * b[k] / unit);
  const float total = units * unit;
  return units ? total - std::fmod(total, last_bit(total)) : 0;
}

template <class A, class B>
void start_fp8_product(Sums& c, A a, B b) {
  emulator::self().products.start([&c, a, b, first = threadIdx.x % 4 * 2] {
    float upper[kStepDepth], lower[kStepDepth], even[kStepDepth], odd[kStepDepth];
    for (int k = 0; k < kStepDepth; ++k) upper[k] = a(0, k), lower[k] = a(1, k);
    int column = first;
    for (float4& s : c) {
      for (int k = 0; k < kStepDepth; ++k) even[k] = b(k, column), odd[k] = b(k, column + 1);
      s = {add_shortened(s.x, upper, even), add_shortened(s.y, upper, odd),
           add_shortened(s.z, lower, even), add_shortened(s.w, lower, odd)};
      column += kGroupColumns;
    }
  });
}

// The thread's two rows of a matrix in the warp's registers.
template <class Element>
auto rows_in(uint4 own) {
  constexpr int kPerWord = 4 / sizeof(Element);
  std::array<uint4, 4> quad;
  std::copy_n(emulator::exchange(own).begin() + threadIdx.x % kWarp / 4 * 4, 4, quad.begin());
  return [quad](int lower, int k) {
    const auto* elements = reinterpret_cast<const Element*>(&quad[k / kPerWord % 4]);
    return float(elements[(k / (4 * kPerWord) * 2 + lower) * kPerWord + k % kPerWord]);
  };
}

inline void begin_products() { __syncwarp(); }

template <int kPending>
void end_products() {
  emulator::self().products.commit(), emulator::self().products.wait(kPending), __syncwarp();
}

inline void await(Sums&) { emulator::self().products.wait(0), __syncwarp(); }

template <class Element>
void add_product(Sums& c, Matrix a, Matrix b) {
  const int row = threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4;
  auto of_a = [=](int lower, int k) { return a.at<Element>(row + 8 * lower, k); };
  auto of_b = [=](int k, int column) { return b.at<Element>(column, k); };
  kIsFp8 ? start_fp8_product(c, of_a, of_b) : start_product<kStepDepth>(c, of_a, of_b);
}

template <class Element>
void add_transposed_product(Sums& c, uint4 a, Matrix b) {
  start_product<kStepDepth>(c, rows_in<Element>(a),
                            [=](int k, int column) { return b.at<Element>(k, column); });
}

inline void add_tf32_product(Sums& c, uint4 a, Matrix b) {
  start_product<kStepDepth / 2>(c, rows_in<float>(a),
                                [=](int k, int column) { return b.at<float>(column, k); });
}

inline void clear(Sums& c) { std::memset(c, 0, sizeof c); }

}  // namespace jaxconv::conv::wgmma
