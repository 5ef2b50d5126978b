// Moves a tile's pixels between a tensor and shared memory.
#pragma once

#include "common/cuda/numeric.cuh"
#include "conv/narrow/tiling.h"

namespace jaxconv::conv::narrow {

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

struct Shift {
  int along[kAxes];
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
    char* place = shared + (first + my_pixel) * box.pixel_pitch + chunk * box.chunk_pitch;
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
          body(place, at, numbers[i] < 0 ? 0 : elements);
      }
    }
  }
}

template <class T>
__device__ __forceinline__ bool has_whole_chunks(const Box& box) {
  return box.channels % (kChunkBytes / sizeof(T)) == 0;
}

// Starts to copy a box. What lies outside the tensor or the channels becomes zero.
template <class T>
__device__ __forceinline__ void fetch_box(const Box& box, const void* tensor, const TileIndex& tile,
                                          Span channels, char* shared) {
  const T* from = static_cast<const T*>(tensor);
  if (has_whole_chunks<T>(box)) {
    return for_each_chunk<4>(box, tile, {}, channels, shared, from,
                             [](char* to, const T* at, int elements) {
                               cuda::copy_async_or_clear<kChunkBytes>(to, at, elements > 0);
                             });
  }
  for_each_chunk<1>(box, tile, {}, channels, shared, from, [](char* to, const T* at, int elements) {
    cuda::Packed<T, kChunkBytes / sizeof(T)> chunk;
#pragma unroll
    for (int i = 0; i < kChunkBytes / sizeof(T); ++i) chunk.element[i] = i < elements ? at[i] : T{};
    *reinterpret_cast<uint4*>(to) = reinterpret_cast<const uint4&>(chunk);
  });
}

}  // namespace jaxconv::conv::narrow
