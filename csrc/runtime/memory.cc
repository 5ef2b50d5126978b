#include "runtime/memory.h"

#include <cstring>

#include "device/cuda/services.h"
#include "runtime/site.h"

namespace jaxconv {
namespace {

constexpr int kWorkspaceSlot = -2;  // The boundary's slots are not negative.

}  // namespace

// XLA's pool is ordered by the stream, so memory may go back as soon as its work is queued. But a
// CUDA graph replays its address, so a captured call keeps it.
Loan::Loan(int64_t slot, int64_t bytes, const Context& context) {
  auto allocate = [&] { return context.allocate(bytes); };
  if (context.platform == Platform::kCpu)
    data_.reset(new char[bytes], std::default_delete<char[]>());
  else if (cuda::is_capturing(context))
    data_ = context.belongings->get<char>({cuda::current_ordinal(), slot}, allocate);
  else
    data_ = allocate();
}

WorkspaceOrLoan::WorkspaceOrLoan(Workspace declared, int64_t bytes, const Context& context, int use)
    : workspace(declared) {
  if (bytes > declared.bytes())
    workspace = {loan_.emplace(kWorkspaceSlot - use, bytes, context).data(), bytes};
}

void copy(void* to, const void* from, int64_t bytes, const Context& context) {
  if (context.platform == Platform::kCuda) return cuda::copy(to, from, bytes, context);
  std::memcpy(to, from, bytes);
}

void fill(void* data, int byte, int64_t bytes, const Context& context) {
  if (context.platform == Platform::kCuda) return cuda::fill(data, byte, bytes, context);
  std::memset(data, byte, bytes);
}

}  // namespace jaxconv
