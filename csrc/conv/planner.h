// Every decision about a convolution that needs no device. Python holds none of them.
//
// It is asked twice. `form_for` comes while the call is traced, since JAX has to differentiate the
// rewrite and save its result. `plan_call` comes when it is lowered, once the batch and the wanted
// gradients are known.
#pragma once

#include "conv/engine.h"

namespace jaxconv::conv {

struct Form {
  std::string rewrite;     // its name in jaxconv/_conv/rewrites.py, or empty
  Shape blocks;            // for space to depth: the positions of each axis that become channels,
  int64_t spare_channels;  // and the zeros behind them
  // If there is no rewrite:
  KernelLayout layout;
  bool planar;
  bool beats_upsampling;   // Transposed, it is faster than repeating x and an ordinary convolution.
  bool is_matrix_product;  // It is left to XLA as one, which reads the kernel as it lies.
  bool beats_adding;       // It adds a residual sooner than a pass would, even if w must be copied.
  bool takes_expression;   // An engine that is likely to get it can run one in its own kernel.
  // If it is one part of a wider convolution, what being a call of its own costs. That is given in
  // the bytes that memory moves meanwhile, and is infinite where it never pays.
  double bytes_apart;
};

// `pass` is the forward one, with the instances of the kernel's gradient. Its padding may be
// negative. Its geometry is planar if the caller has channels first and no epilogue.
Form form_for(Pass pass, Destination destination);

CallPlan plan_call(const Problem& problem, Destination destination);
// The same if no engine does the whole call at once.
CallPlan plan_steps(const Problem& problem, Platform platform);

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

struct Candidates {
  std::vector<const Engine*> tuned;  // in order of preference
  // For when an opaque engine among those disappoints. The workspace has room for it.
  const Engine* fallback = nullptr;
  std::vector<const Engine*> backups;   // for when none has a plan; they declare no workspace
  const Engine* last_resort = nullptr;  // right, but slow
  std::string refusals;                 // of the other engines

  std::vector<const Engine*> all() const {
    std::vector<const Engine*> all = tuned;
    if (fallback) all.push_back(fallback);
    all.insert(all.end(), backups.begin(), backups.end());
    if (last_resort) all.push_back(last_resort);
    return all;
  }
};

Candidates candidates_for(const Pass& pass, Platform platform);

}  // namespace jaxconv::conv
