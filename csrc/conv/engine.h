// What a convolution engine implements. Each platform's backend.cc lists its engines.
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

struct Pass {
  Writes writes;
  Geometry geometry;
  DType dtype;
  int64_t batch;
  int64_t instances;  // of the kernel, or of its gradient
  Numerics numerics;
  // Of a forward call. Its parameters have one instance or the kernel's. Its addresses are in
  // Tensors. The pass that writes the kernel may have a bias, whose gradient it writes too.
  Epilogue epilogue = {};
  // Beside 16-bit data, the kernel is float32 and is rounded as it is read. Its gradient is not.
  bool has_wide_kernel = false;
  Neighbours neighbours = {};  // Its addresses are in Tensors too.

  JAXCONV_INLINE DType kernel_dtype() const { return has_wide_kernel ? DType::kFloat32 : dtype; }
  bool in_fp8() const {
    return numerics.fp8 == Fp8::kAlways && writes != Writes::kKernel && dtype != DType::kFloat64;
  }
  JAXCONV_INLINE int64_t samples_per_instance() const { return batch / instances; }

  // So many in a row also share an instance of all that is the neighbours'.
  JAXCONV_INLINE int64_t samples_per_run() const {
    return neighbours.samples_sharing(samples_per_instance());
  }

  int64_t runs_per_instance() const { return samples_per_instance() / samples_per_run(); }

  // All that tells one pass from another, for caches.
  Shape key() const {
    Shape key = geometry.key();
    key.insert(key.end(), {int(writes), int(dtype), has_wide_kernel, batch, instances,
                           numerics.tf32, numerics.deterministic, numerics.autotune, in_fp8(),
                           epilogue.stages(), int(epilogue.bias.dtype)});
    for (int field : jit::fields_of(epilogue.program)) key.push_back(field);
    if (!neighbours) return key;
    key.insert(key.end(), {-1, neighbours.stages(), samples_per_run()});
    for (const Program* program : {&neighbours.prologue.program, &neighbours.prologue.derivative}) {
      for (int field : jit::fields_of(*program)) key.push_back(field);
    }
    return key;
  }

  // The kernel, or its gradient, at `data`.
  Parameter kernel(void* data) const {
    return {data, kernel_dtype(), instances, samples_per_instance(), geometry.kernel_size()};
  }
};

// The three tensors of the geometry, or their gradients.
struct Tensors {
  void *input, *kernel, *output;
  Epilogue epilogue = {};
  Neighbours neighbours = {};
  const void* head = nullptr;  // of a joined input
  // Whether the pass runs beside the end of the one before, or the start of the next. Neither
  // writes what the other reads, but for the workspace.
  bool overlaps_previous = false, overlaps_next = false;
};

// A plan that is not fully trusted is audited before its first use. If there is no memory for that,
// one that may be wrong is not used.
enum class Trust { kFull, kUsuallyRight, kMayBeWrong };

// One way to run a pass on one device.
struct Plan {
  std::string name;  // It starts with its engine's.
  std::function<void(const Tensors&, Workspace, const Context&)> launch;
  bool absorbs = false;  // whether it does the pass's epilogue
  Trust trust = Trust::kFull;
  // It may be far slower than the hardware needs, so it is taken untimed only if no other is left.
  bool is_last_resort = false;
  bool serves_neighbours = false;  // If not, it ignores them.
  bool standardises = false;       // The same, for their norm of the kernel.
  bool overlaps = false;           // whether it heeds those fields of Tensors

  void run(Tensors tensors, Workspace workspace, const Context& context) const {
    if (!absorbs) tensors.epilogue = {};
    launch(tensors, workspace, context);
  }
};

// For an engine that can do a whole call at once: all passes, with the epilogue or its gradient.
struct WholeCalls {
  // Neither needs a device.
  bool (*takes)(const Problem&);
  CallPlan (*plan)(const Problem&);
  // False if it cannot on this device.
  bool (*run)(const Problem&, Workspace, const Context&);
  // What their work adds to a call that it takes. Without this, it takes none that has any.
  double (*cost_of_neighbours)(const Problem&) = nullptr;
};

enum class Channels { kLast, kFirst, kEither };

struct Engine {
  const char* name;
  // Why the engine does not take the pass; empty if it does. Needs no device.
  std::string (*refusal)(const Pass&) = [](const Pass&) { return std::string(); };
  WorkspaceSize (*workspace)(const Pass&) = [](const Pass&) { return WorkspaceSize{}; };
  // Up to `limit` plans that fit the workspace, the most promising first. There may be none.
  std::vector<Plan> (*plans)(const Pass&, int64_t workspace_bytes, int limit);
  // Those of `plans` that have this name, for an engine whose plans are slow to build.
  std::vector<Plan> (*plans_named)(const Pass&, int64_t workspace_bytes,
                                   const std::string&) = nullptr;
  // Whether its plans do the pass's epilogue.
  bool (*absorbs)(const Pass&) = [](const Pass&) { return false; };
  // The microseconds that it expects of its best plan, which are infinite if that is far off the
  // hardware's limits. If it has no estimate, or that is `least_cost`, later engines are not asked.
  double (*estimate)(const Pass&) = nullptr;
  // What `plans` would compile.
  std::vector<jit::Source> (*kernels)(const Pass&, int64_t workspace_bytes) = nullptr;
  Channels channels = Channels::kLast;
  // It is as fast on a "kio" kernel, which most callers have, as on an "oki" one.
  bool takes_kio = false;
  bool takes_padding_modes = false;
  bool takes_any_source = false;  // a joined or a repeated input
  bool takes_wide_kernel = false;
  // It is as fast with strides, so they need not be folded into the channels.
  bool folds = false;
  // Whether it heeds `in_fp8` on the device at hand. Other engines run such a pass as any other.
  bool (*has_fp8)() = [] { return false; };
  // Whether its plans do a pass's work for its neighbours. Others run such a pass without that.
  bool serves_neighbours = false;
  bool standardises = false;  // The same, for their norm of the kernel.
  const WholeCalls* whole_calls = nullptr;
  // Set if only the device can tell what plans it has, so that its estimate is a hope: whether that
  // hope is mostly met for such a pass.
  bool (*is_usual)(const Pass&) = nullptr;

  bool is_opaque() const { return is_usual; }

  bool reads(const Pass& pass) const {
    return channels != (pass.geometry.planar ? Channels::kLast : Channels::kFirst) &&
           (takes_wide_kernel || !pass.has_wide_kernel) &&
           (takes_padding_modes || pass.geometry.pads_with_zeros()) &&
           (takes_any_source || pass.geometry.is_stored_whole());
  }
};

}  // namespace jaxconv::conv
