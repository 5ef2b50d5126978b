// Depthwise convolution for any window whose weights fit in registers: bound by memory up to about
// 25 taps, and by multiply-adds beyond.
//
// A thread walks down a strip (schedule.h) with all its weights in registers, and one row of sums
// for each row of taps, so each source value is loaded and converted once. A row of sums moves up
// one age per step, for free: it is just another destination of its first multiply-add.
// Correlating mirrors that, with rows of the partner in place of the rows of sums. No barrier is
// needed, since a thread reads only what it copied itself.
#pragma once

#include "conv/depthwise/streamed/stream.cuh"

namespace jaxconv::conv::depthwise::streamed {

class Walker {
  static constexpr int kChannels = F::kWordBytes / sizeof(T), kThreads = F::kThreads;
  using Word = cuda::Packed<T, kChannels>;
  using Values = cuda::Floats<kChannels>;
  using Rows = Values[F::kAges][F::kResultStep][F::kResults];  // Age 0 completes in this step.
  using Results = Cursor<F::kResultStep, F::kResults>;
  // Skipping the arithmetic on rows of padding pays only where there is much of both.
  static constexpr bool kSkipsPadding = F::kAges >= 5;

 public:
  __device__ explicit Walker(const Launch& launch)
      : launch_(launch),
        task_(launch.task),
        s_(launch.schedule),
        place_(s_, kChannels),
        activator_(task_.epilogue) {}

  __device__ __forceinline__ void run() {
    if (place_.units > 0) walk();
    if constexpr (F::kCorrelates) write_sums();
  }

 private:
  __device__ __forceinline__ void walk() {
    Queue<Word> queue(task_, s_, place_, words() + threadIdx.x);
    Results results(s_, s_.result, task_.result, place_);
#pragma unroll 1
    for (int step = 0; step < F::kDepth - 1; ++step) queue.request(step);
    if constexpr (F::kGathers) load_parameters();
#pragma unroll 1
    for (int step = 0; step < place_.units + F::kAges - 1; ++step) {
      queue.request(step + F::kDepth - 1);
      cuda::wait_for_copies<F::kDepth - 1>();
      Word* slot = words() + threadIdx.x + queue.oldest_offset();
      if constexpr (F::kGate == Gate::kSaved) gate_at_saved(slot);
      if constexpr (F::kGate == Gate::kRecomputed) gate_at_partner(slot);
      if (F::kGate == Gate::kResult && step >= F::kAges - 1) request_dy(results);
      if constexpr (F::kCorrelates) {
        if (task_.bias_gradient && step < place_.units) add_to_bias_sum(slot, results);
        shift_partners(slot);
      }
      if (kSkipsPadding && queue.oldest_is_padding()) {
        shift_sums();  // In each branch, so that the other one's shift is free.
      } else {
        shift_sums();
        multiply(slot);
      }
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

  __device__ __forceinline__ void load_parameters() {
    bias_ =
        cuda::load_parameter<kChannels>(task_.epilogue.bias, place_.first_sample, place_.channel);
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      coefficients_[c] =
          cuda::coefficients_of(task_.epilogue, place_.first_sample, place_.channel + c);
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
    const Values start = F::kCorrelates && task_.gated ? Values{} : bias_;
    for_rows_and_columns([&](int age, int row, int column) {
      sums_[age][row][column] =
          age + 1 < F::kAges ? sums_[(age + 1) % F::kAges][row][column] : start;
    });
  }

  __device__ __forceinline__ void shift_partners(const Word* slot) {
    for_rows_and_columns([&](int age, int row, int column) {
      partners_[age][row][column] =
          age + 1 < F::kAges ? partners_[(age + 1) % F::kAges][row][column]
                             : read(slot, F::kSourceWords + row * F::kPartners + F::kHalo + column);
    });
  }

  __device__ __forceinline__ void multiply(const Word* slot) {
#pragma unroll
    for (int line = 0; line < F::kPlanes * F::kSourceStep; ++line) {
      Values sources[F::kSources];
#pragma unroll
      for (int j = 0; j < F::kSources; ++j) sources[j] = read(slot, line * F::kSources + j);
      for_rows_and_columns([&](int age, int row, int column) {
        const int taps_row = tap_row(age, line % F::kSourceStep, row);
#pragma unroll
        for (int i = 0; i < F::kColumns; ++i) {
          const int tap = (line / F::kSourceStep * F::kRows + taps_row) * F::kColumns + i;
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
      for (int i = 0; i < F::kAges * F::kResultStep; ++i)
        body(i / F::kResultStep, i % F::kResultStep, column);
    }
  }

  __device__ __forceinline__ void write_results(const Results& results) {
#pragma unroll
    for (int row = 0; row < F::kResultStep; ++row) {
      const uint32_t inside = results.inside(0, row);
#pragma unroll
      for (int j = 0; j < F::kResults; ++j) {
        T* to = reinterpret_cast<T*>(results.address(0, row, j));
        Values z = sums_[0][row][j];
        if constexpr (F::kGate == Gate::kResult) z = gradient(z, cuda::unpack(dy_[row][j]));
#pragma unroll
        for (int c = 0; c < kChannels && F::kGate == Gate::kNone; ++c)
          z[c] = activator_.value(z[c], coefficients_[c]);
        if (inside & 1 << j) cuda::store(to, z);
      }
    }
  }

  // For the row of results that this step completes.
  __device__ __forceinline__ void request_dy(const Results& results) {
#pragma unroll
    for (int i = 0; i < F::kResultStep * F::kResults; ++i) {
      const int row = i / F::kResults, j = i % F::kResults;
      const T* from = Results::beside(results.address(0, row, j), task_.result, task_.dy);
      if (results.inside(0, row) & 1 << j) dy_[row][j] = cuda::load_packed<kChannels>(from);
    }
  }

  __device__ __forceinline__ Values gradient(Values z, const Values& dy) const {
    Coefficients unused{};
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      z[c] = activator_.gradient(z[c], dy[c], coefficients_[c], unused);
    return z;
  }

  // These two turn the sources from dy into dz, in place.
  __device__ __forceinline__ void gate_at_saved(Word* slot) const {
#pragma unroll
    for (int j = 0; j < F::kSourceWords; ++j)
      slot[j * kThreads] = cuda::pack<T>(gradient(read(slot, F::kFirstSaved + j), read(slot, j)));
  }

  __device__ __forceinline__ void gate_at_partner(Word* slot) const {
    Values x[F::kColumns];
#pragma unroll
    for (int i = 1; i < F::kColumns; ++i) x[i] = read(slot, F::kSourceWords + i - 1);
#pragma unroll
    for (int j = 0; j < F::kSources; ++j) {
      Word* dy = slot + j * kThreads;
      Values z = bias_;
#pragma unroll
      for (int i = 0; i < F::kColumns; ++i) {
        x[i] = i + 1 < F::kColumns ? x[(i + 1) % F::kColumns] : read(dy, F::kSourceWords + i);
        z.add_product(weights_[F::kColumns - 1 - i], x[i]);
      }
      *dy = cuda::pack<T>(gradient(z, read(dy, 0)));
    }
  }

  // Windows overlap, so each adds the part of dy that the next one does not have.
  __device__ __forceinline__ void add_to_bias_sum(const Word* slot, const Results& results) {
    const int planes = place_.is_last_plane ? F::kPlanes : 1;
    const bool is_last = F::kIsLine ? results.ends_sample() : place_.is_last_strip;
#pragma unroll 1
    for (int plane = 0; plane < planes; ++plane, slot += F::kSources * kThreads) {
#pragma unroll
      for (int j = 0; j < F::kStrip; ++j) bias_sum_ += read(slot, j);
#pragma unroll 1
      for (int j = F::kStrip; is_last && j < F::kSources; ++j) bias_sum_ += read(slot, j);
    }
  }

  // Adds up the block's threads of each lane, for each tap and then the bias.
  __device__ __forceinline__ void write_sums() const {
    Values* table = reinterpret_cast<Values*>(cuda::dynamic_shared_memory());
    __syncthreads();
#pragma unroll
    for (int i = 0; i < F::kTaps; ++i) table[i * kThreads + threadIdx.x] = tap_sums_[i];
    table[F::kTaps * kThreads + threadIdx.x] = bias_sum_;
    __syncthreads();

    const int row = place_.row_of_sums, lanes = s_.lanes.value, first_lane = place_.slab * lanes;
    int segment = row;
    const int first_thread = s_.segment_blocks.take(segment) * kThreads;
#pragma unroll 1
    for (int entry = threadIdx.x; entry < (F::kTaps + 1) * lanes; entry += kThreads) {
      int i = entry;
      int thread = s_.lanes.take(i), lane = first_thread + thread;
      const int channel = (first_lane + s_.lanes.take(lane)) * kChannels;
      const bool is_bias = i == F::kTaps;
      const Parameter& gradient = is_bias ? task_.bias_gradient : task_.kernel_gradient;
      if (!gradient || channel >= channels()) continue;
      Values total{};
      for (; thread < kThreads; thread += lanes) total += table[i * kThreads + thread];
      const int tap = is_bias ? 0 : s_.flipped ? F::kTaps - 1 - i : i;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        cuda::store_element(is_bias ? launch_.sums.bias : launch_.sums.kernel,
                            row * gradient.size + tap * channels() + channel + c, total[c]);
      }
    }
  }

  const Launch& launch_;
  const Operands& task_;
  const Schedule& s_;
  const Place place_;
  const cuda::CompiledActivator<T> activator_;
  Coefficients coefficients_[kChannels] = {};
  Word dy_[F::kResultStep][F::kResults] = {};
  Values weights_[F::kTaps] = {}, bias_{};
  Values tap_sums_[F::kTaps] = {}, bias_sum_{};
  Rows sums_ = {}, partners_ = {};
};

extern "C" __global__ void __launch_bounds__(F::kThreads, F::kBlocks)
    jaxconv_depthwise_scalar(const __grid_constant__ Launch launch) {
  Walker(launch).run();
}

}  // namespace jaxconv::conv::depthwise::streamed
