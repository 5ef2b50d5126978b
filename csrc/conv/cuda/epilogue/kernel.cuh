// The epilogue, or its gradient, for the engines that leave it out. Bound by memory.
//
// A thread keeps to one column of a strip (strips.h). It has that column's parameters, and its
// share of their gradients, in registers.
#pragma once

#include "conv/cuda/epilogue/strips.h"
#include "device/cuda/epilogue.cuh"

namespace jaxconv::conv::strips {

// `stages` may be a constant, or the launch's own.
template <class T, int kVector, class Activator>
class Column {
  using Values = cuda::Floats<kVector>;
  using Word = cuda::Packed<T, kVector>;

 public:
  __device__ __forceinline__ Column(const Launch& launch, int stages, int coefficients)
      : l_(launch), e_(launch.epilogue), stages_(stages), count_(coefficients), activator_(e_) {
    lane_ = threadIdx.x / l_.columns, part_ = blockIdx.x / l_.strips;
    channel_ = (int64_t(blockIdx.x % l_.strips) * l_.columns + threadIdx.x % l_.columns) * kVector;
    const int64_t segment = part_ / l_.parts * l_.segment_rows, index = part_ % l_.parts;
    begin_ = (segment + index * l_.segment_rows / l_.parts + lane_) * l_.channels + channel_;
    end_ = (segment + (index + 1) * l_.segment_rows / l_.parts) * l_.channels;
    sample_ = int(segment / l_.positions);
    if (lane_ >= l_.lanes || channel_ >= l_.channels) end_ = begin_;
  }

  __device__ __forceinline__ void forward() {
    if (begin_ >= end_) return;
    load_parameters();
    T *z = static_cast<T*>(l_.z), *y = static_cast<T*>(l_.y);
    const bool adds = has(Epilogue::kResidual);
    const bool changes_z = has(Epilogue::kScale | Epilogue::kBias | Epilogue::kResidual);
    for_rows(z, e_.residual.data, adds, [&](int64_t at, Values value, const Values& residual) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (has(Epilogue::kOffset)) value[i] += offset_[i];
        if (has(Epilogue::kScale)) value[i] *= scale_[i];
        if (has(Epilogue::kBias)) value[i] += bias_[i];
        if (adds) value[i] += residual[i];
      }
      if (has(Epilogue::kPreactivation) && changes_z) cuda::store(z + at, value);
#pragma unroll
      for (int i = 0; i < kVector; ++i) value[i] = activator_.value(value[i], coefficients_[i]);
      cuda::store(y + at, value);
    });
  }

  __device__ __forceinline__ void backward() {
    if (begin_ < end_) load_parameters();
    const bool activates = has(Epilogue::kActivation | Epilogue::kExpression);
    const bool is_saved = has(Epilogue::kPreactivation);
    const void* input = is_saved ? e_.preactivation.data : l_.z;
    Values dbias{};
    Coefficients sums[kVector] = {};
    for_rows(l_.dy, input, activates, [&](int64_t at, Values dz, Values z) {
      if (activates) {
        if (!is_saved && has(Epilogue::kBias)) z += bias_;
#pragma unroll
        for (int i = 0; i < kVector; ++i)
          dz[i] = activator_.gradient(z[i], dz[i], coefficients_[i], sums[i]);
        cuda::store(static_cast<T*>(l_.z) + at, dz);
      }
      dbias += dz;
    });
    write_sums(dbias, l_.sums[0]);
#pragma unroll
    for (int k = 0; k < kMaxCoefficients; ++k) {
      Values own;
#pragma unroll
      for (int i = 0; i < kVector; ++i) own[i] = sums[i].value[k];
      if (k < count_) write_sums(own, l_.sums[1 + k]);
    }
  }

 private:
  __device__ __forceinline__ bool has(int stages) const { return stages_ & stages; }

  // All are on their way before the first is awaited.
  __device__ __forceinline__ void load_parameters() {
    using Pending = cuda::PendingVector<kVector>;
    auto request = [&](bool is_there, const Parameter& from) {
      return is_there ? Pending::of(from, sample_, channel_) : Pending{};
    };
    const Pending offset = request(has(Epilogue::kOffset), e_.offset),
                  scale = request(has(Epilogue::kScale), e_.scale),
                  bias = request(has(Epilogue::kBias), e_.bias);
    offset_ = offset.values(e_.offset), scale_ = scale.values(e_.scale);
    bias_ = bias.values(e_.bias);
#pragma unroll
    for (int k = 0; k < kMaxCoefficients; ++k) {
      const Values own = request(k < count_, e_.coefficients[k]).values(e_.coefficients[k]);
#pragma unroll
      for (int i = 0; i < kVector; ++i) coefficients_[i].value[k] = own[i];
    }
  }

  // It reads a few rows before it calls `write` on each, since that may write the same memory.
  template <class Write>
  __device__ __forceinline__ void for_rows(const void* first, const void* second, bool has_second,
                                           Write&& write) const {
    const int64_t stride = l_.lanes * l_.channels;
    for (int64_t at = begin_; at < end_; at += kRowsInFlight * stride) {
      Word rows[kRowsInFlight][2] = {};
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (at + i * stride >= end_) break;
        rows[i][0] = cuda::load_packed<kVector>(static_cast<const T*>(first) + at + i * stride);
        if (has_second)
          rows[i][1] = cuda::load_packed<kVector>(static_cast<const T*>(second) + at + i * stride);
      }
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (at + i * stride < end_)
          write(at + i * stride, cuda::unpack(rows[i][0]), cuda::unpack(rows[i][1]));
      }
    }
  }

  // Adds up the threads of each column.
  __device__ __forceinline__ void write_sums(const Values& own, float* rows) const {
    if (!rows) return;
    auto* sums = reinterpret_cast<Values*>(cuda::dynamic_shared_memory());
    __syncthreads();
    sums[threadIdx.x] = own;
    for (int count = l_.lanes; count > 1;) {
      __syncthreads();
      const int half = ceil_div(count, 2);
      if (lane_ + half < count) sums[threadIdx.x] += sums[threadIdx.x + half * l_.columns];
      count = half;
    }
    if (lane_ != 0 || channel_ >= l_.channels) return;
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      rows[part_ * l_.channels + channel_ + i] = sums[threadIdx.x][i];
  }

  const Launch& l_;
  const Epilogue& e_;
  const int stages_, count_;  // of the coefficients
  const Activator activator_;
  int lane_, sample_;
  int64_t part_, channel_, begin_, end_;  // The last two are offsets, and equal if it is idle.
  Values offset_, scale_, bias_;
  Coefficients coefficients_[kVector];
};

}  // namespace jaxconv::conv::strips
