// Sorts a shard's ids by row, and sums the gradients of each row in the order that they came.
//
// A *term* is one id of one bag. Its *source* is the vector that it adds to its row: the gradient
// of its bag, times its scale. Without scales, all terms of a bag share one source.

#include "visit.h"

#if HAS_KERNELS

#define MOST_DIGIT_BITS 11  // of the radix sort: more counters than this would leave the L1 cache
#define LEAST_DIGIT_BITS 7
#define GROUP 8                // keys that are read together, before any is written
#define ROW_LEAD 16            // a row of weights or state is prefetched this many rows early
#define TERM_LEAD 12           // a source is prefetched this many terms early
_Static_assert(GROUP <= TERM_LEAD, "a group may reach into the keys past the last");
#define CACHED_FLOATS (1 << 18)  // so many of the gradient stay in the caches during the sort

// A shard's terms, sorted by row. A key is a row, shifted left, with a source in the low bits.
typedef struct {
  int64_t count, distinct;
  int shift;
  uint64_t *keys;         // [count + TERM_LEAD]: the last ones are there to be prefetched
  uint64_t *ends;         // [distinct]: where the keys of each row end
  const float **vectors;  // [sources]
  float *scales;          // [sources], or NULL
  void *memory;
} Terms;

INLINE int bit_length(uint64_t number) { return number ? 64 - __builtin_clzll(number) : 0; }

// On some hosts a load waits until the addresses of all earlier stores are known. Where such an
// address depends on a key, a loop therefore reads a group of keys first.
INLINE void read_group(const uint64_t *keys, uint64_t *group) {
  UNROLLED for (int j = 0; j < GROUP; j++) {
    group[j] = keys[j];
    __asm__ volatile("" : "+r"(group[j]) : : "memory");
  }
}

// One round of the radix sort, by the `bits` of each key from `shift` on.
static void sort_by_digit(const uint64_t *restrict from, uint64_t *restrict to, int64_t count,
                          int shift, int bits) {
  uint64_t mask = (1 << bits) - 1;
  int64_t grouped = count / GROUP * GROUP;
  uint64_t group[GROUP];
  int64_t starts[1 << MOST_DIGIT_BITS];
  memset(starts, 0, sizeof *starts << bits);
  for (int64_t i = 0; i < grouped; i += GROUP) {
    read_group(from + i, group);
    UNROLLED for (int j = 0; j < GROUP; j++) starts[group[j] >> shift & mask]++;
  }
  for (int64_t i = grouped; i < count; i++) starts[from[i] >> shift & mask]++;
  int64_t start = 0;
  for (uint64_t digit = 0; digit <= mask; digit++) {
    int64_t size = starts[digit];
    starts[digit] = start;
    start += size;
  }
  for (int64_t i = 0; i < grouped; i += GROUP) {
    read_group(from + i, group);
    UNROLLED for (int j = 0; j < GROUP; j++) group[j] = starts[group[j] >> shift & mask]++;
    UNROLLED for (int j = 0; j < GROUP; j++) to[group[j]] = from[i + j];
  }
  for (int64_t i = grouped; i < count; i++) to[starts[from[i] >> shift & mask]++] = from[i];
}

// Sorts terms->keys by their rows, and keeps the order of equal ones. terms->ends is its scratch.
static void sort_keys(Terms *terms, int row_bits) {
  int most_bits = MIN(MOST_DIGIT_BITS, MAX(LEAST_DIGIT_BITS, bit_length(terms->count) - 2));
  int rounds = (row_bits + most_bits - 1) / most_bits;
  for (int round = 0; round < rounds; round++) {
    int bits = (row_bits + rounds - 1) / rounds;
    uint64_t *sorted = terms->ends;
    sort_by_digit(terms->keys, sorted, terms->count, terms->shift + round * bits, bits);
    terms->ends = terms->keys;
    terms->keys = sorted;
  }
}

// Fills terms->ends from the sorted keys.
static void find_ends(Terms *terms) {
  uint64_t *restrict keys = terms->keys;
  uint64_t *restrict ends = terms->ends;
  int64_t count = terms->count;
  int shift = terms->shift;
  for (int64_t i = count; i < count + TERM_LEAD; i++) keys[i] = (uint64_t)1 << 63;  // of no row
  int64_t distinct = 0;
  for (int64_t i = 0; i < count; i += GROUP) {
    uint64_t group[GROUP + 1] = {keys[i]};
    read_group(keys + i + 1, group + 1);
    UNROLLED for (int j = 0; j < GROUP; j++) {
      ends[distinct] = i + j + 1;
      distinct += (group[j] ^ group[j + 1]) >> shift != 0;
    }
  }
  terms->distinct = distinct;
}

// Appends the terms of one pass, whose first source is number `source`. Returns the next one's.
// The sort leaves the memory bus idle, so `prefetched` columns of each source are asked for here.
static int64_t list_terms(Terms *terms, const Pass *pass, int64_t number, int64_t prefetched,
                          int64_t source) {
  Bags bags = pass->bags;
  const int64_t *span = bags.starts + number;
  int64_t first = bags.offsets[span[0]];
  int64_t count = bags.offsets[span[1]] - first;
  const int64_t *restrict ids = bags.ids + first;
  uint64_t *restrict keys = terms->keys + terms->count;
  int shift = terms->shift;
  terms->count += count;
  if (terms->scales) {
    for (int64_t bag = span[0]; bag < span[1]; bag++) {
      const float *vector = pass->gradient + bags.positions[bag];
      prefetch(vector, prefetched);
      for (int64_t i = bags.offsets[bag] - first; i < bags.offsets[bag + 1] - first; i++) {
        keys[i] = (uint64_t)ids[i] << shift | source;
        terms->scales[source] = bags.scales ? bags.scales[first + i] : 1;
        terms->vectors[source++] = vector;
      }
    }
    return source;
  }
  // Mark each bag's first term with a 1. No bag is empty, so the running sum of the marks numbers
  // the sources, and no branch depends on a bag's length.
  memset(keys, 0, count * sizeof *keys);
  const float **restrict vectors = terms->vectors + source - span[0];
  for (int64_t bag = span[0]; bag < span[1]; bag++) {
    vectors[bag] = pass->gradient + bags.positions[bag];
    prefetch(vectors[bag], prefetched);
    keys[bags.offsets[bag] - first] = 1;
  }
  for (int64_t i = 0; i < count; i++) {
    source += keys[i];
    keys[i] = (uint64_t)ids[i] << shift | (source - 1);
  }
  return source;
}

// Drops the terms of `row`, from term number `first` on.
static void drop_row(Terms *terms, int64_t first, int64_t row) {
  int64_t kept = first;
  for (int64_t i = first; i < terms->count; i++) {
    terms->keys[kept] = terms->keys[i];
    kept += (int64_t)(terms->keys[i] >> terms->shift) != row;
  }
  terms->count = kept;
}

// Fills `terms` for shard number `s`. The caller frees terms->memory.
static int sort_terms(const Gradients *gradients, int64_t s, Terms *terms) {
  const Shard *shard = gradients->shards + s;
  int64_t bags = 0, ids = 0, scaled = 0;
  for (const Pass *pass = gradients->passes; pass < gradients->passes + gradients->pass_count;
       pass++) {
    const int64_t *span = pass->bags.starts + pass->numbers[s];
    bags += span[1] - span[0];
    ids += pass->bags.offsets[span[1]] - pass->bags.offsets[span[0]];
    scaled |= pass->bags.scales != NULL;
  }
  int64_t sources = scaled ? ids : bags;
  int row_bits = bit_length(shard->height - 1);
  int shift = bit_length(sources);
  if (row_bits + shift > 63) return 1;  // both would have to be in the billions
  int64_t room = ids + TERM_LEAD;
  uint64_t *memory = malloc(8 * (2 * room + sources) + scaled * sources * sizeof(float));
  if (!memory) return 1;
  *terms = (Terms){
      .shift = shift,
      .keys = memory,
      .ends = memory + room,
      .vectors = (const float **)(memory + 2 * room),
      .scales = scaled ? (float *)(memory + 2 * room + sources) : NULL,
      .memory = memory,
  };
  int64_t source = 0;
  int64_t prefetched = bags * shard->width <= CACHED_FLOATS ? shard->width : 0;
  for (const Pass *pass = gradients->passes; pass < gradients->passes + gradients->pass_count;
       pass++) {
    int64_t first = terms->count;
    source = list_terms(terms, pass, pass->numbers[s], prefetched, source);
    if (pass->padding >= 0) drop_row(terms, first, pass->padding - shard->top);
  }
  sort_keys(terms, row_bits);
  find_ends(terms);
  return 0;
}

INLINE int64_t row_of(const Terms *terms, int64_t r) {
  return terms->keys[terms->ends[r] - 1] >> terms->shift;
}

// out[width] = the sum of the terms [first, end).
INLINE void sum_terms(const Terms *terms, int64_t first, int64_t end, int64_t width, float *out) {
  uint64_t mask = ((uint64_t)1 << terms->shift) - 1;
#define SUM_STRIP(left, columns)                                                   \
  do {                                                                             \
    Sum sum;                                                                       \
    clear_sum(&sum, columns);                                                      \
    for (int64_t i = first; i < end; i++) {                                        \
      prefetch(terms->vectors[terms->keys[i + TERM_LEAD] & mask] + left, columns); \
      uint64_t source = terms->keys[i] & mask;                                     \
      float scale = terms->scales ? terms->scales[source] : 1;                     \
      add_to_sum(&sum, columns, terms->vectors[source] + left, scale);             \
    }                                                                              \
    store_sum(&sum, columns, out + left);                                          \
  } while (0)
  FOR_STRIPS(width, SUM_STRIP);
}

INLINE void prefetch_row(const Shard *shard, int64_t width, int64_t row, int reads) {
  if (reads & READS_WEIGHTS) prefetch(shard->weights + row * width, width);
  if (!(reads & READS_STATE)) return;
  if (shard->momentum) prefetch(shard->momentum + row * width, width);
  if (shard->squares) prefetch(shard->squares + row * width, width);
  if (shard->row_squares) __builtin_prefetch(shard->row_squares + row);
}

// Gives the reader the rows in `chunk`, and empties it.
static void hand_over(Chunk *chunk, const Gradients *gradients, Reader reader) {
  float factor = gradients->factors ? gradients->factors[chunk->number] : 1;
  if (factor != 1 && reader.reads & READS_SUMS)
    for (int64_t j = 0; j < chunk->count * chunk->shard->width; j++) chunk->sums[j] *= factor;
  reader.read(chunk, reader.context);
  chunk->first += chunk->count;
  chunk->count = 0;
}

// Visits the rows that have terms.
INLINE void visit_terms(const Gradients *gradients, Terms terms, Chunk *chunk, int64_t width,
                        Reader reader) {
  Shard shard = *chunk->shard;
  for (int64_t r = 0; r < MIN(ROW_LEAD, terms.distinct); r++)
    prefetch_row(&shard, width, row_of(&terms, r), reader.reads);
  int64_t first = 0;
  for (int64_t top = 0; top < terms.distinct; top += CHUNK) {
    int64_t count = MIN(CHUNK, terms.distinct - top);
    float *sums = chunk->sums;
    for (int64_t i = 0; i < count; i++) {
      int64_t r = top + i;
      int64_t ahead = MIN(r + ROW_LEAD, terms.distinct - 1);
      prefetch_row(&shard, width, row_of(&terms, ahead), reader.reads);
      chunk->rows[i] = row_of(&terms, r);
      int64_t end = terms.ends[r];
      if (reader.reads & READS_SUMS) sum_terms(&terms, first, end, width, sums + i * width);
      first = end;
    }
    chunk->count = count;
    hand_over(chunk, gradients, reader);
  }
}

// Goes down all rows of the shard: for a dense buffer, or for a visit of every row.
static void scan_rows(const Gradients *gradients, const Terms *terms, Chunk *chunk, Reader reader) {
  int64_t width = chunk->shard->width;
  const Dense *dense = gradients->pass_count ? NULL : gradients->dense + chunk->number;
  int64_t r = 0;
  for (int64_t row = 0; row < chunk->shard->height; row++) {
    float *sum = chunk->sums + chunk->count * width;
    if (dense && dense->touched[row] != 0) {
      memcpy(sum, dense->sums + row * width, width * sizeof(float));
    } else if (r < terms->distinct && row_of(terms, r) == row) {
      sum_terms(terms, r ? terms->ends[r - 1] : 0, terms->ends[r], width, sum);
      r++;
    } else if (gradients->every_row) {
      memset(sum, 0, width * sizeof(float));
    } else {
      continue;
    }
    chunk->rows[chunk->count++] = row;
    if (chunk->count == CHUNK) hand_over(chunk, gradients, reader);
  }
  if (chunk->count) hand_over(chunk, gradients, reader);
}

static int visit_shard(const Gradients *gradients, int64_t s, Reader reader, double *results) {
  const Shard *shard = gradients->shards + s;
  double result = 0;
  Chunk chunk = {.shard = shard, .number = s, .result = &result};
  chunk.sums = alloc_lines(CHUNK * shard->width * sizeof(float));
  Terms terms = {0};
  int failed = !chunk.sums || (gradients->pass_count && sort_terms(gradients, s, &terms));
  if (!failed && (gradients->every_row || !gradients->pass_count)) {
    scan_rows(gradients, &terms, &chunk, reader);
  } else if (!failed) {
#define VISIT(width) visit_terms(gradients, terms, &chunk, width, reader)
    BY_WIDTH(shard->width, VISIT)
  }
  free(terms.memory);
  free(chunk.sums);
  if (results) results[s] = result;
  return failed;
}

int visit(const Gradients *gradients, Reader reader, double *results, int64_t threads) {
  int failed = 0;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1) \
    reduction(| : failed)
  for (int64_t s = 0; s < gradients->count; s++)
    failed |= visit_shard(gradients, s, reader, results);
  return failed;
}

#endif
