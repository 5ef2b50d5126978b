// The norm as its definition reads, summed in float64. It takes any problem but float64, on the CPU
// and on the GPU.
//
// A *worker* owns one group in a run of samples, and that run's row of the gradients' sums.
#pragma once

#include "device/interpreter.h"
#include "norm/problem.h"

namespace jaxconv::norm {

// The samples that are summed together form so many runs, of which the last may be shorter.
struct ReferenceRuns {
  // Long runs make the sums' memory small. But their rows are float32, which drifts in longer ones.
  static constexpr int64_t kEnoughRuns = 64, kMostSamples = 128;

  explicit ReferenceRuns(const Problem& p)
      : together(p.samples_summed_together()),
        samples(p.gradient_count() ? lesser(ceil_div(together, kEnoughRuns), kMostSamples) : 1),
        per_instance(ceil_div(together, samples)),
        count(p.batch / together * per_instance),
        workspace_bytes(p.gradient_count() * count * p.channels * int64_t(sizeof(float))) {}

  JAXCONV_KERNEL_INLINE int64_t first_sample(int64_t run) const {
    return run / per_instance * together + run % per_instance * samples;
  }

  int64_t together, samples, per_instance, count, workspace_bytes;
};

// `Lanes` are a worker's threads. It has their `kCount`, `index()` and `sum(value)`, and
// `load(array, dtype, index)` and `store(array, dtype, index, value)`.
template <class Lanes>
class ReferenceWorker {
 public:
  JAXCONV_KERNEL_INLINE ReferenceWorker(const Problem& p, const GradientSums& sums,
                                        const ReferenceRuns& runs, int64_t worker)
      : p_(p),
        sums_(sums),
        activator_(p.epilogue),
        prologue_(p.prologue.program, p.prologue.slope),
        derivative_(p.prologue.derivative, p.prologue.slope),
        run_(worker / p.groups),
        group_(worker % p.groups),
        first_sample_(runs.first_sample(run_)),
        end_sample_(runs.first_sample(run_ + 1)),
        first_channel_(group_ * p.group_channels()) {}

  JAXCONV_KERNEL_INLINE void run() {
    for (sample_ = first_sample_; sample_ < end_sample_; ++sample_)
      p_.backward ? backward() : forward();
  }

 private:
  struct Element {
    int64_t at;
    float z;   // the prologue's input
    double x;  // what is normalised
  };

  // The lanes share out the positions, or if those are few the channels.
  JAXCONV_KERNEL_INLINE bool shares_positions() const { return p_.positions >= Lanes::kCount; }

  template <class Body>
  JAXCONV_KERNEL_INLINE void for_channels(Body&& body) const {
    const int first = shares_positions() ? 0 : Lanes::index(),
              step = shares_positions() ? 1 : Lanes::kCount;
    for (int64_t c = first; c < p_.group_channels(); c += step) body(first_channel_ + c);
  }

  template <class Body>
  JAXCONV_KERNEL_INLINE void for_positions(int64_t channel, Body&& body) const {
    const int first = shares_positions() ? Lanes::index() : 0,
              step = shares_positions() ? Lanes::kCount : 1;
    const double input_bias = parameter(p_.input_bias, channel);
    const float bias = parameter(p_.prologue.bias, channel);
    const Coefficients own = coefficients(p_.prologue, channel);
    for (int64_t i = first; i < p_.positions; i += step) {
      const int64_t at =
          sample_ * p_.positions * p_.channels +
          (p_.channels_last ? i * p_.channels + channel : channel * p_.positions + i);
      const int64_t stored = p_.is_interleaved() ? p_.interleaved(int(at)) : at;
      const float z = Lanes::load(p_.x, p_.dtype, stored) + bias;
      body(Element{stored, z, p_.prologue.activates() ? prologue_.value(z, own) : z + input_bias});
    }
  }

  // Of `term(element)` over the group.
  template <class Term>
  JAXCONV_KERNEL_INLINE double mean_of(Term&& term) const {
    double sum = 0;
    for_channels([&](int64_t c) { for_positions(c, [&](Element e) { sum += term(e); }); });
    return Lanes::sum(sum) / p_.group_size();
  }

  JAXCONV_KERNEL_INLINE float parameter(const Parameter& from, int64_t channel,
                                        float otherwise = 0) const {
    return from ? Lanes::load(from.data, from.dtype, from.offset(sample_) + channel) : otherwise;
  }

  template <class Stage>
  JAXCONV_KERNEL_INLINE Coefficients coefficients(const Stage& stage, int64_t channel) const {
    Coefficients found;
    for (int i = 0; i < kMaxCoefficients; ++i)
      found.value[i] = parameter(stage.coefficients[i], channel);
    return found;
  }

  JAXCONV_KERNEL_INLINE double normal(Element e) const {
    return (e.x - mean_) * inverse_deviation_;
  }

  JAXCONV_KERNEL_INLINE float preactivation(Element e, int64_t channel) const {
    const Epilogue& stages = p_.epilogue;
    const double affine =
        normal(e) * parameter(stages.scale, channel, 1) + parameter(stages.bias, channel);
    return (p_.affine_weight ? affine : 0) +
           (stages.residual ? Lanes::load(stages.residual.data, p_.result_dtype, e.at) : 0);
  }

  JAXCONV_KERNEL_INLINE void forward() {
    mean_ = p_.takes_no_mean ? 0 : mean_of([](Element e) { return e.x; });
    const double variance = mean_of([&](Element e) { return (e.x - mean_) * (e.x - mean_); });
    inverse_deviation_ = p_.root.capped(1 / sqrt(variance + p_.root.epsilon));
    if (const int64_t group = sample_ * p_.groups + group_; Lanes::index() == 0) {
      const float mean = mean_;
      p_.statistics.store<float>(group, {{mean, float(mean_ - mean)}, float(inverse_deviation_)});
      if (float* moments = static_cast<float*>(p_.moments))
        moments[2 * group] = mean, moments[2 * group + 1] = variance;
    }
    if (!p_.y) return;
    for_channels([&](int64_t c) {
      const Coefficients own = coefficients(p_.epilogue, c);
      for_positions(c, [&](Element e) {
        Lanes::store(p_.y, p_.result_dtype, e.at, activator_.value(preactivation(e, c), own));
      });
    });
  }

  JAXCONV_KERNEL_INLINE float dz(Element e, int64_t channel, Coefficients& terms) const {
    const float dy = Lanes::load(p_.dy, p_.result_dtype, e.at);
    return activator_.gradient(preactivation(e, channel), dy, coefficients(p_.epilogue, channel),
                               terms = {});
  }

  JAXCONV_KERNEL_INLINE void backward() {
    const auto [mean, inverse_deviation] = p_.statistics.load<float>(sample_ * p_.groups + group_);
    mean_ = double(mean.value) + mean.remainder, inverse_deviation_ = inverse_deviation;
    Coefficients terms;
    double offset = 0, slope = 0;  // the means of the gradient of `normal`, and of their product
    for_channels([&](int64_t c) {
      for_positions(c, [&](Element e) {
        const double dnormal = double(dz(e, c, terms)) * parameter(p_.epilogue.scale, c, 1);
        offset += dnormal, slope += dnormal * normal(e);
      });
    });
    offset = p_.takes_no_mean ? 0 : Lanes::sum(offset) / p_.group_size();
    const bool is_capped = p_.root.as<float>().is_capped(inverse_deviation);
    slope = is_capped ? 0 : Lanes::sum(slope) / p_.group_size();
    for_channels([&](int64_t c) {
      double sums[kGradients] = {};
      for_positions(c, [&](Element e) {
        const double own = dz(e, c, terms), dnormal = own * parameter(p_.epilogue.scale, c, 1);
        double dx = inverse_deviation_ * (dnormal - offset - slope * normal(e));
        Coefficients input_terms{};
        if (p_.prologue.activates())
          dx = derivative_.gradient(e.z, dx, coefficients(p_.prologue, c), input_terms);
        sums[kDscale] += own * normal(e), sums[kDbias] += own, sums[kDinputBias] += dx;
        for (int i = 0; i < kMaxCoefficients; ++i)
          sums[kDcoefficient + i] += terms.value[i],
              sums[kDinputCoefficient + i] += input_terms.value[i];
        if (p_.dresidual) Lanes::store(p_.dresidual.data, p_.result_dtype, e.at, own);
        const float dskip = p_.dskip ? Lanes::load(p_.dskip.data, p_.dtype, e.at) : 0;
        if (p_.dx) Lanes::store(p_.dx.data, p_.dtype, e.at, dx + dskip);
      });
      for (int i = 0; i < kGradients; ++i) {
        if (sums_.rows[i]) add_to(sums_.rows[i][run_ * p_.channels + c], sums[i]);
      }
    });
  }

  JAXCONV_KERNEL_INLINE void add_to(float& total, double sum) const {
    if (shares_positions()) sum = Lanes::sum(sum);
    if (!shares_positions() || Lanes::index() == 0)
      total = sum + (sample_ > first_sample_ ? total : 0);
  }

  const Problem& p_;
  const GradientSums& sums_;
  const Interpreter activator_, prologue_, derivative_;
  const int64_t run_, group_, first_sample_, end_sample_, first_channel_;
  int64_t sample_;
  double mean_, inverse_deviation_;
};

}  // namespace jaxconv::norm
