// A thread's private rows in shared memory.
//
// Both passes visit a thread's rows twice: upward to sum them, then downward to write results. Row
// i lives in slot i % slots. If all rows fit, each is read from global memory once. If not, the way
// up leaves the last ones in the ring, and the way down asks for the others in the order that is
// most likely to hit L2. Freed slots take the next unit's rows at once, so its loads overlap this
// unit's stores. No barrier is needed, since a thread reads only what it copied itself.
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
  // One row of each tensor.
  class Row {
   public:
    const int64_t offset;  // in elements, the same in every tensor

    __device__ Row(const Ring& ring, const char* slot, int64_t offset)
        : offset(offset), ring_(ring), slot_(slot) {}

    __device__ cuda::Floats<kVector> operator[](int tensor) const {
      const T* element = reinterpret_cast<const T*>(slot_ + tensor * ring_.tensor_pitch_);
      return cuda::load<kVector>(element +
                                 (kWholeWords && is_odd(ring_.sources_[tensor] + offset)));
    }

   private:
    const Ring& ring_;
    const char* slot_;
  };

  __device__ Ring(const void* const (&sources)[kTensors], const Tiling& tiling, char* memory,
                  int rows, int64_t row_stride)
      : first_slot_(memory + threadIdx.x * kBytes),
        tensor_pitch_(tiling.threads * kBytes),
        slot_pitch_(tensor_pitch_ * (kTensors - !sources[kTensors - 1])),
        slots_(tiling.slots),
        rows_(rows),
        stride_(row_stride) {
#pragma unroll
    for (int i = 0; i < kTensors; ++i) sources_[i] = static_cast<const T*>(sources[i]);
  }

  // Starts to load the unit whose first row is at `origin`.
  __device__ void fill(int64_t origin) {
    if (origin == kNoUnit) return;
    for (int i = 0; i < min(rows_, slots_); ++i) fetch(slot(i), origin + i * stride_);
    cuda::commit_copies();
  }

  // Keeps DRAM busy with the rows that descend() will fetch first, while a team exchanges sums.
  __device__ void prefetch(int64_t origin, int count) const {
    if (origin == kNoUnit) return;
    const int end = min(rows_, slots_);
    for (int i = end - 1; i >= max(end - count, 0); --i) {
      for_each_source(
          [&](const T* source, int) { cuda::prefetch_to_l2(source + origin + i * stride_); });
    }
  }

  __device__ void wait_until_filled() const { cuda::wait_for_copies<0>(); }

  template <class Visit>
  __device__ void ascend(int64_t origin, Visit&& visit) {
    char* at = first_slot_;
    int64_t offset = origin;
    for (int i = 0; i < rows_; ++i, offset += stride_) {
      if (i >= slots_) wait_for_streamed_row();
      visit(Row(*this, at, offset));
      if (i + slots_ < rows_) fetch(at, offset + slots_ * stride_);
      cuda::commit_copies();
      at += slot_pitch_;
      if (at == slot(slots_)) at = first_slot_;
    }
  }

  // Follows ascend(), and does the work of fill(next_origin) along the way.
  template <class Visit>
  __device__ void descend(int64_t origin, int64_t next_origin, Visit&& visit) {
    if (rows_ == 0) return;
    char* at = slot((rows_ - 1) % slots_);
    int64_t offset = origin + (rows_ - 1) * stride_;
    for (int i = rows_ - 1; i >= 0; --i, offset -= stride_) {
      if (i + slots_ < rows_) wait_for_streamed_row();
      visit(Row(*this, at, offset));
      if (i >= slots_ || next_origin != kNoUnit) {
        fetch(at, offset + (i >= slots_ ? -slots_ * stride_ : next_origin - origin));
      }
      cuda::commit_copies();
      if (at == first_slot_) at = slot(slots_);
      at -= slot_pitch_;
    }
  }

 private:
  static __device__ bool is_odd(const T* element) {
    return reinterpret_cast<uintptr_t>(element) & 2;
  }

  __device__ char* slot(int index) const { return first_slot_ + index * slot_pitch_; }

  // Every step commits one group, and the row was asked for `slots_` steps ago.
  __device__ void wait_for_streamed_row() const {
    if (slots_ >= kStreamDepth)
      cuda::wait_for_copies<kStreamDepth - 1>();
    else
      cuda::wait_for_copies<0>();
  }

  template <class Body>
  __device__ void for_each_source(Body&& body) const {
#pragma unroll
    for (int i = 0; i < kTensors; ++i) {
      if (i + 1 < kTensors || sources_[i]) body(sources_[i], i);
    }
  }

  __device__ void fetch(char* to, int64_t offset) const {
    for_each_source([&](const T* source, int tensor) {
      const T* from = source + offset;
      if constexpr (kWholeWords) {
        // An even element may be the array's last, so its neighbour is not read.
        cuda::copy_async<4>(to + tensor * tensor_pitch_, from - is_odd(from), is_odd(from) ? 4 : 2);
      } else {
        cuda::copy_async<kBytes>(to + tensor * tensor_pitch_, from);
      }
    });
  }

  const T* sources_[kTensors];
  char* const first_slot_;
  const int tensor_pitch_, slot_pitch_, slots_, rows_;
  const int64_t stride_;
};

}  // namespace jaxconv::norm
