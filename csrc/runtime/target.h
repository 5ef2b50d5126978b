// What a custom-call target implements.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "device/context.h"
#include "runtime/call.h"

namespace jaxconv {

// What would run, and with how much workspace. Finding it out needs no GPU.
struct Selection {
  std::vector<std::string> engines;  // empty if nothing takes the call
  // Why no tuned engine takes the call. With engines, it means that they are right but slow.
  std::string reason;
  WorkspaceSize workspace;
  // Whether the stages around the op, such as a bias, take a kernel of their own.
  bool adds_pass = false;

  // Engines take turns, so they share the workspace.
  void use(const std::string& engine, WorkspaceSize size) {
    workspace = workspace | size;
    if (!std::count(engines.begin(), engines.end(), engine)) engines.push_back(engine);
  }
};

struct Target {
  const char* name;
  Selection (*select)(const Call&, Platform);
  // Must neither synchronise with the GPU nor allocate on it.
  void (*run)(const Call&, const Context&);
  // Runs before a call's first execution on a GPU, outside any CUDA-graph capture, and again
  // whenever the epoch has changed. Both may be null.
  void (*prepare)(const Call&, const Context&) = nullptr;
  int64_t (*epoch)() = nullptr;
};

}  // namespace jaxconv
