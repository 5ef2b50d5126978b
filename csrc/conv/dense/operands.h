// What a kernel of either dense engine gets at run time. Host and device code.
#pragma once

#include "conv/neighbours.h"

namespace jaxconv::conv {

// A pass multiplies a *source* tensor, and has a *target* tensor on its other side. *Gathering*
// writes the target. *Correlating* reads it, and writes the kernel's gradient.
struct Operands {
  const void* source;
  void *target, *kernel;
  const void* head;  // of a joined source
  Epilogue epilogue;
  Neighbours neighbours;
  bool overlaps_next;  // The next pass may start beside this one.
  void* partial_sums;  // for those, with a row for each tile
};

}  // namespace jaxconv::conv
