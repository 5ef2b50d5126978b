#pragma once

#include "runtime/target.h"

namespace jaxconv::conv {

extern const Target kForward, kBackward;

}  // namespace jaxconv::conv
