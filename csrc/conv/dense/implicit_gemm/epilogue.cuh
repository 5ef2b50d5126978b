// Takes a gathering block's results from shared memory, through the rest of the epilogue, to global
// memory. With neighbours, a thread keeps to one strand of channels, and has their sums in
// registers.
#pragma once

#include "conv/cuda/block_sums.cuh"
#include "conv/dense/implicit_gemm/block.cuh"

namespace jaxconv::conv::implicit_gemm {

inline constexpr int kStages = kLayout.stages, kNeighbours = kLayout.neighbours;

class Results {
 protected:
  static constexpr int kStrand = Mover<false>::kStrand, kChannels = Mover<false>::kChannels;
  using Values = cuda::Floats<kStrand>;

  __device__ __forceinline__ Results(const Launch& launch, const Corner& corner)
      : launch_(launch), mover_(launch, corner) {}

  __device__ __forceinline__ auto block_sums() const {
    constexpr unsigned kSharingRow = kLayout.target.slices() * kLayout.group_sets();
    return BlockSums<kLayout.threads(), kLayout.target.threads[kStrands], kStrand>(
        launch_.partial_sums, blockIdx.x / kSharingRow, kChannels);
  }
  __device__ __forceinline__ auto channel_of() const {
    return [this](int channel) { return mover_.channel_in_tensor(channel); };
  }

  const Launch& launch_;
  const Mover<false> mover_;
};

class Forward : Results {
 public:
  __device__ __forceinline__ Forward(const Launch& launch, const Corner& corner)
      : Results(launch, corner) {}

  __device__ __forceinline__ void prefetch() const {
    if (kStages & Epilogue::kResidual) mover_.prefetch(launch_.epilogue.residual.data);
  }

  __device__ __forceinline__ void store(const char* box) const {
    const Epilogue& epilogue = launch_.epilogue;
    const cuda::CompiledActivator<T> activator(epilogue);
    RunningMoments<kStrand> moments;
    mover_.for_each_strand(box, [&](const auto& item, auto y) {
      if constexpr (kStages & (Epilogue::kResidual | Epilogue::kActivation | Epilogue::kExpression |
                               Epilogue::kPreactivation)) {
        Values z = cuda::unpack(y);
        if (kStages & Epilogue::kResidual) z += cuda::unpack(item.load(epilogue.residual.data));
        if (kStages & Epilogue::kPreactivation)
          item.store(epilogue.preactivation.data, cuda::pack<T>(z));
#pragma unroll
        for (int i = 0; i < kStrand; ++i) {
          const int channel = max(mover_.channel_in_tensor(item.channel + i), 0);
          z[i] = activator.value(z[i], cuda::coefficients_of(epilogue, mover_.sample(), channel));
        }
        y = cuda::pack<T>(z);
      }
      item.store(launch_.target, y);
      if constexpr (kNeighbours & Neighbours::kMoments) moments.add({cuda::unpack(y)}, item.has(0));
    });
    if constexpr (kNeighbours & Neighbours::kMoments)
      block_sums().write_moments(moments, channel_of());
  }
};

// Back through the prologue of x.
class Gradient : Results {
 public:
  __device__ __forceinline__ Gradient(const Launch& launch, const Corner& corner)
      : Results(launch, corner) {}

  __device__ __forceinline__ void prefetch() const {
    mover_.prefetch(launch_.neighbours.x.data);
    if (kNeighbours & Neighbours::kSkip) mover_.prefetch(launch_.neighbours.dskip.data);
  }

  __device__ __forceinline__ void store(const char* box) const {
    const Neighbours& n = launch_.neighbours;
    auto prologue = mover_.load_own(n.prologue);
    mover_.for_each_strand(box, [&](const auto& item, auto dh) {
      const Values x = cuda::unpack(item.load(n.x.data));
      if (kNeighbours & Neighbours::kActivated)
        item.store(n.activated.data, cuda::pack<T>(prologue(x)));
      Values dx = prologue.gradient(x, cuda::unpack(dh), item.has(0));
      if (kNeighbours & Neighbours::kSkip) dx += cuda::unpack(item.load(n.dskip.data));
      item.store(launch_.target, cuda::pack<T>(dx));
    });
    if constexpr (kNeighbours & Neighbours::kSums) block_sums().write_sums(prologue, channel_of());
  }
};

using Finisher = std::conditional_t<bool(kNeighbours& Neighbours::kGradient), Gradient, Forward>;

}  // namespace jaxconv::conv::implicit_gemm
