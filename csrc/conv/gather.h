// Where an element of a convolution's input is stored. Every engine's mover asks here. Host and
// device code.
//
// The input may be padded with its own values, repeat a smaller tensor, or join two tensors.
#pragma once

#include "device/arithmetic.h"

namespace jaxconv::conv {

// As `jnp.pad` names them. Exported programs store their numbers.
enum PaddingMode : int { kZeros, kWrap, kReflect, kEdge };

// Where a position's value lies in the tensor. Among zeros, or past one image of the tensor, that
// is outside.
template <class Index>
JAXCONV_INLINE constexpr Index mapped(Index position, Index extent, int mode) {
  const bool is_below = position < 0, is_above = position >= extent;
  switch (PaddingMode(mode)) {
    case kZeros: break;
    case kWrap: return is_below ? position + extent : is_above ? position - extent : position;
    case kReflect: return is_below ? -position : is_above ? 2 * extent - 2 - position : position;
    case kEdge: return is_below ? 0 : is_above ? extent - 1 : position;
  }
  return position;
}

// In a join, two tensors take turns: of every `period` units, the first so many are the `head`'s.
// This gives the index in one of them, from that in the whole.
template <class Index>
JAXCONV_INLINE constexpr Index index_in_part(Index index, Index head, Index period, bool& is_head) {
  const Index turn = index / period, rest = index % period;
  is_head = rest < head;
  return is_head ? turn * head + rest : index - (turn + 1) * head;
}

}  // namespace jaxconv::conv
