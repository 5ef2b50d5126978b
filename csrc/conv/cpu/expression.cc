// An epilogue with an expression, element by element. A task owns a channel.
#include "conv/cpu/epilogue.h"
#include "device/cpu/parallel.h"
#include "device/cpu/scalars.h"
#include "device/interpreter.h"

namespace jaxconv::conv {
namespace {

template <class T>
void interpret_channel(const Problem& p, T* z, int64_t channel) {
  const Epilogue& e = p.epilogue;
  const Interpreter activator(e);
  const auto gradients = p.epilogue_gradients();
  double sums[1 + kMaxCoefficients] = {};
  for (int64_t sample = 0; sample < p.batch; ++sample) {
    auto own = [&](const Parameter& from, float otherwise = 0) {
      return float(cpu::load_channel(from, sample, channel, otherwise));
    };
    const float offset = own(e.offset), scale = own(e.scale, 1), bias = own(e.bias);
    Coefficients coefficients;
    for (int i = 0; i < kMaxCoefficients; ++i) coefficients.value[i] = own(e.coefficients[i]);
    for (int64_t position = 0; position < p.y_positions(); ++position) {
      const int64_t at = (sample * p.y_positions() + position) * p.y_channels() + channel;
      auto read = [&](const void* tensor) { return float(static_cast<const T*>(tensor)[at]); };
      if (!p.backward) {
        const float input =
            (read(z) + offset) * scale + bias + (e.residual ? read(e.residual.data) : 0);
        z[at] = T(input);
        static_cast<T*>(p.y)[at] = T(activator.value(input, coefficients));
        continue;
      }
      Coefficients terms{};
      const float input = e.preactivation ? read(e.preactivation.data) : read(z) + bias;
      const float dz = activator.gradient(input, read(p.dy), coefficients, terms);
      z[at] = T(dz), sums[0] += dz;
      for (int i = 0; i < kMaxCoefficients; ++i) sums[1 + i] += terms.value[i];
    }
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i] || (sample + 1) % gradients[i].samples_per_instance) continue;
      cpu::store_element(gradients[i], gradients[i].offset(sample) + channel,
                         std::exchange(sums[i], 0));
    }
  }
}

}  // namespace

void interpret_epilogue(const Problem& p, void* z, const Context& context) {
  cpu::with_dtype(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    cpu::parallel_for(context, p.y_channels(),
                      [&](int64_t channel) { interpret_channel(p, static_cast<T*>(z), channel); });
  });
}

}  // namespace jaxconv::conv
