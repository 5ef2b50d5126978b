// Group norm of small groups, forward or backward. Bound by memory: all is read once.
//
// A *subblock* of 1 to 256 threads holds one group of one sample in registers, and sums it by
// shuffles. It keeps to that group over several samples, so its parameters and their gradients'
// sums stay in registers too. Neighbouring subblocks have neighbouring groups, which makes a warp's
// accesses long.
#pragma once

#include "norm/cuda/prologue.cuh"
#include "norm/cuda/registers/shape.h"

namespace jaxconv::norm::registers {

using cuda::kWarp;

constexpr Shape kShape{JAXCONV_CONSTANTS};
using X = cuda::Element<kShape.dtype>;
using Y = cuda::Element<kShape.result_dtype>;
using Finer = std::conditional_t<(sizeof(X) > sizeof(Y)) && kShape.is_backward, X, Y>;

constexpr int kVector = kShape.vector, kVectorChannels = kShape.vector_channels();
constexpr int kVectorPositions = kShape.vector_positions();
constexpr int kChannelSlots = kShape.channel_slots(), kPositionSlots = kShape.position_slots();
constexpr int kSlots = kChannelSlots * kPositionSlots,
              kOwnChannels = kChannelSlots * kVectorChannels;
constexpr int kWanted = kShape.wanted_gradients;
constexpr int kLanes = kShape.lanes(), kChannels = kShape.groups * kShape.group_channels;
constexpr float kInverseSize = 1.0 / (kShape.positions * kShape.group_channels);

// Where the two kinds of lanes lie in a thread's index. Subblocks take the bits that are left.
constexpr int kPositionPitch = kShape.channels_last ? kWarp / kShape.position_lanes : 1;
constexpr int kChannelPitch = kShape.channels_last ? 1 : kShape.position_lanes;
constexpr int kPositionBits = (kShape.position_lanes - 1) * kPositionPitch;
constexpr int kChannelBits = (kShape.channel_lanes - 1) * kChannelPitch;

using Values = cuda::Floats<kSlots * kVector>;
using PerChannel = cuda::Floats<kOwnChannels>;

// Over the lanes of a warp that differ in those bits.
template <int kBits>
__device__ __forceinline__ float sum_lanes(float value) {
#pragma unroll
  for (int bit = 1; bit < kWarp; bit *= 2) {
    if (kBits & bit) value += __shfl_xor_sync(cuda::kAllLanes, value, bit);
  }
  return value;
}

__device__ __forceinline__ float2 subblock_mean(float2 terms) {
  constexpr int kBits = kPositionBits | kChannelBits;
  float2 sums{sum_lanes<kBits>(terms.x), sum_lanes<kBits>(terms.y)};
  if constexpr (kLanes > kWarp) {
    float2* warp_sums = reinterpret_cast<float2*>(cuda::dynamic_shared_memory());
    __syncthreads();
    if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = sums;
    __syncthreads();
    sums = {0, 0};
#pragma unroll
    for (int i = 0; i < kLanes / kWarp; ++i) {
      const float2 other = warp_sums[threadIdx.x / kLanes * (kLanes / kWarp) + i];
      sums = {sums.x + other.x, sums.y + other.y};
    }
  }
  // Contracted into a later add, the mean would differ from the rounded one that is stored.
  return {__fmul_rn(sums.x, kInverseSize), __fmul_rn(sums.y, kInverseSize)};
}

class Member {
 public:
  __device__ __forceinline__ explicit Member(const Launch& launch)
      : l_(launch), p_(launch.problem), activator_(p_.epilogue), prologue_(p_.prologue) {
    const unsigned thread = threadIdx.x;
    position_ = (thread & kPositionBits) / kPositionPitch * kVectorPositions;
    channel_ = (thread & kChannelBits) / kChannelPitch * kVectorChannels;
    unsigned subblock = thread / kLanes;
    if (kShape.channels_last && kLanes < kWarp)
      subblock = thread / kWarp * (kWarp / kLanes) + thread % kPositionPitch / kShape.channel_lanes;
    subblock += blockIdx.x * (kThreads / kLanes);
    group_ = subblock % kShape.groups, row_ = subblock / kShape.groups;
    part_ = row_ % l_.parts;
    has_subblock_ = row_ / l_.parts < l_.segments;
    first_sample_ = has_subblock_ * (row_ / l_.parts) * l_.segment_samples;
    scale_ = parameter<kShape.scale>(p_.epilogue.scale, 1);
    bias_ = parameter<kShape.bias>(p_.epilogue.bias, 0);
    input_bias_ = parameter<kShape.input_bias>(p_.input_bias, 0);
    auto channel_of = [&](int i) {
      const int own = channel_ + channel_step(i / kVectorChannels) + i % kVectorChannels;
      return group_ * kShape.group_channels + lesser(own, kShape.group_channels - 1);
    };
    prologue_.load(first_sample_, channel_of);
#pragma unroll
    for (int i = 0; i < kOwnChannels; ++i)
      coefficients_[i] = cuda::coefficients_of(p_.epilogue, first_sample_, channel_of(i));
  }

  __device__ __forceinline__ void run() {
    // All subblocks make as many rounds, since they share shuffles and barriers.
#pragma unroll 1
    for (int first = 0; first < l_.segment_samples; first += l_.parts) {
      is_active_ = has_subblock_ && first + part_ < l_.segment_samples;
      const int64_t sample = first_sample_ + first + part_;
      const int channel = group_ * kShape.group_channels + channel_;
      offset_ = sample * kChannels * kShape.positions + element(channel, position_);
      const int64_t group = sample * kShape.groups + group_;
      if (!kShape.has_residual && !kShape.has_dskip) prefetch(first + part_);
      kShape.is_backward ? backward(group) : forward(group);
    }
#pragma unroll
    for (int i = 0; i < kInputCoefficients * kOwnChannels; ++i)
      sums_[kDinputCoefficient + i / kOwnChannels][i % kOwnChannels] =
          prologue_.sums()[i % kOwnChannels].value[i / kOwnChannels];
#pragma unroll
    for (int i = 0; i < kGradients; ++i) {
      if (kWanted >> i & 1) write_sums(sums_[i], l_.sums.rows[i]);
    }
  }

 private:
  static __device__ constexpr int element(int channel, int position) {
    return kShape.channels_last ? position * kChannels + channel
                                : channel * kShape.positions + position;
  }
  // From the thread's first.
  static __device__ constexpr int channel_step(int slot) {
    return slot % kChannelSlots * kShape.channel_lanes * kVectorChannels;
  }
  static __device__ constexpr int position_step(int slot) {
    return slot / kChannelSlots * kShape.position_lanes * kVectorPositions;
  }
  __device__ __forceinline__ bool has_channel(int slot) const {
    return channel_ + channel_step(slot) < kShape.group_channels;
  }
  __device__ __forceinline__ bool has(int slot) const {
    return has_channel(slot) && position_ + position_step(slot) < kShape.positions;
  }

  // Calls `body(index in Values, index in PerChannel)` for the thread's elements of the group.
  template <class Body>
  __device__ __forceinline__ void for_each(Body&& body) const {
#pragma unroll
    for (int i = 0; i < kSlots * kVector; ++i) {
      const int slot = i / kVector;
      if (has(slot)) body(i, slot % kChannelSlots * kVectorChannels + i % kVectorChannels);
    }
  }

  template <DType kDType>
  __device__ __forceinline__ PerChannel parameter(const Parameter& from, float otherwise) const {
    PerChannel values;
#pragma unroll
    for (int i = 0; i < kOwnChannels; ++i) values[i] = otherwise;
    if constexpr (kDType != DType::kByte) {
      constexpr int kAtOnce = lesser(kVectorChannels, cuda::kVectorBytes / size_of(kDType));
      const auto* first = static_cast<const cuda::Element<kDType>*>(from.data) +
                          from.offset(first_sample_) + group_ * kShape.group_channels + channel_;
#pragma unroll
      for (int i = 0; i < kOwnChannels; i += kAtOnce) {
        if (!has_channel(i / kVectorChannels)) continue;
        const auto some =
            cuda::load<kAtOnce>(first + channel_step(i / kVectorChannels) + i % kVectorChannels);
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) values[i + j] = some[j];
      }
    }
    return values;
  }

  template <class T>
  __device__ __forceinline__ Values load(const void* tensor) const {
    const T* first = cuda::opaque(static_cast<const T*>(tensor) + offset_);
    Values values;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const auto word = cuda::load_or_zero<cuda::Word<kVector * sizeof(T)>>(
          first + element(channel_step(slot), position_step(slot)), is_active_ && has(slot));
      const auto some = cuda::unpack(reinterpret_cast<const cuda::Packed<T, kVector>&>(word));
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[slot * kVector + i] = some[i];
    }
    return values;
  }

  // Of one or two tensors, registers hold too little to keep DRAM busy. So the next round's sample
  // is fetched to L2 meanwhile.
  __device__ __forceinline__ void prefetch(int turn) const {
    if (!has_subblock_ || turn + l_.parts >= l_.segment_samples) return;
    const int64_t next = offset_ + int64_t(l_.parts) * kChannels * kShape.positions;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!has(slot)) continue;
      const int64_t at = next + element(channel_step(slot), position_step(slot));
      cuda::prefetch_to_l2(static_cast<const X*>(p_.x) + at);
      if (kShape.is_backward) cuda::prefetch_to_l2(static_cast<const Y*>(p_.dy) + at);
    }
  }

  template <class T>
  __device__ __forceinline__ void store(void* tensor, const Values& values) const {
    T* first = cuda::opaque(static_cast<T*>(tensor) + offset_);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!is_active_ || !has(slot)) continue;
      cuda::store(first + element(channel_step(slot), position_step(slot)),
                  reinterpret_cast<const cuda::Floats<kVector>*>(&values)[slot]);
    }
  }

  __device__ __forceinline__ Values residual() const {
    return kShape.has_residual ? load<Y>(p_.epilogue.residual.data) : Values{};
  }

  // The mean is found twice, the second time about the first, so a large one costs no accuracy.
  __device__ __forceinline__ void forward(int64_t group) const {
    Values x = load<X>(p_.x);
    const Values skip = residual();
    float sum = 0;
    for_each([&](int i, int c) { x[i] = prologue_(x[i], c), sum += x[i] + input_bias_[c]; });
    const float shift = kShape.takes_no_mean ? 0 : subblock_mean({sum, 0}).x;
    float2 moments{0, 0};
    for_each([&](int i, int c) {
      x[i] -= shift - input_bias_[c];
      moments = {moments.x + x[i], fmaf(x[i], x[i], moments.y)};
    });
    moments = subblock_mean(moments);
    if (kShape.takes_no_mean) moments.x = 0;
    const float spread = fmaf(-moments.x, moments.x, moments.y), variance = spread < 0 ? 0 : spread;
    const float inverse_deviation = l_.root.capped(rsqrtf(variance + l_.root.epsilon));
    for_each([&](int i, int c) {
      const float normal = (x[i] - moments.x) * inverse_deviation;
      x[i] = activator_.value(fmaf(normal, scale_[c], bias_[c]) + skip[i], coefficients_[c]);
    });
    if (p_.y) store<Y>(p_.y, x);
    if (!is_active_ || channel_ != 0 || position_ != 0) return;
    const auto mean = Rounded<float>::sum(shift, moments.x);
    p_.statistics.store<float>(group, {mean, inverse_deviation});
    if (p_.moments) static_cast<float2*>(p_.moments)[group] = {mean.value, variance};
  }

  // Zeros in an idle round. Behind a branch, these loads would be awaited before the tensors' last.
  __device__ __forceinline__ Statistics<float> saved(int64_t group) const {
    const auto found = p_.statistics.load<float>(is_active_ ? group : 0);
    const bool has_mean = is_active_ && !kShape.takes_no_mean;
    return {{has_mean ? found.mean.value : 0, has_mean ? found.mean.remainder : 0},
            is_active_ ? found.inverse_deviation : 0};
  }

  __device__ __forceinline__ void backward(int64_t group) {
    const Values x = load<X>(p_.x);
    Values normal, dz = load<Y>(p_.dy);
    const Values skip = residual();
    const Values dskip = kShape.has_dskip ? load<X>(p_.dskip.data) : Values{};
    const auto found = saved(group);
    const float inverse_deviation = found.inverse_deviation,
                excess = found.mean.remainder * inverse_deviation;
    float2 means{0, 0};  // of the gradient of `normal`, and of its product with `normal`
    for_each([&](int i, int c) {
      // An idle round has zeros, which an expression or its derivative may turn into NaN.
      const float h = kHasPrologue && !is_active_ ? 0 : prologue_(x[i], c);
      normal[i] = fmaf(h - (found.mean.value - input_bias_[c]), inverse_deviation, -excess);
      const float affine = kShape.residual_is_y ? 0 : fmaf(normal[i], scale_[c], bias_[c]);
      Coefficients terms{};
      dz[i] = activator_.gradient(affine + skip[i], dz[i], coefficients_[c], terms);
      if (cuda::kHasSteps && !is_active_) dz[i] = 0, terms = {};
#pragma unroll
      for (int k = 0; k < cuda::kCoefficients; ++k) sums_[kDcoefficient + k][c] += terms.value[k];
      const float product = dz[i] * normal[i];
      sums_[kDbias][c] += dz[i], sums_[kDscale][c] += product;
      means = {fmaf(dz[i], scale_[c], means.x), fmaf(product, scale_[c], means.y)};
    });
    if (kShape.wants_dresidual) store<Y>(p_.dresidual.data, dz);
    if (!kShape.wants_dx && !(kWanted & kSumsOfDx)) return;
    means = subblock_mean(means);
    if (kShape.takes_no_mean) means.x = 0;
    if (l_.root.is_capped(inverse_deviation)) means.y = 0;
    for_each([&](int i, int c) {
      dz[i] = inverse_deviation * (dz[i] * scale_[c] - fmaf(normal[i], means.y, means.x));
      if (is_active_) dz[i] = prologue_.gradient(x[i], dz[i], c);
      sums_[kDinputBias][c] += dz[i];
    });
    if (kShape.has_dskip) dz += dskip;
    if (kShape.wants_dx) store<X>(p_.dx.data, dz);
  }

  __device__ __forceinline__ void write_sums(const PerChannel& sums, float* rows) const {
    constexpr int kParts = kShape.parts_per_row;
    float* table = reinterpret_cast<float*>(cuda::dynamic_shared_memory());
    float* row = kParts > 1 ? table + row_ % kParts * kChannels : rows + int64_t(row_) * kChannels;
    if (kParts > 1) __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwnChannels; ++i) {
      const float sum = sum_lanes<kPositionBits>(sums[i]);
      const int channel = channel_ + channel_step(i / kVectorChannels) + i % kVectorChannels;
      if (has_subblock_ && position_ == 0 && has_channel(i / kVectorChannels))
        row[group_ * kShape.group_channels + channel] = sum;
    }
    if (kParts == 1) return;
    __syncthreads();
    for (int channel = threadIdx.x; channel < kChannels; channel += kThreads) {
      float sum = 0;
#pragma unroll 8
      for (int part = 0; part < kParts; ++part) sum += table[part * kChannels + channel];
      rows[int64_t(blockIdx.x) * kChannels + channel] = sum;
    }
  }

  const Launch& l_;
  const Problem& p_;
  const cuda::CompiledActivator<Finer> activator_;
  CompiledPrologue<kOwnChannels> prologue_;
  int position_, channel_;  // the thread's first, within the group
  int group_, row_, part_, first_sample_;
  bool has_subblock_, is_active_;
  int64_t offset_;  // of the thread's first element in this round
  PerChannel scale_, bias_, input_bias_, sums_[kGradients] = {};
  Coefficients coefficients_[kOwnChannels];
};

extern "C" __global__ void __launch_bounds__(kThreads)
    jaxconv_norm_registers(const __grid_constant__ Launch launch) {
  Member(launch).run();
}

}  // namespace jaxconv::norm::registers
