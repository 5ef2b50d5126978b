// A thread's private rows in shared memory.
//
// Both passes visit a thread's rows twice: to sum them, and then to write results. Rows move
// through a queue of kRingChunks chunks, and a chunk is visited as soon as it has landed. If all
// fit, each is read from global memory once. If not, the first visit leaves the last ones in the
// queue, and the second asks for the others in reverse, the order most likely to hit L2. Freed
// places take the next unit's chunks at once, so its loads overlap this unit's stores. No barrier
// is needed, since a thread reads only what it copied itself.
#pragma once

#include "common/cuda/numeric.cuh"
#include "norm/cuda/tiling.h"

namespace jaxconv::norm {

inline constexpr int64_t kNoUnit = -1;

// The last of the kTensors sources may be null.
template <class T, int kVector, int kTensors>
class Ring {
  // cp.async moves at least 4 bytes, so a lone 16-bit element comes with its word.
  static constexpr bool kWholeWords = sizeof(T) * kVector < 4;
  static constexpr int kBytes = kWholeWords ? 4 : sizeof(T) * kVector;

 public:
  // One row of each tensor. The last, which is rarely there, is read only when asked for.
  struct Row {
    int64_t offset;  // in elements, the same in every tensor
    const char* last;
    bool last_is_odd;
    cuda::Packed<T, kVector> tensors[kTensors - 1];

    __device__ cuda::Floats<kVector> operator[](int tensor) const {
      return cuda::unpack(tensor + 1 < kTensors ? tensors[tensor] : element(last, last_is_odd));
    }
  };

  __device__ Ring(const void* const (&sources)[kTensors], const Tiling& tiling, char* memory,
                  int rows, int64_t row_stride, int64_t elements)
      : memory_(memory + threadIdx.x * kBytes),
        tensor_pitch_(tiling.threads * kBytes),
        row_pitch_(tensor_pitch_ * (kTensors - !sources[kTensors - 1])),
        chunk_rows_(tiling.chunk_rows),
        chunks_(tiling.chunks),
        rows_(rows),
        stride_(row_stride),
        last_(elements - 1) {
#pragma unroll
    for (int i = 0; i < kTensors; ++i) sources_[i] = static_cast<const T*>(sources[i]);
  }

  // Starts to load the unit whose first row is at `origin`.
  __device__ void fill(int64_t origin) {
#pragma unroll 1
    for (int chunk = 0; chunk < kRingChunks; ++chunk) refill(origin, chunk);
  }

  // Keeps DRAM busy with a unit's first chunks while there is no place for them yet.
  __device__ void prefetch(int64_t origin, int chunks) const {
    if (origin == kNoUnit) return;
#pragma unroll 1
    for (int i = min(chunks * chunk_rows_, rows_); i > 0; --i, origin += stride_) {
      for_each_source([&](const T* source, int) { cuda::prefetch_to_l2(source + origin); });
    }
  }

  template <class Visit, class Landed>
  __device__ void first_visit(int64_t origin, Visit&& visit, Landed&& before_last_chunk) {
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      if (chunk == chunks_ - 1) before_last_chunk();
      cuda::wait_for_copies<kRingChunks - 1>();
      visit_chunk(origin, chunk, visit);
      refill(chunk + kRingChunks < chunks_ ? origin : kNoUnit, chunk + kRingChunks);
    }
  }

  // Does the work of fill(next_origin) along the way.
  template <class Visit>
  __device__ void second_visit(int64_t origin, int64_t next_origin, Visit&& visit) {
    const int evicted = chunks_ - kRingChunks;
#pragma unroll 1
    for (int step = 0; step < chunks_; ++step) {
      if (step >= kRingChunks) cuda::wait_for_copies<kRingChunks - 1>();
      visit_chunk(origin, step < kRingChunks ? evicted + step : chunks_ - 1 - step, visit);
      const bool own = step < evicted;
      refill(own ? origin : next_origin, own ? evicted - 1 - step : step - evicted);
    }
  }

 private:
  static __device__ bool is_odd(const T* element) {
    return reinterpret_cast<uintptr_t>(element) & 2;
  }

  __device__ char* head() const { return memory_ + place_ * chunk_rows_ * row_pitch_; }
  __device__ int rows_of(int chunk) const { return min(chunk_rows_, rows_ - chunk * chunk_rows_); }

  template <class Body>
  __device__ void for_each_source(Body&& body) const {
#pragma unroll
    for (int i = 0; i < kTensors; ++i) {
      if (i + 1 < kTensors || sources_[i]) body(sources_[i], i);
    }
  }

  // `visit` gets the loop over the chunk's rows, so that it can choose an activation outside it.
  template <class Visit>
  __device__ void visit_chunk(int64_t origin, int chunk, Visit& visit) const {
    int left = rows_of(chunk);
    if (left <= 0) return;
    const char* slot = head();
    Row row = read(slot, origin + chunk * chunk_rows_ * stride_);
    visit([&](auto&& body) {
#pragma unroll 1
      do {  // The next row is on its way while this one is worked on.
        const Row current = row;
        if (--left > 0) slot += row_pitch_;
        row = read(slot, current.offset + stride_);
        body(current);
      } while (left > 0);
    });
  }

  __device__ Row read(const char* slot, int64_t offset) const {
    Row row{offset, slot + (kTensors - 1) * tensor_pitch_, is_odd(sources_[kTensors - 1] + offset)};
#pragma unroll
    for (int i = 0; i + 1 < kTensors; ++i) {
      row.tensors[i] = element(slot + i * tensor_pitch_, is_odd(sources_[i] + offset));
    }
    return row;
  }

  static __device__ cuda::Packed<T, kVector> element(const char* slot, bool odd) {
    return cuda::load_packed<kVector>(reinterpret_cast<const T*>(slot) + (kWholeWords && odd));
  }

  // Loads a chunk into the place at the head, or with kNoUnit leaves what is there, and moves on.
  __device__ void refill(int64_t origin, int chunk) {
    char* slot = head();
    int64_t offset = origin + chunk * chunk_rows_ * stride_;
#pragma unroll 1
    for (int i = origin == kNoUnit ? 0 : rows_of(chunk); i > 0;
         --i, offset += stride_, slot += row_pitch_) {
      for_each_source([&](const T* source, int tensor) {
        const T* from = source + offset;
        if constexpr (kWholeWords) {
          char* to = slot + tensor * tensor_pitch_;
          if (offset != last_ || is_odd(from))
            cuda::copy_async<4>(to, from - is_odd(from));
          else  // The array ends inside its word.
            *reinterpret_cast<T*>(to) = *from;
        } else {
          cuda::copy_async<kBytes>(slot + tensor * tensor_pitch_, from);
        }
      });
    }
    cuda::commit_copies();
    place_ = (place_ + 1) % kRingChunks;
  }

  const T* sources_[kTensors];
  char* const memory_;
  const int tensor_pitch_, row_pitch_, chunk_rows_, chunks_, rows_;
  const int64_t stride_, last_;
  unsigned place_ = 0;
};

// A visit that calls `body(row, activator)` on each row.
template <class T, class Body>
__device__ __forceinline__ auto with_activator(Activation activation, Body& body) {
  return [activation, &body](auto&& for_rows) {
    with_activation<cuda::Math<T>>(
        activation, [&](auto f) { for_rows([&](const auto& row) { body(row, f); }); });
  };
}

}  // namespace jaxconv::norm
