// The MLPs of mlp_fp32.c in bf16, for CPUs with AVX-512's bf16 dot product. dense.py calls them.
// Each returns 0, or 1 if it could not allocate its scratch memory.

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
#define ROUND_UP(n, step) (((n) + (step) - 1) / (step) * (step))
#define UNROLLED _Pragma("GCC unroll 16")
#define INLINE static inline __attribute__((always_inline))
#define DOT(sum, a, b) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))

typedef uint16_t bf16;

#define MAGNITUDE_BITS 0x7FFF  // all of a bf16 but its sign
#define INFINITY_BITS 0x7F80

// Rows of `width` values, in fp32 if `is_fp32`. As a factor, it may count as `transposed`.
typedef struct {
  const void *data;
  int64_t width;
  int64_t is_fp32;
  int64_t transposed;
} Matrix;

static inline Matrix fp32_matrix(const void *data, int64_t width) {
  return (Matrix){.data = data, .width = width, .is_fp32 = 1};
}

static inline Matrix bf16_matrix(const void *data, int64_t width) {
  return (Matrix){.data = data, .width = width};
}

static inline Matrix as_transposed(Matrix matrix) {
  matrix.transposed = 1;
  return matrix;
}

// Room for `count` bytes, aligned to a cache line, or NULL. A count of 0 is allowed.
static void *alloc_bytes(int64_t count) { return aligned_alloc(64, ROUND_UP(count + 1, 64)); }

// The mask of the first `count` of 32 lanes. `count` may be negative, or above 32.
INLINE __mmask32 first_lanes(int64_t count) {
  return count > 0 ? _bzhi_u32(-1, MIN(count, 32)) : 0;
}

// 16 bf16 values as fp32.
INLINE __m512 widen(__m256i values) {
  return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(values), 16);
}

// Which of 32 bf16 values are not 0.
INLINE __mmask32 nonzero_mask(__m512i values) {
  return _mm512_test_epi16_mask(values, _mm512_set1_epi16(MAGNITUDE_BITS));
}

// Up to 32 values from row i and column j on, rounded to bf16. The rest are 0.
INLINE __m512i load(Matrix from, int64_t i, int64_t j, __mmask32 lanes) {
  int64_t at = i * from.width + j;
  if (!from.is_fp32) return _mm512_maskz_loadu_epi16(lanes, (const bf16 *)from.data + at);
  const float *data = (const float *)from.data + at;
  return (__m512i)_mm512_cvtne2ps_pbh(_mm512_maskz_loadu_ps(lanes >> 16, data + 16),
                                      _mm512_maskz_loadu_ps(lanes, data));
}

// Writes the `lanes` of 32 bf16 values to row i, from column j on.
INLINE void store(Matrix to, int64_t i, int64_t j, __mmask32 lanes, __m512i values) {
  int64_t at = i * to.width + j;
  if (!to.is_fp32) {
    _mm512_mask_storeu_epi16((bf16 *)to.data + at, lanes, values);
    return;
  }
  float *data = (float *)to.data + at;
  _mm512_mask_storeu_ps(data, lanes, widen(_mm512_castsi512_si256(values)));
  _mm512_mask_storeu_ps(data + 16, lanes >> 16, widen(_mm512_extracti64x4_epi64(values, 1)));
}

// Writes 32 x 32 values, transposed, into rows of `width`.
INLINE void transpose(const bf16 *from, bf16 *to, int64_t width) {
  for (int j = 0; j < 32; j += 8) {
    __m512i r[8];
    __m512i s[8];
    // A 128-bit lane has 8 columns of row i, i + 8, i + 16 or i + 24.
    UNROLLED for (int i = 0; i < 8; i++) {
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

// Keeps the largest magnitude of each of 32 lanes, as bits. Infinity and NaN are the largest.
INLINE __m512i max_magnitude(__m512i largest, __m512i values) {
  return _mm512_max_epu16(largest, _mm512_and_si512(values, _mm512_set1_epi16(MAGNITUDE_BITS)));
}

// Whether the result of `max_magnitude` has seen no infinity and no NaN.
INLINE int all_finite(__m512i magnitudes) {
  return !_mm512_cmpge_epu16_mask(magnitudes, _mm512_set1_epi16(INFINITY_BITS));
}

// Copies rows x columns of a factor, from (top, left) on, into rows of `width`. It pads both
// to a multiple of 32, with 0. Returns whether all the values are finite.
static int pack(Matrix from, int64_t top, int64_t left, int64_t rows, int64_t columns, bf16 *to,
                int64_t width) {
  __m512i largest = _mm512_setzero_si512();
  if (!from.transposed) {
    for (int64_t i = 0; i < ROUND_UP(rows, 32); i++)
      for (int64_t j = 0; j < columns; j += 32) {
        __mmask32 lanes = i < rows ? first_lanes(columns - j) : 0;
        __m512i values = load(from, top + i, left + j, lanes);
        _mm512_store_si512(to + i * width + j, values);
        largest = max_magnitude(largest, values);
      }
    return all_finite(largest);
  }
  _Alignas(64) bf16 block[32 * 32];
  for (int64_t j = 0; j < columns; j += 32)
    for (int64_t i = 0; i < rows; i += 32) {
      for (int64_t r = 0; r < 32; r++) {
        __mmask32 lanes = j + r < columns ? first_lanes(rows - i) : 0;
        __m512i values = load(from, left + j + r, top + i, lanes);
        _mm512_store_si512(block + r * 32, values);
        largest = max_magnitude(largest, values);
      }
      transpose(block, to + i * width + j, width);
    }
  return all_finite(largest);
}

// ---- The product ----
//
// As in mlp_fp32.c, a tile of B stays in the L1 cache, and a result row is a sum of its rows.
// The instruction adds two rows at once, which must be interleaved. Two vectors of sums so stand
// for 32 columns: the first for columns 0 to 3 of every 8, the second for the others.

#define TILE_K 64   // rows of a tile of B
#define TILE_N 128  // columns of a tile of B
#define BAND 128    // rows of A that a thread takes at a time

// BAND x TILE_K values of A. Once `compress` has run, they are its non-zeros, in pairs.
typedef struct {
  _Alignas(64) bf16 values[BAND * TILE_K + 32];
  uint8_t columns[BAND * TILE_K + 64];  // where each non-zero stood in its row
  uint8_t pairs[BAND];                  // how many pairs each row has
} Tile;

// Moves the non-zeros of the tile's [rows, depth] values to its front, row after row.
static void compress(Tile *tile, int64_t rows, int64_t depth) {
  _Alignas(64) uint8_t counting[TILE_K];
  for (int k = 0; k < TILE_K; k++) counting[k] = k;
  __m512i columns = _mm512_load_si512(counting);
  int64_t at = 0;
  for (int64_t i = 0; i < rows; i++) {
    __m512i low = _mm512_load_si512(tile->values + i * TILE_K);
    __mmask32 high_lanes = first_lanes(depth - 32);
    __m512i high = _mm512_maskz_loadu_epi16(high_lanes, tile->values + i * TILE_K + 32);
    uint64_t lows = nonzero_mask(low);
    uint64_t highs = nonzero_mask(high);
    uint64_t all = lows | highs << 32;
    _mm512_storeu_si512(tile->values + at, _mm512_maskz_compress_epi16(lows, low));
    _mm512_storeu_si512(tile->values + at + _mm_popcnt_u64(lows),
                        _mm512_maskz_compress_epi16(highs, high));
    _mm512_storeu_si512(tile->columns + at, _mm512_maskz_compress_epi8(all, columns));
    int64_t count = _mm_popcnt_u64(all);
    if (count < TILE_K) tile->values[at + count] = 0;  // the partner of an odd one
    uint8_t pairs = (count + 1) / 2;
    tile->pairs[i] = pairs;
    at += 2 * pairs;
  }
}

// pair[2], repeated 16 times.
INLINE __m512i broadcast_pair(const bf16 *pair) {
  int32_t bits;
  memcpy(&bits, pair, 4);
  return _mm512_set1_epi32(bits);
}

// Row i of sums[rows, TILE_N] becomes row i of the product of the compressed `a` and
// b[TILE_K, TILE_N], plus the row at `start` + i * `stride`. Only 32 * `vectors` columns are done.
INLINE void add_sparse(const Tile *a, const bf16 *b, float *sums, const float *start,
                       int64_t stride, int64_t rows, int vectors) {
  const bf16 *values = a->values;
  const uint8_t *columns = a->columns;
  for (int64_t i = 0; i < rows; i++) {
    __m512 sum[8];
    UNROLLED for (int v = 0; v < 2 * vectors; v++) sum[v] = _mm512_load_ps(start + 16 * v);
    const bf16 *end = values + 2 * a->pairs[i];
    while (values < end) {
      const bf16 *upper = b + columns[0] * TILE_N;
      const bf16 *lower = b + columns[1] * TILE_N;
      __m512i factors = broadcast_pair(values);
      UNROLLED for (int v = 0; v < vectors; v++) {
        __m512i x = _mm512_load_si512(upper + 32 * v);
        __m512i y = _mm512_load_si512(lower + 32 * v);
        __asm__("" : "+v"(x), "+v"(y));  // or gcc loads each of them twice
        sum[2 * v] = DOT(sum[2 * v], factors, _mm512_unpacklo_epi16(x, y));
        sum[2 * v + 1] = DOT(sum[2 * v + 1], factors, _mm512_unpackhi_epi16(x, y));
      }
      values += 2;
      columns += 2;
    }
    UNROLLED for (int v = 0; v < 2 * vectors; v++) _mm512_store_ps(sums + 16 * v, sum[v]);
    sums += TILE_N;
    start += stride;
  }
}

// Interleaves each pair of rows of panel[rows, TILE_N], in place. For a left factor without zeros
// the pairs are known, so this is done once.
static void interleave(bf16 *panel, int64_t rows) {
  for (; rows > 0; rows -= 2) {
    for (int j = 0; j < TILE_N; j += 32) {
      __m512i x = _mm512_load_si512(panel + j);
      __m512i y = _mm512_load_si512(panel + TILE_N + j);
      _mm512_store_si512(panel + j, _mm512_unpacklo_epi16(x, y));
      _mm512_store_si512(panel + TILE_N + j, _mm512_unpackhi_epi16(x, y));
    }
    panel += 2 * TILE_N;
  }
}

// As `add_sparse`, for an uncompressed a[rows, depth] and an interleaved `b`, two rows at a time.
INLINE void add_dense(const Tile *a, const bf16 *b, float *sums, const float *start, int64_t stride,
                      int64_t rows, int64_t depth, int vectors) {
  for (int64_t i = 0; i < rows; i += 2) {
    __m512 upper[8];
    __m512 lower[8];
    UNROLLED for (int v = 0; v < 2 * vectors; v++) {
      upper[v] = _mm512_load_ps(start + 16 * v);
      lower[v] = _mm512_load_ps(start + stride + 16 * v);
    }
    for (int64_t k = 0; k < depth; k += 2) {
      __m512i above = broadcast_pair(a->values + i * TILE_K + k);
      __m512i below = broadcast_pair(a->values + (i + 1) * TILE_K + k);
      UNROLLED for (int v = 0; v < 2 * vectors; v++) {
        __m512i pair = _mm512_load_si512(b + (k + v % 2) * TILE_N + v / 2 * 32);
        __asm__("" : "+v"(pair));
        upper[v] = DOT(upper[v], above, pair);
        lower[v] = DOT(lower[v], below, pair);
      }
    }
    UNROLLED for (int v = 0; v < 2 * vectors; v++) {
      _mm512_store_ps(sums + 16 * v, upper[v]);
      _mm512_store_ps(sums + TILE_N + 16 * v, lower[v]);
    }
    sums += 2 * TILE_N;
    start += 2 * stride;
  }
}

// What a product does beside multiplying. Either matrix may be without data.
typedef struct {
  Matrix bias;  // is added, and a ReLU follows
  Matrix gate;  // where it is 0, so is the result
  int dense;    // whether the left factor has too few zeros to skip them
} Options;

// The rows x columns of c at (top, left), from a band of A and a panel of B.
INLINE void matmul_block(const Tile *a, const bf16 *b, Matrix c, int64_t top, int64_t left,
                         int64_t rows, int64_t k, int64_t columns, const Options *options,
                         float *sums, int vectors) {
  _Alignas(64) float start[TILE_N] = {0};
  __m512i zero = _mm512_setzero_si512();
  for (int v = 0; options->bias.data && v < vectors; v++) {
    __m512i bias = load(options->bias, 0, left + 32 * v, first_lanes(columns - 32 * v));
    _mm512_store_si512(start + 32 * v, _mm512_unpacklo_epi16(zero, bias));
    _mm512_store_si512(start + 32 * v + 16, _mm512_unpackhi_epi16(zero, bias));
  }
  for (int64_t d = 0; d < k; d += TILE_K) {
    // The first tile adds to the bias, which is the same for all rows. Later ones add to the sums.
    const float *addend = d ? sums : start;
    int64_t stride = d ? TILE_N : 0;
    if (options->dense)
      add_dense(a, b, sums, addend, stride, rows, MIN(TILE_K, k - d), vectors);
    else
      add_sparse(a, b, sums, addend, stride, rows, vectors);
    a++;
    b += TILE_K * TILE_N;
  }
  for (int64_t i = 0; i < rows; i++)
    UNROLLED for (int v = 0; v < vectors; v++) {
      __m512 low = _mm512_load_ps(sums + i * TILE_N + 32 * v);
      __m512 high = _mm512_load_ps(sums + i * TILE_N + 32 * v + 16);
      if (options->bias.data) {  // in this order, a NaN stays
        low = _mm512_max_ps((__m512)zero, low);
        high = _mm512_max_ps((__m512)zero, high);
      }
      __m512i result = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7),
                                                (__m512i)_mm512_cvtne2ps_pbh(high, low));
      __mmask32 lanes = first_lanes(columns - 32 * v);
      if (options->gate.data) {
        __mmask32 active = nonzero_mask(load(options->gate, top + i, left + 32 * v, lanes));
        result = _mm512_maskz_mov_epi16(active, result);
      }
      store(c, top + i, left + 32 * v, lanes, result);
    }
}

// c[m, n] = a[m, k] b[k, n]
static int matmul(Matrix a, Matrix b, Matrix c, int64_t m, int64_t k, int64_t n, Options options,
                  int64_t threads) {
  int64_t padded_k = ROUND_UP(k, TILE_K);
  int64_t band = MIN(BAND, ROUND_UP((m + threads - 1) / threads, 32));
  int64_t shared = padded_k * ROUND_UP(n, TILE_N) * 2;
  int64_t per_thread = BAND * TILE_N * 4 + padded_k / TILE_K * sizeof(Tile);
  char *scratch = alloc_bytes(shared + threads * per_thread);
  if (!scratch) return 1;
  bf16 *panels = (bf16 *)scratch;
  int b_is_finite = 1;
#pragma omp parallel num_threads(threads) firstprivate(options)
  {
#pragma omp for reduction(& : b_is_finite)
    for (int64_t left = 0; left < n; left += TILE_N) {
      b_is_finite &= pack(b, 0, left, k, MIN(TILE_N, n - left), panels + left * padded_k, TILE_N);
      if (options.dense) interleave(panels + left * padded_k, k);
    }
    if (!b_is_finite && !options.dense) {  // 0 times a NaN or an infinity is NaN: skip no zeros
      options.dense = 1;
#pragma omp for
      for (int64_t left = 0; left < n; left += TILE_N) interleave(panels + left * padded_k, k);
    }
    float *sums = (float *)(scratch + shared + omp_get_thread_num() * per_thread);
    Tile *tiles = (Tile *)(sums + BAND * TILE_N);
#pragma omp for
    for (int64_t top = 0; top < m; top += band) {
      int64_t rows = MIN(band, m - top);
      for (int64_t d = 0; d < k; d += TILE_K) {
        pack(a, top, d, rows, MIN(TILE_K, k - d), tiles[d / TILE_K].values, TILE_K);
        if (!options.dense) compress(tiles + d / TILE_K, rows, k - d);
      }
      for (int64_t left = 0; left < n; left += TILE_N) {
        int64_t columns = MIN(TILE_N, n - left);
        const bf16 *panel = panels + left * padded_k;
        // The unrolling compiles a copy of matmul_block for each width.
        UNROLLED for (int vectors = 1; vectors <= TILE_N / 32; vectors++)
          if (vectors == (columns + 31) / 32)
            matmul_block(tiles, panel, c, top, left, rows, k, columns, &options, sums, vectors);
      }
    }
  }
  free(scratch);
  return 0;
}

// ---- Linear layers, each followed by a ReLU ----
//
// The arguments are those of mlp_fp32.c with `rounded`, but hidden layers' values are in bf16.

// values[l], [samples, widths[l]]. The MLP's input and output are in fp32.
INLINE Matrix values_of(int64_t l, int64_t layers, const int64_t *widths, void *const *values) {
  return (Matrix){.data = values[l], .width = widths[l], .is_fp32 = l == 0 || l == layers};
}

// Fills values[1] to values[layers].
int mlp_forward(int64_t layers, const int64_t *widths, float *const *parameters,
                void *const *values, int64_t samples, int64_t rounded, int64_t threads) {
  int failed = 0;
  for (int64_t l = 0; l < layers && !failed; l++) {
    int64_t k = widths[l];
    int64_t n = widths[l + 1];
    Matrix inputs = values_of(l, layers, widths, values);
    Matrix outputs = values_of(l + 1, layers, widths, values);
    Matrix weight = as_transposed(fp32_matrix(parameters[2 * l], k));
    Options options = {.bias = fp32_matrix(parameters[2 * l + 1], n), .dense = l == 0};
    failed = matmul(inputs, weight, outputs, samples, k, n, options, threads);
  }
  return failed;
}

// to[width] = the sum of the rows of from[rows, width], rounded to bf16.
static int sum_rows(Matrix from, int64_t rows, float *to) {
  int64_t n = from.width;
  float *sums = alloc_bytes(ROUND_UP(n, 32) * 4);
  if (!sums) return 1;
  memset(sums, 0, ROUND_UP(n, 32) * 4);
  for (int64_t i = 0; i < rows; i++)
    for (int64_t j = 0; j < n; j += 32) {
      __m512i values = load(from, i, j, first_lanes(n - j));
      *(__m512 *)(sums + j) += widen(_mm512_castsi512_si256(values));
      *(__m512 *)(sums + j + 16) += widen(_mm512_extracti64x4_epi64(values, 1));
    }
  for (int64_t j = 0; j < n; j += 32)
    store(fp32_matrix(to, n), 0, j, first_lanes(n - j), load(fp32_matrix(sums, n), 0, j, -1));
  free(sums);
  return 0;
}

// From grad_output[samples, widths[layers]], fills `gradients` and, unless it is NULL,
// grad_input[samples, widths[0]].
int mlp_backward(int64_t layers, const int64_t *widths, float *const *parameters,
                 void *const *values, int64_t samples, int64_t rounded, const float *grad_output,
                 float *const *gradients, float *grad_input, int64_t threads) {
  int64_t outputs = samples * widths[layers];
  bf16 *gradient = alloc_bytes(outputs * 2);  // of the current layer's result before its ReLU
  if (!gradient) return 1;
  for (int64_t j = 0; j < outputs; j += 32) {
    __mmask32 lanes = first_lanes(outputs - j);
    __mmask32 active = nonzero_mask(load(fp32_matrix(values[layers], outputs), 0, j, lanes));
    __m512i gated = load(fp32_matrix(grad_output, outputs), 0, j, active);
    store(bf16_matrix(gradient, outputs), 0, j, lanes, gated);
  }
  int failed = 0;
  for (int64_t l = layers - 1; l >= 0 && !failed; l--) {
    int64_t k = widths[l];
    int64_t n = widths[l + 1];
    Matrix inputs = values_of(l, layers, widths, values);
    Matrix weight = fp32_matrix(parameters[2 * l], k);
    Matrix grad_result = bf16_matrix(gradient, n);
    Matrix grad_weight = fp32_matrix(gradients[2 * l], k);
    Options options = {0};
    failed = sum_rows(grad_result, samples, gradients[2 * l + 1]);
    if (!failed)
      failed = matmul(as_transposed(grad_result), inputs, grad_weight, n, samples, k, options,
                      threads);
    Matrix grad_below = fp32_matrix(grad_input, k);
    if (l > 0) {
      grad_below = bf16_matrix(alloc_bytes(samples * k * 2), k);
      options.gate = inputs;
      if (!grad_below.data) failed = 1;
    }
    if (grad_below.data && !failed)
      failed = matmul(grad_result, weight, grad_below, samples, n, k, options, threads);
    free(gradient);
    gradient = l > 0 ? (bf16 *)grad_below.data : NULL;
  }
  free(gradient);
  return failed;
}

#endif
