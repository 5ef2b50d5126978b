// What a cut costs. The figures are an H100's, per multiprocessor and in cycles. Those that no
// manual gives are fitted to the times from benchmarks/sweep_dense.cc.
#include "conv/dense/implicit_gemm/cut.h"

namespace jaxconv::conv::implicit_gemm {
namespace {

constexpr int kWarp = 32, kSchedulers = 4, kSharedBytesPerCycle = 128;
constexpr double kL2BytesPerCycle = 30, kDramBytesPerCycle = 12.5;
// What each contiguous stretch of a box costs on top of its own bytes.
constexpr double kL2BytesPerBurst = 16, kDramBytesPerBurst = 8;
// Blocks find the packed weights in L1 the less often, the nearer they come to this size.
constexpr double kUncachedWeightBytes = 500e3;
constexpr double kCyclesPerProduct = 1.9, kCyclesPerAccess = 0.75;
constexpr double kCyclesPerMatrixLoad = 3.7, kCyclesPerWeightLoad = 2.5;
constexpr double kInstructionsPerWarp = 50, kInstructionsPerVector = 6, kInstructionsPerPiece = 1.5;
constexpr double kInstructionsPerSum = 3.6, kInstructionsPerWeight = 28, kCyclesPerIssue = 1.8;
constexpr double kInstructionsPerPartialSum = 5;
constexpr double kLatencyPerRound = 780, kLatencyOfBatch = 200, kLatencyOfWeights = 360;
constexpr double kLatencyPerStep = 35, kLatencyPerInstruction = 2.6;
// A block on its own reaches only part of the rates above, but may use other blocks' share of
// memory.
constexpr double kWorkAlone = 1.3, kFetchingAlone = 0.43;
// Of the kernel that packs weights, or adds up parts. These rates are the whole GPU's.
constexpr double kSecondKernelCycles = 8000, kWorkspaceBytesPerCycle = 900;
// More accesses than this for each thread make the code long, and slow to compile.
constexpr double kMostAccesses = 48, kCostOfLongCode = 0.1;

// What one block asks of its multiprocessor for one tile, in cycles.
struct Load {
  double tensor_cores, shared_memory, instructions, l2, dram;
  double latency;  // if the block were alone

  // Until `blocks` blocks on one multiprocessor have each done one tile.
  double cycles(double blocks) const {
    return together<3>({latency, blocks * tensor_cores, blocks * shared_memory,
                        blocks * instructions, blocks * l2, blocks * dram});
  }
};

bool passes_through_registers(const Layout& l, const Box& box) {
  return box.vector != box.piece || box.vector * l.element_bytes() < 4;
}

double accesses_of(const Layout& l, const Box& box, int elements_each) {
  double elements = box.strand;
  for (int size : box.sizes) elements *= size;
  return elements / elements_each / kWarp;
}

// What moving one box so many times costs.
void add_traffic(Load& load, const Layout& l, const Box& box, double times, bool is_fetched) {
  const double vectors = accesses_of(l, box, box.access_elements()),
               pieces = accesses_of(l, box, box.piece);
  const double bytes = accesses_of(l, box, 1) * kWarp * l.element_bytes();
  const double contiguous = contiguous_bytes(l, box, box.sizes);
  const bool is_copied = is_fetched && !passes_through_registers(l, box);
  load.instructions +=
      times * (vectors * kInstructionsPerVector + !is_copied * pieces * kInstructionsPerPiece +
               l.warps() * kInstructionsPerWarp / 4);
  load.shared_memory +=
      times *
      (greater(pieces, bytes / kSharedBytesPerCycle) +
       kCyclesPerAccess * greater(vectors, bytes / lesser(contiguous, kSharedBytesPerCycle)));
  load.l2 += times * bytes * (1 + kL2BytesPerBurst / contiguous) / kL2BytesPerCycle;
  if (is_fetched && !is_copied)
    load.latency += times * kLatencyOfBatch * std::ceil(vectors / l.threads());
}

// And what the neighbours' work on it costs, at so many instructions for each element.
void add_neighbours(Load& load, const Layout& l, const Box& box, double times,
                    double instructions) {
  const double elements = accesses_of(l, box, 1);
  load.instructions += times * (elements * instructions + l.warps() * kInstructionsPerWarp);
}

// And what `steps` of each warp cost.
void add_products(Load& load, const Cut& cut, double steps) {
  const Layout& l = cut.layout;
  const int rows = l.matrix_rows, columns = l.matrix_columns, terms = l.is_exact ? 3 : 1;
  const int conversions = l.element_bytes() == 4 ? (4 * rows + 2 * columns) * terms : 0;
  const double products = rows * columns * terms * kCyclesPerProduct, all = l.warps() * steps;
  load.tensor_cores += all * products;
  load.shared_memory +=
      all * (rows * kCyclesPerMatrixLoad + columns * (cut.gathers ? kCyclesPerWeightLoad : 2) + 1);
  load.instructions +=
      all * (rows * columns * (l.is_exact ? 7 : 1) + 2 * rows + columns + conversions + 4);
  const double wait =
      cut.gathers && l.split_steps() > l.steps_ahead() ? kLatencyOfWeights / l.steps_ahead() : 0;
  load.latency += steps * greater(kLatencyPerStep + products * kSchedulers, wait);
}

// The cycles that lie outside the blocks.
double add_ends(Load& load, const Cut& cut) {
  const Layout& l = cut.layout;
  const double sums = 4 * l.matrix_rows * l.matrix_columns * l.warps();
  load.instructions += l.warps() * kInstructionsPerWarp;
  if (!cut.gathers) {
    load.instructions +=
        sums * (kInstructionsPerSum + kInstructionsPerWeight / l.splits / l.axes[kLast].phases);
    return cut.parts > 1 ? kSecondKernelCycles + cut.workspace_bytes / kWorkspaceBytesPerCycle : 0;
  }
  const double weights = double(l.block_groups) * l.bands * l.matrices_per_band() * kMatrixBytes;
  const double missed = lesser(l.matrices_per_instance() * kMatrixBytes / kUncachedWeightBytes, 1);
  load.l2 += weights * missed / kL2BytesPerCycle;
  load.instructions += 2 * sums, load.shared_memory += sums * (l.splits > 1 ? 2 : 0.5);
  if (l.splits > 1) load.latency += kLatencyPerRound;
  if (l.partial_floats) {
    load.instructions +=
        l.warps() * l.target.strand * l.partial_floats * kInstructionsPerPartialSum;
    load.latency += kLatencyPerRound;
  }
  return kSecondKernelCycles * (l.partial_floats ? 2 : 1) +
         cut.workspace_bytes / kWorkspaceBytesPerCycle;
}

}  // namespace

int registers_of(const Cut& cut) {
  constexpr int kOtherRegisters = 28, kStagingRegisters = 44, kRegistersPerChannel = 4;
  const Layout& l = cut.layout;
  const int operands = (2 * l.matrix_columns + 8) * (1 + l.is_exact) + l.matrix_rows;
  const int kept = cut.gathers ? 2 * l.steps_ahead() * l.matrix_columns : l.matrix_columns + 16;
  const bool stages = passes_through_registers(l, l.source) ||
                      (!cut.gathers && passes_through_registers(l, l.target));
  const bool stages_beside_sums = stages && (!cut.gathers || l.source.slices() > 1);
  const int for_prologue = l.has_prologue() * (kRegistersPerChannel * l.source.strand);
  const int passing = std::max({operands, stages_beside_sums * kStagingRegisters, for_prologue});
  const int for_results = l.keeps_channels(false) * 2 * kRegistersPerChannel * l.target.strand;
  return round_up(std::max({4 * l.matrix_rows * l.matrix_columns + kept + passing,
                            stages * kStagingRegisters, for_results}) +
                      kOtherRegisters,
                  8);
}

double cycles_of(const Pass& pass, const Cut& cut, const cuda::Device& device) {
  const Layout& l = cut.layout;
  const Geometry& g = pass.geometry;
  const double rounds =
      cut.gathers ? l.source.slices()
                  : ceil_div(pass.runs_per_instance() * cut.sample_tiles * l.tiles(), cut.parts);
  Load load{};
  add_traffic(load, l, l.source, rounds, true);
  const int targets = 1 + epilogue_tensors(pass);
  add_traffic(load, l, l.target, cut.gathers ? targets : rounds, !cut.gathers);
  add_products(load, cut,
               rounds * (cut.gathers ? l.split_steps() : ceil_div(l.row_steps(), l.splits)));
  if (l.has_prologue()) {
    add_neighbours(load, l, l.source, rounds, prologue_instructions(pass));
    load.shared_memory += rounds * 2 * l.source.bytes / kSharedBytesPerCycle;
  }
  if (l.keeps_channels(false)) add_neighbours(load, l, l.target, 1, neighbours_instructions(pass));
  const double outside = add_ends(load, cut);
  double bytes = pass.instances * g.kernel_size(), accesses = 0;
  for (const Box* box : {&l.source, &l.target}) {
    const bool is_input = (box == &l.source) != l.transposed;
    bytes += pass.batch * (is_input ? g.input_size() : g.output_size()) *
             (box == &l.target ? targets : 1) *
             (1 + kDramBytesPerBurst / contiguous_bytes(l, *box, box->sizes));
    accesses += accesses_of(l, *box, box->access_elements()) / l.warps();
  }
  load.dram = bytes * l.element_bytes() / cut.blocks / kDramBytesPerCycle;

  // A block on its own works after it has fetched, unless it has two buffers.
  load.latency +=
      rounds * kLatencyPerRound + load.instructions / l.warps() * kLatencyPerInstruction;
  load.instructions *= kCyclesPerIssue / kSchedulers;
  const double work = std::max({load.tensor_cores, load.shared_memory, load.instructions});
  const double fetching =
      kFetchingAlone * greater(load.l2, load.dram) / (l.buffers == 1 ? 1 : rounds);
  load.latency = greater(load.latency, kWorkAlone * work) + fetching;
  const int64_t blocks = ceil_div(cut.blocks, device.multiprocessors);
  const double cycles = blocks / l.blocks * load.cycles(l.blocks) +
                        (blocks % l.blocks ? load.cycles(blocks % l.blocks) : 0);
  return (cycles + outside) * (1 + kCostOfLongCode * greater(accesses / kMostAccesses - 1, 0));
}

}  // namespace jaxconv::conv::implicit_gemm
