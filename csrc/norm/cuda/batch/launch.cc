#include "norm/cuda/batch/launch.h"

#include <numeric>

#include "runtime/jit/cuda/module.h"
#include "runtime/memory.h"

namespace jaxconv::norm::batch {
namespace {

// Narrower accesses would need too many registers to keep DRAM busy.
constexpr int kLeastAccessBytes = 4;
// With fewer rows for each thread, more parts only lengthen the exchange.
constexpr int kLeastSteps = 4;
// The cost model, on an H100: DRAM, one multiprocessor's path to it, and its path to L2.
constexpr double kBytesPerMicrosecond = 3e6, kBlockBytesPerMicrosecond = 26e3;
constexpr double kExchangedBytesPerMicrosecond = 40e3;

// What a slab's edges cost in each row, if they lie between cache lines, bursts, sectors or none.
double edge_bytes(int64_t alignment) {
  return alignment % 128 == 0 ? 4 : alignment % 64 == 0 ? 20 : alignment % 32 == 0 ? 24 : 80;
}

Shape shape_of(const Problem& p) {
  const int span = p.channels_last ? 1 : p.inner.value;
  Shape s{p.dtype, p.result_dtype, p.backward,
          int(std::gcd(p.widest_access(true), p.channels * span)), span};
  for (int i = 0; i < kMaxCoefficients; ++i) {
    if (p.dcoefficients[i]) s.summed_pairs = i / 2 + 1;
    if (p.dinput_coefficients[i]) s.summed_input_pairs = i / 2 + 1;
  }
  s.sums_dx = bool(p.dinput_bias);
  s.has_residual = bool(p.epilogue.residual), s.residual_is_y = p.affine_weight == 0;
  s.has_dskip = bool(p.dskip), s.wants_dx = bool(p.dx), s.wants_dresidual = bool(p.dresidual);
  return s;
}

double microseconds(const Problem& p, const Shape& s, const Layout& l) {
  const int passes = 2 + p.backward, piece = l.vectors * s.x_bytes();
  const int64_t row = p.channels * s.span * size_of(p.dtype);
  const double edge = l.slabs > 1 ? edge_bytes(std::gcd(piece, row)) : 0;
  const double memory =
      double(p.positions / s.span) * row * (1 + edge / piece) / kBytesPerMicrosecond;
  const double busiest = double(l.steps) * l.lanes * piece / kBlockBytesPerMicrosecond;
  const double exchanged = double(l.parts) * l.vectors * s.vector / s.span * sizeof(float2);
  return passes * greater(memory, busiest) + exchanged / kExchangedBytesPerMicrosecond;
}

}  // namespace

std::optional<Config> choose_config(const Problem& p, const cuda::Device& device,
                                    int64_t workspace_bytes, int slabs) {
  const Shape s = shape_of(p);
  const bool is_batch_norm = p.batch == 1 && p.groups == p.channels && !p.takes_no_mean;
  if (!is_batch_norm || !(p.channels_last || p.is_interleaved())) return {};
  if (s.x_bytes() < kLeastAccessBytes) return {};
  const int64_t rows = p.positions / s.span, vectors = p.channels * s.span / s.vector,
                part_bytes = s.rounds() * p.channels * sizeof(float2);
  const int64_t most_parts = greater(workspace_bytes / part_bytes, 1);
  const int most_held = (device.shared_bytes_per_block(1) - s.table_bytes()) / s.step_bytes();
  std::optional<Config> best;
  for (Layout l{1}; l.slabs <= device.multiprocessors; ++l.slabs) {
    l.vectors = int(round_up(ceil_div(vectors, l.slabs), s.span / std::gcd(s.span, s.vector)));
    // A thread streams each of a slab's vectors, and one looks after each of its channels.
    if (l.vectors > kThreads || l.vectors * s.vector / s.span > kThreads) continue;
    if (ceil_div(vectors, l.vectors) != l.slabs) continue;
    if (slabs && l.slabs != slabs) continue;
    l.lanes = kThreads / l.vectors;
    const int64_t worthwhile = ceil_div(rows, l.lanes * kLeastSteps);
    l.parts = int(lesser(lesser(worthwhile, most_parts), device.multiprocessors / l.slabs));
    l.steps = int(ceil_div(rows, l.parts * l.lanes));
    l.held = lesser(l.steps, most_held);
    if (!best || microseconds(p, s, l) < microseconds(p, s, best->layout))
      best = {s, l, l.parts > 1 ? l.parts * part_bytes : 0};
  }
  return best;
}

void run(const Problem& p, const Config& config, Workspace workspace, const Context& context) {
  const auto& [s, l, mailbox_bytes] = config;
  void* mailbox = workspace.take(mailbox_bytes);
  const Launch launch{p, mailbox, p.root.as<float>(), int(p.positions / s.span), int(p.channels),
                      l};
  if (mailbox_bytes) fill(mailbox, 0xff, mailbox_bytes, context);
  const cuda::Grid grid{l.slabs * l.parts, kThreads, s.table_bytes() + l.held * s.step_bytes(),
                        l.parts > 1};
  jit::Module::of(config.source(p))->launch("jaxconv_norm_batch", grid, context, &launch);
}

}  // namespace jaxconv::norm::batch
