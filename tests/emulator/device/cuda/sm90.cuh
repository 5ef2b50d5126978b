// Stands in for the header of that name in csrc.
#pragma once

#include <map>

#include "device/cuda/numeric.cuh"

namespace jaxconv::cuda {

class Barrier {
 public:
  void initialise(int arrivals) {
    expected_ = pending_ = arrivals, parity_ = 0, late_[this].clear();
  }

  void arrive() {
    if (--pending_ == 0) pending_ = expected_, parity_ ^= 1;
  }

  void arrive_after_copies() {
    emulator::Queue& copies = emulator::self().copies;
    copies.commit();
    arrive_after([&copies] { copies.wait(0); });
  }

  void arrive_with_copy(void* shared, const void* global, int bytes) {
    __syncwarp();
    if (threadIdx.x % kWarp == 0) arrive_after([=] { std::memcpy(shared, global, bytes); });
  }

  void wait(int parity) {
    emulator::wait_until([this, parity] {
      if (parity_ == parity) {
        for (const emulator::Action& action : std::exchange(late_[this], {})) action(), arrive();
      }
      return parity_ != parity;
    });
    __syncwarp();  // A warp's lanes all see the same phase.
  }

 private:
  // At once, or only when somebody waits.
  void arrive_after(emulator::Action action) {
    if (emulator::chance() % 2) return action(), arrive();
    late_[this].push_back(std::move(action));
  }

  static inline std::map<const Barrier*, std::vector<emulator::Action>> late_;
  uint16_t expected_, pending_;
  int parity_;
};

struct NamedBarrier {
  int number, threads;

  void arrive() const { emulator::meet(number, threads, false); }
  void sync() const { emulator::meet(number, threads, true); }
  bool all(bool holds) const { return emulator::meet(number, threads, true, holds); }
};

template <int kOld, int kNew>
void set_registers() {}

inline uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
  auto magnitude = [](uint32_t bits) { return (bits &= 0x7fff) > 0x7c00 ? 0 : bits; };
  return max(magnitude(a), magnitude(b)) | max(magnitude(a >> 16), magnitude(b >> 16)) << 16;
}

inline void fence_async_proxy() {}

}  // namespace jaxconv::cuda
