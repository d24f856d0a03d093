// The router for fp32 sums. See routers/cpu.py, which calls it, route.py for the words, and
// routers/protocol.py for the format of the messages.
// Each exported function returns 0, or 1 if it could not allocate its scratch.

#pragma once

#include "../../csrc/vectors.h"

// These four mirror `Route` in route.py.
typedef struct {
  int64_t rows, hashed, remote, dim, column;
  int64_t first_bucket, stripes, first_block, blocks, first_shard;
} Feature;

typedef struct {
  int64_t column, width;
} Block;

typedef struct {
  int64_t bucket, width;
} FeatureShard;

typedef struct {
  int64_t feature_count, bucket_count, ranks, id_words, pooled, output_width;
  int64_t replicated_start, replicated_stop;
  const Feature *features;
  const int64_t *bucket_tops;
  const Block *blocks;
  const FeatureShard *feature_shards;
  const int64_t *shard_numbers, *owner_starts;
  int64_t local_feature_shards, local_shards;
  const int64_t *local_widths, *local_starts;
} Route;

// One vector that is added to a bag of the output: that of request `index` in a stripe's bucket.
typedef struct {
  int32_t stripe, index;
} Term;

typedef struct {
  int32_t requests, ids;
} BucketSize;

typedef struct {
  int64_t id_count;
  int64_t first_id;  // in the batch
  int64_t first_term;  // it has room for a term for each id
  int64_t output_start;  // the position of its first vector in the output
  int64_t fetches;  // it asks for distinct ids, and so has a term for each id
} FeatureState;

// A batch, cut into requests. Without pooling, each id is a bag of its own, with one term.
typedef struct {
  int64_t samples;
  const float *weights;  // [the batch's ids], or NULL
  FeatureState *features;
  BucketSize *bucket_sizes;  // [buckets + 1]
  int64_t *vector_starts;  // [feature shards + 1], into the messages of vectors
  int32_t *term_ends;  // [features, samples] if pooled: where each bag's terms end
  Term *terms;
} Buckets;
