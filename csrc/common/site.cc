#include "common/site.h"

#include <cstdlib>
#include <cstring>

#include "common/cpu/pages.h"
#include "common/cuda/services.h"

namespace jaxconv {
namespace {

template <class Body>
void for_results(const Call& call, Body&& body) {
  for (const Buffer& buffer : call.signature.buffers) {
    if (buffer.is_result && buffer.bytes()) body(call.address(buffer), buffer.bytes());
  }
}

// With JAXCONV_POISON set, results and workspace start as NaN, so that what is never written shows.
void poison_if_asked(const Call& call, const Context& context) {
  static const bool asked = getenv("JAXCONV_POISON");
  if (!asked) return;
  for_results(call, [&](void* data, int64_t bytes) {
    if (context.platform == Platform::kCuda)
      cuda::fill(data, 0xff, bytes, context);
    else
      std::memset(data, 0xff, bytes);
  });
}

// Shards run one after the other, so they all use the first one's workspace.
void next_shard(Call& call) {
  for (size_t i = 0; i < call.addresses.size(); ++i) {
    const Buffer& buffer = call.signature.buffers[i];
    if (buffer.name != "workspace")
      call.addresses[i] = static_cast<char*>(call.addresses[i]) + buffer.bytes();
  }
}

}  // namespace

void Site::prepare(const Target& target, const Signature& signature, int device,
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

void run_shards(const Target& target, Call call, const Context& context) {
  const int64_t shards = call.signature.shards;
  if (context.platform == Platform::kCpu) {
    for_results(call,
                [&](void* data, int64_t bytes) { cpu::prefer_huge_pages(data, shards * bytes); });
  }
  for (int64_t i = 0; i < shards; ++i) {
    if (i) next_shard(call);
    poison_if_asked(call, context);
    target.run(call, context);
  }
}

}  // namespace jaxconv
