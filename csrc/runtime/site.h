// One custom call in a compiled program. A step may have hundreds, and the host handles them all on
// every execution, so each remembers what does not change.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <typeindex>

#include "runtime/target.h"

namespace jaxconv {

// What a call keeps for as long as its program lives. XLA's CUDA graphs live as long, and hold bare
// addresses of memory and of kernels, so whatever they may refer to belongs here.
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

// Any number of threads and devices may use it at once.
class Site {
 public:
  // Calls `decode` until it has succeeded once.
  template <class Decode>
  const Signature& signature(Decode&& decode) {
    const std::lock_guard lock(mutex_);
    if (!signature_) signature_ = decode();
    return *signature_;
  }

  // Does nothing while an earlier preparation on that device holds.
  void prepare(const Target& target, const Signature& signature, int device,
               const Context& context) {
    const int64_t epoch = target.epoch();
    std::unique_lock lock(mutex_);
    const auto found = prepared_epochs_.find(device);
    if (found != prepared_epochs_.end() && found->second == epoch) return;
    lock.unlock();  // Devices tune side by side.
    target.prepare(Call{signature}, context);
    lock.lock();
    prepared_epochs_[device] = epoch;
  }

  Belongings belongings;

 private:
  std::mutex mutex_;
  std::optional<Signature> signature_;
  std::map<int, int64_t> prepared_epochs_;  // by device
};

}  // namespace jaxconv
