// What our kernels for x86-64 share. Include it after the system's headers.
//
// Each kernel is built twice: for AVX2, and with -DAVX512. extension.py loads the widest that the
// CPU can run. tests/full/test_both_widths.py builds it with -DLANES=16 on AVX2, to check the
// wide form on any host.

#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))

#if !defined(__x86_64__)
#define HAS_KERNELS 0
EXPORTED __attribute__((weak)) int usable(void) { return 0; }
#else
#define HAS_KERNELS 1

// Whether this CPU can run the extension. It is weak, since each of its sources includes it.
EXPORTED __attribute__((weak)) int usable(void) {
#if defined(AVX512)
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512vl") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512bw"))
    return 0;
#endif
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
}

#if defined(AVX512)
#pragma GCC target("avx2,fma,bmi,bmi2,popcnt,avx512f,avx512vl,avx512dq,avx512bw")
#define LANES 16
#else
#pragma GCC target("avx2,fma,bmi,bmi2,popcnt")
#endif
#endif

#if !defined(LANES)
#define LANES 8  // floats in a vector register
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(n, step) (((n) + (step) - 1) / (step) * (step))
#define LINE_FLOATS 16  // in a cache line

// A register of floats, which may be read from and written to any float's address.
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// Has the compiler finish `floats` here. Else it reorders an unrolled loop, and spills its sums.
#if HAS_KERNELS && (defined(AVX512) || LANES == 8)
#define IN_REGISTER(floats) __asm__ volatile("" : "+v"(floats))
#else
#define IN_REGISTER(floats)
#endif

// Room for `count` bytes, aligned to a cache line, or NULL. A count of 0 is allowed.
static inline void *alloc_lines(int64_t count) { return aligned_alloc(64, ROUND_UP(count + 1, 64)); }

// Asks for the cache lines of values[count].
INLINE void prefetch(const float *values, int64_t count) {
  for (int64_t j = 0; j < count; j += LINE_FLOATS) __builtin_prefetch(values + j);
}

// ---- Sums of rows, in registers ----

#define STRIP (8 * LANES)  // the most columns that are summed at a time

// The sum of some columns of several rows: a multiple of LANES, or else fewer than LANES.
typedef struct {
  Floats whole[STRIP / LANES];
  float rest[LANES];
} Sum;

INLINE void clear_sum(Sum *sum, int64_t columns) {
  UNROLLED for (int v = 0; v < columns / LANES; v++) sum->whole[v] = (Floats){0};
  for (int j = 0; j < columns % LANES; j++) sum->rest[j] = 0;
}

INLINE void add_to_sum(Sum *sum, int64_t columns, const float *row, float scale) {
  UNROLLED for (int v = 0; v < columns / LANES; v++)
    sum->whole[v] += scale * ((const Floats *)row)[v];
  for (int j = 0; j < columns % LANES; j++) sum->rest[j] += scale * row[j];
}

INLINE void store_sum(const Sum *sum, int64_t columns, float *out) {
  UNROLLED for (int v = 0; v < columns / LANES; v++) ((Floats *)out)[v] = sum->whole[v];
  for (int j = 0; j < columns % LANES; j++) out[j] = sum->rest[j];
}

// Runs `call(left, columns)` on strips that cover `width` columns, with `columns` a constant.
#define FOR_STRIPS(width, call)                                           \
  do {                                                                    \
    int64_t left = 0;                                                     \
    for (; left + STRIP <= (width); left += STRIP) call(left, STRIP);     \
    if (left == (width)) break;                                           \
    STRIP_OF(64, width, call) STRIP_OF(32, width, call)                   \
    STRIP_OF(16, width, call) STRIP_OF(8, width, call)                    \
    STRIP_OF(4, width, call) STRIP_OF(2, width, call)                     \
    STRIP_OF(1, width, call)                                              \
  } while (0)

#define STRIP_OF(columns, width, call)          \
  if ((columns) < STRIP && (width) & (columns)) { \
    call(left, columns);                        \
    left += (columns);                          \
  }

// Runs `call(width)`, with a constant for the usual widths, so that loops over columns unroll.
#define BY_WIDTH(width, call)   \
  switch (width) {              \
    case 16: call(16); break;   \
    case 32: call(32); break;   \
    case 64: call(64); break;   \
    case 128: call(128); break; \
    default: call(width);       \
  }

// ---- A flat message whose parts lie apart. See `Outbox.spans` in comm/outbox.py ----

typedef struct {
  int64_t start, stop;  // positions in the message
  float *values;
} Span;

// The address of the value at `position`. `*span` moves to its part, so near ones cost little.
INLINE float *address_in(const Span **span, int64_t position) {
  while (position < (*span)->start) (*span)--;
  while (position >= (*span)->stop) (*span)++;
  return (*span)->values + (position - (*span)->start);
}
