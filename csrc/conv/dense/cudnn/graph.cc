// The only file that includes cudnn-frontend, which is slow to compile.
#include "conv/dense/cudnn/graph.h"

#include <cudnn_frontend.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <numeric>

#include "device/cuda/device.h"

namespace cudnn_frontend {
void* cudnn_dlhandle = nullptr;
}

namespace jaxconv::conv {
namespace {

namespace fe = cudnn_frontend;

enum Uid : int64_t { kInput = 1, kKernel, kOutput, kBias, kResidual };

struct Graph : fe::graph::Graph {
  // A copy with one built plan, at index 0. All the candidates together take over a megabyte.
  std::shared_ptr<const Graph> with_only(int64_t index) const {
    auto copy = std::make_shared<Graph>(*this);
    copy->plans = {};
    copy->plans.execution_plans = {plans.execution_plans[index]};
    return copy;
  }
};

std::mutex library_mutex;
std::string load_error;

// Handles and plans are not thread-safe, so each device has its own, behind a lock.
struct DeviceHandle {
  std::mutex mutex;
  cudnnHandle_t handle = nullptr;
};

DeviceHandle& current_handle() {
  static auto* handles = new std::map<int, DeviceHandle>;
  if (!fe::cudnn_dlhandle) load_cudnn({"libcudnn.so.9"});
  const std::lock_guard lock(library_mutex);
  require(fe::cudnn_dlhandle, load_error);
  DeviceHandle& device = (*handles)[cuda::current_device().ordinal];
  if (!device.handle) {
    const cudnnStatus_t status = fe::detail::create_handle(&device.handle);
    require(status == CUDNN_STATUS_SUCCESS, "cudnnCreate failed with status ", int(status));
  }
  return device;
}

fe::DataType_t to_cudnn(DType dtype) {
  switch (dtype) {
    case DType::kFloat16: return fe::DataType_t::HALF;
    case DType::kBFloat16: return fe::DataType_t::BFLOAT16;
    case DType::kFloat32: return fe::DataType_t::FLOAT;
    case DType::kFloat64:
    case DType::kByte: break;
  }
  fail("no cuDNN plan for ", dtype);
}

// Describes a dense [outer][spatial...][channels] array, or a planar one, in cuDNN's order of axes.
void describe(fe::graph::Tensor_attributes& tensor, Uid uid, DType dtype, int64_t outer,
              const Shape& spatial, int64_t channels, bool is_planar = false) {
  Shape dims{outer, channels};
  dims.insert(dims.end(), spatial.begin(), spatial.end());
  Shape strides(dims.size(), 1);
  int64_t stride = is_planar ? 1 : channels;
  for (size_t i = dims.size() - 1; i >= (is_planar ? 1 : 2); stride *= dims[i--])
    strides[i] = stride;
  strides[0] = stride;
  // Instances and shards follow each other with no gap, so the size bounds the alignment.
  const int64_t alignment = std::gcd<int64_t>(outer * stride * size_of(dtype), 16);
  tensor.set_uid(uid).set_dim(dims).set_stride(strides).set_alignment(alignment);
}

template <class Attributes>
Attributes window_of(const Geometry& g) {
  Attributes window;
  window.set_pre_padding(g.per_axis(&Axis::pad_low))
      .set_post_padding(g.per_axis(&Axis::pad_high))
      .set_stride(g.per_axis(&Axis::stride))
      .set_dilation(g.per_axis(&Axis::dilation));
  return window;
}

std::shared_ptr<Graph> make_graph(const Pass& pass) {
  Geometry g = pass.geometry;
  g.rank = greater(g.rank, 2);
  auto graph = std::make_shared<Graph>();
  graph->set_io_data_type(to_cudnn(pass.dtype))
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);

  auto fill = [&](fe::graph::Tensor_attributes& tensor, Uid uid) {
    if (uid == kKernel) {
      return describe(tensor, uid, pass.dtype, g.out_channels, g.per_axis(&Axis::kernel),
                      g.group_inputs(), g.planar);
    }
    if (uid == kBias) return describe(tensor, uid, pass.dtype, 1, Shape(g.rank, 1), g.out_channels);
    describe(tensor, uid, pass.dtype, pass.batch,
             g.per_axis(uid == kInput ? &Axis::input : &Axis::output),
             uid == kInput ? g.in_channels : g.out_channels, g.planar);
  };
  auto operand = [&](Uid uid) {
    fe::graph::Tensor_attributes tensor;
    fill(tensor, uid);
    return graph->tensor(tensor);
  };
  auto result = [&](const auto& tensor, Uid uid) { fill(tensor->set_output(true), uid); };
  // cuDNN has precompiled kernels only for this order, and only with a bias.
  auto ended = [&](auto z) {
    auto step = [](fe::PointwiseMode_t mode) {
      return fe::graph::Pointwise_attributes().set_mode(mode);
    };
    using Mode = fe::PointwiseMode_t;
    if (pass.epilogue.residual) z = graph->pointwise(z, operand(kResidual), step(Mode::ADD));
    if (pass.epilogue) z = graph->pointwise(z, operand(kBias), step(Mode::ADD));
    if (pass.epilogue.program.name == Activation::kRelu)
      z = graph->pointwise(z, step(Mode::RELU_FWD));
    return z;
  };
  using fe::graph::Conv_dgrad_attributes, fe::graph::Conv_fprop_attributes,
      fe::graph::Conv_wgrad_attributes;
  switch (pass.writes) {
    case Writes::kOutput:
      result(ended(graph->conv_fprop(operand(kInput), operand(kKernel),
                                     window_of<Conv_fprop_attributes>(g))),
             kOutput);
      break;
    case Writes::kInput:
      result(graph->conv_dgrad(operand(kOutput), operand(kKernel),
                               window_of<Conv_dgrad_attributes>(g)),
             kInput);
      break;
    case Writes::kKernel:
      result(
          graph->conv_wgrad(operand(kOutput), operand(kInput), window_of<Conv_wgrad_attributes>(g)),
          kKernel);
  }
  return graph;
}

std::vector<fe::NumericalNote_t> barred_notes(const Pass& pass) {
  using Note = fe::NumericalNote_t;
  // The transforms would spread rounding errors and NaNs well beyond a window.
  std::vector<Note> notes{Note::DOWN_CONVERT_INPUTS, Note::REDUCED_PRECISION_REDUCTION, Note::FFT,
                          Note::WINOGRAD};
  if (pass.numerics.deterministic) notes.push_back(Note::NONDETERMINISTIC);
  return notes;
}

void execute(const Graph& graph, DeviceHandle& device, const Tensors& tensors, Workspace workspace,
             const Context& context) {
  std::unordered_map<int64_t, void*> pointers{
      {kInput, tensors.input}, {kKernel, tensors.kernel}, {kOutput, tensors.output}};
  if (tensors.epilogue.bias) pointers[kBias] = tensors.epilogue.bias.data;
  if (tensors.epilogue.residual) pointers[kResidual] = tensors.epilogue.residual.data;
  const std::lock_guard lock(device.mutex);
  const cudnnStatus_t status = fe::detail::set_stream(device.handle, cuda::stream_of(context));
  require(status == CUDNN_STATUS_SUCCESS, "cudnnSetStream failed with status ", int(status));
  fe::error_t result = graph.execute_plan_at_index(device.handle, pointers, workspace.data(), 0);
  if (result.is_bad()) fail("cuDNN: ", result.get_message());
}

}  // namespace

int64_t load_cudnn(const std::vector<std::string>& paths) {
  const std::lock_guard lock(library_mutex);
  for (const std::string& path : paths) {
    if (!fe::cudnn_dlhandle) fe::cudnn_dlhandle = dlopen(path.c_str(), RTLD_NOW);
  }
  load_error =
      fe::cudnn_dlhandle ? "" : "libcudnn.so.9 was not found; JAX's CUDA extras install it";
  return fe::cudnn_dlhandle ? fe::detail::get_backend_version() : 0;
}

std::string cudnn_load_error() {
  const std::lock_guard lock(library_mutex);
  return load_error;
}

std::vector<Plan> cudnn_plans(const Pass& pass, int64_t workspace_bytes, int limit,
                              bool on_tensor_cores, const std::string& wanted) {
  DeviceHandle& device = current_handle();
  const std::lock_guard lock(device.mutex);
  const auto graph = make_graph(pass);
  if (graph->validate().is_bad() || graph->build_operation_graph(device.handle).is_bad() ||
      graph->create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}).is_bad()) {
    return {};
  }
  graph->deselect_numeric_notes(barred_notes(pass))
      .deselect_workspace_greater_than(workspace_bytes);
  const std::vector tensor_cores{fe::NumericalNote_t::TENSOR_CORE};
  on_tensor_cores ? graph->select_numeric_notes(tensor_cores)
                  : graph->deselect_numeric_notes(tensor_cores);
  // Each of those takes up to a second to build.
  if (pass.epilogue) graph->deselect_behavior_notes({fe::BehaviorNote_t::RUNTIME_COMPILATION});

  // Some of those take twenty times as long as the hardware needs.
  auto is_generated = [&](int64_t i) {
    std::vector<fe::BehaviorNote_t> notes;
    return graph->get_behavior_notes_for_plan_at_index(i, notes).is_bad() ||
           std::count(notes.begin(), notes.end(), fe::BehaviorNote_t::RUNTIME_COMPILATION);
  };

  std::vector<Plan> plans;
  for (int64_t i = 0; i < graph->get_execution_plan_count() && int(plans.size()) < limit; ++i) {
    int64_t needed = 0;
    std::string name;
    if (graph->get_plan_name_at_index(i, name).is_bad()) continue;
    name = (pass.epilogue ? kFusedCudnn : "cudnn ") + name;
    if ((!wanted.empty() && name != wanted) || graph->build_plan_at_index(i).is_bad() ||
        graph->get_workspace_size_plan_at_index(i, needed).is_bad() || needed > workspace_bytes) {
      continue;
    }
    plans.push_back({name,
                     [one = graph->with_only(i), &device](
                         const Tensors& tensors, Workspace workspace, const Context& context) {
                       execute(*one, device, tensors, workspace, context);
                     },
                     bool(pass.epilogue)});
    plans.back().is_last_resort = !on_tensor_cores || is_generated(i);
  }
  return plans;
}

}  // namespace jaxconv::conv
