// What a platform supplies.
#pragma once

#include "conv/engine.h"

namespace jaxconv::conv {

struct Apart;

struct Backend {
  std::vector<const Engine*> engines;  // in order of preference
  const Engine* reference;
  int (*current_device)();
  // Names the current device and the libraries. Where it is equal, so are the plans and their
  // speed.
  std::string (*setting)();

  // Takes z to the activation's input in place, and writes its activation to y, which may be z.
  void (*finish_forward)(const Problem&, void* z, const Context&);

  // Writes dz, the gradient of the activation's input, if there is an activation, and the wanted
  // gradients of the bias and the coefficients. When the problem recomputes its activation, dz
  // comes in holding conv(x, w).
  void (*start_backward)(const Problem&, void* dz, Workspace, const Context&);
  WorkspaceSize (*start_backward_workspace)(const Problem&);

  void (*run_apart)(const Apart&, const Context&);

  // The rest is null on the CPU, which has one plan for a pass.

  // Of the kernel that does `finish_forward` or `start_backward`.
  jit::Source (*epilogue_source)(const Problem&);
  // Starts to compile the kernels of a call's plan. They depend on whether there is a compiler.
  void (*compile)(const Problem&);

  // Whether there is memory to time and audit plans in.
  bool (*can_try)(const Pass&, int64_t workspace_bytes);

  // Microseconds for each plan, infinite for one that fails. Those after a hopeless one of their
  // engine are given its time. Empty if they cannot be timed.
  std::vector<float> (*time_plans)(const Pass&, const std::vector<Plan>&, int64_t workspace_bytes,
                                   const Context&);

  // Whether a plan computes the pass, keeps an infinity, and keeps it within its group. Empty if it
  // cannot be tried.
  std::optional<bool> (*audit)(const Pass&, const Plan&, int64_t workspace_bytes, const Context&);
};

extern const Backend kCudaBackend, kCpuBackend;

inline const Backend& backend_for(Platform platform) {
  return platform == Platform::kCuda ? kCudaBackend : kCpuBackend;
}

}  // namespace jaxconv::conv
