// The reference convolution on the CPU, which lets implementation="native" take any problem.
#include "conv/reference/element.h"
#include "conv/reference/fp8.h"
#include "device/cpu/parallel.h"
#include "device/cpu/scalars.h"

namespace jaxconv::conv {
namespace {

template <class T, class Operand>
void run(const Reference<T>& results, const Reference<Operand>& operands, const Context& context) {
  cpu::parallel_for(context, results.elements(),
                    [&](int64_t i) { results.store(i, operands.sum(i)); });
}

std::vector<Plan> plans(const Pass& pass, int64_t, int) {
  auto launch = [pass](const Tensors& tensors, Workspace, const Context& context) {
    cpu::with_dtype(pass.dtype, [&](auto tag) {
      const Reference<typename decltype(tag)::Type> reference(pass, tensors);
      if (!pass.in_fp8()) return run(reference, reference, context);
      Fp8Operands rounded(tag, pass, tensors);
      Pass wide = pass;
      wide.has_wide_kernel = false, wide.geometry.head = 0;
      for (Axis& a : wide.geometry.axes) a.repeats = 1;
      run(reference, Reference<double>(wide, rounded.tensors()), context);
    });
  };
  return {{pass.in_fp8() ? "reference fp8" : "reference", launch}};
}

}  // namespace

extern const Engine kCpuReferenceEngine{.name = "reference",
                                        .plans = plans,
                                        .channels = Channels::kEither,
                                        .takes_padding_modes = true,
                                        .takes_any_source = true,
                                        .takes_wide_kernel = true,
                                        .has_fp8 = [] { return true; }};

}  // namespace jaxconv::conv
