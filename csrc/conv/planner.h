// Every decision about a convolution that needs no device. Python holds none of them.
//
// It is asked twice. `form_for` comes while the call is traced, since JAX has to differentiate the
// rewrite and save its result. `plan_call` comes when it is lowered, once the batch and the wanted
// gradients are known.
#pragma once

#include "conv/engine.h"

namespace jaxconv::conv {

struct Form {
  const char* rewrite;     // its name in jaxconv/_conv/rewrites.py, or empty
  Shape blocks;            // for space to depth: the positions of each axis that become channels,
  int64_t spare_channels;  // and the zeros behind them
  // If there is no rewrite:
  KernelLayout layout;
  bool planar;
  bool beats_upsampling;  // Transposed, it is faster than repeating x and an ordinary convolution.
};

// `pass` is the forward one, with the instances of the kernel's gradient. Its padding may be
// negative. Its geometry is planar if the caller has channels first and no epilogue.
Form form_for(Pass pass, Destination destination);

CallPlan plan_call(const Problem& problem, Destination destination);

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

// Behind an activation, the backward pass keeps dz at the front of its workspace.
int64_t dz_bytes_per_sample(const Problem& problem);

// What is left of a backward call once dz and the bias's gradient are known.
Problem after_epilogue(Problem problem, const void* dz = nullptr);

struct Candidates {
  std::vector<const Engine*> tuned;     // in order of preference
  const Engine* last_resort = nullptr;  // right, but slow
  std::string refusals;                 // of the other engines
};

Candidates candidates_for(const Pass& pass, Platform platform);

}  // namespace jaxconv::conv
