// Bounds the time that a program on several devices spends on timing plans. XLA ends the process
// if one device keeps the others waiting for 40 seconds.
#pragma once

#include <chrono>

namespace jaxconv::conv {

// A handler cannot tell which program calls it. So choices count as one program's until they pause.
class Allowance {
 public:
  using Time = std::chrono::steady_clock::time_point;

  bool is_left(Time now) const { return has_paused(now) || now - start_ < kMostTuning; }

  // At the start of each choice, and at its end.
  void start(Time now) {
    if (has_paused(now)) start_ = now;
    latest_ = now;
  }
  void end(Time now) { latest_ = now; }

 private:
  // The rest of the 40 seconds is for the last timing, and for the plans that are chosen untimed.
  static constexpr std::chrono::seconds kMostTuning{15};
  // Longer than any wait for a kernel to compile, which lies between two choices.
  static constexpr std::chrono::seconds kPause{10};

  bool has_paused(Time now) const { return now > latest_ + kPause; }

  Time start_, latest_ = Time::min();
};

}  // namespace jaxconv::conv
