// Moves a box between its tensor and shared memory.
//
// Threads lie over the box as a grid, in the order of the tensor's memory, and each steps through
// it by the grid's size. The loops are unrolled, so most addresses are a constant from the first.
#pragma once

#include "conv/dense/tailored/layout.h"
#include "device/cuda/numeric.cuh"

namespace jaxconv::conv::tailored {

// The layout that this compilation is for.
__device__ constexpr Layout kLayout{JAXCONV_CONSTANTS};
using T = cuda::Element<kLayout.dtype>;

// Returns n % count, and leaves n / count.
__device__ __forceinline__ int take(unsigned& n, unsigned count) {
  const int rest = n % count;
  n /= count;
  return rest;
}

// Where a box lies.
struct Corner {
  int instance, sample;  // Each of a sample's maps counts as one.
  int tile[kAxes], turn[kAxes];
  int group, slice;

  __device__ __forceinline__ void take_tile(unsigned& n) {
#pragma unroll
    for (int i = kLast; i >= 0; --i) tile[i] = take(n, kLayout.walks[i].tiles);
  }
};

template <bool kIsSource>
class Mover {
  static __device__ constexpr const Box& box() {
    return kIsSource ? kLayout.source : kLayout.target;
  }
  static constexpr int kRun = box().run, kVector = box().vector, kPiece = box().piece;
  static constexpr int kCount = box().runs_per_thread();
  using Vector = cuda::Word<kVector * sizeof(T)>;
  using Piece = cuda::Word<kPiece * sizeof(T)>;

 public:
  using Run = cuda::Packed<T, kRun>;

  __device__ __forceinline__ Mover(const Launch& launch, const Corner& corner)
      : samples_(launch.samples), corner_(corner) {
    constexpr int kOrder[2][kDimensions] = {{kRuns, kPositions, 2, 1, 0, kSamples},
                                            {kPositions, 2, 1, 0, kRuns, kSamples}};
    unsigned rest = threadIdx.x;
#pragma unroll
    for (int i : kOrder[kLayout.is_planar]) thread_[i] = take(rest, box().threads[i]);
    is_active_ = rest == 0;
  }

  // It may only start the copy. What lies outside the tensor or a group becomes zero.
  __device__ __forceinline__ void fetch(const void* tensor, char* shared) const {
    if (!is_active_) return;
    if constexpr (kVector == kPiece && sizeof(Vector) >= 4) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Item item = locate(i);
        if (item.exists) {
          cuda::copy_async_or_clear<sizeof(Vector), sizeof(Vector) == kChunkBytes>(
              shared + item.piece(0), item.vector(static_cast<const T*>(tensor), 0), item.has(0));
        }
      }
    } else {
      constexpr int kRegisters = 32;
      constexpr int kBatch = kRegisters / (kRun / kVector * ceil_div(int(sizeof(Vector)), 4));
#pragma unroll
      for (int first = 0; first < kCount; first += kBatch) {
        Run runs[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch && first + i < kCount; ++i)
          runs[i] = locate(first + i).load(tensor);
#pragma unroll
        for (int i = 0; i < kBatch && first + i < kCount; ++i) {
          const Item item = locate(first + i);
#pragma unroll
          for (int j = 0; j < kRun / kPiece && item.exists; ++j)
            *reinterpret_cast<Piece*>(shared + item.piece(j)) = word<Piece>(runs[i], j);
        }
      }
    }
  }

  // Calls `body(item, run)` with each run of the box that lies in the tensor.
  template <class Body>
  __device__ __forceinline__ void for_each_run(const char* shared, Body&& body) const {
    if (!is_active_) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Item item = locate(i);
      Run run;
#pragma unroll
      for (int j = 0; j < kRun / kPiece; ++j)
        word<Piece>(run, j) =
            item.exists ? *reinterpret_cast<const Piece*>(shared + item.piece(j)) : Piece{};
      body(item, run);
    }
  }

 private:
  template <class Word>
  static __device__ __forceinline__ Word& word(Run& run, int index) {
    return reinterpret_cast<Word*>(&run)[index];
  }

  // One run. Each address has a part that a thread's runs share, and a constant.
  struct Item {
    bool exists, is_inside;
    unsigned channel;  // in the box
    int channels;      // that its group has from there on
    int64_t global;
    int global_step, shared, shared_step;

    __device__ __forceinline__ bool has(int vector) const {
      return is_inside && vector * kVector < channels;
    }
    template <class Element>
    __device__ __forceinline__ Element* vector(Element* tensor, int index) const {
      return cuda::opaque(tensor + global) + (global_step + index * kVector * channel_pitch());
    }
    __device__ __forceinline__ int piece(int index) const {
      const int own = channel + index * kPiece, gap = box().group_pitch - box().slice * sizeof(T);
      return shared + own * int(sizeof(T)) + group_of(own) * gap + shared_step;
    }
    __device__ __forceinline__ Run load(const void* tensor) const {
      Run run;
#pragma unroll
      for (int j = 0; j < kRun / kVector; ++j)
        word<Vector>(run, j) =
            cuda::load_or_zero<Vector>(vector(static_cast<const T*>(tensor), j), has(j));
      return run;
    }
    __device__ __forceinline__ void store(void* tensor, Run run) const {
#pragma unroll
      for (int j = 0; j < kRun / kVector; ++j) {
        if (has(j)) cuda::store_global(vector(static_cast<T*>(tensor), j), word<Vector>(run, j));
      }
    }
  };

  static __device__ constexpr int channels() { return kLayout.groups * box().group_channels; }
  static __device__ constexpr int positions() {
    return box().sides[0].extent * box().sides[1].extent * box().sides[2].extent;
  }
  static __device__ constexpr int sample_size() { return positions() * channels(); }
  static __device__ constexpr int group_of(unsigned channel) {
    return kLayout.block_groups == 1 ? 0 : channel / box().slice;
  }
  static __device__ constexpr int channel_pitch() { return kLayout.is_planar ? positions() : 1; }

  __device__ __forceinline__ Item locate(unsigned number) const {
    constexpr int kOrder[] = {2, 1, 0, kPositions, kRuns, kSamples};
    const Box& b = box();
    Item item{true};
    int steps[kDimensions];
#pragma unroll
    for (int i : kOrder) {
      steps[i] = take(number, b.trips(i)) * b.threads[i];
      if (steps[i] + b.threads[i] > b.sizes[i]) item.exists &= thread_[i] < b.sizes[i] - steps[i];
    }
    // Where steps are even in the tensor, they go into the constant.
    const bool is_one_group = kLayout.block_groups == 1;
    const int channel_step = (is_one_group || b.slice == b.group_channels) * steps[kRuns] * kRun;
    const int sample_step = (kLayout.maps() == 1 && sample_size() < 1 << 20) * steps[kSamples];
    item.global_step = channel_step * channel_pitch() + sample_step * sample_size();

    item.channel = (thread_[kRuns] + steps[kRuns]) * kRun;
    const int group = corner_.group + group_of(item.channel);
    const int channel = corner_.slice * b.slice + item.channel - group_of(item.channel) * b.slice;
    item.channels = b.group_channels % b.slice ? b.group_channels - channel : kRun;
    unsigned sample = corner_.sample + thread_[kSamples] + steps[kSamples];
    item.is_inside = item.exists & (sample < samples_ * kLayout.maps());
    if (kLayout.groups % kLayout.block_groups) item.is_inside &= group < kLayout.groups;

    item.shared = thread_[kSamples] * b.sample_pitch + thread_[kPositions] * b.slice * sizeof(T);
    item.shared_step = steps[kSamples] * b.sample_pitch + steps[kPositions] * b.slice * sizeof(T);
    const unsigned base = item.channel - channel_step;
    int global = (corner_.group * b.group_channels + corner_.slice * b.slice + base +
                  group_of(base) * (b.group_channels - b.slice)) *
                 channel_pitch();
    int pitch = kLayout.is_planar ? 1 : channels();
#pragma unroll
    for (int i = kLast; i >= 0; --i) {
      const Side& side = b.sides[i];
      const Walk& walk = kLayout.walks[i];
      auto position = [&](const int* at) {
        return (i == kLast ? at[i] * side.step + at[kPositions] : at[i]) * side.scale;
      };
      const int tile_pitch = walk.rows * side.step * side.scale, step = position(steps);
      const int first = take(sample, walk.maps) + (kIsSource ? 0 : corner_.turn[i]) - side.lead +
                        corner_.tile[i] * tile_pitch + position(thread_);
      const int span = b.sizes[i] * (i == kLast ? side.step : 1) * side.scale;
      if (side.lead > 0 || (walk.tiles - 1) * tile_pitch + span - side.lead > side.extent)
        item.is_inside &= unsigned(first + step) < side.extent;
      global += first * pitch, item.global_step += step * pitch;
      item.shared += thread_[i] * side.pitch, item.shared_step += steps[i] * side.pitch;
      pitch *= side.extent;
    }
    item.global =
        int64_t(corner_.instance * samples_ + int(sample) - sample_step) * sample_size() + global;
    return item;
  }

  const int samples_;
  const Corner corner_;
  int thread_[kDimensions];
  bool is_active_;
};

}  // namespace jaxconv::conv::tailored
