// A thread's private rows in shared memory.
//
// Both passes visit a thread's rows twice: to sum them, and then to write results. Rows move
// through a queue of kRingChunks chunks, and a chunk is visited as soon as it has landed. If all
// fit, each is read from global memory once. If not, the first visit leaves the last ones in the
// queue, and the second asks for the others in reverse, the order most likely to hit L2. Freed
// places take the next unit's chunks at once, so its loads overlap this unit's stores. No barrier
// is needed, since a thread reads only what it copied itself.
#pragma once

#include "common/cuda/activation.cuh"
#include "norm/cuda/tiling.h"

namespace jaxconv::norm {

inline constexpr int64_t kNoUnit = -1;

// The last of the kTensors sources may be null.
template <class T, int kVector, int kTensors>
class Ring {
  // cp.async moves at least 4 bytes, so a lone 16-bit element comes with its word.
  static constexpr bool kWholeWords = sizeof(T) * kVector < 4;
  static constexpr int kBytes = kWholeWords ? 4 : sizeof(T) * kVector;
  static constexpr int kTensorPitch = kThreads * kBytes;
  using Word = cuda::Word<sizeof(T) * kVector>;

 public:
  // One row of each tensor. The last, which is rarely there, is read only when asked for.
  struct Row {
    int64_t offset;  // in elements, the same in every tensor
    const char* last;
    bool last_is_odd;
    Word tensors[kTensors - 1];

    __device__ cuda::Floats<kVector> operator[](int tensor) const {
      const Word word = tensor + 1 < kTensors ? tensors[tensor] : element(last, last_is_odd);
      return cuda::unpack(reinterpret_cast<const cuda::Packed<T, kVector>&>(word));
    }
  };

  __device__ Ring(const void* const (&sources)[kTensors], const Tiling& tiling, char* memory,
                  int rows, int64_t row_stride, int64_t elements)
      : memory_(memory + threadIdx.x * kBytes),
        row_pitch_(kTensorPitch * (kTensors - !sources[kTensors - 1])),
        chunk_rows_(tiling.chunk_rows),
        chunks_(tiling.chunks),
        rows_(rows),
        stride_(row_stride),
        chunk_stride_(chunk_rows_ * row_stride),
        last_(elements - 1) {
#pragma unroll
    for (int i = 0; i < kTensors; ++i) sources_[i] = static_cast<const T*>(sources[i]);
  }

  // Starts to load the unit whose first row is at `origin`.
  __device__ void fill(int64_t origin) {
#pragma unroll 1
    for (int chunk = 0; chunk < kRingChunks; ++chunk) refill(origin, chunk);
  }

  template <class Visit>
  __device__ void first_visit(int64_t origin, int64_t next_origin, Visit&& visit) {
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      if (chunk == chunks_ - 1 && next_origin != kNoUnit) prefetch(next_origin);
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

  // Keeps DRAM busy during an exchange, with a chunk that has no place yet. More gains nothing.
  __device__ void prefetch(int64_t origin) const {
#pragma unroll 1
    for (int i = rows_of(0); i > 0; --i, origin += stride_) {
      for_each_source([&](const T* source, int) { cuda::prefetch_to_l2(source + origin); });
    }
  }

  // `visit` gets the loop over the chunk's rows, so that it can choose an activation outside it.
  template <class Visit>
  __device__ void visit_chunk(int64_t origin, int chunk, Visit& visit) const {
    int left = rows_of(chunk);
    if (left <= 0) return;
    const char* slot = head();
    Row row = read(slot, origin + chunk * chunk_stride_);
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
    Row row{offset, slot + (kTensors - 1) * kTensorPitch, is_odd(sources_[kTensors - 1] + offset)};
#pragma unroll
    for (int i = 0; i + 1 < kTensors; ++i) {
      row.tensors[i] = element(slot + i * kTensorPitch, is_odd(sources_[i] + offset));
    }
    return row;
  }

  static __device__ Word element(const char* slot, bool odd) {
    return reinterpret_cast<const Word*>(slot)[kWholeWords && odd];
  }

  // Loads a chunk into the place at the head, or with kNoUnit leaves what is there, and moves on.
  __device__ void refill(int64_t origin, int chunk) {
    if (origin != kNoUnit) {
      const T* from[kTensors];
#pragma unroll
      for (int i = 0; i < kTensors; ++i) from[i] = sources_[i] + origin + chunk * chunk_stride_;
      char* to = head();
#pragma unroll 1
      for (int left = rows_of(chunk); left > 0; --left, to += row_pitch_) {
        for_each_source([&](const T* source, int i) {
          copy(to + i * kTensorPitch, from[i], source + last_);
          from[i] += stride_;
        });
      }
    }
    cuda::commit_copies();
    place_ = (place_ + 1) % kRingChunks;
  }

  static __device__ void copy(char* to, const T* from, const T* last) {
    if (kWholeWords && from == last && !is_odd(from))  // The array ends inside its word.
      *reinterpret_cast<T*>(to) = *from;
    else
      cuda::copy_async<kBytes>(to, from - (kWholeWords && is_odd(from)));
  }

  const T* sources_[kTensors];
  char* const memory_;
  const int row_pitch_, chunk_rows_, chunks_, rows_;
  const int64_t stride_, chunk_stride_, last_;
  unsigned place_ = 0;
};

// A visit that calls `body(row, activator)` on each row, with a Rescaled activator.
template <class T, class Body>
__device__ __forceinline__ auto with_activator(Activation activation, Body& body) {
  return [activation, &body](auto&& for_rows) {
    with_activation<cuda::Math<T>>(activation, [&](auto f) {
      for_rows([&](const auto& row) { body(row, cuda::Rescaled(f)); });
    });
  };
}

}  // namespace jaxconv::norm
