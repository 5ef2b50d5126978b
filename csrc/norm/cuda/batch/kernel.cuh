// Batch norm, forward or backward. Bound by memory.
//
// A pass walks along the rows to sum their columns, exchanges the sums once, and walks back to
// write its results. The first rows stay in shared memory and the last in L2, so only those between
// come from DRAM twice. The formulas are those of the cooperative kernels.
#pragma once

#include "norm/cuda/batch/block.cuh"
#include "norm/cuda/prologue.cuh"
#include "norm/shift.h"

namespace jaxconv::norm::batch {

constexpr Shape kShape{JAXCONV_CONSTANTS};
constexpr int kVector = kShape.vector, kSpan = kShape.span;
using X = cuda::Element<kShape.dtype>;
using Y = cuda::Element<kShape.result_dtype>;
using Finer = std::conditional_t<(sizeof(X) > sizeof(Y)) && kShape.is_backward, X, Y>;
using Values = cuda::Floats<kVector>;
template <class T>
using Word = cuda::Word<kVector * sizeof(T)>;

// Each thread has this many bytes in flight.
constexpr int kBytesInFlight = 96, kWordBytes = greater(sizeof(Word<X>), sizeof(Word<Y>));
// A ReLU's dresidual is dy without any rounding, or 0. So the way back reads it in place of both dy
// and y.
constexpr bool kReadsDresidual =
    kShape.wants_dresidual && cuda::kActivationName == Activation::kRelu;

struct Row {
  Word<X> x;
  Word<Y> dy, added;  // the last is the residual, or dskip
};

template <class T>
__device__ __forceinline__ Values unpack(Word<T> word) {
  return cuda::unpack(reinterpret_cast<const cuda::Packed<T, kVector>&>(word));
}

// A thread's way along the steps [begin, end), or back, with kRows in flight. It asks for the first
// ones when it is made, so that they arrive while the coefficients are worked out.
template <int kRows, bool kIsBack, class Load>
class RowPipeline {
  static constexpr int kDirection = kIsBack ? -1 : 1;

 public:
  __device__ RowPipeline(int begin, int end, Load load)
      : load_(load), left_(end - begin), step_(kIsBack ? end - 1 : begin) {
    fetch();
  }

  template <class Visit>
  __device__ __forceinline__ void run(Visit&& visit) {
#pragma unroll 1
    for (; left_ > 0; left_ -= kRows, step_ += kDirection * kRows, fetch()) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (i < left_) visit(step_ + kDirection * i, rows_[i]);
      }
    }
  }

 private:
  __device__ __forceinline__ void fetch() {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i < left_) rows_[i] = load_(step_ + kDirection * i);
    }
  }

  const Load load_;
  int left_, step_;
  Row rows_[kRows] = {};
};

// For rows of so many words. With 0, none comes from global memory.
template <int kLoads, bool kIsBack, class Load>
__device__ __forceinline__ auto pipeline(int begin, int end, Load load) {
  constexpr int kRows = kLoads ? lesser(kBytesInFlight / (kLoads * kWordBytes), 8) : 2;
  return RowPipeline<greater(kRows, 1), kIsBack, Load>(begin, end, load);
}

class Pass {
 public:
  __device__ __forceinline__ explicit Pass(const Launch& launch)
      : l_(launch),
        p_(launch.problem),
        activator_(p_.epilogue),
        prologue_(p_.prologue),
        block_(launch),
        channel_(block_.kept_channel()) {
    prologue_.load(0, [&](int i) { return block_.own_channel(i); });
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      coefficients_[i] = cuda::coefficients_of(p_.epilogue, 0, block_.own_channel(i));
  }

  __device__ __forceinline__ void forward() {
    auto there =
        pipeline<1, false>(0, block_.steps(), [&](int step) { return Row{load<X>(p_.x, step)}; });
    float shift = first_shift();
    const Kept kept = kept_parameters();
    block_.share({shift}, affine_);
    float2 moments[kVector] = {};  // the sums of (x - shift) and of its square
    auto add_moments = [&](const Row& row) {
      const Values d = centred(row);
#pragma unroll
      for (int i = 0; i < kVector; ++i)
        moments[i] = {moments[i].x + d[i], fmaf(d[i], d[i], moments[i].y)};
    };
    there.run([&](int step, const Row& row) { hold(step, row), add_moments(row); });

    const void* residual = p_.epilogue.residual.data;
    auto back = way_back<kShape.has_residual>(p_.y != nullptr, nullptr, residual);
    Total total = block_.total(moments);
    // All parts of a slab have the same totals, so they agree on this.
    if (__syncthreads_or(block_.is_keeper() &&
                         is_far_off<float>(total.first, total.second, positions()))) {
      shift += float(total.first) / positions();
      block_.share({shift}, affine_);
#pragma unroll
      for (float2& sums : moments) sums = {0, 0};
#pragma unroll 4
      for (int step = 0; step < block_.steps(); ++step) add_moments(Row{load<X>(p_.x, step)});
      total = block_.total(moments, 1);
    }
    const double rest = total.first / positions();
    const float spread = fmaf(-rest, rest, total.second / positions());
    const float variance = spread < 0 ? 0 : spread,
                inverse_deviation = l_.root.capped(rsqrtf(variance + l_.root.epsilon));
    const float centre = shift + rest;
    const auto mean =
        Rounded<float>{centre, float(shift - double(centre) + rest)}.plus(kept.input_bias);
    if (block_.writes_sums()) p_.statistics.store<float>(channel_, {mean, inverse_deviation});
    if (block_.writes_sums() && p_.moments)
      static_cast<float2*>(p_.moments)[channel_] = {mean.value, variance};

    share_affine(centre, inverse_deviation, kept);
    finish<kShape.has_residual>(back, p_.y != nullptr, residual, [&](int step, const Row& row) {
      Values z = preactivation(row, centred(row));
#pragma unroll
      for (int i = 0; i < kVector; ++i) z[i] = activator_.value(z[i], coefficients_[i]);
      store<Y>(p_.y, step, z);
    });
  }

  __device__ __forceinline__ void backward() {
    auto there = pipeline<2 + kShape.has_residual, false>(0, block_.steps(), [&](int step) {
      Row row{load<X>(p_.x, step), load<Y>(p_.dy, step)};
      if (kShape.has_residual) row.added = load<Y>(p_.epilogue.residual.data, step);
      return row;
    });
    const auto [mean, inverse_deviation] = p_.statistics.load<float>(channel_);
    const Kept kept = kept_parameters();
    const Rounded<float> centre = mean.plus(-kept.input_bias);
    share_affine(centre.value, inverse_deviation, kept);
    float2 products[kVector] = {};  // the sums of dz and dz * d
    there.run([&](int step, Row row) {
      const Values d = centred(row), dz = through_activation(row, d);
#pragma unroll
      for (int i = 0; i < kVector; ++i)
        products[i] = {products[i].x + dz[i], fmaf(dz[i], d[i], products[i].y)};
      if (kShape.wants_dresidual) {
        const auto rounded = cuda::pack<Y>(dz);
        const Word<Y> word = reinterpret_cast<const Word<Y>&>(rounded);
        cuda::store_global(static_cast<Y*>(p_.dresidual.data) + block_.offset(step), word);
        if (kReadsDresidual) row.dy = word;
      }
      hold(step, row);
    });

    constexpr bool kAdds = kShape.has_dskip || (kShape.has_residual && !kReadsDresidual);
    const void* added = kShape.has_dskip ? p_.dskip.data : p_.epilogue.residual.data;
    const bool returns = kShape.wants_dx || kShape.sums_dx || kShape.summed_input_pairs;
    auto back = way_back<kAdds>(returns, kReadsDresidual ? p_.dresidual.data : p_.dy, added);
    const Total total = block_.total(products);
    const float dbias = total.first,
                dscale = fmaf(-centre.remainder, dbias, total.second) * inverse_deviation;
    if (block_.writes_sums() && p_.dbias) cuda::store_element(p_.dbias, channel_, dbias);
    if (block_.writes_sums() && p_.dscale) cuda::store_element(p_.dscale, channel_, dscale);

    write_gradients<kShape.summed_pairs>(coefficient_sums_, 1, p_.dcoefficients);
    const float weight = -inverse_deviation * kept.scale / positions();
    float4 line[kVector];
    const float slope =
        l_.root.is_capped(inverse_deviation) ? 0 : weight * dscale * inverse_deviation;
    block_.share({slope, fmaf(-centre.remainder, slope, weight * dbias)}, line);
    float2 dx_sums[kVector] = {};
    finish<kAdds>(back, returns, added, [&](int step, const Row& row) {
      const Values x = unpack<X>(row.x), d = centred(row);
      Values dx = kReadsDresidual ? unpack<Y>(row.dy) : through_activation(row, d);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const float dh = fmaf(dx[i], affine_[i].y, fmaf(d[i], line[i].x, line[i].y));
        dx_sums[i].x += dx[i] = prologue_.gradient(x[i], dh, i);
      }
      if (kShape.has_dskip) dx += unpack<Y>(row.added);
      if (kShape.wants_dx) store<X>(p_.dx.data, step, dx);
    });
    write_gradients<kShape.summed_input_pairs>(prologue_.sums(), 1 + kShape.summed_pairs,
                                               p_.dinput_coefficients);
    if (!kShape.sums_dx) return;
    const float dinput_bias = block_.total(dx_sums, kShape.rounds() - 1).first;
    if (block_.writes_sums()) cuda::store_element(p_.dinput_bias, channel_, dinput_bias);
  }

 private:
  struct Kept {
    float scale, bias, input_bias;
  };

  __device__ __forceinline__ int positions() const { return l_.rows * kSpan; }

  __device__ __forceinline__ Kept kept_parameters() const {
    auto of = [&](const Parameter& from) { return cuda::PendingElement::of(from, 0, channel_); };
    const auto scale = of(p_.epilogue.scale), bias = of(p_.epilogue.bias),
               input_bias = of(p_.input_bias);
    return {scale.value(p_.epilogue.scale, 1), bias.value(p_.epilogue.bias, 0),
            input_bias.value(p_.input_bias, 0)};
  }

  // For the kept channel.
  __device__ __forceinline__ float first_shift() const {
    const auto prologue = prologue_of_channel(p_.prologue, 0, channel_);
    auto at = [&](int64_t sevenths) {
      const int64_t position = positions() * sevenths / 7, row = position / kSpan;
      const int64_t index = (row * l_.channels + channel_) * kSpan + position % kSpan;
      return prologue(float(static_cast<const X*>(p_.x)[index]), 0);
    };
    return shift_among(at(1), at(3), at(6));
  }

  // The way back begins with the rows that are not held,
  template <bool kAdds>
  __device__ __forceinline__ auto way_back(bool returns, const void* dy, const void* added) const {
    const int end = returns ? block_.steps() : 0;
    return pipeline<1 + kShape.is_backward + kAdds, true>(l_.layout.held, end, [=](int step) {
      return Row{load<X>(p_.x, step), kShape.is_backward ? load<Y>(dy, step) : Word<Y>{},
                 kAdds ? load<Y>(added, step) : Word<Y>{}};
    });
  }

  // and ends with those that are.
  template <bool kAdds, class Back, class Visit>
  __device__ __forceinline__ void finish(Back& back, bool returns, const void* added,
                                         Visit&& visit) const {
    back.run(visit);
    const int end = returns ? lesser(block_.steps(), l_.layout.held) : 0;
    auto held = [&](int step) {
      return Row{slot<X>(step, false), kShape.is_backward ? slot<Y>(step, true) : Word<Y>{},
                 kAdds ? load<Y>(added, step) : Word<Y>{}};
    };
    pipeline<kAdds * (2 + kShape.is_backward), true>(0, end, held).run(visit);
  }

  template <class T>
  __device__ __forceinline__ Word<T> load(const void* tensor, int step) const {
    const T* first = static_cast<const T*>(tensor) + block_.offset(step);
    return __ldcg(reinterpret_cast<const Word<T>*>(first));
  }

  template <class T>
  __device__ __forceinline__ void store(void* tensor, int step, const Values& values) const {
    cuda::store(static_cast<T*>(tensor) + block_.offset(step), values);
  }

  // No barrier guards these, since a thread reads only what it wrote.
  template <class T>
  static __device__ __forceinline__ Word<T>& slot(int step, bool is_dy) {
    char* first = cuda::dynamic_shared_memory() + kShape.table_bytes() +
                  step * kShape.step_bytes() + is_dy * kThreads * sizeof(Word<X>);
    return reinterpret_cast<Word<T>*>(first)[threadIdx.x];
  }
  __device__ __forceinline__ void hold(int step, const Row& row) const {
    if (step >= l_.layout.held) return;
    slot<X>(step, false) = row.x;
    if (kShape.is_backward) slot<Y>(step, true) = row.dy;
  }

  __device__ __forceinline__ void share_affine(float centre, float inverse_deviation, Kept kept) {
    block_.share({centre, inverse_deviation * kept.scale, kept.bias}, affine_);
  }

  __device__ __forceinline__ Values centred(const Row& row) const {
    Values d = prologue_(unpack<X>(row.x));
#pragma unroll
    for (int i = 0; i < kVector; ++i) d[i] -= affine_[i].x;
    return d;
  }

  __device__ __forceinline__ Values preactivation(const Row& row, Values d) const {
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      d[i] = kShape.residual_is_y ? 0 : fmaf(d[i], affine_[i].y, affine_[i].z);
    if (kShape.has_residual) d += unpack<Y>(row.added);
    return d;
  }

  template <int kPairs>
  __device__ __forceinline__ void write_gradients(const Coefficients (&own)[kVector], int round,
                                                  const Parameter* gradients) const {
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      float2 sums[kVector];
#pragma unroll
      for (int i = 0; i < kVector; ++i)
        sums[i] = {own[i].value[2 * pair], own[i].value[2 * pair + 1]};
      const Total total = block_.total(sums, round + pair);
      const Parameter* to = gradients + 2 * pair;
      if (block_.writes_sums() && to[0]) cuda::store_element(to[0], channel_, total.first);
      if (block_.writes_sums() && to[1]) cuda::store_element(to[1], channel_, total.second);
    }
  }

  // The gradient of z. It adds to the coefficients' sums.
  __device__ __forceinline__ Values through_activation(const Row& row, const Values& d) {
    Values dz = unpack<Y>(row.dy);
    const Values z = preactivation(row, d);
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      dz[i] = activator_.gradient(z[i], dz[i], coefficients_[i], coefficient_sums_[i]);
    return dz;
  }

  const Launch& l_;
  const Problem& p_;
  const cuda::CompiledActivator<Finer> activator_;
  CompiledPrologue<kVector> prologue_;
  const Block<kVector, kSpan> block_;
  const int channel_;  // that this thread keeps
  Coefficients coefficients_[kVector], coefficient_sums_[kVector] = {};
  float4 affine_[kVector];  // each channel's centre, and the gain and the bias of z
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    jaxconv_norm_batch(const __grid_constant__ Launch launch) {
  if constexpr (kShape.is_backward)
    Pass(launch).backward();
  else
    Pass(launch).forward();
}

}  // namespace jaxconv::norm::batch
