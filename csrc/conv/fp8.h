// Which passes the option `fp8` applies to. It needs no device.
#pragma once

#include "conv/engine.h"

namespace jaxconv::conv {

// Whether any of the platform's tuned engines has FP8.
bool has_fp8(Platform platform);

// The same pass, with `fp8` either kAlways or kNever.
Pass with_fp8_settled(Pass pass, Platform platform);

}  // namespace jaxconv::conv
