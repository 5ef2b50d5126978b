#pragma once

#include "common/target.h"

namespace jaxconv::norm {

extern const Target kForward, kBackward;

}  // namespace jaxconv::norm
