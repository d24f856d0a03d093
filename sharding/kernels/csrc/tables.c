// Lookups and fused updates of fp32 tables, for x86-64 with AVX2 and FMA. See native.py.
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
  float *weights, *state;
  int64_t width, column;  // the column at which the lane's results start
} Lane;

enum { SGD, ADAGRAD, ROWWISE_ADAGRAD };

// A row is a random read from memory, so it is asked for this many rows early.
INLINE int64_t lead(int64_t width) { return width <= 32 ? 24 : 16; }

INLINE void prefetch(const float *row, int64_t width) {
  for (int64_t j = 0; j < width; j += 16) __builtin_prefetch(row + j, 0, 2);  // as far as L2
}

INLINE void pool_lane(const float *table, int64_t width, const int64_t *ids, int64_t total,
                      const float *scales, const int64_t *lengths, int64_t bags, float *out,
                      int64_t stride) {
  for (int64_t bag = 0, first = 0; bag < bags; first += lengths[bag++], out += stride)
    for (int64_t left = 0; left < width; left += STRIP) {
      int64_t columns = width - left < STRIP ? width - left : STRIP;
      float sum[STRIP];
      for (int64_t j = 0; j < columns; j++) sum[j] = 0;
      for (int64_t i = first; i < first + lengths[bag]; i++) {
        if (i + 2 * lead(width) < total)
          prefetch(table + ids[i + 2 * lead(width)] * width + left, columns);
        const float *row = table + ids[i] * width + left, scale = scales ? scales[i] : 1;
        for (int64_t j = 0; j < columns; j++) sum[j] += scale * row[j];
      }
      for (int64_t j = 0; j < columns; j++) out[left + j] = sum[j];
    }
}

// out[bag, lane's columns] = the sum of the bag's rows, each times its scale if there are any.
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
  int64_t distinct, *rows;
  uint32_t *ends, *bags;  // of each term: its place in the shard's packed gradient
  float *scales;
} Groups;

INLINE void update_rows(Lane lane, int64_t width, Groups groups, const float *gradient, float *sum,
                        int64_t rule, float rate, float eps) {
  uint32_t total = groups.ends[groups.distinct - 1];
  for (int64_t r = 0, first = 0; r < groups.distinct; first = groups.ends[r++]) {
    if (r + lead(width) < groups.distinct) {
      int64_t ahead = groups.rows[r + lead(width)];
      prefetch(lane.weights + ahead * width, width);
      if (rule == ADAGRAD) prefetch(lane.state + ahead * width, width);
      if (rule == ROWWISE_ADAGRAD) __builtin_prefetch(lane.state + ahead);
    }
    for (int64_t left = 0; left < width; left += STRIP) {
      int64_t columns = width - left < STRIP ? width - left : STRIP;
      float part[STRIP];
      for (int64_t j = 0; j < columns; j++) part[j] = 0;
      for (int64_t i = first; i < groups.ends[r]; i++) {
        if (width > 32 && i + 8 < total)
          prefetch(gradient + groups.bags[i + 8] * width + left, columns);
        const float *term = gradient + groups.bags[i] * width + left;
        float scale = groups.scales ? groups.scales[i] : 1;
        for (int64_t j = 0; j < columns; j++) part[j] += scale * term[j];
      }
      for (int64_t j = 0; j < columns; j++) sum[left + j] = part[j];
    }
    float *restrict row = lane.weights + groups.rows[r] * width, step = rate;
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
      step /= sqrtf(lane.state[groups.rows[r]] += squares / width) + eps;
    }
    for (int64_t j = 0; j < width; j++) row[j] -= step * sum[j];
  }
}

// `count` lanes of one shard, which have `total` ids.
static int update_shard(const Lane *lanes, int64_t count, const int64_t *ids, int64_t total,
                        const float *scales, const int64_t *lengths, int64_t bags,
                        const float *gradient, int64_t stride, int64_t rule, float rate, float eps) {
  int64_t bits = 65 - __builtin_clzll(total), width = lanes->width;
  float *packed = malloc((count * bags + 1) * width * 4);
  int64_t *rows = malloc(total * 24 + (4LL << bits));
  if (!packed || !rows) return free(packed), free(rows), 1;
  uint32_t *codes = (uint32_t *)(rows + total), *hashed = codes + 4 * total;
  Groups groups = {0, rows, codes + total, codes + 2 * total, scales ? (float *)codes + 3 * total : 0};
  memset(hashed, 0, 4LL << bits);
  for (int64_t i = 0; i < total; i++) {
    uint64_t at = ids[i] * 0x9E3779B97F4A7C15 >> (64 - bits);
    while (hashed[at] && rows[hashed[at] - 1] != ids[i]) at = (at + 1) & ((1ULL << bits) - 1);
    if (!hashed[at]) rows[groups.distinct] = ids[i], groups.ends[groups.distinct] = 0, hashed[at] = ++groups.distinct;
    groups.ends[codes[i] = hashed[at] - 1]++;
  }
  for (int64_t r = 0, start = 0; r < groups.distinct; r++) {
    int64_t size = groups.ends[r];
    groups.ends[r] = start, start += size;
  }
  for (int64_t l = 0, bag = 0, i = 0; l < count; l++)
    for (int64_t b = 0; b < bags; b++, bag++) {
      // Side by side, the bags' gradients stay in the CPU's cache while the rows pass through.
      if (b + 8 < bags) prefetch(gradient + (b + 8) * stride + lanes[l].column, width);
      memcpy(packed + bag * width, gradient + b * stride + lanes[l].column, width * 4);
      for (int64_t end = i + lengths[bag]; i < end; i++) {
        uint32_t at = groups.ends[codes[i]]++;
        groups.bags[at] = bag;
        if (scales) groups.scales[at] = scales[i];
      }
    }
#define UPDATE(w) update_rows(*lanes, w, groups, packed, packed + count * bags * w, rule, rate, eps)
  BY_WIDTH(width, UPDATE)
  return free(packed), free(rows), 0;
}

// Sums the gradient of lanes [first, last) by row, and applies it. A shard's lanes stand together.
int update(const Lane *lanes, int64_t first, int64_t last, const int64_t *starts,
           const int64_t *ids, const float *scales, const int64_t *lengths, int64_t bags,
           const float *gradient, int64_t stride, int64_t rule, const double *rate_and_eps,
           int64_t threads) {
  int failed = 0;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1) reduction(| : failed)
  for (int64_t l = first; l < last; l++) {
    int64_t end = l + 1;
    while (end < last && lanes[end].weights == lanes[l].weights) end++;
    if ((l == first || lanes[l - 1].weights != lanes[l].weights) && starts[end] > starts[l])
      failed |= update_shard(lanes + l, end - l, ids + starts[l], starts[end] - starts[l],
                             scales ? scales + starts[l] : NULL, lengths + l * bags, bags, gradient,
                             stride, rule, rate_and_eps[0], rate_and_eps[1]);
  }
  return failed;
}

// What NumPy's SFC64 gives as uniform floats from this state, times a scale, plus a shift.
__attribute__((optimize("fp-contract=off"))) int draw_uniform(
    const uint64_t *state, uint32_t *restrict bits, int64_t count, const double *scale_and_shift) {
  uint64_t a = state[0], b = state[1], c = state[2], counter = state[3];
  for (int64_t i = 0; i < count; i += 2) {  // there is room for one more
    uint64_t drawn = a + b + counter++;
    a = b ^ b >> 11, b = c + (c << 3), c = (c << 24 | c >> 40) + drawn;
    memcpy(bits + i, &drawn, 8);
  }
  float scale = scale_and_shift[0], shift = scale_and_shift[1];
  for (int64_t i = 0; i < count; i++) {
    float value = (int32_t)(bits[i] >> 8) * 0x1p-24f * scale + shift;
    memcpy(bits + i, &value, 4);
  }
  return 0;
}

// Columns of an owner's part of a message, [rows, its width], and their place in a matrix.
typedef struct {
  int64_t add, before, stride, start, target, width;  // `before`: the widths of earlier owners
} Segment;

// Fills `matrix` from `message`, or with a `scale` fills `message` from `matrix` times that.
int move_columns(const Segment *segments, int64_t count, float *message, float *matrix,
                 int64_t rows, int64_t stride, const double *scale) {
  float factor = scale ? *scale : 1;
  for (int64_t i = 0; i < rows; i++)
    for (const Segment *s = segments; s < segments + count; s++) {
      float *restrict part = message + s->before * rows + i * s->stride + s->start;
      float *restrict whole = matrix + i * stride + s->target;
      if (scale) {
        for (int64_t j = 0; j < s->width; j++) part[j] = factor * whole[j];
      } else if (s->add) {
        for (int64_t j = 0; j < s->width; j++) whole[j] += part[j];
      } else {
        for (int64_t j = 0; j < s->width; j++) whole[j] = factor * part[j];
      }
    }
  return 0;
}

#endif
