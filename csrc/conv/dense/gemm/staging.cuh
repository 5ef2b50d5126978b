// Moves a tile's pixels between a tensor and shared memory: by Hopper's TMA where it
// can, which costs one thread a few instructions, and else by all threads.
#pragma once

#include "conv/dense/gemm/tiling.h"
#include "device/cuda/numeric.cuh"
#include "device/cuda/sm90_ptx.cuh"

namespace jaxconv::conv::gemm {

using cuda::kWarp;

struct TileIndex {
  int at[kAxes], instance;

  // From a number that counts the tiles of all instances.
  __device__ __forceinline__ TileIndex(const Tiling& t, int number) {
#pragma unroll
    for (int i = kAxes - 1; i >= 0; --i) at[i] = t.tiles[i].take(number);
    instance = number;
  }
};

// The number in its tensor of a box's pixel, or -1 if it lies outside either.
__device__ __forceinline__ int locate(const Box& box, const TileIndex& tile, const Shift& shift,
                                      int pixel) {
  int index[kAxes];
#pragma unroll
  for (int i = kAxes - 1; i > 0; --i) index[i] = box.size[i].take(pixel);
  index[0] = pixel;
  bool inside = pixel < box.size[0].value;
  unsigned number = tile.instance;
#pragma unroll
  for (int i = 0; i < kAxes; ++i) {
    const unsigned at =
        box.start[i] + shift.along[i] + tile.at[i] * box.step[i] + index[i] * box.scale[i];
    inside &= at < box.extent[i];
    number = number * box.extent[i] + at;
  }
  return inside ? int(number) : -1;
}

// Calls `body(in shared memory, in the tensor, elements there)` for each chunk, kBatch at a time.
// Warps share out the pixels. Their lanes each locate one, and then keep to one chunk of them all.
template <int kBatch, class T, class Body>
__device__ __forceinline__ void for_each_chunk(const Box& box, const TileIndex& tile,
                                               const Shift& shift, Span channels, char* shared,
                                               T* tensor, Body&& body) {
  constexpr int kElements = kChunkBytes / sizeof(T);
  const int lane = threadIdx.x % kWarp, warp = cuda::warp_index(), warps = blockDim.x / kWarp;
  int my_pixel = lane;
  const int chunk = box.chunks.take(my_pixel), pixels_at_once = box.chunks.quotient(kWarp);
  if (my_pixel == pixels_at_once) my_pixel = kWarp;  // a lane that is left over
  const int channel = channels.first + chunk * kElements;
  const int elements = lesser(channels.end - channel, kElements);
  char* column = (char*)(tensor + channel);

  const int share = (box.pixels + warps - 1) >> (__ffs(warps) - 1);
  const int end = lesser((warp + 1) * share, box.pixels);
#pragma unroll 1
  for (int first = warp * share; first < end; first += kWarp) {
    const int located = locate(box, tile, shift, first + lane), count = lesser(end - first, kWarp);
    int place = (first + my_pixel) * box.pixel_pitch + box.chunk_offset(chunk);
#pragma unroll 1
    for (int done = 0; done < count; done += kBatch * pixels_at_once) {
      int numbers[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        numbers[i] = __shfl_sync(cuda::kAllLanes, located, done + my_pixel + i * pixels_at_once);
#pragma unroll
      for (int i = 0; i < kBatch; ++i, place += pixels_at_once * box.pixel_pitch) {
        T* at = (T*)(column + uint64_t(uint32_t(numbers[i])) * uint32_t(box.channels * sizeof(T)));
        if (done + my_pixel + i * pixels_at_once < count)
          body(shared + box.swizzled(place), at, numbers[i] < 0 ? 0 : elements);
      }
    }
  }
}

template <class T>
__device__ __forceinline__ bool has_whole_chunks(const Box& box) {
  return box.channels % (kChunkBytes / sizeof(T)) == 0;
}

__device__ __forceinline__ bool is_mapped(const Box& box) {
  return cuda::kIsSm90 && box.mapped_bytes;
}

// Calls `body(in shared memory, corner in the tensor)` for each panel of a mapped box.
template <class T, class Body>
__device__ __forceinline__ void for_each_panel(const Box& box, const TileIndex& tile,
                                               const Shift& shift, int channel, char* shared,
                                               Body&& body) {
  int at[cuda::kMapAxes];
#pragma unroll
  for (int i = 0; i < kAxes; ++i) at[i] = box.start[i] + shift.along[i] + tile.at[i] * box.step[i];
  at[0] += tile.instance * box.extent[0];
#pragma unroll 1
  for (int panel = 0; panel < box.panels; ++panel) {
    at[kAxes] = channel + panel * box.pixel_pitch / int(sizeof(T));
    body(shared + panel * box.panel_pitch, at);
  }
}

// Starts to copy a box. What lies outside the tensor or the channels becomes zero.
template <class T>
__device__ __forceinline__ void fetch_by_threads(const Box& box, const void* tensor,
                                                 const TileIndex& tile, Span channels,
                                                 char* shared) {
  const T* from = static_cast<const T*>(tensor);
  if (has_whole_chunks<T>(box)) {
    return for_each_chunk<4>(box, tile, {}, channels, shared, from,
                             [](char* to, const T* at, int elements) {
                               cuda::copy_async_or_clear<kChunkBytes, true>(to, at, elements > 0);
                             });
  }
  for_each_chunk<1>(box, tile, {}, channels, shared, from, [](char* to, const T* at, int elements) {
    cuda::Packed<T, kChunkBytes / sizeof(T)> chunk;
#pragma unroll
    for (int i = 0; i < kChunkBytes / sizeof(T); ++i) chunk.element[i] = i < elements ? at[i] : T{};
    *reinterpret_cast<uint4*>(to) = reinterpret_cast<const uint4&>(chunk);
  });
}

// Fills a block's buffers in turns. Round r uses buffer r % kBuffers, which is refilled for round
// r + kBuffers once a barrier has shown that no warp reads it.
template <class T>
class Feeder {
 public:
  // `mapped_bytes` is a round's total. If `by_threads`, some box is not mapped.
  __device__ __forceinline__ Feeder(char* arrivals, int mapped_bytes, bool by_threads)
      : arrivals_(reinterpret_cast<cuda::Arrivals*>(arrivals)),
        mapped_bytes_(mapped_bytes),
        by_threads_(by_threads) {
    if (threadIdx.x == 0) {
      for (int i = 0; i < kBuffers; ++i) arrivals_[i].initialise();
    }
    cuda::publish_to_tma();
    __syncthreads();
  }

  // `boxes` calls `fetch` for each box of the round, unless there is no such round.
  template <class Boxes>
  __device__ __forceinline__ void start(unsigned round, bool exists, Boxes&& boxes) const {
    if (exists && (by_threads_ || threadIdx.x == 0)) {
      if (mapped_bytes_ && threadIdx.x == 0) arrivals_[round % kBuffers].expect(mapped_bytes_);
      boxes();
    }
    if (by_threads_) cuda::commit_copies();
  }

  __device__ __forceinline__ void fetch(unsigned round, const Box& box, const void* tensor,
                                        const cuda::TensorMap& map, const TileIndex& tile,
                                        Span channels, char* shared) const {
    if (!is_mapped(box)) return fetch_by_threads<T>(box, tensor, tile, channels, shared);
    if (threadIdx.x != 0) return;
    for_each_panel<T>(box, tile, {}, channels.first, shared, [&](char* to, const auto& at) {
      cuda::load_box(to, map, at, arrivals_[round % kBuffers]);
    });
  }

  __device__ __forceinline__ void wait(unsigned round) const {
    if (mapped_bytes_) arrivals_[round % kBuffers].wait(round / kBuffers);
    if (!by_threads_) return;
    cuda::wait_for_copies<kBuffers - 1>();
    __syncthreads();
  }

 private:
  cuda::Arrivals* arrivals_;
  int mapped_bytes_;
  bool by_threads_;
};

}  // namespace jaxconv::conv::gemm
