// What the planner decides when a call is lowered, once the batch and the wanted gradients are
// known. It needs no device. form.h has what it decides before.
#pragma once

#include "conv/candidates.h"

namespace jaxconv::conv {

CallPlan plan_call(const Problem& problem, Destination destination);
// The same if no engine does the whole call at once.
CallPlan plan_steps(const Problem& problem, Platform platform);

// A GPU's microseconds for its passes. They are infinite if the neighbours' work is done apart.
double cost_of_call(const Problem& problem);

// The engine that does the whole call at once, if there is one. Otherwise it is split into steps.
const Engine* whole_call_engine(const Problem& problem, Platform platform);

struct Step {
  const char* name;
  Pass pass;
  Tensors tensors;
};

// The convolution of x comes first, if there is one. `z` is on y's side: that convolution's result,
// or going backward its gradient.
std::vector<Step> steps_of(const Problem& problem, const void* z = nullptr);

// Without those that an engine takes as a whole once dz is known.
std::vector<Step> separate_steps(const Problem& problem, Platform platform);

// What is left of a backward call once dz and the bias's gradient are known.
Problem after_epilogue(Problem problem, const void* dz = nullptr);

}  // namespace jaxconv::conv
