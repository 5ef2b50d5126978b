#include "device/cpu/partial_sums.h"

#include "device/cpu/parallel.h"
#include "device/cpu/scalars.h"

namespace jaxconv::cpu {
namespace {

constexpr int64_t kColumnsPerTask = 1024;

template <class Real>
void add(const Real* sums, int64_t rows, const Parameter& gradient, const Context& context) {
  const int64_t width = gradient.size, strips = ceil_div(width, kColumnsPerTask);
  parallel_for(context, gradient.instances * strips, [&](int64_t task) {
    const int64_t instance = task / strips, first = task % strips * kColumnsPerTask;
    const int64_t columns = lesser(kColumnsPerTask, width - first);
    double totals[kColumnsPerTask] = {};
    for (int64_t row = instance * rows; row < (instance + 1) * rows; ++row) {
      for (int64_t i = 0; i < columns; ++i) totals[i] += sums[row * width + first + i];
    }
    for (int64_t i = 0; i < columns; ++i)
      store_element(gradient, instance * width + first + i, totals[i]);
  });
}

}  // namespace

void add_partial_sums(const void* sums, int64_t rows, DType dtype, const Parameter& gradient,
                      const Context& context) {
  if (dtype == DType::kFloat64)
    return add(static_cast<const double*>(sums), rows, gradient, context);
  add(static_cast<const float*>(sums), rows, gradient, context);
}

}  // namespace jaxconv::cpu
