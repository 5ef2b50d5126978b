// Moves a box between its tensor and shared memory.
//
// Threads lie over the box as a grid, in the order of the tensor's memory, and each steps through
// it by the grid's size. The loops are unrolled, so most addresses are a constant from the first.
#pragma once

#include "conv/cuda/prologue.cuh"
#include "conv/dense/implicit_gemm/layout.h"
#include "conv/dense/tiles.cuh"

namespace jaxconv::conv::implicit_gemm {

// The layout that this compilation is for.
__device__ constexpr Layout kLayout{JAXCONV_CONSTANTS};
using T = cuda::Element<kLayout.dtype>;
using Weight = cuda::Element<kLayout.kernel_dtype>;

// Where a box lies.
struct Corner {
  int run, sample;  // Runs count through all instances. Each of a sample's maps counts as one.
  int tile[kAxes], turn[kAxes];
  int group, slice;

  __device__ __forceinline__ void take_tile(unsigned& n) {
#pragma unroll
    for (int i = kLast; i >= 0; --i) tile[i] = take(n, kLayout.axes[i].tiles);
  }
};

template <bool kIsSource>
class Mover {
  static __device__ constexpr const Box& box() {
    return kIsSource ? kLayout.source : kLayout.target;
  }

  static constexpr bool kInPairs = box().in_pairs;

 public:
  // A pair's two strands count as one, in which their elements take turns.
  static constexpr int kStrand = box().strand << kInPairs;
  static constexpr int kChannels = kLayout.groups * box().group_channels;
  using Strand = cuda::Packed<T, kStrand>;

 private:
  static constexpr int kVector = box().access_elements(), kPiece = box().piece;
  static constexpr int kVectorChannels = box().vector, kStrandChannels = box().strand;
  static constexpr int kCount = box().strands_per_thread();
  // The loops' bodies use only scalars like these. The compiler would fold a part of kLayout just
  // as well, but only after unrolling, which takes it several times as long.
  static constexpr int kSlice = box().slice, kGroupChannels = box().group_channels;
  static constexpr int kGroups = kLayout.groups, kBlockGroups = kLayout.block_groups;
  static constexpr int kMaps = kLayout.maps();
  static constexpr int kArea =
      box().sides[0].stored() * box().sides[1].stored() * box().sides[2].stored();
  static constexpr bool kShuffles = kLayout.normalises(kIsSource);
  static constexpr int kSampleSize = kArea * kChannels, kSamplePitch = box().sample_pitch;
  static constexpr int kChannelPitch = kLayout.is_planar ? kArea : 1;
  using Vector = cuda::Word<kVector * sizeof(T)>;
  using Piece = cuda::Word<kPiece * sizeof(T)>;

 public:
  __device__ __forceinline__ Mover(const Launch& launch, const Corner& corner)
      : head_(launch.head), samples_(launch.samples), corner_(corner) {
    constexpr int kOrder[2][kDimensions] = {{kStrands, kPositions, 2, 1, 0, kSamples},
                                            {kPositions, 2, 1, 0, kStrands, kSamples}};
    unsigned rest = threadIdx.x;
#pragma unroll
    for (int i : kOrder[kLayout.is_planar]) thread_[i] = take(rest, box().threads[i]);
    is_active_ = rest == 0;
  }

  // It may only start the copy. What lies outside the tensor or a group becomes zero.
  __device__ __forceinline__ void fetch(const void* tensor, char* shared) const {
    if (!is_active_) return;
    if constexpr (!kInPairs && kVector == kPiece && sizeof(Vector) >= 4) {
      // Past L1, chunks that land apart in shared memory, as groups do, are one L2 request each.
      constexpr bool kSkipsL1 = sizeof(Vector) == kChunkBytes && kBlockGroups == 1;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Item item = locate(i);
        if (item.exists) {
          cuda::copy_async_or_clear<sizeof(Vector), kSkipsL1>(
              shared + item.piece(0), item.vector(origin(item, tensor), 0), item.has(0));
        }
      }
    } else {
      constexpr int kRegisters = 32;
      constexpr int kBatch = kRegisters / (kStrand / kVector * ceil_div(int(sizeof(Vector)), 4));
#pragma unroll
      for (int first = 0; first < kCount; first += kBatch) {
        Strand strands[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch && first + i < kCount; ++i) {
          const Item item = locate(first + i);
          strands[i] = item.load(origin(item, tensor));
        }
#pragma unroll
        for (int i = 0; i < kBatch && first + i < kCount; ++i) {
          if (const Item item = locate(first + i); item.exists) item.put(shared, strands[i]);
        }
      }
    }
  }

  // Of a channel of the box, or -1 if the tensor lacks it.
  __device__ __forceinline__ int channel_in_tensor(unsigned channel) const {
    const int group = group_of(channel), own = corner_.slice * kSlice + channel - group * kSlice;
    const bool exists = own < kGroupChannels && corner_.group + group < kGroups;
    return exists ? (corner_.group + group) * kGroupChannels + own : -1;
  }

  // The run's first.
  __device__ __forceinline__ int sample() const { return corner_.run * samples_; }

  // Of a thread that keeps to its channels.
  __device__ __forceinline__ auto load_own(const Prologue& from) const {
    CompiledPrologue<T, kLayout.neighbours, kStrand, box().threads[kStrands]> prologue(from);
    const int first = channel_in_tensor(thread_[kStrands] * kStrand);
    prologue.template load<kStrand>(sample(), kChannels, [&](int) { return first; });
    return prologue;
  }

  // Starts to bring the box into L2.
  __device__ __forceinline__ void prefetch(const void* tensor) const {
    if (!is_active_) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Item item = locate(i);
      if (item.has(0)) cuda::prefetch_to_l2(item.vector(static_cast<const T*>(tensor), 0));
    }
  }

  // Calls `body(item, strand)` with each of this thread's strands of the box.
  template <class Body>
  __device__ __forceinline__ void for_each_strand(const char* shared, Body&& body) const {
    if (!is_active_ && !kShuffles) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Item item = locate(i);
      body(item, item.get(shared));
    }
  }

 private:
  template <class Word>
  static __device__ __forceinline__ Word& word(Strand& strand, int index) {
    return reinterpret_cast<Word*>(&strand)[index];
  }

 public:
  // One strand. Each address has a part that a thread's strands share, and a constant.
  struct Item {
    bool exists, is_inside;
    unsigned channel;  // in the box
    int channels;      // that its group has from there on
    int64_t global;
    int global_step, shared, shared_step;
    int position;  // in the box's line, of a pair's first

    __device__ __forceinline__ bool has(int vector) const {
      return is_inside && vector * kVectorChannels < channels;
    }
    template <class Element>
    __device__ __forceinline__ Element* vector(Element* tensor, int index) const {
      return cuda::opaque(tensor + global) +
             (global_step + index * kVectorChannels * kChannelPitch);
    }
    __device__ __forceinline__ int piece(int index) const {
      constexpr int kGap = box().group_pitch - kSlice * sizeof(T);
      const int own = channel + index * kPiece;
      return shared + own * int(sizeof(T)) + group_of(own) * kGap + shared_step;
    }
    __device__ __forceinline__ Strand load(const void* tensor) const {
      Strand strand;
#pragma unroll
      for (int j = 0; j < kStrand / kVector; ++j)
        word<Vector>(strand, j) =
            cuda::load_or_zero<Vector>(vector(static_cast<const T*>(tensor), j), has(j));
      return strand;
    }
    __device__ __forceinline__ void put(char* box, Strand strand) const {
      for_pieces(box, exchanged<true>(strand),
                 [](char* at, Piece& piece) { *reinterpret_cast<Piece*>(at) = piece; });
    }
    __device__ __forceinline__ Strand get(const char* box) const {
      if (!exists) return {};
      return exchanged<false>(for_pieces(box, Strand{}, [](const char* at, Piece& piece) {
        piece = *reinterpret_cast<const Piece*>(at);
      }));
    }
    __device__ __forceinline__ void store(void* tensor, Strand strand) const {
#pragma unroll
      for (int j = 0; j < kStrand / kVector; ++j) {
        if (has(j)) cuda::store_global(vector(static_cast<T*>(tensor), j), word<Vector>(strand, j));
      }
    }

   private:
    // Calls `body(address, piece)` for each that lies in the box, and returns the strand.
    template <class Byte, class Body>
    __device__ __forceinline__ Strand for_pieces(Byte* box, Strand strand, Body&& body) const {
      constexpr int kPieces = kStrandChannels / kPiece, kLine = Mover::box().line_positions();
      constexpr unsigned kCell = Mover::box().sizes[kPositions];
      constexpr int kCellPitch = Mover::box().sides[kLast].pitch;
#pragma unroll
      for (int half = 0; half <= kInPairs; ++half) {
        const unsigned own = position + (half ^ swaps_pairs());
        if (kInPairs && (Mover::box().starts_odd || kLine % 2) && own >= kLine) continue;
        const int offset =
            kInPairs ? own / kCell * kCellPitch + own % kCell * kSlice * sizeof(T) : 0;
#pragma unroll
        for (int j = 0; j < kPieces; ++j)
          body(box + offset + piece(j), word<Piece>(strand, half * kPieces + j));
      }
      return strand;
    }
  };

 private:
  // Eight lanes' pairs would use only every other 16 bytes of the banks, so half of those lanes
  // take their second position first.
  static __device__ __forceinline__ bool swaps_pairs() {
    constexpr bool kConflicts = kInPairs && box().sizes[kPositions] == 1 && kStrandChannels > 1;
    return kConflicts && threadIdx.x / 4 % 2;
  }

  // Between the words of a pair, and one position's strand behind the other's.
  template <bool kToPositions>
  static __device__ __forceinline__ Strand exchanged(Strand from) {
    if constexpr (!kInPairs || kStrandChannels == 1) return from;
    constexpr int kHalf = kStrandChannels / 2;
    const uint32_t first = !swaps_pairs() ? 0x5410 : kToPositions ? 0x7632 : 0x1054;
    Strand to;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const int pairs[] = {2 * i, 2 * i + 1}, positions[] = {i, kHalf + i};
      const int *in = kToPositions ? pairs : positions, *out = kToPositions ? positions : pairs;
      const uint32_t a = word<uint32_t>(from, in[0]), b = word<uint32_t>(from, in[1]);
      word<uint32_t>(to, out[0]) = __byte_perm(a, b, first);
      word<uint32_t>(to, out[1]) = __byte_perm(a, b, first ^ 0x2222);
    }
    return to;
  }

  // From where the item's place counts.
  __device__ __forceinline__ const T* origin(const Item& item, const void* tensor) const {
    constexpr int kPeriod = kLayout.join_period, kHead = kLayout.join_head;
    if constexpr (kIsSource && kHead > 0) {
      bool is_head;
      const uint64_t index = item.global + item.global_step,
                     own = index_in_part<uint64_t>(index, kHead, kPeriod, is_head);
      return static_cast<const T*>(is_head ? head_ : tensor) - (index - own);
    }
    return static_cast<const T*>(tensor);
  }

  static __device__ constexpr int group_of(unsigned channel) {
    return kBlockGroups == 1 ? 0 : channel / kSlice;
  }

  // How far a strand lies from the thread's first, along one dimension.
  template <int kDimension>
  __device__ __forceinline__ int step_along(unsigned& number, Item& item) const {
    constexpr int kTrips = box().trips(kDimension), kThreads = box().threads[kDimension];
    constexpr int kSize = box().shares(kDimension);
    const int step = kTrips == 1 ? 0 : take(number, kTrips) * kThreads;
    if (kSize % kThreads && step + kThreads > kSize)
      item.exists &= thread_[kDimension] < kSize - step;
    return step;
  }

  // Moves `item` along one axis, by so many cells and positions from the thread's first.
  template <int kAxis>
  __device__ __forceinline__ void move(Item& item, int& global, unsigned& sample, int cells,
                                       int positions) const {
    constexpr int kScale = box().sides[kAxis].scale, kBoxLead = box().sides[kAxis].lead;
    constexpr int kExtent = box().sides[kAxis].extent, kSharedPitch = box().sides[kAxis].pitch;
    constexpr bool kOfPairs = kInPairs && kAxis == kLast;
    constexpr int kCell = kOfPairs ? 2 : kAxis == kLast ? box().sides[kAxis].step : 1;
    constexpr int kOdd = kOfPairs && box().starts_odd;
    constexpr int kLead = kBoxLead + kOdd;
    constexpr int kTilePitch = kLayout.axes[kAxis].rows * box().sides[kAxis].step * kScale;
    constexpr int kReach =
        (kLayout.axes[kAxis].tiles - 1) * kTilePitch + box().shares(kAxis) * kCell * kScale;
    constexpr int kPitch = (kLayout.is_planar ? 1 : kChannels) *
                           (kAxis < 2 ? box().sides[2].stored() : 1) *
                           (kAxis < 1 ? box().sides[1].stored() : 1);
    constexpr int kAxisMaps = kLayout.axes[kAxis].maps;
    const int own = (thread_[kAxis] * kCell + (kAxis == kLast ? thread_[kPositions] : 0)) * kScale;
    const int step = (cells * kCell + positions) * kScale;
    const int first = (kAxisMaps == 1 ? 0 : take(sample, kAxisMaps)) +
                      (kIsSource ? 0 : corner_.turn[kAxis]) - kLead +
                      corner_.tile[kAxis] * kTilePitch + own;
    constexpr int kMode = box().sides[kAxis].mode, kRepeats = box().sides[kAxis].repeats;
    const Position<kExtent, kMode, kRepeats> position(first + step);
    if constexpr (kLead > 0 || kReach - kLead > kExtent) item.is_inside &= position.is_inside();
    if constexpr (position.kIsLinear)
      global += first * kPitch, item.global_step += step * kPitch;
    else
      global += position.stored() * kPitch;
    if constexpr (kOfPairs)
      item.position = own + step - kOdd;
    else
      item.shared += thread_[kAxis] * kSharedPitch, item.shared_step += cells * kSharedPitch;
  }

  __device__ __forceinline__ Item locate(unsigned number) const {
    Item item{is_active_ || !kShuffles};
    const int cells = step_along<2>(number, item), lines = step_along<1>(number, item);
    const int planes = step_along<0>(number, item),
              positions = step_along<kPositions>(number, item);
    const int strands = step_along<kStrands>(number, item),
              samples = step_along<kSamples>(number, item);
    // Where steps are even in the tensor, they go into the constant.
    const int channel_step =
        kBlockGroups == 1 || kSlice == kGroupChannels ? strands * kStrandChannels : 0;
    const int sample_step = kMaps == 1 && kSampleSize < 1 << 20 ? samples : 0;
    item.global_step = channel_step * kChannelPitch + sample_step * kSampleSize;

    item.channel = (thread_[kStrands] + strands) * kStrandChannels;
    const int group = group_of(item.channel);
    item.channels = kGroupChannels % kSlice
                        ? kGroupChannels - (corner_.slice - group) * kSlice - item.channel
                        : kStrandChannels;
    unsigned sample = corner_.sample + thread_[kSamples] + samples;
    item.is_inside = item.exists & (sample < samples_ * kMaps);
    if constexpr (kGroups % kBlockGroups) item.is_inside &= corner_.group + group < kGroups;

    item.shared = thread_[kSamples] * kSamplePitch + thread_[kPositions] * kSlice * sizeof(T);
    item.shared_step = samples * kSamplePitch + positions * kSlice * sizeof(T);
    const unsigned base = item.channel - channel_step;
    int global = (corner_.group * kGroupChannels + corner_.slice * kSlice + base +
                  group_of(base) * (kGroupChannels - kSlice)) *
                 kChannelPitch;
    move<2>(item, global, sample, cells, positions);
    move<1>(item, global, sample, lines, 0);
    move<0>(item, global, sample, planes, 0);
    item.global =
        int64_t(corner_.run * samples_ + int(sample) - sample_step) * kSampleSize + global;
    return item;
  }

  const void* const head_;
  const int samples_;
  const Corner corner_;
  int thread_[kDimensions];
  bool is_active_;
};

}  // namespace jaxconv::conv::implicit_gemm
