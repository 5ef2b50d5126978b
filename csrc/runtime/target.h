// What a custom-call target implements.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "device/context.h"
#include "runtime/call.h"
#include "runtime/jit/compiler.h"

namespace jaxconv {

// What a call is planned for.
struct Destination {
  Platform platform;
  bool in_model = false;  // Other layers surround it.
};

// What would run a call, and with how much workspace. Finding it out needs no GPU.
struct CallPlan {
  std::vector<std::string> engines;  // empty if nothing takes the call
  // Why no tuned engine takes the call. With engines, it means that they are right but slow.
  std::string reason;
  WorkspaceSize workspace;
  bool absorbs_stages = true;             // If not, they take a kernel of their own.
  bool is_captured = true;                // in XLA's CUDA graphs
  std::vector<jit::Source> kernels = {};  // to compile at run time

  // Engines take turns, so they share the workspace.
  void use(const std::string& engine, WorkspaceSize size) {
    workspace = workspace | size;
    if (!std::count(engines.begin(), engines.end(), engine)) engines.push_back(engine);
  }
};

inline int64_t no_epoch() { return 0; }

struct Target {
  const char* name;
  CallPlan (*plan)(const Call&, Destination);
  // Must not synchronise with the GPU, and must launch the same kernels wherever its buffers are.
  void (*run)(const Call&, const Context&);
  // Runs before a call's first execution on a GPU, outside any CUDA-graph capture, and again
  // whenever the epoch has changed.
  void (*prepare)(const Call&, const Context&);
  int64_t (*epoch)() = no_epoch;
  double (*cost)(const Call&) = nullptr;  // in a GPU's microseconds
};

}  // namespace jaxconv
