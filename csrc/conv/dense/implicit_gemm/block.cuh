// What the blocks of both implicit-GEMM kernels do: rounds of fetching and of multiplying.
#pragma once

#include "conv/dense/implicit_gemm/box.cuh"
#include "conv/dense/pipeline.cuh"

namespace jaxconv::conv::implicit_gemm {

using cuda::kWarp;
inline constexpr bool kIsFloat = sizeof(T) == 4;
inline constexpr int kRows = kLayout.matrix_rows, kColumns = kLayout.matrix_columns;

// A warp's place in its block.
struct Warp {
  int lane, stack, band, group, split;

  __device__ __forceinline__ Warp() : lane(threadIdx.x % kWarp) {
    unsigned rest = cuda::warp_index();
    stack = take(rest, kLayout.stacks), band = take(rest, kLayout.bands);
    group = take(rest, kLayout.block_groups), split = take(rest, kLayout.splits);
  }
};

// A lane's registers of a matrix. Exact float32 is the sum of two TF32 numbers.
template <class Registers>
struct Operand {
  Registers high, low;

  Operand() = default;
  __device__ __forceinline__ Operand(Registers loaded) : high(loaded) {
    auto *highs = reinterpret_cast<uint32_t*>(&high), *lows = reinterpret_cast<uint32_t*>(&low);
#pragma unroll
    for (int i = 0; i < sizeof(Registers) / 4 * kIsFloat; ++i) {
      const float value = __uint_as_float(highs[i]);
      highs[i] = cuda::to_tf32(value);
      if (kLayout.is_exact) lows[i] = cuda::to_tf32(value - __uint_as_float(highs[i]));
    }
  }
};

__device__ __forceinline__ void add_products(float4 (&sums)[kColumns], Operand<uint4> a,
                                             const Operand<uint2> (&b)[kColumns]) {
#pragma unroll
  for (int n = 0; n < kColumns; ++n) {
    if constexpr (kLayout.is_exact) {
      // The tensor cores truncate their sums, which would add up over a long one.
      float4 term = cuda::mma<T>(a.low, b[n].high, {});
      term = cuda::mma<T>(a.high, b[n].low, term);
      add(sums[n], cuda::mma<T>(a.high, b[n].high, term));
    } else {
      sums[n] = cuda::mma<T>(a.high, b[n].high, sums[n]);
    }
  }
}

// Waits for this thread's copies of the oldest box, and applies any prologue to them.
template <int kPending>
__device__ __forceinline__ void land(const Launch& launch, const Corner& corner, char* box) {
  if constexpr (kLayout.has_prologue()) {
    const Mover<true> mover(launch, corner);
    const auto prologue = mover.load_own(launch.neighbours.prologue);
    cuda::wait_for_copies<kPending>();
    mover.for_each_strand(box, [&](const auto& item, auto x) {
      const auto h = cuda::pack<T>(prologue(cuda::unpack(x)));
      if (item.has(0)) item.put(box, h);
    });
  } else {
    cuda::wait_for_copies<kPending>();
  }
}

// Fetches the source's box at `corner_of(round)`, and calls `fetch_more(round, buffer)`. Once that
// has landed, it calls `multiply(round, buffer)`. With a single buffer, it is the other blocks on
// the multiprocessor that hide the wait.
template <bool kGathers, class CornerOf, class Fetch, class Multiply>
__device__ __forceinline__ void for_rounds(const Launch& launch, int rounds, CornerOf&& corner_of,
                                           Fetch&& fetch_more, Multiply&& multiply) {
  constexpr int kAhead = kLayout.buffers - 1, kBytes = kLayout.buffer_bytes(kGathers);
  auto buffer = [](unsigned round) {
    return cuda::dynamic_shared_memory() + round % (kAhead + 1) * kBytes;
  };
  auto start = [&](int round) {
    if (round >= rounds) return;
    Mover<true>(launch, corner_of(round)).fetch(launch.source, buffer(round));
    fetch_more(round, buffer(round));
  };
  auto work = [&](int round) {
    land<kAhead>(launch, corner_of(round), buffer(round));
    __syncthreads();
    multiply(round, buffer(round));
    __syncthreads();
  };
  copy_ahead<kAhead>([&](int round) { return round < rounds; }, start, work);
}

template <bool kGathers>
__device__ __forceinline__ int* table() {
  constexpr int kStart = kLayout.table_start(kGathers);
  return reinterpret_cast<int*>(cuda::dynamic_shared_memory() + kStart);
}

// Sets `count` entries of the table. A barrier must follow.
template <bool kGathers, class Entry>
__device__ __forceinline__ void fill_table(int count, Entry&& entry) {
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += kLayout.threads()) table<kGathers>()[i] = entry(i);
}

}  // namespace jaxconv::conv::implicit_gemm
