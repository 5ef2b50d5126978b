// The parts of kCudaBackend. See Backend for their contracts.
#pragma once

#include <memory>

#include "conv/engine.h"

namespace jaxconv::conv {

jit::Source epilogue_source(const Problem&);
void finish_forward_on_cuda(const Problem&, void* z, const Context&);
void start_backward_on_cuda(const Problem&, void* dz, Workspace, const Context&);
WorkspaceSize start_backward_workspace_on_cuda(const Problem&);
std::vector<float> time_plans_on_cuda(const Pass&, const std::vector<Plan>&,
                                      int64_t workspace_bytes, const Context&);
std::optional<bool> audit_on_cuda(const Pass&, const Plan&, int64_t workspace_bytes,
                                  const Context&);

// Tensors and workspace to try plans on. The call's own buffers may hold live data at that stage.
class Scratch {
 public:
  // The tensors hold noise from -1 to 1. False if the device has no memory for them.
  Scratch(const Pass& pass, int64_t workspace_bytes, const Context& context);
  explicit operator bool() const { return bool(memory_); }

  void refill(const Context& context) const;  // with the same noise

  static bool fits(const Pass& pass, int64_t workspace_bytes);

  Tensors tensors{};
  Workspace workspace;
  void* written = nullptr;  // the tensor that the pass writes
  int64_t written_bytes = 0;
  int* flag = nullptr;

 private:
  std::shared_ptr<void> memory_;
  Parameter all_tensors_;
};

}  // namespace jaxconv::conv
