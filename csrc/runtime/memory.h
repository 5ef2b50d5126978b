// Memory on either platform, outside XLA's buffers.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "device/context.h"
#include "device/workspace.h"

namespace jaxconv {

// Spare memory of a running call. What is queued while it is held has the memory to itself.
class Loan {
 public:
  // Each `slot` of a call always asks for the same size.
  Loan(int64_t slot, int64_t bytes, const Context& context);

  char* data() const { return data_.get(); }

 private:
  std::shared_ptr<char> data_;
};

// A call's workspace, or a loan if that is too small: it may have been planned for a kernel that
// cannot be compiled here.
class WorkspaceOrLoan {
 public:
  // Each `use` within a call gets memory of its own.
  WorkspaceOrLoan(Workspace declared, int64_t bytes, const Context& context, int use = 0);

  Workspace workspace;

 private:
  std::optional<Loan> loan_;
};

void copy(void* to, const void* from, int64_t bytes, const Context& context);
void fill(void* data, int byte, int64_t bytes, const Context& context);

}  // namespace jaxconv
