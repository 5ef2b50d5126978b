// A pass's work for its neighbours where its plan does not do it: on a CPU, or in a program that
// was lowered for another GPU. The memory is borrowed.
#pragma once

#include <functional>

#include "conv/planner.h"
#include "runtime/memory.h"

namespace jaxconv::conv {

// `run` does the rest of the step, on the tensors that it is given.
void run_apart(const Problem& problem, const Step& step, const Context& context,
               const std::function<void(const Tensors&)>& run);

// A copy of the kernel.
WorkspaceOrLoan standardised_apart(const Problem& problem, const Context& context);

}  // namespace jaxconv::conv
