// What one custom call keeps for as long as its program lives. XLA's CUDA graphs live as long, and
// hold bare addresses of memory and of kernels, so whatever they may refer to belongs here.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <typeindex>
#include <vector>

namespace jaxconv {

class Belongings {
 public:
  // The T under `key`. If there is none yet, `make` returns a shared pointer to it.
  template <class T, class Make>
  std::shared_ptr<T> get(std::vector<int64_t> key, Make&& make) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<void>& thing = things_[{typeid(T), std::move(key)}];
    if (!thing) thing = make();
    return std::static_pointer_cast<T>(thing);
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<std::type_index, std::vector<int64_t>>, std::shared_ptr<void>> things_;
};

}  // namespace jaxconv
