// Cuts a pass up for the wgmma kernels. Host code: it needs no device.
#pragma once

#include <memory>

#include "conv/dense/cuts.h"
#include "conv/dense/wgmma/layout.h"
#include "conv/engine.h"
#include "device/cuda/device.h"

namespace jaxconv::conv::wgmma {

// How a pass's positions and taps lie in the stream.
struct Stream {
  Layout layout;   // up to its tiles
  int64_t length;  // of a run's, up to its last position that is not idle
  std::vector<Phase> phases;
  std::vector<View> views;
  std::vector<Tap> taps;
};

// The ways to lay one out. They differ in their strips, and in how many taps share a view.
std::vector<Stream> streams_for(const Pass& pass);

struct Cut {
  std::shared_ptr<const Stream> stream;
  Layout layout;

  int64_t partial_bytes() const {
    return layout.partial_rows() * layout.groups * layout.target.channels * layout.partial_floats *
           sizeof(float);
  }
  int64_t workspace_bytes() const {
    return layout.gathers()
               ? layout.packed_bytes() + layout.shared_sums_bytes() + partial_bytes() +
                     layout.scales_bytes()
               : int64_t(layout.split_jobs()) * layout.parts * layout.job_vectors() * 16;
  }
};

// An estimate for the whole pass.
double cycles_of(const Pass& pass, const Cut& cut, const cuda::Device& device);

// Up to `limit` ways to run the pass within the workspace, the most promising first.
std::vector<Rated<Cut>> cuts_for(const Pass& pass, const cuda::Device& device,
                                 int64_t workspace_bytes, int limit);

jit::Source source_of(const Pass& pass, const Cut& cut);
// It starts to compile the kernels.
Plan plan_of(const Pass& pass, const Rated<Cut>& cut);

}  // namespace jaxconv::conv::wgmma
