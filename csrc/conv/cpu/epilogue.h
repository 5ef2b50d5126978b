// Bias and activation on some rows of y as [rows][channels]. See Backend for the contracts.
#pragma once

#include "conv/problem.h"
#include "device/context.h"
#include "device/cpu/isa.h"

namespace jaxconv::conv {

struct Rows {
  int64_t begin, end;  // They share an instance of the bias.
  void* z;             // dz going backward
  void* bias_sums;     // [channels] in the accumulator's dtype, added to going backward; or null
};

template <cpu::Isa>
void run_epilogue(const Problem& problem, const Rows& rows);

// All rows of an epilogue that has an expression, in either direction, and slowly.
void interpret_epilogue(const Problem& problem, void* z, const Context& context);

struct Apart;
void run_apart_on_cpu(const Apart& apart, const Context& context);

}  // namespace jaxconv::conv
