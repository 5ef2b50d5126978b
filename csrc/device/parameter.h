#pragma once

#include "device/dtype.h"

namespace jaxconv {

// A parameter or its gradient. It has one instance of `size` elements for each run of
// `samples_per_instance` samples: one run for shared weights, several for ensembles, and one per
// sample for FiLM and per-example gradients.
struct Parameter {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t instances = 0;  // 0 if the call lacks this parameter
  int64_t samples_per_instance = 1;
  int64_t size = 0;

  JAXCONV_INLINE explicit operator bool() const { return instances != 0; }

  // The longest runs into which runs of so many samples divide, such that each has one instance.
  JAXCONV_INLINE int64_t shared_by(int64_t samples) const {
    for (int64_t other = *this ? samples_per_instance : 0; other;) {
      const int64_t rest = samples % other;
      samples = other, other = rest;
    }
    return samples;
  }

  // The index of the first element that belongs to `sample`.
  JAXCONV_INLINE int64_t offset(int64_t sample) const {
    return instances == 1 ? 0 : sample / samples_per_instance * size;
  }
};

}  // namespace jaxconv
