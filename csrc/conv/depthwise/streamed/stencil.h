// What a streamed kernel is compiled for, and what follows from that. Host and device code.
#pragma once

#include "device/activation.h"
#include "device/dtype.h"

namespace jaxconv::conv::depthwise::streamed {

// The tensor kernel multiplies this many strips by this many columns of sources at once.
inline constexpr int kTensorStrips = 16, kTensorColumns = 16;
// In its shared memory, an odd number of words from strip to strip keeps banks apart.
inline constexpr int kStripPitch = kTensorColumns + 8 + 1;

// A bit of a mask says for each whether it lies inside the tensor.
inline constexpr int kMostCursorColumns = 63;

enum class Job { kGather, kCorrelate, kBoth };

// Where a backward task applies the activation's derivative.
enum class Gate {
  kNone,
  kSaved,       // to the source, at a tensor like it
  kRecomputed,  // to the source, at the partner's convolution. That needs a halo around it.
  kResult,      // to dy, at the result
};

// A *unit* is one position on the convolution's output side, along an axis. The stride applies to
// columns, and to rows unless it is a line's. Every field is as large as an int.
struct Stencil {
  int planes, rows, columns, stride;
  Job job;
  int strip;   // units across that a thread keeps in registers
  int blocks;  // per multiprocessor, which those registers allow
  // For the tensor kernel, which takes fewer columns too: the words of channels that a block has.
  int slab_words = 0;
  // A long line is cut into rows of taps. Its steps go a strip along, where others go a row down.
  int cuts_line = false;

  int is_line = false;  // The kernel and the tensors have one row.
  DType dtype = DType::kFloat32;
  Gate gate = Gate::kNone;
  // A dilation leaves so many interleaved maps, and each thread keeps to one. Only for stride 1.
  int row_dilation = 1, column_dilation = 1;
  int scales = false;  // whether the epilogue has a scale
  int neighbours = 0;  // their stages
  // Of the padding, by planes, rows and columns. dy wraps where x does, if that gives the
  // gradients. Otherwise the kernel's gradient walks over the padded x, which is the partner.
  int source_modes[3] = {}, partner_modes[3] = {};

  constexpr bool is_tensor() const { return slab_words > 0; }
  // A thread copies a *word* of channels at a time, from every `spacing` columns of its strip.
  constexpr int word_bytes() const { return is_tensor() ? 16 : 4; }
  constexpr int spacing() const { return is_tensor() ? 4 : 1; }
  constexpr int threads() const {
    return is_tensor() ? slab_words * spacing() * kTensorStrips : 128;
  }

  constexpr bool maps_sources() const {
    return source_modes[0] | source_modes[1] | source_modes[2];
  }

  constexpr int taps() const { return planes * rows * columns; }
  constexpr bool gathers() const { return job != Job::kCorrelate; }
  constexpr bool correlates() const { return job != Job::kGather; }

  // Whether it takes any number of planes of taps, by giving each one to other blocks.
  constexpr bool splits_planes() const { return is_tensor() && !is_line && job == Job::kCorrelate; }

  // With a stride, the stencil that correlates goes from the output side to the input side.
  constexpr bool spreads() const { return stride > 1 && correlates(); }
  // Positions per unit.
  constexpr int source_step() const { return spreads() ? 1 : stride; }
  constexpr int result_step() const { return spreads() ? stride : 1; }
  // And rows per step.
  constexpr int source_rows() const { return is_line ? 1 : source_step(); }
  constexpr int result_rows() const { return is_line ? 1 : result_step(); }

  // The steps down that a row of results takes to complete.
  constexpr int ages() const { return ceil_div(rows, stride); }

  // Columns of a strip that a thread copies or writes.
  constexpr int results() const { return strip * result_step() / spacing(); }
  constexpr int halo() const { return gate == Gate::kRecomputed ? columns - 1 : 0; }
  constexpr int partners() const { return results() + 2 * halo(); }
  constexpr int sources() const {
    if (is_tensor()) return kTensorColumns / spacing();
    return spreads() ? strip + ceil_div(columns, stride) - 1 : (strip - 1) * stride + columns;
  }

  // Words that a thread reads in a step.
  constexpr int source_words() const { return planes * source_rows() * sources(); }
  constexpr int partner_words() const { return correlates() ? result_rows() * partners() : 0; }
  constexpr int step_words() const {
    return source_words() * (gate == Gate::kSaved ? 2 : 1) + partner_words();
  }

  // Words of shared memory between the tensor kernel's words of a slab, and between steps.
  constexpr int word_pitch() const {
    return kTensorStrips * kStripPitch + 8 / greater(slab_words, 1);
  }
  constexpr int step_pitch() const {
    return is_tensor() ? slab_words * word_pitch() : step_words() * threads();
  }

  // Steps in the queue. Copies pass through L1, so the queues must leave it some room.
  constexpr int depth() const {
    constexpr int kQueueBytes = 144 * 1024, kDeepest = 5;
    return lesser(greater(kQueueBytes / (blocks * step_pitch() * word_bytes()), 2), kDeepest);
  }
};

}  // namespace jaxconv::conv::depthwise::streamed
