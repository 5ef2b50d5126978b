// Makes calls harder than XLA usually does, for the tests. Each hook replaces a part of the
// library, which knows nothing of them. jaxconv/_native.pyi describes them.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "runtime/call.h"

namespace jaxconv::testing {

// JAXCONV_POISON, JAXCONV_GPU_CAPABILITY and JAXCONV_GPU_MPS.
void apply_environment();

void displace_buffers(unsigned seed);
bool is_executing();
void force_plans(const std::string& prefix, unsigned rank);
void withhold_memory(bool is_withheld);
std::vector<bool> may_be_timed(const std::vector<std::pair<int, int>>& choices);
std::vector<std::string> engines_with_plans(const Call& call);
std::vector<std::string> hold_plans(const Call& call);
std::set<std::string> launched_kernels();

}  // namespace jaxconv::testing
