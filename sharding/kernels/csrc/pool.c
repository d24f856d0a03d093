// The forward pass: the sum of each bag's rows.

#include "tables.h"

#if HAS_KERNELS

#define BAGS_PER_TASK 1024  // that a thread takes at a time
// A row is a random read from memory, so it is asked for this many ids early.
#define LEAD(width) MAX(16, 1024 / MAX(width, LINE_FLOATS))

// Pools the bags [first, last) of one table [rows, width].
INLINE void pool_bags(const float *table, int64_t width, Bags bags, int64_t first, int64_t last,
                      const Span *message) {
  int64_t lead = LEAD(width);
  int64_t last_id = bags.offsets[last] - 1;
  for (int64_t i = bags.offsets[first]; i <= MIN(bags.offsets[first] + lead, last_id); i++)
    prefetch(table + bags.ids[i] * width, width);
  for (int64_t bag = first; bag < last; bag++) {
    float *out = address_in(&message, bags.positions[bag]);
    int64_t begin = bags.offsets[bag];
    int64_t end = bags.offsets[bag + 1];
#define POOL_STRIP(left, columns)                                                  \
  do {                                                                             \
    Sum sum;                                                                       \
    clear_sum(&sum, columns);                                                      \
    for (int64_t i = begin; i < end; i++) {                                        \
      prefetch(table + bags.ids[MIN(i + lead, last_id)] * width + left, columns);  \
      float scale = bags.scales ? bags.scales[i] : 1;                              \
      add_to_sum(&sum, columns, table + bags.ids[i] * width + left, scale);        \
    }                                                                              \
    store_sum(&sum, columns, out + left);                                          \
  } while (0)
    FOR_STRIPS(width, POOL_STRIP);
  }
}

// Writes into `message` the sum of each bag's rows, each times its scale if there are any.
// shards: [count].
EXPORTED int pool(const Shard *shards, int64_t count, const Bags *bags, const Span *message,
                  int64_t threads) {
#pragma omp parallel num_threads(threads) if (threads > 1)
  for (int64_t s = 0; s < count; s++) {
    int64_t end = bags->starts[s + 1];
#pragma omp for schedule(dynamic) nowait
    for (int64_t first = bags->starts[s]; first < end; first += BAGS_PER_TASK) {
      int64_t last = MIN(end, first + BAGS_PER_TASK);
#define POOL(width) pool_bags(shards[s].weights, width, *bags, first, last, message)
      BY_WIDTH(shards[s].width, POOL)
    }
  }
  return 0;
}

#endif
