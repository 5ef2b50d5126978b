// Failures are exceptions inside the library. ffi/handlers.cc turns them into XLA errors.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace jaxconv {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw std::runtime_error(concat(parts...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

}  // namespace jaxconv
