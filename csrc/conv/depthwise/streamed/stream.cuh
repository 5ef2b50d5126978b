// A thread's place in the stream, and the queue of steps that it copies to shared memory.
//
// Neighbours' halos overlap, and L1 serves those. Whatever lies outside the tensor and any padding
// that is read from it arrives as zeros.
#pragma once

#include "conv/depthwise/streamed/schedule.h"
#include "conv/gather.h"
#include "device/cuda/activator.cuh"

namespace jaxconv::conv::depthwise::streamed {

// The figures of the stencil that this compilation is for.
struct F {
  static constexpr Stencil s{JAXCONV_CONSTANTS};
  static constexpr int kPlanes = s.planes, kRows = s.rows, kColumns = s.columns, kTaps = s.taps();
  static constexpr int kStride = s.stride, kStrip = s.strip, kAges = s.ages(), kHalo = s.halo();
  static constexpr int kSourceRows = s.source_rows(), kResultRows = s.result_rows();
  static constexpr int kSources = s.sources(), kResults = s.results(), kPartners = s.partners();
  static constexpr int kSourceWords = s.source_words(), kStepPitch = s.step_pitch();
  static constexpr int kThreads = s.threads(), kWordBytes = s.word_bytes(), kSpacing = s.spacing();
  static constexpr int kSlabWords = s.slab_words, kWordPitch = s.word_pitch();
  // Between a thread's words of a step.
  static constexpr int kCopyPitch = s.is_tensor() ? kSpacing : kThreads;
  static constexpr int kDepth = s.depth(), kBlocks = s.blocks;
  static constexpr bool kIsLine = s.is_line, kSpreads = s.spreads();
  static constexpr bool kGathers = s.gathers(), kCorrelates = s.correlates();
  static constexpr bool kSplitsPlanes = s.splits_planes(), kMapsSources = s.maps_sources();
  static constexpr int kRowDilation = s.row_dilation, kColumnDilation = s.column_dilation;
  static constexpr int kColumnPitch = kSpacing * kColumnDilation;  // between a thread's columns
  static constexpr Gate kGate = s.gate;
  static constexpr int kNeighbours = s.neighbours;
  static constexpr int kFirstSaved = kSourceWords + s.partner_words();
};

using T = cuda::Element<F::s.dtype>;

struct Place {
  int first_sample, slab, tap_plane, row_of_sums, channel, strip, plane;
  int row, column;  // its first, within the rows of a step and within the strip
  bool is_last_strip, is_last_plane;
  int begin, units;  // of its part of the stream; `units` is not positive if it has none

  __device__ Place(const Schedule& s, int word_channels) {
    int block = blockIdx.x;
    slab = s.slabs.take(block);
    tap_plane = F::kSplitsPlanes ? s.tap_planes.take(block) : 0;
    row_of_sums = block;
    int thread = s.segment_blocks.take(block) * F::kThreads + threadIdx.x;
    const int word = slab * s.lanes.value + s.lanes.take(thread);
    first_sample = block * s.segment_samples;
    channel = word * word_channels;
    column = unsigned(thread) % F::kSpacing;
    thread = unsigned(thread) / F::kSpacing;
    const unsigned across = s.strips.take(thread), deep = s.planes.take(thread);
    strip = across / F::kColumnDilation, column += across % F::kColumnDilation;
    plane = deep / F::kRowDilation, row = deep % F::kRowDilation;
    is_last_strip = across + F::kColumnDilation >= s.strips.value;
    is_last_plane = deep + F::kRowDilation >= s.planes.value;
    begin = thread * s.part_steps;
    units = word < s.words ? min(s.part_steps, s.segment_steps - begin) : 0;
  }
};

enum class Role { kSource, kPartner, kResult };

// Follows a strip through one tensor. A step covers kRows rows of kCount words, kHalo of which
// come before the strip.
template <Role kRole, int kCount, int kHalo = 0>
class Cursor {
  static constexpr int kStep = kRole == Role::kSource ? F::s.source_step() : F::s.result_step();
  static constexpr int kRows = kRole == Role::kSource ? F::kSourceRows : F::kResultRows;
  template <int kAxis>
  static constexpr int kMode = kRole == Role::kSource    ? F::s.source_modes[kAxis]
                               : kRole == Role::kPartner ? F::s.partner_modes[kAxis]
                                                         : kZeros;

 public:
  static_assert(kCount <= kMostCursorColumns);
  static_assert(!F::kIsLine || F::kPlanes == 1);
  using Mask = std::conditional_t<(kCount < 32), uint32_t, uint64_t>;

  __device__ Cursor(const Schedule& s, const Side& side, const void* tensor, const Place& place,
                    int tap_plane = 0)
      : s_(s),
        side_(side),
        plane_(side.first[0] + place.plane + tap_plane),
        row_(place.row),
        column_(place.column),
        strip_(place.strip) {
    int sample = place.begin;
    within_ = s.period.take(sample);
    const int column = first_column(place.strip);  // A line has only strip 0.
    columns_ = columns_inside<true>(column);
    at_ = static_cast<char*>(const_cast<void*>(tensor)) +
          (place.first_sample + sample) * side.sample_bytes + plane_ * side.plane_bytes +
          (side.first[1] + row_) * side.row_bytes + within_ * side.step_bytes +
          int64_t(column) * s.pixel_bytes + place.channel * s.element_bytes;
  }

  __device__ bool ends_sample() const { return within_ == s_.period.value - 1; }

  __device__ void advance() {
    at_ += ends_sample() ? side_.wrap_bytes : side_.step_bytes;
    within_ = ends_sample() ? 0 : within_ + 1;
  }

  // The columns of one of the step's rows that are inside the tensor, or kWithPadding read from it.
  template <bool kWithPadding = true>
  __device__ Mask inside(int plane, int row) const {
    if constexpr (F::kIsLine) return columns_inside<kWithPadding>(first_column());
    const bool is_inside =
        has<1, kWithPadding>(row_at(row)) &&
        ((F::kPlanes == 1 && !F::kSplitsPlanes) || has<0, kWithPadding>(plane_ + plane));
    return !is_inside ? 0 : kWithPadding ? columns_ : columns_inside<false>(first_column());
  }

  __device__ char* address(int plane, int row, int column) const {
    const int columns = column * F::kColumnPitch;
    return cuda::stepped(at_ + (plane + shift<0>(plane_ + plane)) * side_.plane_bytes +
                             (row + shift<1>(row_at(row))) * side_.row_bytes,
                         columns + shift<2>(first_column() + columns), s_.pixel_bytes);
  }

  // The step's words that are inside, of an `other` tensor with the shape of its `own`.
  template <class Word>
  __device__ __forceinline__ void load_beside(const void* own, const void* other,
                                              Word (&to)[kRows][kCount]) const {
#pragma unroll
    for (int i = 0; i < kRows * kCount; ++i) {
      const int row = i / kCount, j = i % kCount;
      const char* from =
          static_cast<const char*>(other) + (address(0, row, j) - static_cast<const char*>(own));
      if (inside(0, row) & Mask(1) << j)
        to[row][j] = cuda::load_packed<sizeof(Word) / sizeof(T)>(reinterpret_cast<const T*>(from));
    }
  }

  // Starts to copy the step to `to`, or only zeros. Returns whether anything was inside.
  template <int kPlanes, class Word>
  __device__ bool copy_and_advance(Word* to, bool wanted) {
    Mask any = 0;
#pragma unroll
    for (int i = 0; i < kPlanes * kRows; ++i) {
      const Mask columns = wanted ? inside(i / kRows, i % kRows) : 0;
      any |= columns;
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        cuda::copy_async_or_clear<F::kWordBytes>(to + (i * kCount + j) * F::kCopyPitch,
                                                 address(i / kRows, i % kRows, j),
                                                 columns & Mask(1) << j);
      }
    }
    advance();
    return any;
  }

 private:
  __device__ int first_column(int strip) const {
    return side_.first[2] + (strip * F::kStrip * kStep - kHalo) * F::kColumnDilation + column_;
  }

  __device__ int first_column() const { return first_column(F::kIsLine ? within_ : strip_); }
  __device__ int row_at(int row) const {
    return side_.first[1] + row_ + (within_ * kRows + row) * F::kRowDilation;
  }

  // From a position to where its value lies.
  template <int kAxis>
  __device__ int shift(int position) const {
    return mapped(position, side_.extent[kAxis], kMode<kAxis>) - position;
  }

  template <int kAxis, bool kWithPadding>
  __device__ int begin() const {
    return kWithPadding && kMode<kAxis> ? -side_.low[kAxis] : 0;
  }
  template <int kAxis, bool kWithPadding>
  __device__ int end() const {
    return side_.extent[kAxis] + (kWithPadding && kMode<kAxis> ? side_.high[kAxis] : 0);
  }
  template <int kAxis, bool kWithPadding>
  __device__ bool has(int position) const {
    const int first = begin<kAxis, kWithPadding>();
    return unsigned(position - first) < unsigned(end<kAxis, kWithPadding>() - first);
  }

  template <bool kWithPadding>
  __device__ Mask columns_inside(int first) const {
    auto before = [&](int end) {
      return (Mask(1) << min(ceil_div(max(end - first, 0), F::kColumnPitch), kCount)) - 1;
    };
    return before(end<2, kWithPadding>()) & ~before(begin<2, kWithPadding>());
  }

  const Schedule& s_;
  const Side& side_;
  const int plane_, row_, column_, strip_;
  int within_;  // the sample
  Mask columns_;
  char* at_;
};

using Sources = Cursor<Role::kSource, F::kSources>;
using Results = Cursor<Role::kResult, F::kResults>;
using Partners = Cursor<Role::kPartner, F::kResults>;  // without any halo

// A step's slot has its sources, behind them the partner of the unit that the step begins, and last
// what is saved of the sources' activation.
template <class Word>
class Queue {
 public:
  __device__ Queue(const Operands& task, const Schedule& s, const Place& place, Word* own_words)
      : own_words_(own_words),
        sources_(s, s.source, task.source, place, place.tap_plane),
        saved_(s, s.source, task.epilogue.preactivation.data, place, place.tap_plane),
        partners_(s, s.result, task.partner, place),
        source_steps_(
            place.units > 0 ? min(place.units + F::kAges - 1, s.segment_steps - place.begin) : 0),
        partner_steps_(task.has_partner() ? place.units : 0) {}

  // Puts a step in the place of the oldest one.
  __device__ void request(int step) {
    Word* slot = own_words_ + oldest_offset();
    const bool has_sources =
        sources_.template copy_and_advance<F::kPlanes>(slot, step < source_steps_);
    if constexpr (F::kCorrelates) {
      partners_.template copy_and_advance<1>(slot + F::kSourceWords * F::kCopyPitch,
                                             step < partner_steps_);
    }
    if constexpr (F::kGate == Gate::kSaved) {
      saved_.template copy_and_advance<F::kPlanes>(slot + F::kFirstSaved * F::kCopyPitch,
                                                   step < source_steps_);
    }
    cuda::commit_copies();
    filled_ = 2 * filled_ + has_sources;
    oldest_ = next();
  }

  __device__ int oldest_offset() const { return oldest_ * F::kStepPitch; }
  __device__ int next_offset() const { return next() * F::kStepPitch; }
  __device__ bool oldest_is_padding() const { return !(filled_ & 1 << (F::kDepth - 1)); }

 private:
  __device__ int next() const { return oldest_ + 1 < F::kDepth ? oldest_ + 1 : 0; }

  Word* const own_words_;
  Sources sources_, saved_;
  Cursor<Role::kPartner, F::kPartners, F::kHalo> partners_;
  const int source_steps_, partner_steps_;
  int oldest_ = 0;
  unsigned filled_ = 0;  // a bit for each of the last steps
};

}  // namespace jaxconv::conv::depthwise::streamed
