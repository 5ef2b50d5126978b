#include "conv/cuda/neighbours.h"
#include "conv/dense/wgmma/cut.h"
#include "runtime/jit/cuda/module.h"

namespace jaxconv::conv::wgmma {
namespace {

template <class Row>
std::string define_table(const char* macro, const std::vector<Row>& rows) {
  std::string text = concat("#define ", macro);
  for (const Row& row : rows) {
    text += " {";
    for (int field : jit::fields_of(row)) text += concat(field, ",");
    text += "},";
  }
  return text + "\n";
}

// Inline PTX names each register, so products.cuh cannot take the number of columns as a constant.
std::string define_products(int columns) {
  const int sums = columns / 2;
  auto registers = [](int first, int count) {
    std::string list;
    for (int i = 0; i < count; ++i) list += concat(i ? ", %" : "%", first + i);
    return list;
  };
  std::string operands;
  for (int i = 0; i < sums; ++i)
    operands += concat(i ? ", " : "", "\"+f\"(c[", i / 4, "].", "xyzw"[i % 4], ")");
  return concat(
      "#define JAXCONV_COLUMNS ", columns, "\n#define JAXCONV_SHAPE \"m64n", columns, "\"",  //
      "\n#define JAXCONV_SUMS \"{", registers(0, sums), "}\"",                               //
      "\n#define JAXCONV_SUM_OPERANDS ", operands,                                           //
      "\n#define JAXCONV_MATRICES \"", registers(sums, 2), "\"",                             //
      "\n#define JAXCONV_REGISTERS_AND_MATRIX \"{", registers(sums, 4), "}, %", sums + 4, "\"\n");
}

cuda::Grid grid_of(const Layout& l) {
  const int64_t most = l.sharing_warps() ? l.items() : cuda::current_device().multiprocessors;
  return {lesser(l.items(), most), l.threads(), l.shared_bytes()};
}

void gather(const Cut& cut, jit::Module& kernels, Launch launch, const Context& context) {
  const Layout& l = cut.layout;
  char* const rest =
      static_cast<char*>(launch.workspace) + l.packed_bytes() + l.shared_sums_bytes();
  launch.partial_sums = rest;
  launch.scales = reinterpret_cast<RowScales*>(rest + cut.partial_bytes());
  cuda::Grid packing{l.packing_blocks(), kPackThreads, l.packing_bytes()};
  if (l.stretches > 1) {
    kernels.launch("jaxconv_wgmma_survey", packing, context, &launch);
    packing.overlaps = true;
  }
  kernels.launch("jaxconv_wgmma_pack", packing, context, &launch);
  if (l.measures()) {
    cuda::Grid grid{l.measuring_blocks(), kMeasureThreads, kControlBytes};
    grid.overlaps = true;
    kernels.launch("jaxconv_wgmma_measure", grid, context, &launch);
  }
  cuda::Grid grid = grid_of(l);
  grid.overlaps = true;
  kernels.launch("jaxconv_wgmma_gather", grid, context, &launch);
  finish_neighbours(launch.neighbours, launch.partial_sums, l.partial_rows(), context);
}

void correlate(const Layout& l, jit::Module& kernels, const Launch& launch, bool overlaps,
               const Context& context) {
  cuda::Grid grid = grid_of(l);
  grid.overlaps = overlaps;
  kernels.launch("jaxconv_wgmma_correlate", grid, context, &launch);
  if (!l.split_jobs()) return;
  grid = {l.summing_blocks(), kSumThreads, kSumThreads * 16};
  grid.overlaps = true;
  kernels.launch("jaxconv_wgmma_add_parts", grid, context, &launch);
}

}  // namespace

jit::Source source_of(const Pass& pass, const Cut& cut) {
  const Layout& l = cut.layout;
  const char* header = l.measures()  ? "conv/dense/wgmma/gather_fp8.cuh"
                       : l.gathers() ? "conv/dense/wgmma/gather.cuh"
                                     : "conv/dense/wgmma/correlate.cuh";
  jit::Source source = jit::source_of(header, l, pass.epilogue.program, pass.neighbours.prologue);
  source.definitions += define_table("JAXCONV_PHASES", cut.stream->phases) +
                        define_table("JAXCONV_VIEWS", cut.stream->views) +
                        define_table("JAXCONV_TAPS", cut.stream->taps) +
                        define_products(l.product_columns());
  return source;
}

Plan plan_of(const Pass& pass, const Rated<Cut>& rated) {
  auto run = [pass, cut = rated.cut, kernels = jit::Module::on_demand(source_of(pass, rated.cut))](
                 const Tensors& tensors, Workspace workspace, const Context& context) {
    const Launch launch{operands_of(pass, tensors), workspace.take(cut.workspace_bytes())};
    cut.layout.gathers()
        ? gather(cut, *kernels(), launch, context)
        : correlate(cut.layout, *kernels(), launch, tensors.overlaps_previous, context);
  };
  return {.name = rated.name,
          .launch = run,
          .absorbs = true,
          .serves_neighbours = true,
          .standardises = true,
          .overlaps = true};
}

}  // namespace jaxconv::conv::wgmma
