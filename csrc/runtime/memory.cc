#include "runtime/memory.h"

#include <cstring>

#include "device/cuda/services.h"
#include "runtime/site.h"

namespace jaxconv {
namespace {

constexpr int kWorkspaceSlot = -2;  // The boundary's slots are not negative.

struct DeviceMemory {
  std::shared_ptr<char> data;
  std::mutex mutex;
};

}  // namespace

// On a GPU it stays with the call, since a CUDA graph may replay its address. A graph's launch does
// not take the lock, so captured and direct launches each have their own.
Loan::Loan(int64_t slot, int64_t bytes, const Context& context) {
  if (context.platform == Platform::kCpu) {
    data_.reset(new char[bytes], std::default_delete<char[]>());
    return;
  }
  const auto memory = context.belongings->get<DeviceMemory>(
      {cuda::current_ordinal(), cuda::is_capturing(context), slot},
      [&] { return std::shared_ptr<DeviceMemory>(new DeviceMemory{cuda::allocate(bytes)}); });
  memory->mutex.lock();
  data_.reset(memory->data.get(), [memory](char*) { memory->mutex.unlock(); });
}

WorkspaceOrLoan::WorkspaceOrLoan(Workspace declared, int64_t bytes, const Context& context)
    : workspace(declared) {
  if (bytes > declared.bytes())
    workspace = {loan_.emplace(kWorkspaceSlot, bytes, context).data(), bytes};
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
