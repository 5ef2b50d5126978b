// Bias and activation on some rows of y as [rows][channels]. See Backend for the contracts.
#pragma once

#include "conv/problem.h"
#include "device/cpu/isa.h"

namespace jaxconv::conv {

struct Rows {
  int64_t begin, end;  // They share an instance of the bias.
  void* z;             // dz going backward
  void* bias_sums;     // [channels] in the accumulator's dtype, added to going backward; or null
};

template <cpu::Isa>
void run_epilogue(const Problem& problem, const Rows& rows);

}  // namespace jaxconv::conv
