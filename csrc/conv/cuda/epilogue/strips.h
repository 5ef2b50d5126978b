// How the epilogue's own kernels cut up y, as [rows][channels]. Host and device code.
#pragma once

#include "device/dtype.h"
#include "device/stages.h"

namespace jaxconv::conv::strips {

inline constexpr int kThreads = 256;
inline constexpr int kBlocks = 3;  // on a multiprocessor, which the registers must allow
inline constexpr int kRowsInFlight = 4;

// What a kernel is compiled for. Every field is as large as an int.
struct Shape {
  DType dtype;
  int is_backward;
  int vector;  // channels of an access
  int stages;
};

// A block owns a strip of columns, and one part of a *segment*: rows that share an instance of
// every parameter.
struct Launch {
  Epilogue epilogue;
  const void* dy;
  void *z, *y;  // Going backward, dz is written to z.
  // [segment][part][channel], for the bias and then each coefficient. Null if it is not wanted.
  float* sums[1 + kMaxCoefficients];
  int64_t channels, positions;
  int columns, lanes, strips;
  int64_t segments, segment_rows, parts;

  int64_t rows_of_sums() const { return segments * parts; }
};

}  // namespace jaxconv::conv::strips
