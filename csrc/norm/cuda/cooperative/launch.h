// The cooperative kernels, from the host. Choosing a tiling needs no device.
#pragma once

#include <optional>

#include "device/cuda/device.h"
#include "norm/cuda/cooperative/tiling.h"
#include "norm/engine.h"

namespace jaxconv::norm {

// Choices that a caller may force. Zero leaves each to the rules.
struct Overrides {
  int blocks_per_multiprocessor = 0, slab_groups = 0, subgrid_quarters = 0;
  bool is_alone = false;  // A subgrid is one block, so the launch is not cooperative.
};

// Empty if a group has too many channels for the device, or the workspace is too small.
std::optional<Tiling> choose_tiling(const Problem& problem, const cuda::Device& device,
                                    int64_t workspace_bytes, const Overrides& overrides = {});

cuda::Grid grid_of(const Problem& problem, const Tiling& tiling);

// Entries of the mailbox through which subgrids add up their sums.
int64_t mailbox_entries(const Problem& problem, const Tiling& tiling);
// Rows of partial sums for each parameter gradient.
int64_t partial_rows(const Problem& problem, const Tiling& tiling);
int64_t workspace_bytes(const Problem& problem, const Tiling& tiling);

// The elements of an access.
int vector_size(const Problem& problem);

jit::Source cooperative_source(const Problem& problem);

// Runs all of a problem's kernels with the given tiling.
void run_cooperative(const Problem& problem, const Tiling& tiling, Workspace workspace,
                     const Context& context);

}  // namespace jaxconv::norm
