// dw[target channel, tap, source channel] = sum over columns of target * source[column + tap].
//
// A block holds a job in registers, and walks over its part of the tiles. One warpgroup fills the
// ring with each tile's boxes. Each of the others loads its band of the target to registers once,
// and multiplies it by the source for each of its atoms. The tensor cores bound it, or in float32
// the producer. A second kernel adds up the parts of the jobs that are split.
//
// For a bias's gradient, one consumer of each band also adds up the target. An mma.sync would wait
// behind the others' products for that.
#include "conv/dense/wgmma/producer.cuh"

namespace jaxconv::conv::wgmma {

inline constexpr int kAtoms = kLayout.atoms, kJobTaps = kLayout.job_taps,
                     kJobViews = kLayout.job_views;
inline constexpr int kJobSlices = kLayout.job_slices, kTapCount = kLayout.taps,
                     kJobTiles = kLayout.job_tiles();
inline constexpr int kWholeJobs = kLayout.whole_jobs, kSplitJobs = kLayout.split_jobs();
inline constexpr int kJobVectors = kLayout.job_vectors(), kAtomVectors = kSlice / kGroupColumns,
                     kLaneVectors = kLayout.lane_vectors();  // of a lane
inline constexpr bool kSumsTarget = kLayout.stages & Epilogue::kBias;

inline constexpr int kSourcePitch = kLayout.source_pitch, kTargetPitch = kLayout.target_pitch;

inline constexpr int kProducts = kLayout.joins_atoms ? 1 : kAtoms,
                     kProductVectors = kLayout.product_columns() / kGroupColumns;

struct Job {
  int instance, group, first_band, first_slice, first_tap;

  __device__ __forceinline__ explicit Job(unsigned number) {
    first_tap = take(number, kLayout.tap_sets()) * kJobTaps;
    first_slice = take(number, kLayout.slice_sets()) * kJobSlices;
    first_band = take(number, kBandSets) * kBands;
    group = take(number, kGroups), instance = number;
  }

  __device__ __forceinline__ bool sums_target(unsigned consumer) const {
    return kSumsTarget && first_tap + first_slice + consumer % (kConsumers / kBands) == 0;
  }
};

// Neighbouring blocks take the same part of different jobs, so L2 serves most of their reads.
struct Item {
  int job, begin = 0, end = kJobTiles;

  __device__ __forceinline__ explicit Item(int number) : job(number) {
    if (number < kWholeJobs) return;
    unsigned part = number - kWholeJobs;
    job = kWholeJobs + take(part, greater(kSplitJobs, 1));
    begin = int64_t(kJobTiles) * part / kParts, end = int64_t(kJobTiles) * (part + 1) / kParts;
  }
};

// One of a consumer's. Its band and slice count from the job's first.
struct Atom {
  int band, slice, tap;
  bool exists;

  __device__ __forceinline__ Atom(const Job& job, unsigned consumer, int index) {
    unsigned number = take(consumer, kConsumers / kBands) * kAtoms + index;
    tap = job.first_tap + take(number, kJobTaps), slice = number, band = consumer;
    exists = slice < kJobSlices && tap < kTapCount;
  }

  // Writes one vector of its sums, as `thread` of its consumer holds that. The number of stores
  // bounds this, so they are of pairs. The lane with the next row is `row_lanes` away.
  __device__ __forceinline__ void store(void* gradient, const Job& job, int thread, int vector,
                                        float4 sums, int row_lanes) const {
    constexpr int kSize = kLayout.kernel_size, kGroupPitch = kLayout.group_pitch,
                  kTapPitch = kLayout.tap_pitch;
    int row = thread / kWarp * 16 + thread % kWarp / 4;
    const int lower = channel_at(8, kBand);  // from there to its other row
    if constexpr (kTargetPitch == 1) {  // Even lanes take two upper rows, and odd ones two lower.
      const float2 given = row % 2 ? float2{sums.x, sums.y} : float2{sums.z, sums.w};
      const float2 got = cuda::of_other_lane(given, row_lanes);
      sums = row % 2 ? float4{got.x, sums.z, got.y, sums.w} : float4{sums.x, got.x, sums.y, got.y};
      row += row % 2 * 7;
    }
    const int target = (job.first_band + band) * kBand + channel_at(row, kBand);
    const int source = (job.first_slice + slice) * kSlice +
                       channel_at(vector * kGroupColumns + thread % 4 * 2, kSlice);
    if (!exists || source >= kSourceChannels) return;
    Weight* to = static_cast<Weight*>(gradient) + int64_t(job.instance) * kSize +
                 job.group * kGroupPitch + kTaps[tap].index * kTapPitch + source * kSourcePitch +
                 target * kTargetPitch;
    auto store_pair = [](Weight* to, float first, float second) {
      if constexpr (kTargetPitch == 1 || kSourcePitch == 1)
        cuda::store(to, cuda::Floats<2>{first, second});
      else
        to[0] = Weight(first), to[kSourcePitch] = Weight(second);
    };
    if (target < kTargetChannels) store_pair(to, sums.x, sums.y);
    if (target + (kTargetPitch == 1 ? 0 : lower) < kTargetChannels)
      store_pair(to + (kTargetPitch == 1 ? kSourcePitch : lower * kTargetPitch), sums.z, sums.w);
  }
};

// The same for any of a lane's vectors.
__device__ __forceinline__ void store(const Launch& launch, const Job& job, unsigned consumer,
                                      int thread, unsigned vector, float4 sums, int row_lanes) {
  if (!kSumsTarget || vector < kAtoms * kAtomVectors) {
    Atom(job, consumer, vector / kAtomVectors)
        .store(launch.kernel, job, thread, vector % kAtomVectors, sums, row_lanes);
    return;
  }
  const int is_lower = thread % 4, band = job.first_band + consumer / (kConsumers / kBands);
  const int channel = band * kBand + thread / kWarp * 16 + thread % kWarp / 4 + is_lower * 8;
  if (job.sums_target(consumer) && is_lower < 2 && channel < kTargetChannels)
    cuda::store_element(launch.epilogue.bias, job.group * kTargetChannels + channel,
                        is_lower ? sums.z : sums.x);
}

// Where a thread's vector lies among its consumer's, in a part. A warp that adds up neighbouring
// ones then has neighbouring weights.
__device__ __forceinline__ int place_of(unsigned thread) {
  return kTargetPitch == 1 ? thread % 4 * kWarp + thread / 4 : thread;
}
__device__ __forceinline__ int thread_at(unsigned place) {
  return kTargetPitch == 1 ? place % kWarp * 4 + place / kWarp : place;
}

class Chunks {
 public:
  __device__ __forceinline__ explicit Chunks(const Launch& launch) : launch_(launch) {}

  __device__ __forceinline__ bool next(Chunk& chunk) {
    if ((chunk.starts_sums = item_.begin == item_.end)) {
      if ((number_ += gridDim.x) >= kItems) return false;
      item_ = Item(number_), job_ = Job(item_.job);
    }
    unsigned tiles = item_.begin++;
    const int tile = kRuns == 1 ? tiles : take(tiles, kTiles);
    chunk.run = job_.instance * kRuns + (kRuns == 1 ? 0 : tiles);
    chunk.group = job_.group, chunk.slice = job_.first_slice;
    const int last_view = kTaps[lesser(job_.first_tap + kJobTaps, kTapCount) - 1].view;
#pragma unroll
    for (int i = 0; i < Chunk::kSources; ++i) {
      const int view = kTaps[job_.first_tap].view + i % kJobViews;
      chunk.sources[i].place(launch_, chunk.run, tile, job_.group, job_.first_slice + i / kJobViews,
                             kViews[lesser(view, last_view)].origin, view <= last_view);
    }
#pragma unroll
    for (int i = 0; i < kBands; ++i)
      chunk.targets[i].place(launch_, chunk.run, tile, job_.group, job_.first_band + i, {});
    return true;
  }

 private:
  const Launch& launch_;
  int number_ = blockIdx.x;
  Item item_{number_};
  Job job_{unsigned(item_.job)};
};

class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Launch& launch, int warp)
      : launch_(launch), consumer_(warp / 4) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int number = blockIdx.x; number < kItems; number += gridDim.x) {
      const Item item(number);
      const Job job(item.job);
      auto offset = [&](int atom) {
        constexpr Layout l = kLayout;
        return max(
            l.atom_offset(kTaps, job.first_tap, consumer_ % (kConsumers / kBands) * kAtoms + atom),
            0);
      };
#pragma unroll
      for (int i = 0; i < kProducts; ++i) clear(sums_[i]), offsets_[i] = offset(i);
      if (kProducts < kAtoms) pitch_ = max(offset(1) - offset(0), 0);
      sums_target_ = job.sums_target(consumer_), of_target_ = {};
      int held = 0;  // the exponent of the sums
      auto convert_sums = [&](int exponent) {
#pragma unroll
        for (int i = 0; i < kProducts && exponent != held; ++i)
          rescale(sums_[i], exponent - held, exponent - held);
        held = exponent;
      };
#pragma unroll 1
      for (int left = item.end - item.begin; left;) {
        const Format format = ring_.await_data();
        convert_sums(format.exponent);
        format.round == kScaled ? multiply<Half>() : multiply<cuda::BFloat16>();
        ring_.release();
        left -= format.round == kScaled || format.round == kRounds - 1;
      }
      convert_sums(0);
      for (int bit = 1; kSumsTarget && bit < 4; bit *= 2) {
        const float4 other = cuda::of_other_lane(of_target_, bit);
        of_target_.x += other.x, of_target_.z += other.z;
      }
      if (kSplitJobs && number + gridDim.x >= kItems) cuda::let_next_kernel_start();
      cuda::wait_for_previous_kernel();  // which may still read the workspace
      write(number);
    }
  }

 private:
  // While one consumer waits here, the others' products run.
  template <class Element>
  __device__ __forceinline__ void multiply() {
    constexpr int kSteps = kLayout.tile_columns() / kStepDepth, kBatch = 2;
    constexpr int kFirstTarget = Chunk::kSources * kLayout.source_box_bytes(),
                  kTargetBytes = kLayout.target_box_bytes();
    constexpr int kGroupRows = kLayout.group_rows, kStepBytes = 2 * kGroupRows * kRowBytes;
    const int lane = threadIdx.x % kWarp,
              piece = threadIdx.x % kWarpgroup / kWarp * 2 + lane / 8 % 2;
    const char* target = ring_.data() + kFirstTarget +
                         consumer_ / (kConsumers / kBands) * kTargetBytes +
                         swizzled(lane / 16 * 8 + lane % 8, piece);
    const Matrix sources(ring_.data(), kGroupRows, pitch_);
    static_assert(kSteps % kBatch == 0);
#pragma unroll 1
    for (int first = 0; first < kSteps; first += kBatch) {
      uint4 a[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        a[i] = cuda::load_transposed_matrix(target + (first + i) * kStepDepth * kRowBytes);
      if (kSumsTarget && sums_target_) add_up<Element>(a);
      begin_products();
#pragma unroll
      for (int i = 0; i < kBatch * kProducts; ++i)
        add_transposed_product<Element>(
            sums_[i % kProducts], a[i / kProducts],
            sources + offsets_[i % kProducts] + (first + i / kProducts) * kStepBytes);
      end_products<0>();
    }
#pragma unroll
    for (Sums& sums : sums_) await(sums);
  }

  // A matrix's registers have its upper and its lower row by turns.
  template <class Element, int kCount>
  __device__ __forceinline__ void add_up(const uint4 (&matrices)[kCount]) {
#pragma unroll
    for (const uint4& matrix : matrices) {
      const auto v = cuda::unpack(reinterpret_cast<const cuda::Packed<Element, 8>&>(matrix));
      of_target_.x += (v[0] + v[1]) + (v[4] + v[5]), of_target_.z += (v[2] + v[3]) + (v[6] + v[7]);
    }
  }

  // A part's sums are [part][split job][consumer][vector][place].
  __device__ __forceinline__ void write(int number) const {
    const int thread = threadIdx.x % kWarpgroup;
    if (kSplitJobs == 0 || number < kWholeJobs) {
      const Job job(number);
#pragma unroll
      for (int i = 0; i < kLaneVectors; ++i)
        store(launch_, job, consumer_, thread, i, vector(i), 4);
      return;
    }
    float4* to = static_cast<float4*>(launch_.workspace) +
                 int64_t(number - kWholeJobs) * kJobVectors +
                 consumer_ * (kJobVectors / kConsumers) + place_of(thread);
#pragma unroll
    for (int i = 0; i < kLaneVectors; ++i) to[i * kWarpgroup] = vector(i);
  }

  __device__ __forceinline__ float4 vector(int i) const {
    return i < kAtoms * kAtomVectors ? sums_[i / kProductVectors % kProducts][i % kProductVectors]
                                     : of_target_;
  }

  const Launch& launch_;
  const int consumer_;
  Ring ring_;
  int offsets_[kProducts], pitch_ = 16;
  Sums sums_[kProducts];
  bool sums_target_;
  float4 of_target_;
};

extern "C" __global__ void __launch_bounds__(kLayout.threads(), 1)
    jaxconv_wgmma_correlate(const __grid_constant__ Launch launch) {
  take_roles<Consumer, Chunks>(launch, kConsumerWarps);
}

// A block's threads are [turn][vector]. They add up in a fixed order.
extern "C" __global__ void __launch_bounds__(kSumThreads)
    jaxconv_wgmma_add_parts(const __grid_constant__ Launch launch) {
  constexpr int kTurns = kLayout.turns(), kVectors = kSumThreads / kTurns,
                kAll = kSplitJobs * kJobVectors;
  const int turn = threadIdx.x / kVectors;
  unsigned index = blockIdx.x * kVectors + threadIdx.x % kVectors;
  if (kTurns == 1 && index >= kAll) return;
  float4 total{};
  cuda::wait_for_previous_kernel();
#pragma unroll 8
  for (int part = turn; part < kParts; part += kTurns)
    add(total, __ldcg(static_cast<const float4*>(launch.workspace) + int64_t(part) * kAll + index));
  float4* table = reinterpret_cast<float4*>(cuda::dynamic_shared_memory());
  if (kTurns > 1) table[threadIdx.x] = total, __syncthreads();
  if (turn) return;
  for (int other = 1; other < kTurns; ++other) add(total, table[other * kVectors + threadIdx.x]);
  const int thread = thread_at(take(index, kWarpgroup)), vector = take(index, kLaneVectors),
            consumer = take(index, kConsumers);
  store(launch, Job(kWholeJobs + index), consumer, thread, vector, total, 1);
}

}  // namespace jaxconv::conv::wgmma
