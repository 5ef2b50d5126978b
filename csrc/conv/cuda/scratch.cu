#include "conv/cuda/scratch.h"

#include "common/cuda/device.h"
#include "common/cuda/numeric.cuh"

namespace jaxconv::conv {
namespace {

struct Noise {
  Parameter array;
};

// Zeros would flatter a plan: they draw less power, and the clock rises.
__global__ void fill_with_noise(Noise noise) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < noise.array.size;
       i += gridDim.x * blockDim.x) {
    uint32_t hash = uint32_t(i) * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x85ebca6bu;
    cuda::store_element(noise.array, i, int32_t(hash ^ hash >> 13) * 0x1p-31f);
  }
}

}  // namespace

Scratch::Scratch(const Pass& pass, int64_t workspace_bytes, const Context& context) {
  const Geometry& g = pass.geometry;
  auto bytes = [&](int64_t size) {
    return round_up(size * size_of(pass.dtype), kWorkspaceAlignment);
  };
  const int64_t input = bytes(pass.batch * g.input_size()),
                output = bytes(pass.batch * g.output_size());
  const int64_t kernel = bytes(pass.instances * g.kernel_size()), all = input + kernel + output;
  char* data = nullptr;
  if (cudaMalloc(&data, all + kWorkspaceAlignment + workspace_bytes) != cudaSuccess) {
    cudaGetLastError();
    return;
  }
  memory_.reset(data, cudaFree);
  tensors = {data, data + input, data + input + kernel};
  flag = reinterpret_cast<int*>(data + all);
  workspace = {data + all + kWorkspaceAlignment, workspace_bytes};
  std::tie(written, written_bytes) = pass.writes == Writes::kInput ? std::pair(tensors.input, input)
                                     : pass.writes == Writes::kKernel
                                         ? std::pair(tensors.kernel, kernel)
                                         : std::pair(tensors.output, output);
  cuda::launch(fill_with_noise, {1024, 256}, context,
               Noise{{data, pass.dtype, 1, 1, all / size_of(pass.dtype)}});
}

}  // namespace jaxconv::conv
