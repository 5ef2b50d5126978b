// An activation as data: the name of a built-in one, or steps of float32 arithmetic. Host and
// device code. device/cuda/activator.cuh compiles the steps into a kernel, and `interpret` runs
// them as they are.
#pragma once

#ifndef __CUDACC_RTC__
#include <math.h>
#endif

#include "device/activation.h"

// Each has a name, its number of operands, and its value for the operands a, b and c. A truth value
// is 0 or 1. Exported programs store the names.
// clang-format off
#define JAXCONV_OPERATIONS(ROW)                            \
  ROW(kConstant, "constant", 0, a)                         \
  ROW(kAdd,      "add",      2, a + b)                     \
  ROW(kSub,      "sub",      2, a - b)                     \
  ROW(kMul,      "mul",      2, a * b)                     \
  ROW(kDiv,      "div",      2, divide(a, b))              \
  ROW(kPow,      "pow",      2, powf(a, b))                \
  ROW(kMax,      "max",      2, a > b || a != a ? a : b)   \
  ROW(kMin,      "min",      2, a < b || a != a ? a : b)   \
  ROW(kNeg,      "neg",      1, -a)                        \
  ROW(kAbs,      "abs",      1, fabsf(a))                  \
  ROW(kSign,     "sign",     1, a > 0 ? 1 : a < 0 ? -1 : a) \
  ROW(kSqrt,     "sqrt",     1, sqrtf(a))                  \
  ROW(kRsqrt,    "rsqrt",    1, divide(1, sqrtf(a)))       \
  ROW(kExp,      "exp",      1, expf(a))                   \
  ROW(kExp2,     "exp2",     1, exp2f(a))                  \
  ROW(kExpm1,    "expm1",    1, expm1f(a))                 \
  ROW(kLog,      "log",      1, logf(a))                   \
  ROW(kLog1p,    "log1p",    1, log1pf(a))                 \
  ROW(kLogistic, "logistic", 1, divide(1, 1 + expf(-a)))   \
  ROW(kTanh,     "tanh",     1, tanhf(a))                  \
  ROW(kSin,      "sin",      1, sine<false>(a))            \
  ROW(kCos,      "cos",      1, sine<true>(a))             \
  ROW(kAtan,     "atan",     1, atanf(a))                  \
  ROW(kErf,      "erf",      1, erff(a))                   \
  ROW(kErfc,     "erfc",     1, erfcf(a))                  \
  ROW(kEq,       "eq",       2, a == b)                    \
  ROW(kNe,       "ne",       2, a != b)                    \
  ROW(kLt,       "lt",       2, a < b)                     \
  ROW(kLe,       "le",       2, a <= b)                    \
  ROW(kGt,       "gt",       2, a > b)                     \
  ROW(kGe,       "ge",       2, a >= b)                    \
  ROW(kAnd,      "and",      2, a != 0 && b != 0)          \
  ROW(kOr,       "or",       2, a != 0 || b != 0)          \
  ROW(kNot,      "not",      1, a == 0)                    \
  ROW(kSelect,   "select_n", 3, a != 0 ? c : b)
// clang-format on

namespace jaxconv {

#define JAXCONV_ROW(kind, ...) kind,
enum class Operation { JAXCONV_OPERATIONS(JAXCONV_ROW) };
#undef JAXCONV_ROW

inline constexpr int kMaxCoefficients = 4, kMaxSteps = 96, kMaxConstants = 16;

// Values are numbered: the inputs, and then one for each step.
enum Input { kZ, kDy, kFirstCoefficient, kFirstStep = kFirstCoefficient + kMaxCoefficients };

// A byte each for the operation and its operands' numbers. A constant has its index instead.
struct ProgramStep {
  int bytes;

  JAXCONV_INLINE constexpr Operation operation() const { return Operation(bytes & 0xff); }
  JAXCONV_INLINE constexpr int operand(int i) const { return bytes >> 8 * (i + 1) & 0xff; }
};

// A forward call's gives the activation of z. A backward call's gives, for the gradient dy of that,
// the gradient of z and a term of each coefficient's. Every field is as large as an int.
struct Program {
  Activation name;  // kNone if it has steps
  int size, coefficients;
  int results[1 + kMaxCoefficients];
  int constants[kMaxConstants];  // the bits of floats
  ProgramStep steps[kMaxSteps];
};

// For the cost models: a GPU's, for each element.
JAXCONV_INLINE double instructions_of(const Program& program, bool is_backward) {
  constexpr double kOfStep = 4;
  // In the order of Activation.
  constexpr double kOfValue[] = {0, 2, 6, 9, 28, 6, 4, 3, 18, 12}, kMoreForGradient = 1.6;
  return program.size * kOfStep +
         kOfValue[int(program.name)] * (is_backward ? kMoreForGradient : 1);
}

// One channel's values of a program's parameters, or the sums that make their gradients.
struct Coefficients {
  float value[kMaxCoefficients];
};

// As XLA divides: on a GPU within two units in the last place, and with no slow path.
JAXCONV_KERNEL_INLINE float divide(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a / b;
#endif
}

// The GPU's own has a slow path that would be unrolled with every use. It is for arguments so large
// that the rounding of the step before has moved them by much more than this loses.
template <bool kIsCosine>
JAXCONV_KERNEL_INLINE float sine(float a) {
#ifdef __CUDA_ARCH__
  constexpr float kRounder = 0x1.8p23f, kLimit = 1.6f;
  const float rounded = fmaf(a, 0.318309886f, kIsCosine ? 0.5f : kRounder) + kIsCosine * kRounder;
  const float half_turns = rounded - kRounder - kIsCosine * 0.5f;
  float r = a;
  r = fmaf(half_turns, -3.14159274f, r), r = fmaf(half_turns, 8.74227766e-8f, r);
  r = fmaf(half_turns, 3.43019883e-15f, r), r = fabsf(r) > kLimit ? copysignf(kLimit, r) : r;
  const float s = r * r;
  const float tail =
      fmaf(fmaf(fmaf(2.59966464e-6f, s, -1.98068883e-4f), s, 8.33303016e-3f), s, -0.166666582f);
  return __uint_as_float(__float_as_uint(fmaf(tail * s, r, r)) ^ __float_as_uint(rounded) << 31);
#else
  return kIsCosine ? cosf(a) : sinf(a);
#endif
}

template <Operation kOperation>
JAXCONV_KERNEL_INLINE float operate(float a, [[maybe_unused]] float b, [[maybe_unused]] float c) {
#define JAXCONV_ROW(kind, name, operands, value) \
  if constexpr (kOperation == Operation::kind) return value;
  JAXCONV_OPERATIONS(JAXCONV_ROW)
#undef JAXCONV_ROW
}

}  // namespace jaxconv
