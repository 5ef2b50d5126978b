// Compiles a kernel for the problem at hand, with NVRTC. It needs no GPU.
#pragma once

#include <string>
#include <vector>

namespace jaxconv::jit {

// A header of csrc that defines a kernel, and the macros that specialise it.
struct Source {
  std::string header, kernel;
  std::vector<std::string> definitions;
};

// The definition of a macro that lists a struct's fields, which may be integers or enums.
std::string initialiser(std::string macro, const std::vector<int64_t>& fields);

// Once, before all else. The first of `libraries` that loads is used, when it is needed.
void configure(std::vector<std::string> libraries, std::string cache_folder);

// Why nothing can be compiled for that compute capability; empty if it can.
std::string check(int architecture);

// True until a check has failed. Without a GPU, a program is planned for a machine that has NVRTC.
bool is_available();

// Such as "13.0"; empty if NVRTC cannot be loaded.
std::string version();

// Machine code, from the disk cache if it is there.
std::string compile(const Source& source, int architecture);

}  // namespace jaxconv::jit
