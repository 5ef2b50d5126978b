// The XLA FFI handlers of all targets.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "runtime/target.h"

namespace jaxconv {

struct Handlers {
  std::string name;  // of the custom call
  const Target* target;
  void* instantiate;
  void* cuda_initialize;
  void* cuda_execute;
  void* cpu_execute;
};

const std::vector<Handlers>& all_handlers();

// XLA must know this type before any handler: it is the state that they keep for each call.
struct StateType {
  const char* name;
  void *id, *info;
};

StateType state_type();

// The version of the FFI headers that the handlers were compiled with.
std::pair<int, int> ffi_version();

}  // namespace jaxconv
