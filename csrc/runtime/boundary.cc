#include "runtime/boundary.h"

#include <sys/mman.h>

#include "runtime/memory.h"

namespace jaxconv {
namespace {

// XLA's large results are often fresh memory, and faulting it in 4 KB at a time costs more than a
// memory-bound kernel does. This is only advice, so a failure does not matter.
void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = round_up(reinterpret_cast<uintptr_t>(data), kHugePage);
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Of the widest access and of TMA. The CPU's kernels need only an element's.
constexpr uintptr_t kCudaAlignment = 16;

struct Extent {
  uintptr_t begin, end;

  Extent(const Call& call, const Buffer& buffer)
      : begin(reinterpret_cast<uintptr_t>(call.address(buffer))),
        end(begin + call.signature.shards * buffer.bytes()) {}

  int64_t bytes() const { return end - begin; }
  bool overlaps(const Extent& other) const {
    return greater(begin, other.begin) < lesser(end, other.end);
  }
};

bool needs_copy(const Call& call, const Buffer& buffer, Platform platform) {
  const Extent extent(call, buffer);
  if (platform == Platform::kCuda && extent.bytes() && extent.begin % kCudaAlignment) return true;
  const auto& all = call.signature.buffers;
  return buffer.is_result && std::any_of(all.begin(), all.end(), [&](const Buffer& other) {
           return !other.is_result && extent.overlaps({call, other});
         });
}

// Shards run one after the other, so they all use the first one's workspace.
void run_shards(const RunShard& run, Call call, const Context& context) {
  const auto& buffers = call.signature.buffers;
  for (int64_t shard = 0; shard < call.signature.shards; ++shard) {
    for (size_t i = 0; shard && i < buffers.size(); ++i) {
      if (buffers[i].name != "workspace")
        call.addresses[i] = static_cast<char*>(call.addresses[i]) + buffers[i].bytes();
    }
    run(call, context);
  }
}

}  // namespace

void run_on_views(const RunShard& run, const Call& call, const Context& context) {
  const auto& buffers = call.signature.buffers;
  Call own = call;
  std::vector<Loan> copies;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const int64_t bytes = Extent(call, buffers[i]).bytes();
    if (needs_copy(call, buffers[i], context.platform)) {
      own.addresses[i] = copies.emplace_back(i, bytes, context).data();
      if (!buffers[i].is_result) copy(own.addresses[i], call.addresses[i], bytes, context);
    }
    if (buffers[i].is_result && context.platform == Platform::kCpu)
      prefer_huge_pages(own.addresses[i], bytes);
  }
  run_shards(run, own, context);
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i].is_result && own.addresses[i] != call.addresses[i])
      copy(call.addresses[i], own.addresses[i], Extent(call, buffers[i]).bytes(), context);
  }
}

}  // namespace jaxconv
