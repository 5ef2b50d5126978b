// The Python module `jaxconv._native`; `_native.pyi` documents it. The only nanobind file.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "conv/dense/cudnn/library.h"
#include "conv/plan_cache.h"
#include "device/cpu/isa.h"
#include "device/cuda/services.h"
#include "ffi/handlers.h"
#include "testing/hooks.h"

namespace jaxconv {
namespace {

namespace nb = nanobind;

using BufferTypes = std::vector<std::tuple<std::string, std::string, Shape>>;

nb::dict handlers() {
  nb::dict all;
  for (const Handlers& one : all_handlers()) {
    nb::dict cuda, cpu, platforms;
    cuda["instantiate"] = nb::capsule(one.instantiate);
    if (one.target->prepare) cuda["initialize"] = nb::capsule(one.cuda_initialize);
    cuda["execute"] = nb::capsule(one.cuda_execute);
    cpu["instantiate"] = nb::capsule(one.instantiate);
    cpu["execute"] = nb::capsule(one.cpu_execute);
    platforms["CUDA"] = cuda;
    platforms["cpu"] = cpu;
    all[one.name.c_str()] = platforms;
  }
  return all;
}

nb::tuple handler_state() {
  const StateType type = state_type();
  nb::dict capsules;
  capsules["type_id"] = nb::capsule(type.id);
  capsules["type_info"] = nb::capsule(type.info);
  return nb::make_tuple(type.name, capsules);
}

auto select(const std::string& target, const std::string& platform, const BufferTypes& operands,
            const BufferTypes& results, const std::map<std::string, Attribute>& attributes) {
  Signature signature{{}, {attributes.begin(), attributes.end()}};
  for (const BufferTypes* side : {&operands, &results}) {
    for (const auto& [name, dtype, shape] : *side) {
      signature.buffers.push_back({name, parse_dtype(dtype), shape, side == &results});
    }
  }
  for (const Handlers& one : all_handlers()) {
    if (target != one.name) continue;
    const Selection s =
        one.target->select({signature}, platform == "cuda" ? Platform::kCuda : Platform::kCpu);
    return std::tuple(s.engines, s.reason, s.workspace.fixed, s.workspace.per_sample, s.adds_pass);
  }
  fail("unknown target '", target, "'");
}

nb::list conv_plans(int64_t start) {
  nb::list records;
  for (const conv::PlanRecord& record : conv::plan_records(start)) {
    records.append(
        nb::make_tuple(record.pass, record.chosen, record.microseconds, record.rejected));
  }
  return records;
}

}  // namespace
}  // namespace jaxconv

NB_MODULE(_native, module) {
  using namespace jaxconv;
  module.attr("built_with_cuda") = bool(JAXCONV_CUDA);
  module.attr("ffi_version") = ffi_version();
  module.def("cpu_isa", [] { return cpu::kIsaNames[int(cpu::best_isa())]; });
  module.def("handlers", handlers);
  module.def("handler_state", handler_state);
  module.def("select", jaxconv::select);
  module.def("load_cudnn", conv::load_cudnn);
  module.def("cuda_versions", cuda::versions);
  module.def("conv_plan_count", conv::plan_count);
  module.def("conv_plans", conv_plans);
  module.def("displace_buffers", testing::displace_buffers);
  module.def("withhold_memory",
             [](bool is_withheld) { testing::is_memory_withheld = is_withheld; });
  module.def("override_plans",
             [](std::string prefix, unsigned rank) { conv::override_plans({prefix, rank}); });
}
