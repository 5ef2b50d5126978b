// Between the buffers that XLA hands over and those that the engines take.
//
// XLA fuses slices and updates into a custom call. So a buffer may be a view of a larger one, with
// no more than its element's alignment, and a result may overlap an operand. Engines rely on whole
// vectors, and read after they have begun to write, so they get a copy of such a buffer. That costs
// what XLA's own slice or update would have.
#pragma once

#include <atomic>

#include "device/context.h"
#include "runtime/call.h"

namespace jaxconv {

using RunShard = std::function<void(const Call&, const Context&)>;

// Runs every shard. `call` has the first one's addresses.
void run_on_views(const RunShard& run, const Call& call, const Context& context);

// What every handler goes through.
inline std::atomic<decltype(&run_on_views)> boundary = run_on_views;

}  // namespace jaxconv
