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
#define GRADIENT_LEAD 8  // a gradient is prefetched this many terms or bags early
#define GOLDEN 0x9E3779B97F4A7C15  // 2^64 over the golden ratio, for multiplicative hashing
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

// The lookups of one feature in one shard. See `Lanes` in bags.py.
typedef struct {
  float *weights;  // [rows, width]
  float *state;  // Adagrad's sums: [rows, width], or [rows] if row-wise
  int64_t width, column;  // the column at which the lane's results start
} Lane;

enum { SGD, ADAGRAD, ROWWISE_ADAGRAD };  // in the order of FUSED_RULES in bags.py

// A row is a random read from memory, so it is asked for this many rows early.
INLINE int64_t lead(int64_t width) { return width <= 32 ? 24 : 16; }

INLINE void prefetch(const float *row, int64_t width) {
  for (int64_t j = 0; j < width; j += LINE_FLOATS) __builtin_prefetch(row + j, 0, 2);  // to L2
}

// One lane of `pool`. table: [rows, width]. ids, scales: [total]. lengths: [bags].
// out: [bags, width], with `stride` floats from one row to the next.
INLINE void pool_lane(const float *table, int64_t width, const int64_t *ids, int64_t total,
                      const float *scales, const int64_t *lengths, int64_t bags, float *out,
                      int64_t stride) {
  int64_t first = 0;  // of the bag's ids
  for (int64_t bag = 0; bag < bags; bag++) {
    for (int64_t left = 0; left < width; left += STRIP) {
      int64_t columns = width - left < STRIP ? width - left : STRIP;
      float sum[STRIP];
      for (int64_t j = 0; j < columns; j++) sum[j] = 0;
      for (int64_t i = first; i < first + lengths[bag]; i++) {
        if (i + 2 * lead(width) < total)
          prefetch(table + ids[i + 2 * lead(width)] * width + left, columns);
        const float *row = table + ids[i] * width + left;
        const float scale = scales ? scales[i] : 1;
        for (int64_t j = 0; j < columns; j++) sum[j] += scale * row[j];
      }
      for (int64_t j = 0; j < columns; j++) out[left + j] = sum[j];
    }
    first += lengths[bag];
    out += stride;
  }
}

// out[bag, lane's columns] = the sum of the bag's rows, each times its scale if there are any.
// lanes: [count]. starts: [count + 1], into ids and scales. lengths: [count, bags].
// out: [bags, stride].
int pool(const Lane *lanes, int64_t count, const int64_t *starts, const int64_t *ids,
         const float *scales, const int64_t *lengths, int64_t bags, float *out, int64_t stride,
         int64_t threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1)
  for (int64_t l = 0; l < count; l++) {
#define POOL(width)                                                                   \
  pool_lane(lanes[l].weights, width, ids + starts[l], starts[l + 1] - starts[l],      \
            scales ? scales + starts[l] : NULL, lengths + l * bags, bags,             \
            out + lanes[l].column, stride)
    BY_WIDTH(lanes[l].width, POOL)
  }
  return 0;
}

// A shard's ids, grouped by row. Row r has the terms from ends[r - 1] to ends[r], in their order.
typedef struct {
  int64_t distinct;  // the number of rows
  int64_t *rows;  // [distinct]
  uint32_t *ends;  // [distinct]
  uint32_t *bags;  // [ids]: each term's row in the shard's packed gradient
  float *scales;  // [ids], or NULL
} Groups;

// Sums each row's terms, and applies `rule`. gradient: [bags, width]. sum: scratch, [width].
INLINE void update_rows(Lane lane, int64_t width, Groups groups, const float *gradient, float *sum,
                        int64_t rule, float rate, float eps) {
  uint32_t total = groups.ends[groups.distinct - 1];
  int64_t first = 0;  // of the row's terms
  for (int64_t r = 0; r < groups.distinct; r++) {
    if (r + lead(width) < groups.distinct) {
      int64_t ahead = groups.rows[r + lead(width)];
      prefetch(lane.weights + ahead * width, width);
      if (rule == ADAGRAD) prefetch(lane.state + ahead * width, width);
      if (rule == ROWWISE_ADAGRAD) __builtin_prefetch(lane.state + ahead);
    }
    for (int64_t left = 0; left < width; left += STRIP) {
      int64_t columns = width - left < STRIP ? width - left : STRIP;
      float partial[STRIP];
      for (int64_t j = 0; j < columns; j++) partial[j] = 0;
      for (int64_t i = first; i < groups.ends[r]; i++) {
        if (width > 32 && i + GRADIENT_LEAD < total)
          prefetch(gradient + groups.bags[i + GRADIENT_LEAD] * width + left, columns);
        const float *term = gradient + groups.bags[i] * width + left;
        float scale = groups.scales ? groups.scales[i] : 1;
        for (int64_t j = 0; j < columns; j++) partial[j] += scale * term[j];
      }
      for (int64_t j = 0; j < columns; j++) sum[left + j] = partial[j];
    }
    first = groups.ends[r];
    float *restrict row = lane.weights + groups.rows[r] * width;
    float step = rate;
    if (rule == ADAGRAD) {
      float *restrict state = lane.state + groups.rows[r] * width;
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
      float *state = lane.state + groups.rows[r];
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

// Updates one shard, which has `count` lanes. ids, scales: [total]. lengths: [count, bags].
// gradient: [bags, stride].
static int update_shard(const Lane *lanes, int64_t count, const int64_t *ids, int64_t total,
                        const float *scales, const int64_t *lengths, int64_t bags,
                        const float *gradient, int64_t stride, int64_t rule, float rate, float eps) {
  int64_t bits = 65 - __builtin_clzll(total);  // so the hash table is less than half full
  int64_t width = lanes->width;
  float *packed = malloc((count * bags + 1) * width * sizeof(float));  // the last row is for a sum
  // One allocation holds the four arrays of `groups`, `group_of_id` and `buckets`.
  int64_t bytes_per_id = sizeof(int64_t) + 3 * sizeof(uint32_t) + sizeof(float);
  int64_t *rows = malloc(total * bytes_per_id + (sizeof(uint32_t) << bits));
  if (!packed || !rows) {
    free(packed);
    free(rows);
    return 1;
  }
  uint32_t *group_of_id = (uint32_t *)(rows + total);
  uint32_t *buckets = group_of_id + 4 * total;
  Groups groups = {
      .distinct = 0,
      .rows = rows,
      .ends = group_of_id + total,
      .bags = group_of_id + 2 * total,
      .scales = scales ? (float *)group_of_id + 3 * total : NULL,
  };
  group_ids(ids, total, buckets, bits, group_of_id, &groups);
  // Filing each id under its group moves `ends` from the groups' starts to their ends.
  int64_t bag = 0;  // among those of all lanes
  int64_t i = 0;
  for (int64_t l = 0; l < count; l++)
    for (int64_t b = 0; b < bags; b++) {
      // Side by side, the bags' gradients stay in the CPU's cache while the rows pass through.
      if (b + GRADIENT_LEAD < bags)
        prefetch(gradient + (b + GRADIENT_LEAD) * stride + lanes[l].column, width);
      memcpy(packed + bag * width, gradient + b * stride + lanes[l].column, width * sizeof(float));
      for (int64_t end = i + lengths[bag]; i < end; i++) {
        uint32_t term = groups.ends[group_of_id[i]]++;
        groups.bags[term] = bag;
        if (scales) groups.scales[term] = scales[i];
      }
      bag++;
    }
#define UPDATE(w) update_rows(*lanes, w, groups, packed, packed + count * bags * w, rule, rate, eps)
  BY_WIDTH(width, UPDATE)
  free(packed);
  free(rows);
  return 0;
}

// Sums the gradient of lanes [first, last) by row, and applies it. A shard's lanes stand together.
// gradient: [bags, stride]. The other arrays are as in `pool`.
int update(const Lane *lanes, int64_t first, int64_t last, const int64_t *starts,
           const int64_t *ids, const float *scales, const int64_t *lengths, int64_t bags,
           const float *gradient, int64_t stride, int64_t rule, const double *rate_and_eps,
           int64_t threads) {
  int failed = 0;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1) reduction(| : failed)
  for (int64_t l = first; l < last; l++) {
    int64_t end = l + 1;
    while (end < last && lanes[end].weights == lanes[l].weights) end++;
    int first_of_shard = l == first || lanes[l - 1].weights != lanes[l].weights;
    if (first_of_shard && starts[end] > starts[l])
      failed |= update_shard(lanes + l, end - l, ids + starts[l], starts[end] - starts[l],
                             scales ? scales + starts[l] : NULL, lengths + l * bags, bags, gradient,
                             stride, rule, rate_and_eps[0], rate_and_eps[1]);
  }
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

// Columns of an owner's part of a message, [rows, its width], and their place in a matrix.
typedef struct {
  int64_t add;  // whether to add to the matrix's columns, and not to overwrite them
  int64_t before;  // the widths of earlier owners
  int64_t stride;  // the width of this owner
  int64_t start;  // the first column among the owner's
  int64_t target;  // the first column in the matrix
  int64_t width;
} Segment;

// Fills `matrix` from `message`, or with a `scale` fills `message` from `matrix` times that.
// segments: [count]. matrix: [rows, stride]. message: [rows, its width] for each owner in turn.
int move_columns(const Segment *segments, int64_t count, float *message, float *matrix,
                 int64_t rows, int64_t stride, const double *scale) {
  float factor = scale ? *scale : 1;
  for (int64_t i = 0; i < rows; i++)
    for (const Segment *s = segments; s < segments + count; s++) {
      float *restrict in_message = message + s->before * rows + i * s->stride + s->start;
      float *restrict in_matrix = matrix + i * stride + s->target;
      if (scale) {
        for (int64_t j = 0; j < s->width; j++) in_message[j] = factor * in_matrix[j];
      } else if (s->add) {
        for (int64_t j = 0; j < s->width; j++) in_matrix[j] += in_message[j];
      } else {
        for (int64_t j = 0; j < s->width; j++) in_matrix[j] = factor * in_message[j];
      }
    }
  return 0;
}

#endif
