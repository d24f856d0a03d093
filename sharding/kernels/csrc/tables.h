// The structs of our kernels for fp32 tables. cpu.py fills them.
// Ids are trusted. Each exported function returns 0, or 1 if it could not allocate its scratch.

#pragma once

#include "../../csrc/vectors.h"

// A state that the shard's optimizer does not have is NULL.
typedef struct {
  float *weights;      // [height, width]
  float *momentum;     // [height, width]
  float *squares;      // [height, width]
  float *row_squares;  // [height]
  int64_t height, width;
  int64_t top;  // its first row, among its table's
} Shard;

// The bags that this rank looks up. See `Bags` in bags.py.
typedef struct {
  const int64_t *starts;     // [shards + 1], into the bags
  const int64_t *offsets;    // [bags + 1], into ids and scales
  const int64_t *positions;  // [bags]: where each bag's vector, or its gradient, is in the message
  const int64_t *ids;
  const float *scales;  // or NULL
} Bags;
