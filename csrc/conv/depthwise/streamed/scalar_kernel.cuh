// Depthwise convolution for any window whose weights fit in registers: bound by memory up to about
// 25 taps, and by multiply-adds beyond.
//
// A thread walks down a strip (schedule.h) with all its weights in registers, and one row of sums
// for each row of taps, so each source value is loaded and converted once. A row of sums moves up
// one age per step, for free: it is just another destination of its first multiply-add.
// Correlating mirrors that, with rows of the partner in place of the rows of sums. No barrier is
// needed, since a thread reads only what it copied itself.
//
// A thread keeps to its channels, so the neighbours' parameters and sums stay in registers too.
#pragma once

#include "conv/cuda/moments.cuh"
#include "conv/cuda/prologue.cuh"
#include "conv/depthwise/streamed/epilogue.cuh"

namespace jaxconv::conv::depthwise::streamed {

class Walker {
  static constexpr int kChannels = F::kWordBytes / sizeof(T), kThreads = F::kThreads;
  using Word = cuda::Packed<T, kChannels>;
  using Values = cuda::Floats<kChannels>;
  using Rows = Values[F::kAges][F::kResultRows][F::kResults];  // Age 0 completes in this step.
  using Beside = Word[F::kResultRows][F::kResults];  // a row of results, of another tensor
  using ThePrologue = CompiledPrologue<T, F::kNeighbours, kChannels>;
  static constexpr bool kHasPrologue = F::kNeighbours & Neighbours::kPrologue,
                        kHasGradient = F::kNeighbours & Neighbours::kGradient,
                        kHasSkip = F::kNeighbours & Neighbours::kSkip,
                        kHasMoments = F::kNeighbours & Neighbours::kMoments;
  // Skipping the arithmetic on rows of padding pays only where there is much of both.
  static constexpr bool kSkipsPadding = F::kAges >= 5;

 public:
  __device__ explicit Walker(const Launch& launch)
      : launch_(launch),
        task_(launch.task),
        s_(launch.schedule),
        place_(s_, kChannels),
        epilogue_(task_.epilogue),
        prologue_(task_.neighbours.prologue) {}

  __device__ __forceinline__ void run() {
    if (place_.units > 0) walk();
    if constexpr (F::kCorrelates) write_sums();
    if constexpr (F::kNeighbours & Neighbours::kSums) write_prologue_sums();
    if constexpr (kHasMoments) write_moments();
  }

 private:
  __device__ __forceinline__ void walk() {
    Queue<Word> queue(task_, s_, place_, words() + threadIdx.x);
    Results results(s_, s_.result, task_.result, place_);
    Sources sources(s_, s_.source, nullptr, place_);  // These two only find the padding.
    Partners partners(s_, s_.result, nullptr, place_);
#pragma unroll 1
    for (int step = 0; step < F::kDepth - 1; ++step) queue.request(step);
    if constexpr (F::kGathers) load_parameters();
    if constexpr (kHasPrologue || kHasGradient) {
      prologue_.template load<kChannels>(place_.first_sample, channels(),
                                         [&](int) { return place_.channel; });
    }
#pragma unroll 1
    for (int step = 0; step < place_.units + F::kAges - 1; ++step) {
      queue.request(step + F::kDepth - 1);
      cuda::wait_for_copies<F::kDepth - 1>();
      Word* slot = words() + threadIdx.x + queue.oldest_offset();
      if constexpr (F::kGate == Gate::kSaved) gate_at_saved(slot);
      if constexpr (F::kGate == Gate::kRecomputed) gate_at_partner(slot);
      if (step >= F::kAges - 1) request_beside(results);
      if constexpr (F::kCorrelates) {
        if (task_.bias_gradient && step < place_.units) add_to_bias_sum(slot, sources);
        shift_partners(slot, partners, step < place_.units);
      }
      if (kSkipsPadding && queue.oldest_is_padding()) {
        shift_sums();  // In each branch, so that the other one's shift is free.
      } else {
        shift_sums();
        multiply(slot, sources);
      }
      sources.advance(), partners.advance();
      if (step < F::kAges - 1) continue;
      if (F::kGathers && task_.gathers) write_results(results);
      results.advance();
    }
    cuda::wait_for_copies<0>();  // The queue's last steps must not land in what replaces it.
  }

  static __device__ Word* words() { return reinterpret_cast<Word*>(cuda::dynamic_shared_memory()); }
  __device__ int channels() const { return s_.words * kChannels; }

  static __device__ __forceinline__ Values read(const Word* slot, int index) {
    return cuda::load<kChannels>(slot[index * kThreads].element);
  }

  // What the prologue makes of x.
  __device__ __forceinline__ Values activated(const Values& x, bool is_inside) const {
    if constexpr (!kHasPrologue) return x;
    const Word rounded = cuda::pack<T>(prologue_(x));
    const uint32_t bits = is_inside ? reinterpret_cast<const uint32_t&>(rounded) : 0;
    return cuda::unpack(reinterpret_cast<const Word&>(bits));
  }

  __device__ __forceinline__ void load_parameters() {
    epilogue_.load(place_.first_sample, place_.channel);
    if (!task_.kernel) return;
    const int step = s_.flipped ? -channels() : channels();
    const T* from = static_cast<const T*>(task_.kernel.data) +
                    task_.kernel.offset(place_.first_sample) + place_.channel -
                    s_.flipped * (F::kTaps - 1) * step;
#pragma unroll
    for (int tap = 0; tap < F::kTaps; ++tap, from += step)
      weights_[tap] = cuda::load<kChannels>(from);
  }

  // The row of taps that joins a step's source row to a row of results of some age.
  static __device__ constexpr int tap_row(int age, int source_row, int result_row) {
    return F::kSpreads ? F::kStride * age + result_row
                       : F::kStride * (F::kAges - 1 - age) + source_row;
  }

  // The source column that a tap joins to a result's column; negative if there is none.
  static __device__ constexpr int source_column(int column, int tap) {
    if (!F::kSpreads) return column * F::kStride + tap;
    return (column - tap) % F::kStride ? -1 : (column - tap) / F::kStride + F::kSources - F::kStrip;
  }

  __device__ __forceinline__ void shift_sums() {
    const Values start = F::kCorrelates && task_.gated ? Values{} : epilogue_.start();
    for_rows_and_columns([&](int age, int row, int column) {
      sums_[age][row][column] =
          age + 1 < F::kAges ? sums_[(age + 1) % F::kAges][row][column] : start;
    });
  }

  __device__ __forceinline__ void shift_partners(const Word* slot, const Partners& partners,
                                                 bool is_own) {
    for_rows_and_columns([&](int age, int row, int column) {
      Word& x = x_[age][row][column];
      Values& partner = partners_[age][row][column];
      if (const int next = age + 1; next < F::kAges) {
        x = x_[next][row][column], partner = partners_[next][row][column];
      } else {
        x = cuda::load_packed<kChannels>(
            slot[(F::kSourceWords + row * F::kPartners + F::kHalo + column) * kThreads].element);
        partner = activated(cuda::unpack(x), is_own & partners.inside(0, row) >> column);
      }
    });
  }

  __device__ __forceinline__ void multiply(const Word* slot, const Sources& cursor) {
#pragma unroll
    for (int line = 0; line < F::kPlanes * F::kSourceRows; ++line) {
      const auto inside = cursor.inside(line / F::kSourceRows, line % F::kSourceRows);
      Values sources[F::kSources];
#pragma unroll
      for (int j = 0; j < F::kSources; ++j) {
        sources[j] = read(slot, line * F::kSources + j);
        if constexpr (!F::kCorrelates) sources[j] = activated(sources[j], inside >> j & 1);
      }
      for_rows_and_columns([&](int age, int row, int column) {
        const int taps_row = tap_row(age, line % F::kSourceRows, row);
#pragma unroll
        for (int i = 0; i < F::kColumns; ++i) {
          const int tap = (line / F::kSourceRows * F::kRows + taps_row) * F::kColumns + i;
          const int j = source_column(column, i);
          if (taps_row >= F::kRows || j < 0) continue;
          if constexpr (F::kGathers) sums_[age][row][column].add_product(weights_[tap], sources[j]);
          if constexpr (F::kCorrelates)
            tap_sums_[tap].add_product(partners_[age][row][column], sources[j]);
        }
      });
    }
  }

  template <class Body>
  static __device__ __forceinline__ void for_rows_and_columns(Body&& body) {
#pragma unroll
    for (int column = 0; column < F::kResults; ++column) {
#pragma unroll
      for (int i = 0; i < F::kAges * F::kResultRows; ++i)
        body(i / F::kResultRows, i % F::kResultRows, column);
    }
  }

  __device__ __forceinline__ void write_results(const Results& results) {
#pragma unroll
    for (int row = 0; row < F::kResultRows; ++row) {
      const uint32_t inside = results.inside(0, row);
      Values stored[F::kResults];
#pragma unroll
      for (int j = 0; j < F::kResults; ++j) {
        T* to = reinterpret_cast<T*>(results.address(0, row, j));
        Values z = sums_[0][row][j];
        if constexpr (F::kGate == Gate::kResult)
          z = epilogue_.gradient(z, cuda::unpack(dy_[row][j]));
        if constexpr (F::kGate == Gate::kNone) z = epilogue_.value(z);
        if constexpr (kHasGradient)
          z = prologue_.gradient(cuda::unpack(x_[0][row][j]), z, inside & 1 << j);
        if constexpr (kHasSkip) z += cuda::unpack(dy_[row][j]);
        if (inside & 1 << j) cuda::store(to, z);
        stored[j] = cuda::unpack(cuda::pack<T>(z));
      }
      if (kHasMoments && inside) moments_.add(stored, inside), moments_.centre_on_mean();
    }
  }

  // For the row of results that this step completes.
  __device__ __forceinline__ void request_beside(const Results& results) {
    if constexpr (F::kGate == Gate::kResult) results.load_beside(task_.result, task_.dy, dy_);
    if constexpr (kHasGradient && !F::kCorrelates)
      results.load_beside(task_.result, task_.neighbours.x.data, x_[0]);
    if constexpr (kHasSkip) results.load_beside(task_.result, task_.neighbours.dskip.data, dy_);
  }

  // These two turn the sources from dy into dz, in place.
  __device__ __forceinline__ void gate_at_saved(Word* slot) const {
#pragma unroll
    for (int j = 0; j < F::kSourceWords; ++j)
      slot[j * kThreads] =
          cuda::pack<T>(epilogue_.gradient(read(slot, F::kFirstSaved + j), read(slot, j)));
  }

  __device__ __forceinline__ void gate_at_partner(Word* slot) const {
    Values x[F::kColumns];
#pragma unroll
    for (int i = 1; i < F::kColumns; ++i) x[i] = read(slot, F::kSourceWords + i - 1);
#pragma unroll
    for (int j = 0; j < F::kSources; ++j) {
      Word* dy = slot + j * kThreads;
      Values z = epilogue_.start();
#pragma unroll
      for (int i = 0; i < F::kColumns; ++i) {
        x[i] = i + 1 < F::kColumns ? x[(i + 1) % F::kColumns] : read(dy, F::kSourceWords + i);
        z.add_product(weights_[F::kColumns - 1 - i], x[i]);
      }
      *dy = cuda::pack<T>(epilogue_.gradient(z, read(dy, 0)));
    }
  }

  // Windows overlap, so each adds the part of dy that the next one does not have.
  __device__ __forceinline__ void add_to_bias_sum(const Word* slot, const Sources& sources) {
    const int planes = place_.is_last_plane ? F::kPlanes : 1;
    const bool is_last = F::kIsLine ? sources.ends_sample() : place_.is_last_strip;
#pragma unroll 1
    for (int plane = 0; plane < planes; ++plane, slot += F::kSources * kThreads) {
      const auto own = sources.inside<false>(plane, 0);
      auto add = [&](int j) {
        if (!F::kMapsSources || own >> j & 1) bias_sum_ += read(slot, j);
      };
#pragma unroll
      for (int j = 0; j < F::kStrip; ++j) add(j);
#pragma unroll 1
      for (int j = F::kStrip; is_last && j < F::kSources; ++j) add(j);
    }
  }

  // Adds up `term(i)` over the block's threads of each lane, and calls `write(i, channel, total)`.
  template <class Total, int kCount, class TermOf, class Write>
  __device__ __forceinline__ void add_up(TermOf&& term, Write&& write) const {
    auto* table = reinterpret_cast<decltype(term(0))*>(cuda::dynamic_shared_memory());
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) table[i * kThreads + threadIdx.x] = term(i);
    __syncthreads();

    const int lanes = s_.lanes.value, first_lane = place_.slab * lanes;
    int segment = place_.row_of_sums;
    const int first_thread = s_.segment_blocks.take(segment) * kThreads;
#pragma unroll 1
    for (int entry = threadIdx.x; entry < kCount * lanes; entry += kThreads) {
      int i = entry;
      int thread = s_.lanes.take(i), lane = first_thread + thread;
      const int channel = (first_lane + s_.lanes.take(lane)) * kChannels;
      if (channel >= channels()) continue;
      Total total{};
      for (; thread < kThreads; thread += lanes) total += table[i * kThreads + thread];
      write(i, channel, total);
    }
  }

  // Those of each tap, and then the bias's.
  __device__ __forceinline__ void write_sums() const {
    auto term = [&](int i) { return i < F::kTaps ? tap_sums_[i % F::kTaps] : bias_sum_; };
    add_up<Values, F::kTaps + 1>(term, [&](int i, int channel, const Values& total) {
      const bool is_bias = i == F::kTaps;
      const Parameter& gradient = is_bias ? task_.bias_gradient : task_.kernel_gradient;
      if (!gradient) return;
      const int tap = is_bias ? 0 : s_.flipped ? F::kTaps - 1 - i : i;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        cuda::store_element(is_bias ? launch_.sums.bias : launch_.sums.kernel,
                            place_.row_of_sums * gradient.size + tap * channels() + channel + c,
                            total[c]);
      }
    });
  }

  __device__ __forceinline__ void write_prologue_sums() const {
    constexpr int kSums = ThePrologue::kSummedRows;
    float* row = launch_.sums.neighbours + int64_t(place_.row_of_sums) * kSums * channels();
    add_up<Values, kSums>([&](int i) { return prologue_.sums(i); },
                          [&](int i, int channel, const Values& total) {
                            cuda::store(row + i * channels() + channel, total);
                          });
  }

  __device__ __forceinline__ void write_moments() const {
    auto* row = reinterpret_cast<PartialMoments*>(launch_.sums.neighbours) +
                int64_t(place_.row_of_sums) * channels();
    add_up<JointMoments<kChannels>, 1>(
        [&](int) { return moments_; },
        [&](int, int channel, const auto& total) { total.store(row + channel); });
  }

  const Launch& launch_;
  const Operands& task_;
  const Schedule& s_;
  const Place place_;
  OwnEpilogue<kChannels> epilogue_;
  ThePrologue prologue_;
  RunningMoments<kChannels> moments_;
  Beside dy_ = {}, x_[F::kAges] = {};  // `dy_` may be dskip. `x_` is the partners as they came.
  Values weights_[F::kTaps] = {};
  Values tap_sums_[F::kTaps] = {}, bias_sum_{};
  Rows sums_ = {}, partners_ = {};
};

extern "C" __global__ void __launch_bounds__(F::kThreads, F::kBlocks)
    jaxconv_depthwise_scalar(const __grid_constant__ Launch launch) {
  Walker(launch).run();
}

}  // namespace jaxconv::conv::depthwise::streamed
