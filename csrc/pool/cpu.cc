// Runs the threads of windows.h on the CPU, a stretch of them to each task.
#include <array>

#include "device/cpu/parallel.h"
#include "device/cpu/scalars.h"
#include "pool/windows.h"

namespace jaxconv::pool {
namespace {

constexpr int kThreadsPerTask = 4096;

template <class T, int kSize>
struct Memory {
  static constexpr int kVector = kSize;
  using Real = cpu::RealOf<T>;
  using Values = std::array<Real, kSize>;

  static JAXCONV_INLINE Values load(const void* from, int64_t index) {
    Values values;
    for (int c = 0; c < kSize; ++c)
      values[c] = Real(static_cast<const T*>(from)[index * kSize + c]);
    return values;
  }
  static JAXCONV_INLINE void store(void* to, int64_t index, const Values& values) {
    for (int c = 0; c < kSize; ++c) static_cast<T*>(to)[index * kSize + c] = T(values[c]);
  }

  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  static JAXCONV_INLINE uint64_t load_choices(const void* from, int64_t index) {
    uint64_t choices = 0;
    std::memcpy(&choices, static_cast<const char*>(from) + index * kSize, kSize);
    return choices;
  }
  static JAXCONV_INLINE void store_choices(void* to, int64_t index, uint64_t choices) {
    std::memcpy(static_cast<char*>(to) + index * kSize, &choices, kSize);
  }
};

}  // namespace

void run_on_cpu(const Problem& p, const Context& context) {
  const Windows windows(p);
  cpu::with_dtype(p.dtype, [&](auto element) {
    with_thread<Memory, typename decltype(element)::Type>(p, [&](auto thread) {
      cpu::parallel_for(context, ceil_div(windows.count, kThreadsPerTask), [&](int64_t task) {
        const Windows own = windows;  // No store can change a copy, so it stays in registers.
        const int first = int(task) * kThreadsPerTask;
        for (int index = first; index < lesser(first + kThreadsPerTask, own.count); ++index)
          typename decltype(thread)::Type(own, index).run();
      });
    });
  });
}

}  // namespace jaxconv::pool
