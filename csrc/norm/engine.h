// What runs a norm on a platform, and how a call becomes its problem.
#pragma once

#include "norm/problem.h"
#include "runtime/target.h"

namespace jaxconv::norm {

// Checks all that memory safety depends on.
Problem parse_problem(const Call& call, bool backward);

// A few lines of JAX that make the same call.
std::string reproduction(const Problem& problem);

struct Engine {
  CallPlan (*plan)(const Problem&);
  void (*run)(const Problem&, Workspace, const Context&);
  void (*compile)(const Problem&) = nullptr;  // starts to, if its kernel needs that
};

extern const Engine kCudaEngine, kCpuEngine, kCpuReferenceEngine;

}  // namespace jaxconv::norm
