#pragma once

#include <functional>
#include <string>

namespace jaxconv::jit {

// What `make` returns for `key`, kept in `folder` for any process. An entry is written whole or not
// at all, a damaged one is made again, and a folder that cannot be written only costs time.
std::string cached_on_disk(const std::string& folder, const std::string& key,
                           const std::function<std::string()>& make);

}  // namespace jaxconv::jit
