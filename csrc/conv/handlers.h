#pragma once

#include "common/target.h"

namespace jaxconv::conv {

extern const Target kForward, kBackward;

}  // namespace jaxconv::conv
