// The router for fp32 sums, for x86-64 with AVX2 and FMA. See routers/cpu.py, which calls it,
// route.py for the words, and routers/protocol.py for the format of the messages.
// `bucketize` checks the batch. Each function returns 0, or 1 if it could not allocate its scratch.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if !defined(__x86_64__)
int usable(void) { return 0; }
#else

int usable(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

#pragma GCC target("avx2,fma")

#define INLINE static inline __attribute__((always_inline))
#define LINE_FLOATS 16  // in a cache line
#define LEAD 8  // a row of the output or of its gradient is prefetched this many bags early
#define GOLDEN 0x9E3779B97F4A7C15  // 2^64 over the golden ratio, for multiplicative hashing
#define STRIP 64  // columns that are summed in registers at a time

// With a constant for the usual widths, the compiler unrolls the loops over columns.
#define BY_WIDTH(width, call)   \
  switch (width) {              \
    case 16: call(16); break;   \
    case 32: call(32); break;   \
    case 64: call(64); break;   \
    case 128: call(128); break; \
    default: call(width);       \
  }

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

typedef struct {
  const int64_t *ids;  // [id_count]
  const int64_t *lengths;  // [keys, samples]
  const int64_t *key_of_feature;  // [features]
  int64_t id_count, keys, samples;
} Batch;

// Of one message of ids.
typedef struct {
  int64_t requests, ids, words, values, weighted;
} Counts;

typedef struct {
  int64_t bad_input, output_size, replicated_values;
} Summary;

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

// One feature's part of a batch and of its buckets.
typedef struct {
  Feature route;
  const int64_t *tops;  // [stripes]
  const int64_t *ids;  // [id_count]
  const int64_t *lengths;  // [bags], or NULL if each id is a bag
  int64_t id_count, bags;
  BucketSize *sizes;  // [stripes]
  int32_t *term_ends;  // [bags], or NULL if each id is a bag
  Term *terms;
} Part;

INLINE Part part_of(const Route *route, const Buckets *buckets, const Batch *batch, int64_t f) {
  Feature feature = route->features[f];
  FeatureState state = buckets->features[f];
  int64_t samples = buckets->samples;
  return (Part){
      .route = feature,
      .tops = route->bucket_tops + feature.first_bucket,
      .ids = batch->ids + state.first_id,
      .lengths = route->pooled ? batch->lengths + batch->key_of_feature[f] * samples : NULL,
      .id_count = state.id_count,
      .bags = route->pooled ? samples : state.id_count,
      .sizes = buckets->bucket_sizes + feature.first_bucket,
      .term_ends = route->pooled ? buckets->term_ends + f * samples : NULL,
      .terms = buckets->terms + state.first_term,
  };
}

INLINE int64_t length_of(const Part *part, int64_t bag) {
  return part->lengths ? part->lengths[bag] : 1;
}

// As `splitmix` in splitmix.py.
INLINE uint64_t splitmix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

INLINE int64_t stripe_of(const Part *part, int64_t id) {
  if (part->route.stripes == 1) return 0;
  int64_t row = part->route.hashed ? (int64_t)(splitmix(id) % (uint64_t)part->route.rows) : id;
  int64_t stripe = 0;
  for (int64_t span = part->route.stripes; span > 1; span -= span / 2)
    stripe += part->tops[stripe + span / 2] <= row ? span / 2 : 0;
  return stripe;
}

// Fills key_starts [keys + 1]. Returns whether the lengths cut the batch's ids into bags.
static int find_key_starts(const Batch *batch, int64_t *key_starts) {
  key_starts[0] = 0;
  for (int64_t key = 0; key < batch->keys; key++) {
    const int64_t *lengths = batch->lengths + key * batch->samples;
    uint64_t sum = 0;
    uint64_t any_bits = 0;
    for (int64_t bag = 0; bag < batch->samples; bag++) {
      sum += lengths[bag];
      any_bits |= lengths[bag];
    }
    if (any_bits >> 31) return 0;  // otherwise no sum wraps, as there are under 2^31 lengths
    key_starts[key + 1] = key_starts[key] + sum;
  }
  return key_starts[batch->keys] == batch->id_count;
}

static int ids_in_range(const Part *part) {
  // Of an id and its distance from the last row, one is negative if it is out of range.
  uint64_t last = part->route.rows - 1;
  uint64_t any_bits = 0;
  for (int64_t i = 0; i < part->id_count; i++) any_bits |= part->ids[i] | (last - part->ids[i]);
  return part->route.hashed || !(any_bits >> 63);
}

// Makes a request and a term of each part of a bag that falls in one stripe, and returns their
// number. last_bags: scratch, [stripes].
static int64_t request_bags(const Part *part, int64_t *last_bags) {
  int32_t terms = 0;
  if (part->route.stripes == 1) {
    for (int64_t bag = 0; bag < part->bags; bag++) {
      if (length_of(part, bag)) {
        part->terms[terms] = (Term){0, terms};
        terms++;
      }
      if (part->term_ends) part->term_ends[bag] = terms;
    }
    part->sizes[0] = (BucketSize){terms, part->id_count};
    return terms;
  }
  memset(part->sizes, 0, part->route.stripes * sizeof(BucketSize));
  memset(last_bags, -1, part->route.stripes * sizeof(int64_t));
  int64_t i = 0;
  for (int64_t bag = 0; bag < part->bags; bag++) {
    for (int64_t end = i + length_of(part, bag); i < end; i++) {
      // The term is written in any case, and kept if it is new: a branch would be mispredicted.
      int64_t stripe = stripe_of(part, part->ids[i]);
      int32_t is_new = last_bags[stripe] != bag;
      last_bags[stripe] = bag;
      part->terms[terms] = (Term){stripe, part->sizes[stripe].requests};
      terms += is_new;
      part->sizes[stripe].requests += is_new;
      part->sizes[stripe].ids++;
    }
    if (part->term_ends) part->term_ends[bag] = terms;
  }
  return terms;
}

// Writes to firsts [id_count] the position where each id first occurs. Returns whether there are
// fewer than `limit` distinct ids, and stops once there are not. slots: scratch, [2^bits].
static int find_first_occurrences(const Part *part, int64_t limit, uint32_t *slots, int64_t bits,
                                  int32_t *firsts) {
  uint64_t mask = (1ULL << bits) - 1;
  memset(slots, 0, sizeof(uint32_t) << bits);  // a slot holds a position plus 1, or 0 if empty
  int64_t distinct = 0;
  for (int64_t i = 0; i < part->id_count; i++) {
    uint64_t slot = ((uint64_t)part->ids[i] * GOLDEN) >> (64 - bits);
    while (slots[slot] && part->ids[slots[slot] - 1] != part->ids[i]) slot = (slot + 1) & mask;
    uint32_t is_new = !slots[slot];
    slots[slot] += is_new * (i + 1);
    firsts[i] = slots[slot] - 1;
    distinct += is_new;
    if (distinct == limit) return 0;
  }
  return 1;
}

// Makes a request of each distinct id, and a term of each id.
static void request_distinct_ids(const Part *part, const int32_t *firsts) {
  memset(part->sizes, 0, part->route.stripes * sizeof(BucketSize));
  for (int64_t i = 0; i < part->id_count; i++) {
    int64_t stripe = stripe_of(part, part->ids[i]);
    int32_t is_new = firsts[i] == i;
    part->terms[i] = (Term){stripe, part->sizes[stripe].requests};
    part->terms[i] = part->terms[firsts[i]];
    part->sizes[stripe].requests += is_new;
  }
  for (int64_t stripe = 0; stripe < part->route.stripes; stripe++)
    part->sizes[stripe].ids = part->sizes[stripe].requests;
  int32_t terms = 0;
  for (int64_t bag = 0; part->term_ends && bag < part->bags; bag++) {
    terms += part->lengths[bag];
    part->term_ends[bag] = terms;
  }
}

// Cuts one feature into requests, of whichever kind makes fewer.
static int bucketize_part(const Part *part, FeatureState *state) {
  int64_t *last_bags = malloc(part->route.stripes * sizeof(int64_t));
  if (!last_bags) return 1;
  int64_t requests = request_bags(part, last_bags);
  free(last_bags);
  state->fetches = 0;
  if (!part->route.remote || requests < 2) return 0;
  int64_t bits = 66 - __builtin_clzll(requests);  // so the hash table is under a quarter full
  uint32_t *slots = malloc((sizeof(uint32_t) << bits) + part->id_count * sizeof(int32_t));
  if (!slots) return 1;
  int32_t *firsts = (int32_t *)(slots + (1LL << bits));
  state->fetches = find_first_occurrences(part, requests, slots, bits, firsts);
  if (state->fetches) request_distinct_ids(part, firsts);
  free(slots);
  return 0;
}

// Fills counts [ranks], and `vector_starts`.
static void count_messages(const Route *route, const Buckets *buckets, Counts *counts) {
  int64_t weighted = buckets->weights != NULL;
  int64_t position = 0;
  for (int64_t owner = 0; owner < route->ranks; owner++) {
    int64_t first = route->owner_starts[owner];
    int64_t last = route->owner_starts[owner + 1];
    Counts sum = {.values = -position, .weighted = weighted};
    for (int64_t s = first; s < last; s++) {
      BucketSize size = buckets->bucket_sizes[route->feature_shards[s].bucket];
      buckets->vector_starts[s] = position;
      position += size.requests * route->feature_shards[s].width;
      sum.requests += size.requests;
      sum.ids += size.ids;
    }
    sum.values += position;
    sum.words = last - first + sum.requests + sum.ids * (route->id_words + weighted);
    counts[owner] = sum;
  }
  buckets->vector_starts[route->owner_starts[route->ranks]] = position;
}

// Checks the batch, and fills `buckets`, counts [ranks] and `summary`.
int bucketize(const Route *route, Buckets *buckets, const Batch *batch, Counts *counts,
              Summary *summary, int64_t threads) {
  int64_t *key_starts = malloc((batch->keys + 1) * sizeof(int64_t));
  if (!key_starts) return 1;
  int bad_input = !find_key_starts(batch, key_starts);
  int64_t terms = 0;
  int64_t output_size = 0;
  for (int64_t f = 0; f < route->feature_count && !bad_input; f++) {
    int64_t key = batch->key_of_feature[f];
    int64_t id_count = key_starts[key + 1] - key_starts[key];
    buckets->features[f] = (FeatureState){
        .id_count = id_count,
        .first_id = key_starts[key],
        .first_term = terms,
        .output_start = route->pooled ? route->features[f].column : output_size,
    };
    terms += id_count;
    output_size += (route->pooled ? batch->samples : id_count) * route->features[f].dim;
  }
  free(key_starts);
  summary->bad_input = bad_input;
  if (bad_input) return 0;

  int failed = 0;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1) \
    reduction(| : failed, bad_input)
  for (int64_t f = 0; f < route->feature_count; f++) {
    Part part = part_of(route, buckets, batch, f);
    if (ids_in_range(&part)) {
      failed |= bucketize_part(&part, buckets->features + f);
    } else {
      bad_input = 1;
    }
  }
  summary->bad_input = bad_input;
  if (failed || bad_input) return failed;

  buckets->bucket_sizes[route->bucket_count] = (BucketSize){0, 0};
  count_messages(route, buckets, counts);
  summary->output_size = output_size;
  summary->replicated_values = buckets->vector_starts[route->replicated_stop] -
                               buckets->vector_starts[route->replicated_start];
  return 0;
}

// Where the next request, id and weight of a feature shard go in the message, or are read from it.
typedef struct {
  int32_t *requests, *ids;
  float *weights;  // or NULL
} Cursor;

INLINE Cursor cursor_at(int32_t *message, int64_t feature_shards, Counts counts, int64_t id_words) {
  int32_t *requests = message + feature_shards;
  int32_t *ids = requests + counts.requests;
  return (Cursor){requests, ids, counts.weighted ? (float *)(ids + counts.ids * id_words) : NULL};
}

INLINE void put_id(int32_t *words, int64_t id, int64_t id_words) {
  if (id_words == 1) {
    *words = id;
  } else {
    memcpy(words, &id, sizeof id);
  }
}

INLINE int64_t local_id(const Part *part, int64_t id, int64_t stripe) {
  return part->route.hashed ? id : id - part->tops[stripe];
}

// The next three write one block of a feature. cursors: [stripes], with a step of `route.blocks`.
INLINE void pack_distinct_ids(const Part *part, const Cursor *cursors, int64_t id_words) {
  for (int64_t i = 0; i < part->id_count; i++) {
    Term term = part->terms[i];
    const Cursor *cursor = cursors + term.stripe * part->route.blocks;
    cursor->requests[term.index]--;
    put_id(cursor->ids + term.index * id_words, local_id(part, part->ids[i], term.stripe), id_words);
    if (cursor->weights) cursor->weights[term.index] = 1;
  }
}

INLINE void pack_whole_bags(const Part *part, const float *weights, Cursor cursor,
                            int64_t id_words) {
  for (int64_t bag = 0; bag < part->bags; bag++)
    if (length_of(part, bag)) *cursor.requests++ = length_of(part, bag);
  for (int64_t i = 0; i < part->id_count; i++)
    put_id(cursor.ids + i * id_words, part->ids[i], id_words);
  if (weights) memcpy(cursor.weights, weights, part->id_count * sizeof(float));
}

INLINE void pack_parts_of_bags(const Part *part, const float *weights, Cursor *cursors,
                               int64_t id_words) {
  int64_t blocks = part->route.blocks;
  int64_t i = 0;
  int64_t term = 0;
  for (int64_t bag = 0; bag < part->bags; bag++) {
    for (int64_t end = i + length_of(part, bag); i < end; i++) {
      int64_t stripe = stripe_of(part, part->ids[i]);
      Cursor *cursor = cursors + stripe * blocks;
      (*cursor->requests)++;
      put_id(cursor->ids, local_id(part, part->ids[i], stripe), id_words);
      cursor->ids += id_words;
      if (weights) *cursor->weights++ = weights[i];
    }
    for (int64_t end = part->term_ends ? part->term_ends[bag] : bag + 1; term < end; term++)
      cursors[part->terms[term].stripe * blocks].requests++;
  }
}

INLINE void pack_block(const Part *part, int64_t fetches, const float *weights, Cursor *cursors,
                       int64_t id_words) {
  if (fetches) {
    pack_distinct_ids(part, cursors, id_words);
  } else if (part->route.stripes == 1) {
    pack_whole_bags(part, weights, *cursors, id_words);
  } else {
    pack_parts_of_bags(part, weights, cursors, id_words);
  }
}

// Writes the messages to all owners, one after the other. counts: [ranks].
int pack(const Route *route, const Buckets *buckets, const Batch *batch, const Counts *counts,
         int32_t *message, int64_t threads) {
  // Each feature shard's cursor, and then the same in the order of `shard_numbers`.
  int64_t count = route->owner_starts[route->ranks];
  Cursor *starts = malloc(2 * count * sizeof(Cursor));
  if (!starts) return 1;
  for (int64_t owner = 0; owner < route->ranks; owner++) {
    int64_t first = route->owner_starts[owner];
    int64_t last = route->owner_starts[owner + 1];
    Cursor cursor = cursor_at(message, last - first, counts[owner], route->id_words);
    memset(cursor.requests, 0, counts[owner].requests * sizeof(int32_t));
    for (int64_t s = first; s < last; s++) {
      BucketSize size = buckets->bucket_sizes[route->feature_shards[s].bucket];
      message[s - first] = size.requests;
      starts[s] = cursor;
      cursor.requests += size.requests;
      cursor.ids += size.ids * route->id_words;
      if (cursor.weights) cursor.weights += size.ids;
    }
    message += counts[owner].words;
  }
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1)
  for (int64_t f = 0; f < route->feature_count; f++) {
    Part part = part_of(route, buckets, batch, f);
    FeatureState state = buckets->features[f];
    const float *weights = buckets->weights ? buckets->weights + state.first_id : NULL;
    Cursor *cursors = starts + count + part.route.first_shard;
    for (int64_t s = 0; s < part.route.stripes * part.route.blocks; s++)
      cursors[s] = starts[route->shard_numbers[part.route.first_shard + s]];
    for (int64_t block = 0; block < part.route.blocks; block++) {
      if (route->id_words == 1) {
        pack_block(&part, state.fetches, weights, cursors + block, 1);
      } else {
        pack_block(&part, state.fetches, weights, cursors + block, 2);
      }
    }
  }
  free(starts);
  return 0;
}

// See `Bags` in kernels/bags.py.
typedef struct {
  int64_t *starts, *offsets, *positions, *ids;
  float *weights;  // or NULL
  int64_t *occurrences;  // or NULL
} Bags;

// How far one rank's message has been read.
typedef struct {
  const int32_t *request_counts;  // [local feature shards]
  Cursor cursor;
  int64_t position;  // of its next vector, in the messages that go back
} Source;

// Appends the next `requests` of a source to `bags`, from bag number `bag` on.
INLINE void unpack_requests(Source *source, int64_t requests, int64_t width, int64_t id_words,
                            const Bags *bags, int64_t bag) {
  Cursor *cursor = &source->cursor;
  int64_t first = bags->offsets[bag];
  int64_t end = first;
  for (int64_t r = 0; r < requests; r++) {
    int32_t word = cursor->requests[r];
    int64_t length = word < 0 ? 1 : word;
    for (int64_t i = end; bags->occurrences && i < end + length; i++)
      bags->occurrences[i] = word < 0 ? -word : 1;
    end += length;
    bags->offsets[bag + r + 1] = end;
    bags->positions[bag + r] = source->position + r * width;
  }
  int64_t count = end - first;
  if (id_words == 1) {
    for (int64_t i = 0; i < count; i++) bags->ids[first + i] = cursor->ids[i];
  } else {
    memcpy(bags->ids + first, cursor->ids, count * sizeof(int64_t));
  }
  for (int64_t i = 0; bags->weights && i < count; i++)
    bags->weights[first + i] = cursor->weights ? cursor->weights[i] : 1;
  source->position += requests * width;
  cursor->requests += requests;
  cursor->ids += count * id_words;
  if (cursor->weights) cursor->weights += count;
}

// Lists the requests in all ranks' messages shard after shard. counts: [ranks].
int unpack(const Route *route, int32_t *message, const Counts *counts, const Bags *bags) {
  Source *sources = malloc(route->ranks * sizeof(Source));
  if (!sources) return 1;
  int64_t position = 0;
  for (int64_t rank = 0; rank < route->ranks; rank++) {
    Cursor cursor = cursor_at(message, route->local_feature_shards, counts[rank], route->id_words);
    sources[rank] = (Source){message, cursor, position};
    message += counts[rank].words;
    position += counts[rank].values;
  }
  int64_t bag = 0;
  bags->offsets[0] = 0;
  for (int64_t shard = 0; shard < route->local_shards; shard++) {
    bags->starts[shard] = bag;
    for (int64_t s = route->local_starts[shard]; s < route->local_starts[shard + 1]; s++)
      for (Source *source = sources; source < sources + route->ranks; source++) {
        int64_t requests = source->request_counts[s];
        if (!requests) continue;
        unpack_requests(source, requests, route->local_widths[s], route->id_words, bags, bag);
        bag += requests;
      }
  }
  bags->starts[route->local_shards] = bag;
  free(sources);
  return 0;
}

// The terms of one block of a feature, and where its vectors are.
typedef struct {
  int64_t bags, width;
  int64_t start, stride;  // of its vectors in the output
  int64_t fetches;
  const int32_t *term_ends;  // [bags], or NULL if each bag has one term
  const Term *terms;
  const float *weights;  // of the terms, or NULL
  const int64_t *shard_numbers;  // [stripes], with a step of `blocks`
  int64_t blocks;
  const int64_t *vector_starts;
} Terms;

INLINE Terms terms_of(const Route *route, const Buckets *buckets, int64_t f, int64_t b,
                      int64_t row_stride) {
  const Feature *feature = route->features + f;
  FeatureState state = buckets->features[f];
  Block block = route->blocks[feature->first_block + b];
  return (Terms){
      .bags = route->pooled ? buckets->samples : state.id_count,
      .width = block.width,
      .start = state.output_start + block.column,
      .stride = route->pooled ? row_stride : feature->dim,
      .fetches = state.fetches,
      .term_ends = route->pooled ? buckets->term_ends + f * buckets->samples : NULL,
      .terms = buckets->terms + state.first_term,
      .weights = state.fetches && buckets->weights ? buckets->weights + state.first_id : NULL,
      .shard_numbers = route->shard_numbers + feature->first_shard + b,
      .blocks = feature->blocks,
      .vector_starts = buckets->vector_starts,
  };
}

INLINE int64_t position_of(const Terms *terms, int64_t t, int64_t width) {
  Term term = terms->terms[t];
  int64_t shard = terms->shard_numbers[term.stripe * terms->blocks];
  return terms->vector_starts[shard] + term.index * width;
}

INLINE void prefetch(const float *row, int64_t width) {
  for (int64_t j = 0; j < width; j += LINE_FLOATS) __builtin_prefetch(row + j);
}

INLINE void assemble_block(const Terms *terms, int64_t width, const float *vectors, float *output) {
  int64_t first = 0;
  for (int64_t bag = 0; bag < terms->bags; bag++) {
    int64_t last = terms->term_ends ? terms->term_ends[bag] : bag + 1;
    float *out = output + terms->start + bag * terms->stride;
    if (bag + LEAD < terms->bags) prefetch(out + LEAD * terms->stride, width);
    for (int64_t left = 0; left < width; left += STRIP) {
      int64_t columns = width - left < STRIP ? width - left : STRIP;
      float sum[STRIP];
      for (int64_t j = 0; j < columns; j++) sum[j] = 0;
      for (int64_t t = first; t < last; t++) {
        const float *vector = vectors + position_of(terms, t, width) + left;
        float weight = terms->weights ? terms->weights[t] : 1;
        for (int64_t j = 0; j < columns; j++) sum[j] += weight * vector[j];
      }
      for (int64_t j = 0; j < columns; j++) out[left + j] = sum[j];
    }
    first = last;
  }
}

// Sums each bag's terms into `output`, which if pooled has `stride` floats a sample.
int assemble(const Route *route, const Buckets *buckets, const float *vectors, float *output,
             int64_t stride, int64_t threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1)
  for (int64_t f = 0; f < route->feature_count; f++)
    for (int64_t b = 0; b < route->features[f].blocks; b++) {
      Terms terms = terms_of(route, buckets, f, b, stride);
#define ASSEMBLE(width) assemble_block(&terms, width, vectors, output)
      BY_WIDTH(terms.width, ASSEMBLE)
    }
  return 0;
}

INLINE void scatter_block(const Terms *terms, int64_t width, float *message, const float *gradient,
                          float scale) {
  int64_t t = 0;
  for (int64_t bag = 0; bag < terms->bags; bag++) {
    const float *restrict row = gradient + terms->start + bag * terms->stride;
    if (bag + LEAD < terms->bags) prefetch(row + LEAD * terms->stride, width);
    for (int64_t last = terms->term_ends ? terms->term_ends[bag] : bag + 1; t < last; t++) {
      float *restrict vector = message + position_of(terms, t, width);
      float factor = terms->weights ? scale * terms->weights[t] : scale;
      if (terms->fetches) {
        for (int64_t j = 0; j < width; j++) vector[j] += factor * row[j];
      } else {
        for (int64_t j = 0; j < width; j++) vector[j] = factor * row[j];
      }
    }
  }
}

// The transpose of `assemble`, times a scale: fills `message` from the output's `gradient`.
int scatter_gradient(const Route *route, const Buckets *buckets, float *message,
                     const float *gradient, int64_t stride, const double *scale, int64_t threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1)
  for (int64_t f = 0; f < route->feature_count; f++)
    for (int64_t b = 0; b < route->features[f].blocks; b++) {
      Terms terms = terms_of(route, buckets, f, b, stride);
      for (int64_t stripe = 0; terms.fetches && stripe < route->features[f].stripes; stripe++) {
        const int64_t *span = terms.vector_starts + terms.shard_numbers[stripe * terms.blocks];
        if (span[1] > span[0]) memset(message + span[0], 0, (span[1] - span[0]) * sizeof(float));
      }
#define SCATTER(width) scatter_block(&terms, width, message, gradient, *scale)
      BY_WIDTH(terms.width, SCATTER)
    }
  return 0;
}

#endif
