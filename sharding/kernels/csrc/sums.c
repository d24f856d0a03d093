// Measures gradients, and writes out their sums by row.

#include <math.h>

#include "visit.h"

#if HAS_KERNELS

static void read_count(const Chunk *chunk, const void *context) { *chunk->result += chunk->count; }

// Fills counts [shards] with the number of rows that a visit finds.
EXPORTED int count_rows(const Gradients *gradients, double *counts, int64_t threads) {
  return visit(gradients, (Reader){read_count, NULL, 0}, counts, threads);
}

static void read_norm(const Chunk *chunk, const void *context) {
  double order = *(const double *)context;
  int64_t width = chunk->shard->width;
  double result = *chunk->result;
  if (order == 2) {
    for (int64_t i = 0; i < chunk->count; i++)
      result += sum_of_squares(chunk->sums + i * width, width);
  } else {
    for (int64_t j = 0; j < chunk->count * width; j++) {
      double size = fabsf(chunk->sums[j]);
      if (order == INFINITY) {
        result = isnan(size) ? INFINITY : MAX(result, size);
      } else {
        result += order == 1 ? size : pow(size, order);
      }
    }
  }
  *chunk->result = result;
}

// See `JointGradient.norm_terms` in tables/joint.py. order: [1]. terms: [shards].
EXPORTED int norm_terms(const Gradients *gradients, const double *order, double *terms,
                        int64_t threads) {
  return visit(gradients, (Reader){read_norm, order, READS_SUMS}, terms, threads);
}

static void read_into_dense(const Chunk *chunk, const void *context) {
  Dense dense = ((const Dense *)context)[chunk->number];
  int64_t width = chunk->shard->width;
  for (int64_t i = 0; i < chunk->count; i++) {
    float *restrict row = dense.sums + chunk->rows[i] * width;
    for (int64_t j = 0; j < width; j++) row[j] += chunk->sums[i * width + j];
    dense.touched[chunk->rows[i]] = 1;
  }
}

// Adds the passes to the dense buffers.
EXPORTED int add_to_dense(const Gradients *gradients, int64_t threads) {
  return visit(gradients, (Reader){read_into_dense, gradients->dense, READS_SUMS}, NULL, threads);
}

typedef struct {
  int64_t *rows;
  float *sums;
} Listing;

static void read_into_list(const Chunk *chunk, const void *context) {
  const Listing *out = context;
  int64_t width = chunk->shard->width;
  memcpy(out->rows + chunk->first, chunk->rows, chunk->count * sizeof(int64_t));
  memcpy(out->sums + chunk->first * width, chunk->sums, chunk->count * width * sizeof(float));
}

// For one shard, fills rows [rows visited] and sums [rows visited, width].
EXPORTED int list_rows(const Gradients *gradients, int64_t *rows, float *sums, int64_t threads) {
  Listing out = {rows, sums};
  return visit(gradients, (Reader){read_into_list, &out, READS_SUMS}, NULL, threads);
}

#endif
