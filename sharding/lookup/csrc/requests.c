// Checks a batch, cuts it into requests, and writes and reads the messages of ids.

#include "routing.h"

#if HAS_KERNELS

#define GOLDEN 0x9E3779B97F4A7C15  // 2^64 over the golden ratio, for multiplicative hashing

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

// Whether the ids have `limit` distinct hashes, and so as many distinct values. This takes no
// branch that depends on an id. seen: scratch, [2^bits].
static int has_distinct_hashes(const Part *part, int64_t limit, uint8_t *seen, int64_t bits) {
  memset(seen, 0, 1LL << bits);
  int64_t distinct = 0;
  for (int64_t i = 0; i < part->id_count && distinct < limit; i++) {
    uint64_t slot = ((uint64_t)part->ids[i] * GOLDEN) >> (64 - bits);
    distinct += !seen[slot];
    seen[slot] = 1;
  }
  return distinct == limit;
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
  int may_be_fewer = part->id_count == requests ||
                     !has_distinct_hashes(part, requests, (uint8_t *)slots, bits + 2);
  state->fetches = may_be_fewer && find_first_occurrences(part, requests, slots, bits, firsts);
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
EXPORTED int bucketize(const Route *route, Buckets *buckets, const Batch *batch, Counts *counts,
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
EXPORTED int pack(const Route *route, const Buckets *buckets, const Batch *batch, const Counts *counts,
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
EXPORTED int unpack(const Route *route, int32_t *message, const Counts *counts, const Bags *bags) {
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

#endif
