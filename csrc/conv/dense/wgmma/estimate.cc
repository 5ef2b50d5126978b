// What a cut costs. The figures are an H100's, per multiprocessor and in cycles. Those that no
// manual gives are fitted to the times from benchmarks/sweep_dense.cc.
#include "conv/dense/wgmma/cut.h"

namespace jaxconv::conv::wgmma {
namespace {

constexpr double kCyclesPerProductColumn = 0.5, kSharedBytesPerCycle = 128;
constexpr double kL2BytesPerCycle = 32, kDramBytesPerCycle = 12.5;
// The producer's, for a chunk and for each step of it: copying, and converting.
constexpr double kCyclesPerCopy = 300, kCyclesPerCopiedStep = 14, kCyclesPerConversion = 900,
                 kCyclesPerConvertedStep = 100;
// The tensor cores idle this long: between chunks, for each byte of an element between items, and
// for each product of a kernel's gradient. Those also take this share of the producer's time.
constexpr double kCyclesBetweenChunks = 200, kCyclesBetweenItems = 500, kCyclesBetweenProducts = 6,
                 kShareOfIssue = 0.5;
// A ring of two slots hides less of a chunk's latency.
constexpr double kLatency = 1500;
// A consumer's epilogue, for a column and for each step of an expression on it.
constexpr double kCyclesPerColumn = 12, kCyclesPerProgramStep = 2.5;
// For FP8: a step that becomes it, carrying or unscaling a column's sums, and the tensor cores'
// wait for a product's weights, which they use up twice as fast.
constexpr double kCyclesPerQuantisedStep = 230, kCyclesPerAdjustedColumn = 10,
                 kCyclesBetweenFp8Products = 20;
// For an instruction of the neighbours' work. A producer's warp is alone with its latencies, and
// a consumer's hides none of its own behind the other's products.
constexpr double kCyclesPerProducerInstruction = 4.5, kCyclesPerConsumerInstruction = 0.8;
// Nor do the products hide much of the time that an epilogue's own tensors take to move.
constexpr double kShareOfEpilogueTensors = 0.85;
// To standardise the kernel: at all, and for each weight of a target channel.
constexpr double kCyclesToStandardise = 2000, kCyclesPerStandardisedWeight = 1;
// For a block to pack a unit of float32 weights, beyond the few that kCyclesOfSecondKernel covers.
constexpr double kCyclesPerScaledUnit = 190, kCoveredUnits = 18;
// For a tile in parts: to learn of being the last, and to read a column of one part.
constexpr double kCyclesToArrive = 3000, kCyclesPerSharedColumn = 8;
constexpr double kCyclesToStart = 6500, kCyclesOfSecondKernel = 4000, kCyclesOfLastKernel = 7000;

// For so many instructions of so many columns, which read `more` bytes of weights or of the target.
double chunk_cycles(const Pass& pass, const Layout& l, double instructions, int columns,
                    double more, double weight_bytes) {
  const double steps = l.slot_bytes() / (kStepRows * kRowBytes), element = size_of(l.dtype);
  const double loaded = weight_bytes + element * (l.source_boxes() * l.source_rows() * l.slice +
                                                  l.target_boxes() * l.tile_columns() * kBand);
  const double tensor_cores =
      instructions * (columns * kCyclesPerProductColumn + !l.gathers() * kCyclesBetweenProducts +
                      l.is_fp8 * kCyclesBetweenFp8Products) +
      kCyclesBetweenChunks;
  const double source_bytes = l.source_boxes() * l.source_box_bytes(),
               in_place = l.has_prologue() * !l.converts() * source_bytes;
  const double shared =
      (instructions * columns * kStepBytes + more + loaded +
       l.converts() * (element / l.operand_bytes() + 1) * l.slot_bytes() + 2 * in_place) /
      kSharedBytesPerCycle;
  const double per_step = l.is_fp8 ? kCyclesPerQuantisedStep : kCyclesPerConvertedStep;
  const double prologue = l.has_prologue() * source_bytes / l.operand_bytes() / kWarpgroup *
                          kCyclesPerProducerInstruction * prologue_instructions(pass);
  const double producer = prologue + (l.converts() ? kCyclesPerConversion + steps * per_step +
                                                         !l.gathers() * kShareOfIssue * tensor_cores
                                                   : kCyclesPerCopy + steps * kCyclesPerCopiedStep);
  const double l2 = loaded / kL2BytesPerCycle;
  // A prologue in place waits for its copies, and a slot is not full before that is done.
  const double filling =
      in_place ? (kLatency + l2 + prologue) / (l.ahead + 1) + !l.ahead * kCyclesPerCopy
               : !l.converts() * (kLatency + l2) / (l.slots - 1);
  // Its accesses keep the tensor cores from their operands.
  return together<6>(
      {tensor_cores + 2 * in_place / kSharedBytesPerCycle, 0.8 * shared, producer, l2, filling});
}

double gather_cycles(const Pass& pass, const Cut& cut, int blocks) {
  const Layout& l = cut.layout;
  int most_views = 0;
  for (const Phase& phase : cut.stream->phases) most_views = greater(most_views, phase.views);
  const double taps = double(l.bands) * l.taps / l.views,
               instructions = taps * l.slice / l.step_depth();
  const double chunk = chunk_cycles(pass, l, instructions, l.tile_columns(),
                                    instructions * kBand * kStepBytes, taps * kWeightBytes);
  const int carries =
      l.carries * ceil_div(l.taps * l.slices() * l.slice / l.phases, kMostFp8Products);
  const double for_neighbours = kCyclesPerConsumerInstruction * l.bands * kBand * l.tile_columns() /
                                kWarpgroup * neighbours_instructions(pass);
  const double epilogue = (kCyclesPerColumn + kCyclesPerProgramStep * pass.epilogue.program.size +
                           (l.is_fp8 + carries) * kCyclesPerAdjustedColumn) *
                          l.tile_columns(),
               products = l.parts > 1 ? chunk * ceil_div(l.slices() * most_views, l.parts)
                                      : chunk * l.slices() * l.views / l.phases;
  const double sharing =
      kCyclesToArrive + kCyclesPerSharedColumn * l.tile_columns() * l.bands * (l.parts + 1);
  // A consumer's products and its epilogue take turns.
  const double item = greater(products, (products / l.bands + epilogue) * l.bands / l.consumers);
  return ceil_div(l.items(), blocks) *
             (item + for_neighbours +
              kCyclesBetweenItems * size_of(l.dtype) * l.tile_columns() / kMostColumns) +
         epilogue + (l.parts > 1) * sharing + chunk / 4 + kCyclesOfSecondKernel +
         (l.partial_floats > 0) * kCyclesOfLastKernel;
}

double correlation_cycles(const Pass& pass, const Cut& cut, int blocks) {
  const Layout& l = cut.layout;
  const double steps = l.consumers * l.tile_columns() / l.step_depth();
  const double chunk = chunk_cycles(pass, l, steps * l.atoms * l.slice / l.product_columns(),
                                    l.product_columns(), steps * kBand * kStepBytes, 0);
  const double leaving = l.job_vectors() * 16 / kL2BytesPerCycle;
  double cycles = ceil_div(l.whole_jobs, blocks) * (l.job_tiles() * chunk + leaving) + chunk / 2;
  if (l.parts == 1) return cycles;
  cycles += ceil_div(l.split_jobs() * l.parts, blocks) *
            (ceil_div(l.job_tiles(), l.parts) * chunk + leaving);
  return cycles + kCyclesOfSecondKernel + cut.workspace_bytes() / (blocks * kL2BytesPerCycle);
}

}  // namespace

double cycles_of(const Pass& pass, const Cut& cut, const cuda::Device& device) {
  const Geometry& g = pass.geometry;
  const Layout& l = cut.layout;
  const int blocks = device.multiprocessors;
  const double per_element = size_of(pass.dtype) / (blocks * kDramBytesPerCycle);
  const double later =
      kShareOfEpilogueTensors * epilogue_bytes(pass) / (blocks * kDramBytesPerCycle);
  const double tensors =
      (bytes_of(pass) + 2 * cut.partial_bytes()) / (blocks * kDramBytesPerCycle) - later;
  const double own =
      l.gathers() ? gather_cycles(pass, cut, blocks) : correlation_cycles(pass, cut, blocks);
  const double measuring =
      kCyclesOfSecondKernel + pass.batch * l.sample_vectors() * 16 / (blocks * kDramBytesPerCycle);
  const double standardising = kCyclesToStandardise + kCyclesPerStandardisedWeight * g.taps() *
                                                          g.group_inputs() *
                                                          ceil_div(l.packing_blocks(), blocks);
  const double weights = (l.gathers() ? 2 + l.converts() : 1) * pass.instances * g.kernel_size() *
                         (1 + pass.has_wide_kernel / 2.0) * per_element;
  const double scaling = l.gathers() && l.is_scaled()
                             ? kCyclesPerScaledUnit * (l.packed_units() - kCoveredUnits) +
                                   (l.stretches > 1) * kCyclesOfLastKernel
                             : 0;
  return together<6>({own, tensors}) + later + kCyclesToStart + l.standardises() * standardising +
         l.measures() * measuring + greater(weights, scaling);
}

}  // namespace jaxconv::conv::wgmma
