// The MLPs of kernels.c in bf16, for CPUs with AVX-512's bf16 dot product. See native.py for the
// callers. Each returns 0, or 1 if it could not allocate its scratch memory.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if !defined(__x86_64__) || __GNUC__ < 11
int usable(void) { return 0; }
#else

#include <immintrin.h>
#include <omp.h>

// A CPU with AMX multiplies whole tiles at once, which is left to torch.
int usable(void) {
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi2") &&
         !__builtin_cpu_supports("amx-bf16");
}

#pragma GCC target("avx512f,avx512bw,avx512vl,avx512dq,avx512bf16,avx512vbmi2,bmi2,popcnt")

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define UP(n, step) (((n) + (step) - 1) / (step) * (step))
#define UNROLLED _Pragma("GCC unroll 16")
#define INLINE static inline __attribute__((always_inline))
#define DOT(sum, a, b) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))

typedef uint16_t bf16;

// Rows of `width` values, in fp32 if `wide`. As a factor, it may count as `transposed`.
typedef struct {
  const void *data;
  int64_t width, wide, transposed;
} Matrix;

static void *bytes(int64_t count) { return aligned_alloc(64, UP(count + 1, 64)); }

INLINE __mmask32 first(int64_t count) { return count > 0 ? _bzhi_u32(-1, MIN(count, 32)) : 0; }

INLINE __m512 widen(__m256i values) {
  return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(values), 16);
}

INLINE __mmask32 nonzeros(__m512i values) {
  return _mm512_test_epi16_mask(values, _mm512_set1_epi16(0x7FFF));
}

// Up to 32 values from row i and column j on, rounded to bf16. The rest are 0.
INLINE __m512i load(Matrix from, int64_t i, int64_t j, __mmask32 some) {
  int64_t at = i * from.width + j;
  if (!from.wide) return _mm512_maskz_loadu_epi16(some, (const bf16 *)from.data + at);
  const float *data = (const float *)from.data + at;
  return (__m512i)_mm512_cvtne2ps_pbh(_mm512_maskz_loadu_ps(some >> 16, data + 16),
                                      _mm512_maskz_loadu_ps(some, data));
}

INLINE void store(Matrix to, int64_t i, int64_t j, __mmask32 some, __m512i values) {
  int64_t at = i * to.width + j;
  if (!to.wide) return _mm512_mask_storeu_epi16((bf16 *)to.data + at, some, values);
  float *data = (float *)to.data + at;
  _mm512_mask_storeu_ps(data, some, widen(_mm512_castsi512_si256(values)));
  _mm512_mask_storeu_ps(data + 16, some >> 16, widen(_mm512_extracti64x4_epi64(values, 1)));
}

// Writes 32 x 32 values, transposed, into rows of `width`.
INLINE void transpose(const bf16 *from, bf16 *to, int64_t width) {
  for (int j = 0; j < 32; j += 8) {
    __m512i r[8], s[8];
    UNROLLED for (int i = 0; i < 8; i++) {  // a lane has 8 columns of row i, i + 8, i + 16 or i + 24
      const __m128i *part = (const __m128i *)(from + i * 32 + j);
      r[i] = _mm512_inserti32x4(_mm512_castsi128_si512(part[0]), part[32], 1);
      r[i] = _mm512_inserti32x4(_mm512_inserti32x4(r[i], part[64], 2), part[96], 3);
    }
    UNROLLED for (int stage = 0; stage < 3; stage++) {
      UNROLLED for (int i = 0; i < 4; i++) {
        s[2 * i] = _mm512_unpacklo_epi16(r[i], r[i + 4]);
        s[2 * i + 1] = _mm512_unpackhi_epi16(r[i], r[i + 4]);
      }
      UNROLLED for (int i = 0; i < 8; i++) r[i] = s[i];
    }
    UNROLLED for (int i = 0; i < 8; i++) _mm512_store_si512(to + (j + i) * width, r[i]);
  }
}

// Keeps the largest magnitude of each of 32 places, as bits. Infinity and NaN are the largest.
INLINE __m512i max_magnitude(__m512i largest, __m512i values) {
  return _mm512_max_epu16(largest, _mm512_and_si512(values, _mm512_set1_epi16(0x7FFF)));
}

INLINE int all_finite(__m512i magnitudes) {
  return !_mm512_cmpge_epu16_mask(magnitudes, _mm512_set1_epi16(0x7F80));
}

// Copies rows x columns of a factor, from (top, left) on, into rows of `width`. It pads both
// to a multiple of 32, with 0. Returns whether all the values are finite.
static int pack(Matrix from, int64_t top, int64_t left, int64_t rows, int64_t columns, bf16 *to,
                int64_t width) {
  __m512i largest = _mm512_setzero_si512();
  if (!from.transposed) {
    for (int64_t i = 0; i < UP(rows, 32); i++)
      for (int64_t j = 0; j < columns; j += 32) {
        __m512i values = load(from, top + i, left + j, i < rows ? first(columns - j) : 0);
        _mm512_store_si512(to + i * width + j, values);
        largest = max_magnitude(largest, values);
      }
    return all_finite(largest);
  }
  _Alignas(64) bf16 block[32 * 32];
  for (int64_t j = 0; j < columns; j += 32)
    for (int64_t i = 0; i < rows; i += 32) {
      for (int64_t r = 0; r < 32; r++) {
        __m512i values = load(from, left + j + r, top + i, j + r < columns ? first(rows - i) : 0);
        _mm512_store_si512(block + r * 32, values);
        largest = max_magnitude(largest, values);
      }
      transpose(block, to + i * width + j, width);
    }
  return all_finite(largest);
}

// ---- The product ----
//
// As in kernels.c, a tile of B stays in the L1 cache, and a row of the result is a sum of its rows.
// The instruction adds two rows at once, which must be interleaved. Two vectors of sums so stand
// for 32 columns: the first for columns 0 to 3 of every 8, the second for the others.

#define DEEP 64   // rows of a tile of B
#define WIDE 128  // and its columns
#define BAND 128  // rows of A that a thread takes at a time

// BAND x DEEP values of A. Once `compress` has run, they are its non-zeros, in pairs.
typedef struct {
  _Alignas(64) bf16 values[BAND * DEEP + 32];
  uint8_t places[BAND * DEEP + 64], pairs[BAND];
} Tile;

static void compress(Tile *tile, int64_t rows, int64_t depth) {
  _Alignas(64) uint8_t counting[DEEP];
  for (int k = 0; k < DEEP; k++) counting[k] = k;
  __m512i places = _mm512_load_si512(counting);
  for (int64_t i = 0, at = 0; i < rows; i++) {
    __m512i low = _mm512_load_si512(tile->values + i * DEEP);
    __m512i high = _mm512_maskz_loadu_epi16(first(depth - 32), tile->values + i * DEEP + 32);
    uint64_t lows = nonzeros(low), highs = nonzeros(high), all = lows | highs << 32;
    _mm512_storeu_si512(tile->values + at, _mm512_maskz_compress_epi16(lows, low));
    _mm512_storeu_si512(tile->values + at + _mm_popcnt_u64(lows),
                        _mm512_maskz_compress_epi16(highs, high));
    _mm512_storeu_si512(tile->places + at, _mm512_maskz_compress_epi8(all, places));
    int64_t count = _mm_popcnt_u64(all);
    if (count < DEEP) tile->values[at + count] = 0;  // the partner of an odd one
    at += 2 * (tile->pairs[i] = (count + 1) / 2);
  }
}

INLINE __m512i both(const bf16 *pair) {
  int32_t bits;
  memcpy(&bits, pair, 4);
  return _mm512_set1_epi32(bits);
}

// Row i of `sums` becomes its row of a b, plus the row at `start` + i * `stride`.
INLINE void add_sparse(const Tile *a, const bf16 *b, float *sums, const float *start,
                       int64_t stride, int64_t rows, int vectors) {
  const bf16 *values = a->values;
  const uint8_t *places = a->places;
  for (int64_t i = 0; i < rows; i++, sums += WIDE, start += stride) {
    __m512 sum[8];
    UNROLLED for (int v = 0; v < 2 * vectors; v++) sum[v] = _mm512_load_ps(start + 16 * v);
    for (const bf16 *end = values + 2 * a->pairs[i]; values < end; values += 2, places += 2) {
      const bf16 *upper = b + places[0] * WIDE, *lower = b + places[1] * WIDE;
      __m512i factors = both(values);
      UNROLLED for (int v = 0; v < vectors; v++) {
        __m512i x = _mm512_load_si512(upper + 32 * v), y = _mm512_load_si512(lower + 32 * v);
        __asm__("" : "+v"(x), "+v"(y));  // or gcc loads each of them twice
        sum[2 * v] = DOT(sum[2 * v], factors, _mm512_unpacklo_epi16(x, y));
        sum[2 * v + 1] = DOT(sum[2 * v + 1], factors, _mm512_unpackhi_epi16(x, y));
      }
    }
    UNROLLED for (int v = 0; v < 2 * vectors; v++) _mm512_store_ps(sums + 16 * v, sum[v]);
  }
}

// For a left factor without zeros, the pairs of rows are known, and are interleaved once.
static void interleave(bf16 *panel, int64_t rows) {
  for (; rows > 0; rows -= 2, panel += 2 * WIDE)
    for (int j = 0; j < WIDE; j += 32) {
      __m512i x = _mm512_load_si512(panel + j), y = _mm512_load_si512(panel + WIDE + j);
      _mm512_store_si512(panel + j, _mm512_unpacklo_epi16(x, y));
      _mm512_store_si512(panel + WIDE + j, _mm512_unpackhi_epi16(x, y));
    }
}

INLINE void add_full(const Tile *a, const bf16 *b, float *sums, const float *start, int64_t stride,
                     int64_t rows, int64_t depth, int vectors) {
  for (int64_t i = 0; i < rows; i += 2, sums += 2 * WIDE, start += 2 * stride) {
    __m512 upper[8], lower[8];
    UNROLLED for (int v = 0; v < 2 * vectors; v++) {
      upper[v] = _mm512_load_ps(start + 16 * v);
      lower[v] = _mm512_load_ps(start + stride + 16 * v);
    }
    for (int64_t k = 0; k < depth; k += 2) {
      __m512i above = both(a->values + i * DEEP + k), below = both(a->values + (i + 1) * DEEP + k);
      UNROLLED for (int v = 0; v < 2 * vectors; v++) {
        __m512i pair = _mm512_load_si512(b + (k + v % 2) * WIDE + v / 2 * 32);
        __asm__("" : "+v"(pair));
        upper[v] = DOT(upper[v], above, pair);
        lower[v] = DOT(lower[v], below, pair);
      }
    }
    UNROLLED for (int v = 0; v < 2 * vectors; v++) {
      _mm512_store_ps(sums + 16 * v, upper[v]);
      _mm512_store_ps(sums + WIDE + 16 * v, lower[v]);
    }
  }
}

// What a product does beside multiplying. Either matrix may be without data.
typedef struct {
  Matrix bias;  // is added, and a ReLU follows
  Matrix gate;  // where it is 0, so is the result
  int full;     // whether the left factor has too few zeros to skip them
} Extras;

// The rows x columns of c at (top, left), from a band of A and a panel of B.
INLINE void block(const Tile *a, const bf16 *b, Matrix c, int64_t top, int64_t left, int64_t rows,
                  int64_t k, int64_t columns, const Extras *extras, float *sums, int vectors) {
  _Alignas(64) float start[WIDE] = {0};
  __m512i zero = _mm512_setzero_si512();
  for (int v = 0; extras->bias.data && v < vectors; v++) {
    __m512i bias = load(extras->bias, 0, left + 32 * v, first(columns - 32 * v));
    _mm512_store_si512(start + 32 * v, _mm512_unpacklo_epi16(zero, bias));
    _mm512_store_si512(start + 32 * v + 16, _mm512_unpackhi_epi16(zero, bias));
  }
  for (int64_t d = 0; d < k; d += DEEP, a++, b += DEEP * WIDE) {
    if (extras->full)
      add_full(a, b, sums, d ? sums : start, d ? WIDE : 0, rows, MIN(DEEP, k - d), vectors);
    else
      add_sparse(a, b, sums, d ? sums : start, d ? WIDE : 0, rows, vectors);
  }
  for (int64_t i = 0; i < rows; i++)
    UNROLLED for (int v = 0; v < vectors; v++) {
      __m512 low = _mm512_load_ps(sums + i * WIDE + 32 * v);
      __m512 high = _mm512_load_ps(sums + i * WIDE + 32 * v + 16);
      if (extras->bias.data) {  // in this order, a NaN stays
        low = _mm512_max_ps((__m512)zero, low);
        high = _mm512_max_ps((__m512)zero, high);
      }
      __m512i result = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7),
                                                (__m512i)_mm512_cvtne2ps_pbh(high, low));
      __mmask32 some = first(columns - 32 * v);
      if (extras->gate.data)
        result = _mm512_maskz_mov_epi16(nonzeros(load(extras->gate, top + i, left + 32 * v, some)),
                                        result);
      store(c, top + i, left + 32 * v, some, result);
    }
}

// c[m, n] = a[m, k] b[k, n]
static int product(Matrix a, Matrix b, Matrix c, int64_t m, int64_t k, int64_t n, Extras extras,
                   int64_t threads) {
  int64_t deep = UP(k, DEEP), band = MIN(BAND, UP((m + threads - 1) / threads, 32));
  int64_t shared = deep * UP(n, WIDE) * 2, own = BAND * WIDE * 4 + deep / DEEP * sizeof(Tile);
  char *scratch = bytes(shared + threads * own);
  if (!scratch) return 1;
  bf16 *panels = (bf16 *)scratch;
  int b_is_finite = 1;
#pragma omp parallel num_threads(threads) firstprivate(extras)
  {
#pragma omp for reduction(& : b_is_finite)
    for (int64_t left = 0; left < n; left += WIDE) {
      b_is_finite &= pack(b, 0, left, k, MIN(WIDE, n - left), panels + left * deep, WIDE);
      if (extras.full) interleave(panels + left * deep, k);
    }
    if (!b_is_finite && !extras.full) {  // 0 times a NaN or an infinity is NaN: skip no zeros
      extras.full = 1;
#pragma omp for
      for (int64_t left = 0; left < n; left += WIDE) interleave(panels + left * deep, k);
    }
    float *sums = (float *)(scratch + shared + omp_get_thread_num() * own);
    Tile *tiles = (Tile *)(sums + BAND * WIDE);
#pragma omp for
    for (int64_t top = 0; top < m; top += band) {
      int64_t rows = MIN(band, m - top);
      for (int64_t d = 0; d < k; d += DEEP) {
        pack(a, top, d, rows, MIN(DEEP, k - d), tiles[d / DEEP].values, DEEP);
        if (!extras.full) compress(tiles + d / DEEP, rows, k - d);
      }
      for (int64_t left = 0; left < n; left += WIDE) {
        int64_t columns = MIN(WIDE, n - left);
        const bf16 *panel = panels + left * deep;
        UNROLLED for (int vectors = 1; vectors <= WIDE / 32; vectors++)  // a copy for each width
          if (vectors == (columns + 31) / 32)
            block(tiles, panel, c, top, left, rows, k, columns, &extras, sums, vectors);
      }
    }
  }
  free(scratch);
  return 0;
}

// ---- Linear layers, each followed by a ReLU ----
//
// The arguments are those of kernels.c with `rounded`, but the hidden layers' values are in bf16.

INLINE Matrix values_of(int64_t l, int64_t layers, const int64_t *widths, void *const *values) {
  return (Matrix){values[l], widths[l], l == 0 || l == layers};
}

int mlp_forward(int64_t layers, const int64_t *widths, float *const *parameters,
                void *const *values, int64_t samples, int64_t rounded, int64_t threads) {
  int failed = 0;
  for (int64_t l = 0; l < layers && !failed; l++) {
    int64_t k = widths[l], n = widths[l + 1];
    Extras extras = {.bias = {parameters[2 * l + 1], n, 1}, .full = !l};
    failed = product(values_of(l, layers, widths, values), (Matrix){parameters[2 * l], k, 1, 1},
                     values_of(l + 1, layers, widths, values), samples, k, n, extras, threads);
  }
  return failed;
}

// The sum of a matrix's rows.
static int sum_rows(Matrix from, int64_t rows, float *to) {
  int64_t n = from.width;
  float *sums = bytes(UP(n, 32) * 4);
  if (!sums) return 1;
  memset(sums, 0, UP(n, 32) * 4);
  for (int64_t i = 0; i < rows; i++)
    for (int64_t j = 0; j < n; j += 32) {
      __m512i values = load(from, i, j, first(n - j));
      *(__m512 *)(sums + j) += widen(_mm512_castsi512_si256(values));
      *(__m512 *)(sums + j + 16) += widen(_mm512_extracti64x4_epi64(values, 1));
    }
  for (int64_t j = 0; j < n; j += 32)
    store((Matrix){to, n, 1}, 0, j, first(n - j), load((Matrix){sums, n, 1}, 0, j, -1));
  free(sums);
  return 0;
}

int mlp_backward(int64_t layers, const int64_t *widths, float *const *parameters,
                 void *const *values, int64_t samples, int64_t rounded, const float *of_output,
                 float *const *gradients, float *of_input, int64_t threads) {
  int64_t all = samples * widths[layers];
  bf16 *gradient = bytes(all * 2);
  int failed = !gradient;
  for (int64_t j = 0; gradient && j < all; j += 32) {
    __mmask32 open = nonzeros(load((Matrix){values[layers], all, 1}, 0, j, first(all - j)));
    store((Matrix){gradient, all}, 0, j, first(all - j),
          load((Matrix){of_output, all, 1}, 0, j, open));
  }
  for (int64_t l = layers - 1; l >= 0 && !failed; l--) {
    int64_t k = widths[l], n = widths[l + 1];
    Matrix inputs = values_of(l, layers, widths, values);
    failed = sum_rows((Matrix){gradient, n}, samples, gradients[2 * l + 1]) ||
             product((Matrix){gradient, n, 0, 1}, inputs, (Matrix){gradients[2 * l], k, 1}, n,
                     samples, k, (Extras){0}, threads);
    void *earlier = l ? bytes(samples * k * 2) : of_input;
    failed |= l && !earlier;
    if (earlier && !failed)
      failed = product((Matrix){gradient, n}, (Matrix){parameters[2 * l], k, 1},
                       (Matrix){earlier, k, !l}, samples, n, k,
                       (Extras){.gate = l ? inputs : (Matrix){0}}, threads);
    free(gradient);
    gradient = l ? earlier : NULL;
  }
  free(gradient);
  return failed;
}

#endif
