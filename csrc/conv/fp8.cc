#include "conv/fp8.h"

#include <algorithm>
#include <utility>

#include "conv/backend.h"
#include "conv/candidates.h"
#include "conv/costs.h"

namespace jaxconv::conv {
namespace {

// A smaller gain is not worth the rounding: such layers cost a ResNet-50 the most.
constexpr double kLeastGain = 1.15;
// On smaller maps, a classifier's last pooling no longer averages the rounding away.
constexpr int kLeastPositions = 100;

// Whether the tensor cores would bound the pass in 16 bits, even with its source read once more for
// the scales. That depends on neither the batch nor the platform.
bool is_wide(const Pass& pass) {
  const Geometry& g = pass.geometry;
  const double source = pass.writes == Writes::kInput ? g.output_size() : g.input_size();
  const double bytes = 2 * (source + g.input_size() + g.output_size());
  return g.is_aligned(DType::kBFloat16) && !g.planar &&
         products_of(pass) / pass.batch / kProductsPerMicrosecond > bytes / kBytesPerMicrosecond;
}

}  // namespace

bool has_fp8(Platform platform) {
  const auto& engines = backend_for(platform).engines;
  return std::any_of(engines.begin(), engines.end(), [](const Engine* e) { return e->has_fp8(); });
}

Pass with_fp8_settled(Pass pass, Platform platform) {
  const Fp8 wish = std::exchange(pass.numerics.fp8, Fp8::kNever);
  Pass rounded = pass;
  rounded.numerics.fp8 = Fp8::kAlways;
  if (wish == Fp8::kNever || !rounded.in_fp8() || !is_wide(pass)) return pass;
  const Candidates candidates = candidates_for(rounded, platform);
  const Engine* engine = candidates.tuned.empty() ? candidates.last_resort : candidates.cheapest();
  if (!engine || !engine->has_fp8()) return pass;
  const bool gains = kLeastGain * candidates.cost < candidates_for(pass, platform).cost;
  const bool is_large = pass.geometry.output_positions() >= kLeastPositions;
  return wish != Fp8::kIfFaster || (gains && is_large) ? rounded : pass;
}

}  // namespace jaxconv::conv
