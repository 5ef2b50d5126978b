// Stands in for the header of that name in csrc.
#pragma once

#include <map>

#include "device/cuda/numeric.cuh"

namespace jaxconv::cuda {

struct Float8 {
  uint8_t bits;

  explicit Float8(float value) {
    const int exponent = value ? std::clamp(std::ilogb(value), -6, 9) : -6;
    const double steps = std::nearbyint(std::ldexp(std::fabs(value), 3 - exponent));
    bits = std::isnan(value)
               ? 0x7f
               : std::signbit(value) << 7 | int(min((exponent + 6) * 8 + steps, 126.));
  }

  explicit operator float() const {
    const int exponent = bits >> 3 & 15, fraction = bits & 7;
    const float size = (fraction + (exponent ? 8 : 0) << max(exponent, 1)) * 0x1p-10f;
    return (bits & 0x7f) == 0x7f ? NAN : bits >> 7 ? -size : size;
  }

  static uint32_t quad(float a, float b, float c, float d) {
    return __builtin_bit_cast(uint32_t, std::array{Float8(a), Float8(b), Float8(c), Float8(d)});
  }
};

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

  void sync() const { emulator::meet(number, threads); }
  bool all(bool holds) const { return emulator::meet(number, threads, holds); }
};

template <int kOld, int kNew>
void set_registers() {}

inline uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
  auto magnitude = [](uint32_t bits) { return (bits &= 0x7fff) > 0x7c00 ? 0 : bits; };
  return max(magnitude(a), magnitude(b)) | max(magnitude(a >> 16), magnitude(b >> 16)) << 16;
}

inline void fence_async_proxy() {}

}  // namespace jaxconv::cuda
