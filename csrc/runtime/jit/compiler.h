// Compiles a kernel for the problem at hand, with NVRTC. It needs no GPU.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <tuple>
#include <vector>

#include "device/stages.h"

namespace jaxconv::jit {

// A header of csrc that defines kernels. It sees the constants as JAXCONV_CONSTANTS, which
// initialises a struct of integers and enums, and the program likewise as JAXCONV_PROGRAM.
struct Source {
  std::string header;
  std::vector<int> constants, program;
  std::string definitions = {};  // Any other macros. Nothing in them comes from a user.

  auto fields() const { return std::tie(header, constants, program, definitions); }
  bool operator<(const Source& other) const { return fields() < other.fields(); }
};

// For a struct whose fields are all as large as an int.
template <class Struct>
std::vector<int> fields_of(const Struct& value) {
  static_assert(std::has_unique_object_representations_v<Struct>);
  std::vector<int> fields(sizeof(Struct) / sizeof(int));
  std::memcpy(fields.data(), &value, sizeof(Struct));
  while (!fields.empty() && !fields.back()) fields.pop_back();  // as an initialiser may
  return fields;
}

// A line that defines a macro as such fields.
std::string define(const char* macro, const std::vector<int>& fields);

// device/cuda/activator.cuh reads both activations.
template <class Constants>
Source source_of(const char* header, const Constants& constants, const Program& program = {},
                 const InputActivation& prologue = {}) {
  Source source{header, fields_of(constants), fields_of(program)};
  if (prologue.activates())
    source.definitions = define("JAXCONV_PROLOGUE", fields_of(prologue.program)) +
                         define("JAXCONV_DERIVATIVE", fields_of(prologue.derivative));
  return source;
}

// From now on, every kernel is compiled afresh, and its source and PTX are written to `folder`.
void dump_to(std::string folder);

// Why nothing can be compiled for that compute capability; empty if it can.
std::string check(int architecture);

// True until a check has failed. Without a GPU, a program is planned for a machine that has NVRTC.
bool is_available();
// For the tests.
void set_available(bool is_so);

// Machine code, from the disk cache if it is there.
std::string compile(const Source& source, int architecture);

// In the background, for the current GPU. It may unload idle modules, so not during a capture.
void start_compiling(const Source& source);

// Drops what waits, and finishes the rest. It must precede `exit`, and be no handler of it: NVRTC
// registers destructors as it compiles, and those would run first.
void stop_compiling();

// Loaded or not.
int64_t module_count();

}  // namespace jaxconv::jit
