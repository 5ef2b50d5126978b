// Group norm has one engine per platform.
#pragma once

#include "norm/problem.h"
#include "runtime/target.h"

namespace jaxconv::norm {

struct Engine {
  CallPlan (*plan)(const Problem&);
  void (*run)(const Problem&, Workspace, const Context&);
};

extern const Engine kCudaEngine, kCpuEngine;

}  // namespace jaxconv::norm
