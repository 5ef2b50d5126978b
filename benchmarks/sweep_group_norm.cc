// Times the bare group-norm kernels under every tiling, to set the rules in tiling.cc.
//
// Each line of input is: name dtype first|last batch positions channels groups activation.
// Each line of output is a tiling and its time; "rules" marks the one that the rules choose.
#include <algorithm>
#include <iostream>
#include <random>
#include <vector>

#include "norm/cuda/kernels.h"

using namespace jaxconv;
using cuda::check;

namespace {

constexpr int64_t kArenaBytes = 1 << 30;  // for each tensor; launches rotate through it
constexpr int64_t kWorkspaceBytes = 64 << 20;
constexpr int kLaunches = 8;

// Bits that are small, finite values in every dtype.
char* random_arena() {
  std::vector<uint16_t> host(1 << 23);
  std::minstd_rand random;
  for (uint16_t& bits : host) bits = 0x3c00 | (random() & 0x83ff);
  char* arena;
  check(cudaMalloc(&arena, kArenaBytes), "cudaMalloc");
  for (int64_t at = 0; at < kArenaBytes; at += 2 * host.size()) {
    check(cudaMemcpy(arena + at, host.data(), 2 * host.size(), cudaMemcpyDefault), "cudaMemcpy");
  }
  return arena;
}

struct Bench {
  char *x = random_arena(), *dy = random_arena(), *out = random_arena(), *small = random_arena();
  cudaStream_t stream;
  cudaEvent_t start, stop;

  Bench() {
    check(cudaStreamCreate(&stream), "cudaStreamCreate");
    check(cudaEventCreate(&start), "cudaEventCreate");
    check(cudaEventCreate(&stop), "cudaEventCreate");
  }

  float microseconds(norm::Problem p, const norm::Tiling& tiling) {
    const int64_t bytes = round_up(p.batch * p.positions * p.channels * size_of(p.dtype), 256);
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "capture");
    for (int i = 0; i < kLaunches; ++i) {
      const int64_t at = i % (kArenaBytes / bytes) * bytes;
      p.x = x + at, p.dy = dy + at, p.y = p.dx = out + at;
      run_tiled(p, tiling, {small + kWorkspaceBytes, kWorkspaceBytes}, {Platform::kCuda, stream});
    }
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    check(cudaStreamEndCapture(stream, &graph), "capture");
    check(cudaGraphInstantiate(&executable, graph), "instantiate");
    cudaGraphLaunch(executable, stream);
    cudaEventRecord(start, stream);
    cudaGraphLaunch(executable, stream);
    cudaEventRecord(stop, stream);
    check(cudaEventSynchronize(stop), "run");
    float milliseconds;
    cudaEventElapsedTime(&milliseconds, start, stop);
    cudaGraphExecDestroy(executable);
    cudaGraphDestroy(graph);
    return 1000 * milliseconds / kLaunches;
  }

  void report(const std::string& name, const norm::Problem& p, const norm::Overrides& o) {
    const auto t = choose_tiling(p, cuda::current_device(), kWorkspaceBytes, o);
    if (!t) return;
    std::cout << name << (p.backward ? " backward" : " forward")
              << (o.threads ? " forced" : " rules") << " threads=" << t->threads
              << " blocks=" << o.blocks_per_multiprocessor << " prefetch=" << o.prefetched
              << " slab_groups=" << t->slab_groups << " teams=" << t->teams
              << " team=" << t->team_size() << " slots=" << t->slots
              << " steps=" << ceil_div(t->tile_rows, t->lanes)
              << " workspace=" << workspace_bytes(p, *t) << " us=" << microseconds(p, *t)
              << std::endl;
  }

  void sweep(const std::string& name, norm::Problem p) {
    auto parameter = [&](int index) {
      return Parameter{small + (index << 20), DType::kFloat32, 1, p.batch, p.channels};
    };
    p.scale = parameter(0), p.bias = parameter(1), p.statistics = parameter(4).data;
    if (p.backward) p.dscale = parameter(2), p.dbias = parameter(3);
    report(name, p, {});

    for (int groups = 1; groups <= p.groups; ++groups) {
      const int64_t channels = groups * p.group_channels();
      const bool sensible = p.channels_last ? channels * size_of(p.dtype) >= 32 : groups <= 2;
      if (p.groups % groups || !sensible || (groups > 1 && channels > norm::kMaxThreads)) continue;
      for (int threads : {128, 256}) {
        for (int blocks = 256 / threads; blocks * threads <= norm::kResidentThreads; ++blocks) {
          for (int prefetch : {0, 1, 2}) report(name, p, {threads, blocks, groups, prefetch});
        }
      }
    }
  }
};

}  // namespace

int main() {
  Bench bench;
  norm::Problem p{};
  std::string name, dtype, layout, activation;
  while (std::cin >> name >> dtype >> layout >> p.batch >> p.positions >> p.channels >> p.groups >>
         activation) {
    p.dtype = parse_dtype(dtype);
    p.channels_last = layout == "last";
    p.activation = parse_activation(activation);
    p.epsilon = 1e-5;
    for (bool backward : {false, true}) {
      p.backward = backward;
      bench.sweep(name, p);
    }
  }
}
