// Sums the vectors that have come back into a lookup's output, and takes its gradient apart.

#include "routing.h"

#if HAS_KERNELS

#define LEAD_FLOATS 512  // rows of the output or of its gradient are prefetched this far ahead
#define TERM_LEAD 16     // and a fetched row, or its gradient, this many terms early

// The terms of one block of a feature, and where its vectors are.
typedef struct {
  int64_t bags, count;
  int64_t start, stride;  // of its vectors in the output
  int64_t fetches;
  const int32_t *term_ends;  // [bags], or NULL if each bag has one term
  const Term *terms;         // [count]
  const float *weights;      // of the terms, or NULL
  float *const *vectors;     // [stripes], with a step of `blocks`: the first vector of each
  int64_t blocks;
} Terms;

// The first vector of each feature shard, in the order of `shard_numbers`. The caller frees it.
static float **find_vectors(const Route *route, const Buckets *buckets, const Span *message) {
  const Feature *last = route->features + route->feature_count - 1;
  int64_t count = last->first_shard + last->stripes * last->blocks;
  float **vectors = malloc(count * sizeof(float *));
  for (int64_t entry = 0; vectors && entry < count; entry++) {
    const int64_t *span = buckets->vector_starts + route->shard_numbers[entry];
    vectors[entry] = span[1] > span[0] ? address_in(&message, span[0]) : NULL;
  }
  return vectors;
}

INLINE Terms terms_of(const Route *route, const Buckets *buckets, float *const *vectors, int64_t f,
                      int64_t b, int64_t row_stride) {
  const Feature *feature = route->features + f;
  FeatureState state = buckets->features[f];
  Terms terms = {
      .bags = route->pooled ? buckets->samples : state.id_count,
      .start = state.output_start + route->blocks[feature->first_block + b].column,
      .stride = route->pooled ? row_stride : feature->dim,
      .fetches = state.fetches,
      .term_ends = route->pooled ? buckets->term_ends + f * buckets->samples : NULL,
      .terms = buckets->terms + state.first_term,
      .weights = state.fetches && buckets->weights ? buckets->weights + state.first_id : NULL,
      .vectors = vectors + feature->first_shard + b,
      .blocks = feature->blocks,
  };
  terms.count = terms.term_ends && terms.bags ? terms.term_ends[terms.bags - 1] : terms.bags;
  return terms;
}

INLINE float *vector_of(Terms terms, int64_t t, int64_t width) {
  Term term = terms.terms[t];
  return terms.vectors[term.stripe * terms.blocks] + term.index * width;
}

INLINE float *vector_ahead(Terms terms, int64_t t, int64_t width) {
  return vector_of(terms, MIN(t + TERM_LEAD, terms.count - 1), width);
}

INLINE void prefetch_row(Terms terms, int64_t width, const float *matrix, int64_t bag) {
  int64_t ahead = MIN(bag + 1 + LEAD_FLOATS / MAX(width, LINE_FLOATS), terms.bags - 1);
  prefetch(matrix + terms.start + ahead * terms.stride, width);
}

INLINE void assemble_block(Terms terms, int64_t width, float *output) {
  int64_t first = 0;
  for (int64_t bag = 0; bag < terms.bags; bag++) {
    int64_t end = terms.term_ends ? terms.term_ends[bag] : bag + 1;
    float *out = output + terms.start + bag * terms.stride;
    prefetch_row(terms, width, output, bag);
#define ASSEMBLE_STRIP(left, columns)                                         \
  do {                                                                        \
    Sum sum;                                                                  \
    clear_sum(&sum, columns);                                                 \
    for (int64_t t = first; t < end; t++) {                                   \
      prefetch(vector_ahead(terms, t, width) + left, columns);                \
      float weight = terms.weights ? terms.weights[t] : 1;                    \
      add_to_sum(&sum, columns, vector_of(terms, t, width) + left, weight);   \
    }                                                                         \
    store_sum(&sum, columns, out + left);                                     \
  } while (0)
    FOR_STRIPS(width, ASSEMBLE_STRIP);
    first = end;
  }
}

// Sums each bag's terms into `output`, which if pooled has `stride` floats a sample.
EXPORTED int assemble(const Route *route, const Buckets *buckets, float *message, float *output,
                      int64_t stride, int64_t threads) {
  float **vectors = find_vectors(route, buckets, &(Span){0, INT64_MAX, message});
  if (!vectors) return 1;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1)
  for (int64_t f = 0; f < route->feature_count; f++)
    for (int64_t b = 0; b < route->features[f].blocks; b++) {
      Terms terms = terms_of(route, buckets, vectors, f, b, stride);
#define ASSEMBLE(width) assemble_block(terms, width, output)
      BY_WIDTH(route->blocks[route->features[f].first_block + b].width, ASSEMBLE)
    }
  free(vectors);
  return 0;
}

// A stripe's requests are numbered as they first occur, so the term that has its next number is
// the first to reach that vector. written: scratch, [stripes], of zeros.
INLINE void scatter_block(Terms terms, int64_t width, const float *gradient, float scale,
                          int32_t *written) {
  int64_t t = 0;
  for (int64_t bag = 0; bag < terms.bags; bag++) {
    const float *restrict row = gradient + terms.start + bag * terms.stride;
    prefetch_row(terms, width, gradient, bag);
    for (int64_t end = terms.term_ends ? terms.term_ends[bag] : bag + 1; t < end; t++) {
      prefetch(vector_ahead(terms, t, width), width);
      float *restrict vector = vector_of(terms, t, width);
      float factor = terms.weights ? scale * terms.weights[t] : scale;
      Term term = terms.terms[t];
      if (terms.fetches && term.index < written[term.stripe]) {
        for (int64_t j = 0; j < width; j++) vector[j] += factor * row[j];
      } else {
        for (int64_t j = 0; j < width; j++) vector[j] = factor * row[j];
        written[term.stripe] = term.index + 1;
      }
    }
  }
}

// The transpose of `assemble`, times a scale: fills `message` from the output's `gradient`.
EXPORTED int scatter_gradient(const Route *route, const Buckets *buckets, const Span *message,
                              const float *gradient, int64_t stride, const double *scale,
                              int64_t threads) {
  float **vectors = find_vectors(route, buckets, message);
  int32_t *written_by_bucket = malloc(route->bucket_count * sizeof(int32_t));
  int failed = !vectors || !written_by_bucket;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1)
  for (int64_t f = 0; f < (failed ? 0 : route->feature_count); f++)
    for (int64_t b = 0; b < route->features[f].blocks; b++) {
      const Feature *feature = route->features + f;
      Terms terms = terms_of(route, buckets, vectors, f, b, stride);
      int32_t *written = written_by_bucket + feature->first_bucket;
      memset(written, 0, feature->stripes * sizeof(int32_t));
#define SCATTER(width) scatter_block(terms, width, gradient, *scale, written)
      BY_WIDTH(route->blocks[feature->first_block + b].width, SCATTER)
    }
  free(vectors);
  free(written_by_bucket);
  return failed;
}

#endif
