// A visit sums the gradient of each shard by row, and hands the rows over a few at a time.

#pragma once

#include "tables.h"

// One backward pass.
typedef struct {
  Bags bags;
  const float *gradient;  // of the message of the bags' sums
  const int64_t *numbers;  // [the visit's shards]: the number of each among the shards of `bags`
  int64_t padding;         // a row of the table that gets no gradient, or -1
} Pass;

// See `DenseGradient` in tables/gradient.py.
typedef struct {
  float *sums, *touched;
} Dense;

// The gradients of some shards: in their passes, or with no passes in their dense buffers.
typedef struct {
  const Shard *shards;  // [count]
  int64_t count;
  const Pass *passes;  // [pass_count]
  int64_t pass_count;
  const Dense *dense;     // [count], or NULL
  const double *factors;  // [count], or NULL: by which each gradient is multiplied
  int64_t every_row;      // rows with no gradient are visited too, with one of zeros
} Gradients;

#define CHUNK 8  // rows that are handed over at a time

// Some of the rows that a visit finds in a shard, in ascending order.
typedef struct {
  const Shard *shard;
  int64_t number;  // of the shard, among the visit's
  int64_t first;   // how many of its rows came before these
  int64_t count;
  int64_t rows[CHUNK];
  float *sums;  // [count, width]: their gradients, which the reader may change
  double *result;  // the shard's, which starts at 0
} Chunk;

enum { READS_SUMS = 1, READS_WEIGHTS = 2, READS_STATE = 4 };

typedef struct {
  void (*read)(const Chunk *chunk, const void *context);
  const void *context;
  int reads;  // what to sum, and what to prefetch
} Reader;

// results: [count], or NULL. Threads share the shards, so each one's sums have a fixed order.
int visit(const Gradients *gradients, Reader reader, double *results, int64_t threads);

// In an order that is the same for all widths of register: copies of a table must round alike.
INLINE float sum_of_squares(const float *values, int64_t count) {
  typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
  Eight sums = {0};
  int64_t j = 0;
  for (; j + 8 <= count; j += 8) sums += *(const Eight *)(values + j) * *(const Eight *)(values + j);
  typedef int32_t Order __attribute__((vector_size(32)));
  sums += __builtin_shuffle(sums, (Order){4, 5, 6, 7, 0, 1, 2, 3});
  sums += __builtin_shuffle(sums, (Order){2, 3, 0, 1, 6, 7, 4, 5});
  float sum = sums[0] + sums[1];
  for (; j < count; j++) sum = __builtin_fmaf(values[j], values[j], sum);
  return sum;
}
