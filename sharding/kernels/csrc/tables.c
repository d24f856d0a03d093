// Lookups and fused updates of fp32 tables, for x86-64 with AVX2 and FMA. See extension.py.
// Ids are trusted. Each function returns 0, or 1 if it could not allocate its scratch memory.

#include <math.h>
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
#define GRADIENT_LEAD 8  // a gradient is prefetched this many terms early
#define GOLDEN 0x9E3779B97F4A7C15  // 2^64 over the golden ratio, for multiplicative hashing
#define BAGS_PER_TASK 1024  // that a thread takes at a time
#define STRIP 64  // columns that are summed in registers at a time

// With a constant for the usual widths, the compiler unrolls the loops over columns.
#define BY_WIDTH(width, call)  \
  switch (width) {             \
    case 16: call(16); break;  \
    case 32: call(32); break;  \
    case 64: call(64); break;  \
    case 128: call(128); break; \
    default: call(width);      \
  }

typedef struct {
  float *weights;  // [rows, width]
  float *state;  // Adagrad's sums: [rows, width], or [rows] if row-wise
  int64_t width;
} Shard;

// The bags that this rank looks up. See `Bags` in bags.py.
typedef struct {
  const int64_t *starts;  // [shards + 1], into the bags
  const int64_t *offsets;  // [bags + 1], into ids and scales
  const int64_t *positions;  // [bags]: where each bag's vector, or its gradient, is in the message
  const int64_t *ids;
  const float *scales;  // or NULL
} Bags;

// See `fused_update` in plain_rules.py. A shard with a negative rule is left as it is.
typedef struct {
  double rule, rate, eps;
} Update;

enum { SGD, ADAGRAD, ROWWISE_ADAGRAD };  // in the order of PLAIN_RULES in plain_rules.py

// A row is a random read from memory, so it is asked for this many rows early.
INLINE int64_t lead(int64_t width) { return width <= 32 ? 24 : 16; }

INLINE void prefetch(const float *row, int64_t width) {
  for (int64_t j = 0; j < width; j += LINE_FLOATS) __builtin_prefetch(row + j, 0, 2);  // to L2
}

// Pools the bags [first, last) of one table [rows, width].
INLINE void pool_bags(const float *table, int64_t width, Bags bags, int64_t first, int64_t last,
                      float *message) {
  int64_t end = bags.offsets[last];
  for (int64_t bag = first; bag < last; bag++) {
    float *out = message + bags.positions[bag];
    for (int64_t left = 0; left < width; left += STRIP) {
      int64_t columns = width - left < STRIP ? width - left : STRIP;
      float sum[STRIP];
      for (int64_t j = 0; j < columns; j++) sum[j] = 0;
      for (int64_t i = bags.offsets[bag]; i < bags.offsets[bag + 1]; i++) {
        if (i + 2 * lead(width) < end)
          prefetch(table + bags.ids[i + 2 * lead(width)] * width + left, columns);
        const float *row = table + bags.ids[i] * width + left;
        const float scale = bags.scales ? bags.scales[i] : 1;
        for (int64_t j = 0; j < columns; j++) sum[j] += scale * row[j];
      }
      for (int64_t j = 0; j < columns; j++) out[left + j] = sum[j];
    }
  }
}

// Writes into `message` the sum of each bag's rows, each times its scale if there are any.
// shards: [count].
int pool(const Shard *shards, int64_t count, const Bags *bags, float *message, int64_t threads) {
#pragma omp parallel num_threads(threads) if (threads > 1)
  for (int64_t s = 0; s < count; s++) {
    int64_t end = bags->starts[s + 1];
#pragma omp for schedule(dynamic) nowait
    for (int64_t first = bags->starts[s]; first < end; first += BAGS_PER_TASK) {
      int64_t last = end - first < BAGS_PER_TASK ? end : first + BAGS_PER_TASK;
#define POOL(width) pool_bags(shards[s].weights, width, *bags, first, last, message)
      BY_WIDTH(shards[s].width, POOL)
    }
  }
  return 0;
}

// A shard's ids, grouped by row. Row r has the terms from ends[r - 1] to ends[r], in their order.
typedef struct {
  int64_t distinct;  // the number of rows
  int64_t *rows;  // [distinct]
  uint32_t *ends;  // [distinct]
  int64_t *positions;  // [ids]: where each term's gradient is in the message
  float *scales;  // [ids], or NULL
} Groups;

// Sums each row's terms, and applies `rule`. sum: scratch, [width].
INLINE void update_rows(Shard shard, int64_t width, Groups groups, const float *gradient,
                        float *sum, int64_t rule, float rate, float eps) {
  uint32_t total = groups.ends[groups.distinct - 1];
  int64_t first = 0;  // of the row's terms
  for (int64_t r = 0; r < groups.distinct; r++) {
    if (r + lead(width) < groups.distinct) {
      int64_t ahead = groups.rows[r + lead(width)];
      prefetch(shard.weights + ahead * width, width);
      if (rule == ADAGRAD) prefetch(shard.state + ahead * width, width);
      if (rule == ROWWISE_ADAGRAD) __builtin_prefetch(shard.state + ahead);
    }
    for (int64_t left = 0; left < width; left += STRIP) {
      int64_t columns = width - left < STRIP ? width - left : STRIP;
      float partial[STRIP];
      for (int64_t j = 0; j < columns; j++) partial[j] = 0;
      for (int64_t i = first; i < groups.ends[r]; i++) {
        if (width > 32 && i + GRADIENT_LEAD < total)
          prefetch(gradient + groups.positions[i + GRADIENT_LEAD] + left, columns);
        const float *term = gradient + groups.positions[i] + left;
        float scale = groups.scales ? groups.scales[i] : 1;
        for (int64_t j = 0; j < columns; j++) partial[j] += scale * term[j];
      }
      for (int64_t j = 0; j < columns; j++) sum[left + j] = partial[j];
    }
    first = groups.ends[r];
    float *restrict row = shard.weights + groups.rows[r] * width;
    float step = rate;
    if (rule == ADAGRAD) {
      float *restrict state = shard.state + groups.rows[r] * width;
      for (int64_t j = 0; j < width; j++) {
        state[j] += sum[j] * sum[j];
        row[j] -= rate * sum[j] / (sqrtf(state[j]) + eps);
      }
      continue;
    }
    if (rule == ROWWISE_ADAGRAD) {
      float squares = 0;
#pragma omp simd reduction(+ : squares)
      for (int64_t j = 0; j < width; j++) squares += sum[j] * sum[j];
      float *state = shard.state + groups.rows[r];
      *state += squares / width;
      step /= sqrtf(*state) + eps;
    }
    for (int64_t j = 0; j < width; j++) row[j] -= step * sum[j];
  }
}

// Lists the distinct ids [total] in `groups`, with the start of each one's terms in `ends`, and
// writes each id's group to group_of_id [total]. `buckets` [2^bits] is scratch for a hash table.
INLINE void group_ids(const int64_t *ids, int64_t total, uint32_t *buckets, int64_t bits,
                      uint32_t *group_of_id, Groups *groups) {
  uint64_t mask = (1ULL << bits) - 1;
  memset(buckets, 0, sizeof(uint32_t) << bits);  // a bucket holds its group plus 1, or 0 if empty
  for (int64_t i = 0; i < total; i++) {
    uint64_t bucket = (ids[i] * GOLDEN) >> (64 - bits);
    while (buckets[bucket] && groups->rows[buckets[bucket] - 1] != ids[i])
      bucket = (bucket + 1) & mask;
    if (!buckets[bucket]) {
      groups->rows[groups->distinct] = ids[i];
      groups->ends[groups->distinct] = 0;
      groups->distinct++;
      buckets[bucket] = groups->distinct;
    }
    uint32_t group = buckets[bucket] - 1;
    group_of_id[i] = group;
    groups->ends[group]++;
  }
  int64_t start = 0;
  for (int64_t r = 0; r < groups->distinct; r++) {
    int64_t size = groups->ends[r];
    groups->ends[r] = start;
    start += size;
  }
}

// Updates one shard, whose bags are [first, last).
static int update_shard(Shard shard, Update settings, Bags bags, int64_t first, int64_t last,
                        const float *gradient) {
  int64_t first_id = bags.offsets[first];
  int64_t total = bags.offsets[last] - first_id;
  int64_t bits = 65 - __builtin_clzll(total);  // so the hash table is less than half full
  // One allocation holds the four arrays of `groups`, `group_of_id`, `buckets` and a row's sum.
  int64_t bytes_per_id = 2 * sizeof(int64_t) + 2 * sizeof(uint32_t) + sizeof(float);
  int64_t *rows =
      malloc(total * bytes_per_id + (sizeof(uint32_t) << bits) + shard.width * sizeof(float));
  if (!rows) return 1;
  uint32_t *group_of_id = (uint32_t *)(rows + 2 * total);
  uint32_t *buckets = group_of_id + 3 * total;
  float *sum = (float *)(buckets + (1LL << bits));
  Groups groups = {
      .distinct = 0,
      .rows = rows,
      .positions = rows + total,
      .ends = group_of_id + total,
      .scales = bags.scales ? (float *)group_of_id + 2 * total : NULL,
  };
  group_ids(bags.ids + first_id, total, buckets, bits, group_of_id, &groups);
  // Filing each id under its group moves `ends` from the groups' starts to their ends.
  for (int64_t bag = first; bag < last; bag++)
    for (int64_t i = bags.offsets[bag]; i < bags.offsets[bag + 1]; i++) {
      uint32_t term = groups.ends[group_of_id[i - first_id]]++;
      groups.positions[term] = bags.positions[bag];
      if (bags.scales) groups.scales[term] = bags.scales[i];
    }
#define UPDATE(width) \
  update_rows(shard, width, groups, gradient, sum, settings.rule, settings.rate, settings.eps)
  BY_WIDTH(shard.width, UPDATE)
  free(rows);
  return 0;
}

// Sums each shard's gradient by row, and applies it. shards, updates: [count].
int update(const Shard *shards, const Update *updates, int64_t count, const Bags *bags,
           const float *gradient, int64_t threads) {
  int failed = 0;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1) reduction(| : failed)
  for (int64_t s = 0; s < count; s++)
    if (updates[s].rule >= 0 && bags->starts[s] < bags->starts[s + 1])
      failed |= update_shard(shards[s], updates[s], *bags, bags->starts[s], bags->starts[s + 1],
                             gradient);
  return failed;
}

// What NumPy's SFC64 gives as uniform floats from this state, times a scale, plus a shift.
// state: [4]. bits: [count + 1], which takes the random bits and then, in their place, the floats.
__attribute__((optimize("fp-contract=off"))) int draw_uniform(
    const uint64_t *state, uint32_t *restrict bits, int64_t count, const double *scale_and_shift) {
  uint64_t a = state[0];
  uint64_t b = state[1];
  uint64_t c = state[2];
  uint64_t counter = state[3];
  for (int64_t i = 0; i < count; i += 2) {  // there is room for one more
    uint64_t drawn = a + b + counter;
    counter++;
    a = b ^ (b >> 11);
    b = c + (c << 3);
    c = (c << 24 | c >> 40) + drawn;
    memcpy(bits + i, &drawn, sizeof drawn);
  }
  float scale = scale_and_shift[0];
  float shift = scale_and_shift[1];
  for (int64_t i = 0; i < count; i++) {
    float value = (int32_t)(bits[i] >> 8) * 0x1p-24f * scale + shift;
    memcpy(bits + i, &value, sizeof value);
  }
  return 0;
}

#endif
