#include "runtime/site.h"

#include "runtime/boundary.h"
#include "testing/hooks.h"

namespace jaxconv {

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

void Site::run(const Target& target, const Call& call, Context context) {
  context.belongings = &belongings_;
  if (!testing::run_displaced(target, call, context)) run_on_views(target, call, context);
}

}  // namespace jaxconv
