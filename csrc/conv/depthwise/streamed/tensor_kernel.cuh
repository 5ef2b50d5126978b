// Depthwise convolution on the tensor cores, for 16-bit windows of 5 and 7 rows, and for long
// lines. Bound by memory.
//
// A block walks down 16 strips at once (schedule.h), and each warp has four channels of them all.
// One channel's row of sources is a matrix of 16 strips by 16 columns. Gathering multiplies it by a
// banded matrix for each row of taps, and the rows of sums age as in scalar_kernel.cuh. Correlating
// multiplies its transpose by rows of the partner; the products' diagonals are the taps' gradients.
// A product never mixes channels, nor does gathering mix strips.
//
// The neighbours' work is done on whole words, by the thread that copies or writes them.
#pragma once

#include "conv/cuda/block_sums.cuh"
#include "conv/cuda/prologue.cuh"
#include "conv/depthwise/streamed/epilogue.cuh"

namespace jaxconv::conv::depthwise::streamed {

constexpr int kChannels = 4;  // of a warp
using Pixel = uint2;          // those of one position
// A register for each channel, with that channel of two pixels: what the tensor cores take.
using Pairs = uint32_t[kChannels];

__device__ __forceinline__ void interleave(Pairs& pairs, Pixel first, Pixel second) {
  pairs[0] = cuda::low_halves(first.x, second.x), pairs[1] = cuda::high_halves(first.x, second.x);
  pairs[2] = cuda::low_halves(first.y, second.y), pairs[3] = cuda::high_halves(first.y, second.y);
}

// What both jobs share. A thread copies for one strip, and computes with its warp for all.
class StripBlock {
 protected:
  static constexpr int kWordChannels = F::kWordBytes / sizeof(T);
  using Word = cuda::Packed<T, kWordChannels>;
  using Values = cuda::Floats<kWordChannels>;
  using OfX = std::conditional_t<F::kGathers, Sources, Partners>;

  __device__ explicit StripBlock(const Launch& launch)
      : task_(launch.task),
        s_(launch.schedule),
        place_(s_, kWordChannels),
        queue_(task_, s_, place_, own_words()),
        channel_(first_channel() + warp_ * kChannels),
        prologue_(task_.neighbours.prologue),
        of_x_(s_, F::kGathers ? s_.source : s_.result, nullptr, place_) {
#pragma unroll 1
    for (int step = 0; step < F::kDepth - 1; ++step) queue_.request(step);
    if (F::kNeighbours & (Neighbours::kPrologue | Neighbours::kGradient) && place_.units > 0) {
      prologue_.template load<kWordChannels>(place_.first_sample, channels(),
                                             [&](int) { return place_.channel; });
    }
  }

  __device__ int channels() const { return s_.words * kWordChannels; }
  __device__ int first_channel() const { return place_.slab * F::kSlabWords * kWordChannels; }
  __device__ int steps() const { return s_.part_steps + F::kAges - 1; }

  // The first and last steps reach rows of other parts, whose products are skipped.
  __device__ bool is_in_part(int unit) const { return unsigned(unit) < unsigned(s_.part_steps); }

  // Waits for everyone's copies of a step, and returns its offset in the queue.
  __device__ int begin_step(int step) {
    cuda::wait_for_copies<F::kDepth - 2>();
    if constexpr (F::kNeighbours & Neighbours::kPrologue) activate(step);
    __syncthreads();
    queue_.request(step + F::kDepth - 1);
    return queue_.oldest_offset();
  }

  // In place, on this thread's words of x in the step that comes next.
  __device__ __forceinline__ void activate(int step) {
    Word* own = own_words() + queue_.next_offset() + !F::kGathers * kTensorColumns;
    const uint32_t inside = place_.units > (F::kGathers ? 0 : step) ? of_x_.inside(0, 0) : 0;
#pragma unroll
    for (int j = 0; j < (F::kGathers ? F::kSources : F::kPartners); ++j, own += F::kSpacing) {
      const Word h = cuda::pack<T>(prologue_(cuda::load<kWordChannels>(own->element)));
      cuda::store_shared_if(inside & 1 << j, reinterpret_cast<uint4*>(own),
                            reinterpret_cast<const uint4&>(h));
    }
    of_x_.advance();
  }

  // A step is [word of the slab][strip][source columns, and then the partner's or the results'].
  static __device__ Word* words(int word, int strip, int column) {
    return reinterpret_cast<Word*>(cuda::dynamic_shared_memory()) + word * F::kWordPitch +
           strip * kStripPitch + column;
  }

  static __device__ Word* own_words() {
    const unsigned rest = threadIdx.x / F::kSlabWords;
    return words(threadIdx.x % F::kSlabWords, rest / F::kSpacing, rest % F::kSpacing);
  }

  __device__ Pixel& pixel(int offset, int strip, int column) const {
    return reinterpret_cast<Pixel*>(words(warp_ / 2, strip, column) + offset)[warp_ % 2];
  }

  const Operands& task_;
  const Schedule& s_;
  // In a matrix, a lane has row `quad_` of eight, and columns `pair_` and `pair_ + 1`.
  const int warp_ = threadIdx.x / cuda::kWarp, quad_ = threadIdx.x % cuda::kWarp / 4;
  const int pair_ = threadIdx.x % 4 * 2;
  const Place place_;
  Queue<Word> queue_;
  const int channel_;  // the warp's first
  CompiledPrologue<T, F::kNeighbours, kWordChannels> prologue_;
  OfX of_x_;  // It only finds the padding.
};

class Gatherer : StripBlock {
  static constexpr bool kHasMoments = F::kNeighbours & Neighbours::kMoments,
                        kHasGradient = F::kNeighbours & Neighbours::kGradient,
                        kHasSkip = F::kNeighbours & Neighbours::kSkip;

 public:
  __device__ explicit Gatherer(const Launch& launch)
      : StripBlock(launch), epilogue_(task_.epilogue), partial_sums_(launch.sums.neighbours) {}

  __device__ __forceinline__ void run() {
    Results results(s_, s_.result, task_.result, place_);
    if (channel_ < channels()) load_parameters();
    int parked = 0;
#pragma unroll 1
    for (int step = 0;; ++step) {
      const int offset = begin_step(step);
      if (has_unit(step - F::kAges)) write_results(results, parked);
      if (step == steps()) break;
      if (has_unit(step + 1 - F::kAges)) request_beside(results);
      multiply(step, offset);
      park_results(parked = offset);
    }
    cuda::wait_for_copies<0>();
    const BlockSums<F::kThreads, F::kSlabWords, kWordChannels> sums(partial_sums_,
                                                                    place_.row_of_sums, channels());
    auto channel_of = [&](int own) {
      return first_channel() + own < channels() ? first_channel() + own : -1;
    };
    if constexpr (kHasMoments) sums.write_moments(moments_, channel_of);
    if constexpr (F::kNeighbours & Neighbours::kSums) sums.write_sums(prologue_, channel_of);
  }

 private:
  __device__ bool has_unit(int unit) const { return unit >= 0 && unit < place_.units; }

  __device__ __forceinline__ void load_parameters() {
    epilogue_.load(place_.first_sample, channel_);
    const T* kernel = static_cast<const T*>(task_.kernel.data) +
                      task_.kernel.offset(place_.first_sample) + channel_;
    // What joins a source's column to the column of this lane's results.
    auto weight = [&](int row, int column) {
      const int tap = s_.stored_tap(F::kRows, 0, row, column - quad_);
      if (tap < 0) return Pixel{};
      return *reinterpret_cast<const Pixel*>(kernel + tap * channels());
    };
#pragma unroll
    for (int i = 0; i < 2 * F::kRows; ++i) {
      const int row = i / 2, column = pair_ + i % 2 * 8;
      interleave(bands_[row][i % 2], weight(row, column), weight(row, column + 1));
    }
  }

  __device__ __forceinline__ void multiply(int step, int offset) {
    Pairs sources[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int strip = quad_ + i % 2 * 8, column = pair_ + i / 2 * 8;
      interleave(sources[i], pixel(offset, strip, column), pixel(offset, strip, column + 1));
    }
#pragma unroll
    for (int i = 0; i < F::kAges * kChannels; ++i) {
      const int age = i / kChannels, c = i % kChannels;
      if (!is_in_part(step - (F::kAges - 1) + age)) continue;
      const auto& band = bands_[F::kAges - 1 - age];
      sums_[age][c] = cuda::mma<T>({sources[0][c], sources[1][c], sources[2][c], sources[3][c]},
                                   {band[0][c], band[1][c]},
                                   age + 1 < F::kAges ? sums_[(age + 1) % F::kAges][c] : float4{});
    }
  }

  // Results wait behind the step's sources, for the threads that write whole words of them.
  __device__ __forceinline__ void park_results(int offset) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      cuda::Floats<kChannels> z = epilogue_.start();
#pragma unroll
      for (int c = 0; c < kChannels; ++c) z[c] += (&sums_[0][c].x)[i];
      if constexpr (F::kGate == Gate::kNone) z = epilogue_.value(z);
      const auto packed = cuda::pack<T>(z);
      pixel(offset, quad_ + i / 2 * 8, kTensorColumns + pair_ + i % 2) =
          reinterpret_cast<const Pixel&>(packed);
    }
  }

  // For the row of results that the next step writes.
  __device__ __forceinline__ void request_beside(const Results& results) {
    if constexpr (F::kGate == Gate::kResult) results.load_beside(task_.result, task_.dy, dy_);
    if constexpr (kHasGradient) results.load_beside(task_.result, task_.neighbours.x.data, x_);
    if constexpr (kHasSkip) results.load_beside(task_.result, task_.neighbours.dskip.data, dy_);
  }

  __device__ __forceinline__ void write_results(Results& results, int offset) {
    const uint32_t inside = results.inside(0, 0);
    Values stored[F::kResults];
#pragma unroll
    for (int j = 0; j < F::kResults; ++j) {
      Word word = cuda::load_packed<kWordChannels>(
          own_words()[offset + kTensorColumns + j * F::kSpacing].element);
      Values z = stored[j] = cuda::unpack(word);
      if constexpr (F::kGate == Gate::kResult) z = gradient(z, cuda::unpack(dy_[0][j]));
      if constexpr (kHasGradient)
        z = prologue_.gradient(cuda::unpack(x_[0][j]), z, inside & 1 << j);
      if constexpr (kHasSkip) z += cuda::unpack(dy_[0][j]);
      if constexpr (F::kGate == Gate::kResult || kHasGradient) word = cuda::pack<T>(z);
      if (inside & 1 << j)
        cuda::store_global(results.address(0, 0, j), reinterpret_cast<const uint4&>(word));
    }
    if (kHasMoments && inside) moments_.add(stored, inside), moments_.centre_on_mean();
    results.advance();
  }

  __device__ __forceinline__ Values gradient(Values z, const Values& dy) const {
    OwnEpilogue<kWordChannels> of_word(task_.epilogue);
    of_word.load(place_.first_sample, place_.channel);
    return of_word.gradient(z, dy);
  }

  OwnEpilogue<kChannels> epilogue_;
  void* const partial_sums_;
  RunningMoments<kWordChannels> moments_;
  Word dy_[1][F::kResults] = {}, x_[1][F::kResults] = {};  // `dy_` may be dskip.

  Pairs bands_[F::kRows][2] = {};
  float4 sums_[F::kAges][kChannels] = {};  // Age 0 completes in this step.
};

class Correlator : StripBlock {
 public:
  __device__ explicit Correlator(const Launch& launch)
      : StripBlock(launch), targets_(launch.sums) {}

  __device__ __forceinline__ void run() {
    // One plane of taps starts at the first plane of dy, and does_job sees that it reaches the
    // last.
    const bool sums_bias = task_.bias_gradient && place_.tap_plane == -s_.source.first[0];
    Sources dy(s_, s_.source, nullptr, place_, place_.tap_plane);  // It only finds the padding.
#pragma unroll 1
    for (int step = 0; step < steps(); ++step, dy.advance()) {
      const int offset = begin_step(step);
      if (sums_bias && step < place_.units) add_to_bias_sum(offset, dy.inside<false>(0, 0));
      multiply(step, offset);
    }
    cuda::wait_for_copies<0>();
    if (task_.kernel_gradient) write_tap_sums();
    if (sums_bias) write_bias_sums();
  }

 private:
  // Windows overlap, so each adds the part of dy that the next one does not have.
  __device__ __forceinline__ void add_to_bias_sum(int offset, uint32_t own) {
#pragma unroll
    for (int j = 0; j < F::kSources; ++j) {
      if (j >= F::kResults && (F::kIsLine || !place_.is_last_strip)) break;
      if (F::kMapsSources && !(own >> j & 1)) continue;
      bias_sum_ += cuda::load<kWordChannels>(own_words()[offset + j * F::kSpacing].element);
    }
  }

  __device__ __forceinline__ void multiply(int step, int offset) {
    auto read = [&](Pairs& pairs, int half, int column) {
      const int strip = pair_ + half * 8;
      interleave(pairs, pixel(offset, strip, column), pixel(offset, strip + 1, column));
    };
    Pairs sources[4], partner[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) read(sources[i], i / 2, quad_ + i % 2 * 8);
#pragma unroll
    for (int i = 0; i < 2; ++i) read(partner[i], i, kTensorColumns + quad_);
#pragma unroll
    for (int i = 0; i < F::kRows * kChannels; ++i) {
      const int row = F::kRows - 1 - i / kChannels, c = i % kChannels;
      partners_[row][c] = row ? partners_[row - !!row][c] : uint2{partner[0][c], partner[1][c]};
      if (!is_in_part(step - row)) continue;
      products_[row][c] = cuda::mma<T>({sources[0][c], sources[1][c], sources[2][c], sources[3][c]},
                                       partners_[row][c], products_[row][c]);
    }
  }

  // The sum of product[column + quad_][column] over the columns.
  __device__ __forceinline__ float diagonal(float4 product) const {
    auto term = [&](int column, float upper, float lower) {
      return __shfl_sync(cuda::kAllLanes, quad_ >= column ? upper : lower,
                         (quad_ + column) % 8 * 4 + pair_ / 2);
    };
    float sum = term(pair_, product.x, product.z) + term(pair_ + 1, product.y, product.w);
    sum += __shfl_xor_sync(cuda::kAllLanes, sum, 1);
    return sum + __shfl_xor_sync(cuda::kAllLanes, sum, 2);
  }

  __device__ __forceinline__ void write_tap_sums() const {
    const int own = pair_ / 2;
    const int64_t first = place_.row_of_sums * task_.kernel_gradient.size + channel_;
#pragma unroll
    for (int row = 0; row < F::kRows; ++row) {
      float sum = 0;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        if (const float total = diagonal(products_[row][c]); c == own) sum = total;
      }
      const int tap = s_.stored_tap(F::kRows, place_.tap_plane, row, quad_);
      if (tap < 0 || channel_ >= channels()) continue;
      cuda::store_element(targets_.kernel, first + tap * channels() + own, sum);
    }
  }

  __device__ __forceinline__ void write_bias_sums() const {
    constexpr int kSlab = F::kSlabWords * kWordChannels;
    float* table = reinterpret_cast<float*>(cuda::dynamic_shared_memory());
    __syncthreads();
    reinterpret_cast<Values*>(table)[threadIdx.x] = bias_sum_;
    __syncthreads();
    const int channel = place_.slab * kSlab + threadIdx.x;
    if (threadIdx.x >= kSlab || channel >= channels()) return;
    float total = 0;
    for (int i = 0; i < F::kThreads / F::kSlabWords; ++i) total += table[i * kSlab + threadIdx.x];
    cuda::store_element(targets_.bias, place_.row_of_sums * task_.bias_gradient.size + channel,
                        total);
  }

  const SumTargets& targets_;
  uint2 partners_[F::kRows][kChannels] = {};   // those that each row of taps joins to the sources
  float4 products_[F::kRows][kChannels] = {};  // [source's column][partner's column]
  Values bias_sum_{};
};

extern "C" __global__ void __launch_bounds__(F::kThreads, F::kBlocks)
    jaxconv_depthwise_tensor(const __grid_constant__ Launch launch) {
  std::conditional_t<F::kGathers, Gatherer, Correlator>(launch).run();
}

}  // namespace jaxconv::conv::depthwise::streamed
