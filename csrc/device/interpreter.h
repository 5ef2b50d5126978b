// Runs any activation, one element and one step at a time. Host and device code.
//
// It serves the reference kernels: on a GPU without NVRTC, and on a CPU under "native".
#pragma once

#include "device/stages.h"

namespace jaxconv {

// It has the interface of cuda::CompiledActivator.
class Interpreter {
 public:
  JAXCONV_KERNEL_INLINE Interpreter(const Program& program, double slope)
      : program_(program), slope_(slope) {}
  JAXCONV_KERNEL_INLINE explicit Interpreter(const Epilogue& e) : Interpreter(e.program, e.slope) {}

  JAXCONV_KERNEL_INLINE float value(float z, const Coefficients& coefficients) const {
    return run(z, 0, coefficients, nullptr);
  }

  JAXCONV_KERNEL_INLINE float gradient(float z, float dy, const Coefficients& coefficients,
                                       Coefficients& sums) const {
    return run(z, dy, coefficients, &sums);
  }

 private:
  struct Math {
    using Real = float;
    using V = float;

    static JAXCONV_KERNEL_INLINE float sigmoid(float z) { return 1 / (1 + expf(-z)); }
    static JAXCONV_KERNEL_INLINE float exp(float z) { return expf(z); }
    static JAXCONV_KERNEL_INLINE float erfc(float z) { return erfcf(z); }
    static JAXCONV_KERNEL_INLINE float reciprocal(float z) { return 1 / z; }
  };

  static JAXCONV_KERNEL_INLINE float perform(Operation operation, float a, float b, float c) {
#define JAXCONV_ROW(kind, ...) \
  case Operation::kind: return operate<Operation::kind>(a, b, c);
    switch (operation) { JAXCONV_OPERATIONS(JAXCONV_ROW) }
#undef JAXCONV_ROW
    __builtin_unreachable();
  }

  // Going backward, there are `sums`.
  JAXCONV_KERNEL_CALL float run(float z, float dy, const Coefficients& coefficients,
                                Coefficients* sums) const {
    const Program& program = program_;
    if (!program.size) {
      with_activation<Math>(program.name, slope_,
                            [&](auto f) { z = sums ? f.gradient(z, dy) : f.value(z); });
      return z;
    }
    float values[kFirstStep + kMaxSteps] = {z, dy};
    for (int i = 0; i < program.coefficients; ++i)
      values[kFirstCoefficient + i] = coefficients.value[i];
    for (int i = 0; i < program.size; ++i) {
      const ProgramStep step = program.steps[i];
      float& value = values[kFirstStep + i];
      if (step.operation() == Operation::kConstant) {
        __builtin_memcpy(&value, &program.constants[step.operand(0)], sizeof(value));
      } else {
        value = perform(step.operation(), values[step.operand(0)], values[step.operand(1)],
                        values[step.operand(2)]);
      }
    }
    for (int i = 0; sums && i < program.coefficients; ++i)
      sums->value[i] += values[program.results[1 + i]];
    return values[program.results[0]];
  }

  const Program& program_;
  const double slope_;
};

}  // namespace jaxconv
