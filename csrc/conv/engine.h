// What a convolution engine implements. selection.cc lists the engines.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "conv/problem.h"
#include "runtime/target.h"

namespace jaxconv::conv {

// Three raw passes serve a convolution and its transpose. Each is named for the tensor it writes.
enum class Writes { kOutput, kInput, kKernel };

// What a forward call does with the result of its pass. A plan that can do it saves a kernel.
struct Ending {
  std::optional<DType> bias;
  bool residual = false;
  Activation activation = Activation::kNone;
  bool keeps_sum = false;  // whether the activation's input is a result too

  explicit operator bool() const {
    return bias || residual || activation != Activation::kNone || keeps_sum;
  }
};

struct Pass {
  Writes writes;
  Geometry geometry;
  DType dtype;
  int64_t batch;
  int64_t instances;  // of the kernel, or of its gradient
  Numerics numerics;
  Ending ending = {};

  JAXCONV_INLINE int64_t samples_per_instance() const { return batch / instances; }

  // The kernel, or its gradient, at `data`.
  Parameter kernel(void* data) const {
    return {data, dtype, instances, samples_per_instance(), geometry.kernel_size()};
  }
};

// An Ending's buffers: add the bias and the residual to what the pass writes, and activate that
// into `result`, which may be the same tensor. The bias has one instance, or the kernel's.
struct Finish {
  void* result = nullptr;
  Parameter bias;
  const void* residual = nullptr;
  Activation activation = Activation::kNone;
};

// The three tensors of the geometry, or their gradients.
struct Tensors {
  void *input, *kernel, *output;
  Finish finish = {};
};

// A plan that is not fully trusted is audited before its first use. If there is no memory for that,
// one that may be wrong is not used.
enum class Trust { kFull, kRightIfFinite, kMayBeWrong };

// One way to run a pass on one device.
struct Plan {
  std::string name;
  std::function<void(const Tensors&, Workspace, const Context&)> launch;
  bool finishes = false;  // whether it does the pass's Ending
  Trust trust = Trust::kFull;

  void run(Tensors tensors, Workspace workspace, const Context& context) const {
    if (!finishes) tensors.finish = {};
    launch(tensors, workspace, context);
  }
};

// For an engine that can do a whole call at once: all passes, with the bias and the activation.
struct Fusion {
  // Names no engine if it cannot do this call. Needs no device.
  Selection (*select)(const Problem&);
  // False if it cannot on this device.
  bool (*run)(const Problem&, Workspace, const Context&);
};

struct Engine {
  const char* name;
  // Why the engine does not take the pass; empty if it does. Needs no device.
  std::string (*refusal)(const Pass&);
  WorkspaceSize (*workspace)(const Pass&);
  // Up to `limit` plans that fit the workspace, the most promising first. There may be none.
  std::vector<Plan> (*plans)(const Pass&, int64_t workspace_bytes, int limit);
  // If it takes a pass, the engines after it are not worth timing.
  bool unrivalled = false;
  const Fusion* fusion = nullptr;
  // Whether, with no timing to go by, it keeps its place before the engines after it. Null for yes.
  bool (*leads)(const Pass&) = nullptr;
  // Whether its plans can do the pass's Ending. Null for no.
  bool (*finishes)(const Pass&) = nullptr;
};

}  // namespace jaxconv::conv
