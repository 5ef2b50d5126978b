#include "conv/cuda/backend.h"
#include "device/cuda/device.h"
#include "device/cuda/numeric.cuh"

namespace jaxconv::conv {
namespace {

constexpr cuda::Grid kNoiseGrid{1024, 256};

// Zeros would flatter a plan: they draw less power, and the clock rises.
__global__ void fill_with_noise(Parameter array) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < array.size;
       i += gridDim.x * blockDim.x) {
    uint32_t hash = uint32_t(i) * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x85ebca6bu;
    cuda::store_element(array, i, int32_t(hash ^ hash >> 13) * 0x1p-31f);
  }
}

// The bytes of each part, in their order in memory. Those before the bias get noise of the pass's
// dtype.
struct Parts {
  int64_t input, kernel, output, written, residual, preactivation, activated, bias, table, sums;

  explicit Parts(const Pass& pass) {
    const Geometry& g = pass.geometry;
    auto bytes = [](int64_t size, DType dtype) {
      return round_up(size * size_of(dtype), kWorkspaceAlignment);
    };
    input = bytes(pass.batch * g.input_size(), pass.dtype);
    kernel = bytes(pass.instances * g.kernel_size(), pass.kernel_dtype());
    output = bytes(pass.batch * g.output_size(), pass.dtype);
    written = pass.writes == Writes::kInput    ? input
              : pass.writes == Writes::kKernel ? kernel
                                               : output;
    const Neighbours& n = pass.neighbours;
    residual = (pass.epilogue.residual || n.dskip) * written;
    preactivation = (pass.epilogue.preactivation || n.x) * written;
    activated = bool(n.activated) * written;
    bias = bytes(greater(g.in_channels, g.out_channels), DType::kFloat32);
    auto of = [&](const Parameter& one) { return bytes(one.instances * one.size, one.dtype); };
    table = of(n.prologue.table), sums = of(n.moments) + of(n.sums);
  }

  int64_t tensors() const { return input + kernel + output + residual + preactivation + activated; }
  int64_t all_but_workspace() const {
    return tensors() + bias + table + sums + kWorkspaceAlignment;
  }
};

}  // namespace

bool Scratch::fits(const Pass& pass, int64_t workspace_bytes) {
  size_t free, total;
  cuda::check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return Parts(pass).all_but_workspace() + workspace_bytes < int64_t(free);
}

void Scratch::refill(const Context& context) const {
  cuda::launch(fill_with_noise, kNoiseGrid, context, all_tensors_);
}

Scratch::Scratch(const Pass& pass, int64_t workspace_bytes, const Context& context) {
  const Parts parts(pass);
  char* data = nullptr;
  if (!fits(pass, workspace_bytes) ||
      cudaMalloc(&data, parts.all_but_workspace() + workspace_bytes) != cudaSuccess) {
    cudaGetLastError();
    return;
  }
  memory_.reset(data, cudaFree);
  auto take = [&](int64_t bytes) { return bytes ? std::exchange(data, data + bytes) : nullptr; };
  all_tensors_ = {data, pass.dtype, 1, 1, parts.tensors() / size_of(pass.dtype)};
  refill(context);
  tensors = {take(parts.input), take(parts.kernel), take(parts.output)};
  tensors.head = tensors.input;
  written = pass.writes == Writes::kInput    ? tensors.input
            : pass.writes == Writes::kKernel ? tensors.kernel
                                             : tensors.output;
  written_bytes = parts.written;
  Epilogue& epilogue = tensors.epilogue = pass.epilogue;
  Neighbours& neighbours = tensors.neighbours = pass.neighbours;
  epilogue.residual.data = neighbours.dskip.data = take(parts.residual);
  epilogue.preactivation.data = neighbours.x.data = take(parts.preactivation);
  neighbours.largest.data = tensors.input;
  neighbours.activated.data = take(parts.activated);
  neighbours.moments.data = neighbours.sums.data = take(parts.sums);
  if ((neighbours.prologue.table.data = take(parts.table))) {
    const Parameter all{neighbours.prologue.table.data, DType::kFloat32, 1, 1, parts.table / 4};
    cuda::launch(fill_with_noise, kNoiseGrid, context, all);
  }
  void* values = take(parts.bias);  // Only plans without a scale are audited.
  auto place = [&](Parameter& one) {
    one.data = values, one.instances = bool(one);
    if (one) cuda::launch(fill_with_noise, kNoiseGrid, context, one);
  };
  place(epilogue.offset), place(epilogue.scale), place(epilogue.bias);
  for (Parameter& one : epilogue.coefficients) place(one);
  place(neighbours.kernel_norm.scale);
  flag = reinterpret_cast<int*>(take(kWorkspaceAlignment));
  workspace = {data, workspace_bytes};
}

}  // namespace jaxconv::conv
