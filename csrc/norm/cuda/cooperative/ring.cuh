// A thread's private rows in shared memory.
//
// Both passes visit a thread's rows twice: to sum them, and then to write results. Rows move
// through a queue of kRingChunks chunks, and a chunk is visited as soon as it has landed. If all
// fit, each is read from global memory once. If not, the first visit leaves the last ones in the
// queue, and the second asks for the others in reverse, the order most likely to hit L2. Freed
// places take the next unit's chunks at once, so its loads overlap this unit's stores. No barrier
// is needed, since a thread reads only what it copied itself.
#pragma once

#include "device/cuda/activator.cuh"
#include "norm/cuda/cooperative/tiling.h"

namespace jaxconv::norm {

constexpr CooperativeShape kShape{JAXCONV_CONSTANTS};
inline constexpr int64_t kNoUnit = -1;

// Origins and strides count as if the tensors were not interleaved.
__device__ __forceinline__ int64_t stored_at(const Problem& p, int64_t offset) {
  return kShape.is_interleaved ? p.interleaved(int(offset)) : offset;
}

// How kVector elements of one tensor get into a thread's slot, and out of it.
template <class T, int kVector>
struct Slot {
  // cp.async moves at least 4 bytes, so a lone 16-bit element comes with its word.
  static constexpr bool kWholeWords = sizeof(T) * kVector < 4;
  static constexpr int kBytes = kWholeWords ? 4 : sizeof(T) * kVector;
  static constexpr int kPitch = kThreads * kBytes;  // to the next tensor's slots
  using Word = cuda::Word<sizeof(T) * kVector>;

  static __device__ bool is_odd(const T* element) {
    return kWholeWords && reinterpret_cast<uintptr_t>(element) & 2;
  }

  static __device__ void fill(char* slot, const T* from, const T* last) {
    if (kWholeWords && from == last && !is_odd(from))  // The array ends inside its word.
      *reinterpret_cast<T*>(slot) = *from;
    else
      cuda::copy_async<kBytes>(slot, from - is_odd(from));
  }

  static __device__ Word read(const char* slot, bool odd) {
    return reinterpret_cast<const Word*>(slot)[odd];
  }

  static __device__ cuda::Floats<kVector> unpack(Word word) {
    return cuda::unpack(reinterpret_cast<const cuda::Packed<T, kVector>&>(word));
  }
};

// The first of the kTensors sources is x, of type X. The others are of type Y, and the last may be
// null.
template <class X, class Y, int kVector, int kTensors>
class Ring {
  using XSlot = Slot<X, kVector>;
  using YSlot = Slot<Y, kVector>;
  static constexpr int kOthers = kTensors - 1;

 public:
  // One row of each tensor. The last, which is rarely there, is read only when asked for.
  struct Row {
    int64_t offset;  // in elements, the same in every tensor
    const char* last;
    bool last_is_odd;
    typename XSlot::Word x;
    typename YSlot::Word others[kOthers];

    __device__ cuda::Floats<kVector> operator[](int tensor) const {
      if (tensor == 0) return XSlot::unpack(x);
      return YSlot::unpack(tensor < kOthers ? others[tensor - 1] : YSlot::read(last, last_is_odd));
    }
  };

  __device__ Ring(const Problem& p, const void* const (&sources)[kTensors], const Tiling& tiling,
                  char* memory, int rows, int64_t row_stride)
      : p_(p),
        x_(static_cast<const X*>(sources[0])),
        memory_(memory + threadIdx.x * XSlot::kBytes),
        row_pitch_(XSlot::kPitch + YSlot::kPitch * (kOthers - !sources[kOthers])),
        chunk_rows_(tiling.chunk_rows),
        chunks_(tiling.chunks),
        rows_(rows),
        stride_(row_stride),
        chunk_stride_(chunk_rows_ * row_stride),
        last_(p.batch * p.positions * p.channels - 1) {
#pragma unroll
    for (int i = 0; i < kOthers; ++i) others_[i] = static_cast<const Y*>(sources[i + 1]);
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
  // From a thread's slot for x to its slot for one of the others.
  static __device__ int distance_to(int other) {
    return XSlot::kPitch + other * YSlot::kPitch +
           int(threadIdx.x) * (YSlot::kBytes - XSlot::kBytes);
  }

  __device__ char* head() const { return memory_ + place_ * chunk_rows_ * row_pitch_; }
  __device__ int rows_of(int chunk) const { return min(chunk_rows_, rows_ - chunk * chunk_rows_); }

  template <class Body>
  __device__ void for_each_other(Body&& body) const {
#pragma unroll
    for (int i = 0; i < kOthers; ++i) {
      if (i + 1 < kOthers || others_[i]) body(i);
    }
  }

  // Keeps DRAM busy during an exchange, with a chunk that has no place yet. More gains nothing.
  __device__ void prefetch(int64_t origin) const {
#pragma unroll 1
    for (int i = rows_of(0); i > 0; --i, origin += stride_) {
      const int64_t at = stored_at(p_, origin);
      cuda::prefetch_to_l2(x_ + at);
      for_each_other([&](int other) { cuda::prefetch_to_l2(others_[other] + at); });
    }
  }

  template <class Visit>
  __device__ void visit_chunk(int64_t origin, int chunk, Visit& visit) const {
    int left = rows_of(chunk);
    if (left <= 0) return;
    const char* slot = head();
    Row row = read(slot, stored_at(p_, origin += chunk * chunk_stride_));
#pragma unroll 1
    do {  // The next row is on its way while this one is worked on.
      const Row current = row;
      if (--left > 0) slot += row_pitch_;
      row = read(slot, stored_at(p_, origin += stride_));
      visit(current);
    } while (left > 0);
  }

  __device__ Row read(const char* slot, int64_t offset) const {
    Row row{offset, slot + distance_to(kOthers - 1), YSlot::is_odd(others_[kOthers - 1] + offset),
            XSlot::read(slot, XSlot::is_odd(x_ + offset))};
#pragma unroll
    for (int i = 0; i < kOthers - 1; ++i)
      row.others[i] = YSlot::read(slot + distance_to(i), YSlot::is_odd(others_[i] + offset));
    return row;
  }

  // Loads a chunk into the place at the head, or with kNoUnit leaves what is there, and moves on.
  __device__ void refill(int64_t origin, int chunk) {
    if (origin != kNoUnit) {
      const int64_t first = origin + chunk * chunk_stride_;
      const X* x = x_ + first;
      const Y* from[kOthers];
#pragma unroll
      for (int i = 0; i < kOthers; ++i) from[i] = others_[i] + first;
      char* to = head();
#pragma unroll 1
      for (int left = rows_of(chunk); left > 0; --left, to += row_pitch_, x += stride_) {
        const int64_t shift = stored_at(p_, x - x_) - (x - x_);
        XSlot::fill(to, x + shift, x_ + last_);
        for_each_other([&](int i) {
          YSlot::fill(to + distance_to(i), from[i] + shift, others_[i] + last_);
          from[i] += stride_;
        });
      }
    }
    cuda::commit_copies();
    place_ = (place_ + 1) % kRingChunks;
  }

  const Problem& p_;
  const X* const x_;
  const Y* others_[kOthers];
  char* const memory_;
  const int row_pitch_, chunk_rows_, chunks_, rows_;
  const int64_t stride_, chunk_stride_, last_;
  unsigned place_ = 0;
};

}  // namespace jaxconv::norm
