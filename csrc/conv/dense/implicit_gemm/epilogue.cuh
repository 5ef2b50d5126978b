// Takes a gathering block's results from shared memory, through the rest of the epilogue, to global
// memory. With neighbours, a thread keeps to one strand of channels, and has their sums in
// registers.
#pragma once

#include "conv/cuda/block_sums.cuh"
#include "conv/dense/finish.cuh"
#include "conv/dense/implicit_gemm/block.cuh"

namespace jaxconv::conv::implicit_gemm {

inline constexpr int kStages = kLayout.stages, kNeighbours = kLayout.neighbours;

class Results {
 protected:
  static constexpr int kStrand = Mover<false>::kStrand, kChannels = Mover<false>::kChannels;
  using Values = cuda::Floats<kStrand>;

  // As conv/dense/finish.cuh wants it.
  struct Place {
    const Mover<false>::Item& item;

    __device__ __forceinline__ bool exists() const { return item.has(0); }
    __device__ __forceinline__ Values read(const Tensor& tensor, Read) const {
      return cuda::unpack(item.load(tensor.data));
    }
    __device__ __forceinline__ void write(void* tensor, const Values& values) const {
      item.store(tensor, cuda::pack<T>(values));
    }
  };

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
    RunningMoments<kStrand> moments;
    mover_.for_each_strand(box, [&](const auto& item, auto y) {
      if constexpr (kStages & (Epilogue::kResidual | Epilogue::kActivation | Epilogue::kExpression |
                               Epilogue::kPreactivation)) {
        y = cuda::pack<T>(activate<T, kStages>(epilogue, Place{item}, cuda::unpack(y), [&](int i) {
          const int channel = max(mover_.channel_in_tensor(item.channel + i), 0);
          return cuda::coefficients_of(epilogue, mover_.sample(), channel);
        }));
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
    auto prologue = mover_.load_own(launch_.neighbours.prologue);
    mover_.for_each_strand(box, [&](const auto& item, auto dh) {
      finish_gradient<kNeighbours>(launch_, Place{item}, prologue, cuda::unpack(dh));
    });
    if constexpr (kNeighbours & Neighbours::kSums) block_sums().write_sums(prologue, channel_of());
  }
};

using Finisher = std::conditional_t<bool(kNeighbours& Neighbours::kGradient), Gradient, Forward>;

}  // namespace jaxconv::conv::implicit_gemm
