#pragma once

#include "runtime/target.h"

namespace jaxconv::norm {

extern const Target kForward, kBackward;

}  // namespace jaxconv::norm
