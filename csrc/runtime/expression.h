// The stored form of a program's steps: the custom calls' attribute `expression`.
//
// It is the format's version, the steps, and the results, with semicolons between. Operands are the
// numbers of earlier values: 0 for z, 1 for dy, 2 to 5 for the coefficients, and from 6 on the
// steps. A constant is the bits of a float32. So x + sin(a * x) is
//
//   1; mul 2 0; sin 6; add 0 7; return 8
#pragma once

#include <string_view>

#include "device/program.h"

namespace jaxconv {

// It checks everything. `coefficients` are those that the call has.
Program parse_expression(std::string_view text, int coefficients, bool is_backward);

}  // namespace jaxconv
