#include "conv/geometry.h"

#include <algorithm>
#include <climits>

namespace jaxconv::conv {

KernelLayout parse_kernel_layout(const std::string& name) {
  const auto* found = std::find(std::begin(kKernelLayoutNames), std::end(kKernelLayoutNames), name);
  require(found != std::end(kKernelLayoutNames), "unknown kernel_layout '", name, "'");
  return KernelLayout(found - kKernelLayoutNames);
}

Geometry parse_steps(const Call& call) {
  Geometry g{};
  g.rank = int(call.attribute<Shape>("strides").size());
  require(1 <= g.rank && g.rank <= kMaxRank, "'strides' must have 1 to 3 entries, got ", g.rank);
  read_axes(call, "strides", &Axis::stride, 1, g);
  read_axes(call, "padding_low", &Axis::pad_low, 0, g);
  read_axes(call, "padding_high", &Axis::pad_high, 0, g);
  return g;
}

void read_axes(const Call& call, const char* name, int64_t Axis::* field, int64_t least,
               Geometry& g) {
  const Shape& values = call.attribute<Shape>(name);
  bool valid = int(values.size()) == g.rank;
  for (int64_t value : values) valid &= least <= value && value <= INT_MAX;
  if (!valid) {
    fail("'", name, "' must be ", g.rank, " integers from ", least, " to ", INT_MAX, ", got ",
         to_tuple(values));
  }
  for (int i = 0; i < g.rank; ++i) g.axes[kMaxRank - g.rank + i].*field = values[i];
}

void place_windows(Geometry& g, const int64_t* inputs) {
  for (int i = 0; i < g.rank; ++i) {
    Axis& axis = g.axes[kMaxRank - g.rank + i];
    require(axis.repeats == 1 || inputs[i] <= INT_MAX, "cannot repeat ", inputs[i], " positions");
    axis.input = inputs[i] * axis.repeats;
    axis.output = axis.windows();
    require(axis.output > 0, "the kernel spans ", axis.reach() + 1, " positions of only ",
            axis.pad_low + axis.input + axis.pad_high);
  }
}

}  // namespace jaxconv::conv
