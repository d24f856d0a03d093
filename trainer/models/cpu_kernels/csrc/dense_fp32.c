// fp32 kernels for DLRM's dense part, for x86-64 with AVX2 and FMA. See native.py for the callers.
// Each returns 0, or 1 if it could not allocate its scratch memory.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if !defined(__x86_64__)
int usable(void) { return 0; }
#else

#include <immintrin.h>
#include <omp.h>

int usable(void) {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __builtin_cpu_supports("bmi");
}

#pragma GCC target("avx2,fma,bmi")

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define UP(n, step) (((n) + (step) - 1) / (step) * (step))
#define UNROLLED _Pragma("GCC unroll 8")

// A matrix in any layout: element (i, j) is at data[i * row + j * column].
typedef struct {
  const float *data;
  int64_t row, column, rounded;  // whether its values count as rounded to bf16
} View;

static float *floats(int64_t count) { return aligned_alloc(64, UP(count * 4 + 1, 64)); }

// To the nearest bf16, ties to even, as torch rounds.
static void round_all(float *values, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    uint32_t bits;
    memcpy(&bits, values + i, 4);
    bits = values[i] == values[i] ? (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000 : bits;
    memcpy(values + i, &bits, 4);
  }
}

static inline void transpose8(const float *from, int64_t from_row, float *to, int64_t to_row) {
  UNROLLED for (int half = 0; half < 2; half++) {
    __m256 r[4];
    UNROLLED for (int i = 0; i < 4; i++) {
      const float *low = from + i * from_row + 4 * half;
      r[i] = _mm256_set_m128(_mm_loadu_ps(low + 4 * from_row), _mm_loadu_ps(low));
    }
    __m256 a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpackhi_ps(r[0], r[1]);
    __m256 c = _mm256_unpacklo_ps(r[2], r[3]), d = _mm256_unpackhi_ps(r[2], r[3]);
    float *out = to + 4 * half * to_row;
    _mm256_storeu_ps(out, _mm256_shuffle_ps(a, c, 0x44));
    _mm256_storeu_ps(out + to_row, _mm256_shuffle_ps(a, c, 0xEE));
    _mm256_storeu_ps(out + 2 * to_row, _mm256_shuffle_ps(b, d, 0x44));
    _mm256_storeu_ps(out + 3 * to_row, _mm256_shuffle_ps(b, d, 0xEE));
  }
}

// Copies rows x columns of `from`, starting at (top, left), into rows of `width`, padded with 0.
static void pack(View from, int64_t top, int64_t left, int64_t rows, int64_t columns, float *to,
                 int64_t width) {
  const float *data = from.data + top * from.row + left * from.column;
  int64_t done_rows = 0, done_columns = columns & ~7;
  if (from.column == 1) {
    for (done_rows = 0; done_rows < rows; done_rows++)
      for (int64_t j = 0; j < done_columns; j += 8)
        _mm256_storeu_ps(to + done_rows * width + j,
                         _mm256_loadu_ps(data + done_rows * from.row + j));
  } else if (from.row == 1) {
    done_rows = rows & ~7;
    for (int64_t j = 0; j < done_columns; j += 8)
      for (int64_t i = 0; i < done_rows; i += 8)
        transpose8(data + j * from.column + i, from.column, to + i * width + j, width);
  }
  for (int64_t i = done_columns == width ? done_rows : 0; i < rows; i++) {
    for (int64_t j = i < done_rows ? done_columns : 0; j < columns; j++)
      to[i * width + j] = data[i * from.row + j * from.column];
    memset(to + i * width + columns, 0, (width - columns) * 4);
  }
  if (from.rounded) round_all(to, rows * width);
}

// ---- A matrix product that skips the zeros of its left factor ----
//
// After a ReLU, half or more of the activations are 0, and so are their gradients. A row of the
// result is a sum of rows of B, one for each non-zero of A. A TILE x TILE tile of B stays in the
// L1 cache, and one bit mask for each TILE values of A lists its rows to add.
//
// 0 times a NaN or an infinity is NaN, so nothing is skipped if B holds one of those.

#define TILE 64
#define BAND 128      // rows of A that a thread takes at a time
#define STRETCH 512   // columns of A that are packed at a time

static inline uint64_t nonzeros(const float *values) {
  uint64_t bits = 0;
  UNROLLED for (int v = 0; v < 8; v++) {
    __m256 set = _mm256_cmp_ps(_mm256_load_ps(values + 8 * v), _mm256_setzero_ps(), _CMP_NEQ_UQ);
    bits |= (uint64_t)_mm256_movemask_ps(set) << 8 * v;
  }
  return bits;
}

// Whether rows of TILE values hold no NaN and no infinity.
static int all_finite(const float *values, int64_t rows) {
  __m256 seen = _mm256_setzero_ps();
  for (int64_t i = 0; i < rows; i++, values += TILE)
    UNROLLED for (int v = 0; v < 8; v++) {
      __m256 x = _mm256_load_ps(values + 8 * v);
      seen = _mm256_or_ps(seen, _mm256_sub_ps(x, x));  // 0 if x is finite, else NaN
    }
  return !_mm256_movemask_ps(_mm256_cmp_ps(seen, seen, _CMP_UNORD_Q));
}

static void add_tile(const float *a, const uint64_t *masks, const float *b, float *sums,
                     int64_t rows, int fresh) {
  for (int64_t i = 0; i < rows; i++, a += TILE, sums += TILE) {
    __m256 sum[8];
    UNROLLED for (int v = 0; v < 8; v++)
      sum[v] = fresh ? _mm256_setzero_ps() : _mm256_load_ps(sums + 8 * v);
    for (uint64_t bits = masks[i]; bits; bits &= bits - 1) {
      uint64_t k = _tzcnt_u64(bits);
      __m256 factor = _mm256_broadcast_ss(a + k);
      const float *row = b + k * TILE;
      UNROLLED for (int v = 0; v < 8; v++)
        sum[v] = _mm256_fmadd_ps(factor, _mm256_load_ps(row + 8 * v), sum[v]);
    }
    UNROLLED for (int v = 0; v < 8; v++) _mm256_store_ps(sums + 8 * v, sum[v]);
  }
}

static inline void finish_row(const float *restrict sums, float *restrict c, int64_t count,
                              const float *restrict bias, const float *restrict gate) {
  if (bias) {
    for (int64_t j = 0; j < count; j++) c[j] = sums[j] + bias[j] < 0 ? 0 : sums[j] + bias[j];
  } else if (gate) {
    for (int64_t j = 0; j < count; j++) {
      float sum = sums[j];
      c[j] = gate[j] <= 0 ? 0 : sum;
    }
  } else {
    for (int64_t j = 0; j < count; j++) c[j] = sums[j];
  }
}

// c[m, n] = a[m, k] b[k, n]. With `bias`, c = relu(c + bias). With gate[m, n], c = 0 where gate <= 0.
static int product(View a, View b, float *c, int64_t m, int64_t k, int64_t n, const float *bias,
                   const float *gate, int64_t threads) {
  int64_t wide = UP(n, TILE), band = MIN(BAND, UP((m + threads - 1) / threads, 8));
  int64_t own = band * (STRETCH + wide + 2 * STRETCH / TILE);  // packed A, sums and masks
  float *panels = floats(k * wide + threads * own);
  if (!panels) return 1;
  int b_is_finite = 1;
#pragma omp parallel num_threads(threads)
  {
#pragma omp for reduction(& : b_is_finite)
    for (int64_t left = 0; left < n; left += TILE)
      for (int64_t d = 0; d < k; d += TILE) {  // by tile, to check it while it is in the L1 cache
        float *tile = panels + left * k + d * TILE;
        pack(b, d, left, MIN(TILE, k - d), MIN(TILE, n - left), tile, TILE);
        b_is_finite &= all_finite(tile, MIN(TILE, k - d));
      }
    float *tiles = panels + k * wide + omp_get_thread_num() * own, *sums = tiles + band * STRETCH;
    uint64_t *masks = (uint64_t *)(sums + band * wide);
#pragma omp for
    for (int64_t top = 0; top < m; top += band) {
      int64_t rows = MIN(band, m - top);
      for (int64_t start = 0; start < k; start += STRETCH) {
        int64_t depth = MIN(STRETCH, k - start);
        for (int64_t d = 0; d < depth; d += TILE) {
          float *tile = tiles + d * band;
          int64_t columns = MIN(TILE, depth - d);
          pack(a, top, start + d, rows, columns, tile, TILE);
          uint64_t never_skipped = b_is_finite ? 0 : UINT64_MAX >> (TILE - columns);
          for (int64_t i = 0; i < rows; i++)
            masks[d / TILE * band + i] = nonzeros(tile + i * TILE) | never_skipped;
        }
        for (int64_t left = 0; left < n; left += TILE)
          for (int64_t d = 0; d < depth; d += TILE)
            add_tile(tiles + d * band, masks + d / TILE * band,
                     panels + left * k + (start + d) * TILE, sums + left * band, rows, !(start + d));
      }
      for (int64_t i = 0; i < rows; i++)
        for (int64_t left = 0; left < n; left += TILE) {
          int64_t at = (top + i) * n + left;
          finish_row(sums + left * band + i * TILE, c + at, MIN(TILE, n - left),
                     bias ? bias + left : NULL, gate ? gate + at : NULL);
        }
      if (a.rounded) round_all(c + top * n, rows * n);
    }
  }
  free(panels);
  return 0;
}

// ---- The same with a bias, for a left factor without zeros ----

#define STRIP 16  // columns of B whose whole depth stays in the L1 cache
#define DEEP 384

static inline void add_strip(const float *a, int64_t a_row, const float *b, int64_t depth,
                             float *sums, int64_t sums_row, int fresh) {
  __m256 sum[12];
  _Pragma("GCC unroll 12") for (int v = 0; v < 12; v++)
    sum[v] = fresh ? _mm256_setzero_ps() : _mm256_load_ps(sums + v / 2 * sums_row + v % 2 * 8);
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++) {
    __m256 low = _mm256_load_ps(b + k * STRIP), high = _mm256_load_ps(b + k * STRIP + 8);
    UNROLLED for (int i = 0; i < 6; i++) {
      __m256 factor = _mm256_broadcast_ss(a + i * a_row + k);
      sum[2 * i] = _mm256_fmadd_ps(factor, low, sum[2 * i]);
      sum[2 * i + 1] = _mm256_fmadd_ps(factor, high, sum[2 * i + 1]);
    }
  }
  _Pragma("GCC unroll 12") for (int v = 0; v < 12; v++)
    _mm256_store_ps(sums + v / 2 * sums_row + v % 2 * 8, sum[v]);
}

static int full_product(View a, View b, float *c, int64_t m, int64_t k, int64_t n,
                        const float *bias, int64_t threads) {
  int64_t wide = UP(n, STRIP), band = MIN(96, UP((m + threads - 1) / threads, 6));
  int64_t a_row = DEEP + 16, sums_row = wide + 16, own = band * (a_row + sums_row);
  float *panels = floats(k * wide + threads * own);
  if (!panels) return 1;
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int64_t left = 0; left < n; left += STRIP)
      pack(b, 0, left, k, MIN(STRIP, n - left), panels + left * k, STRIP);
    float *packed = panels + k * wide + omp_get_thread_num() * own, *sums = packed + band * a_row;
#pragma omp for
    for (int64_t top = 0; top < m; top += band) {
      int64_t rows = MIN(band, m - top);
      memset(packed + rows * a_row, 0, (UP(rows, 6) - rows) * a_row * 4);
      for (int64_t start = 0; start < k; start += DEEP) {
        int64_t depth = MIN(DEEP, k - start);
        for (int64_t i = 0; i < rows; i++)
          pack(a, top + i, start, 1, depth, packed + i * a_row, depth);
        for (int64_t left = 0; left < n; left += STRIP)
          for (int64_t i = 0; i < rows; i += 6)
            add_strip(packed + i * a_row, a_row, panels + left * k + start * STRIP, depth,
                      sums + i * sums_row + left, sums_row, !start);
      }
      for (int64_t i = 0; i < rows; i++)
        finish_row(sums + i * sums_row, c + (top + i) * n, n, bias, NULL);
      if (a.rounded) round_all(c + top * n, rows * n);
    }
  }
  free(panels);
  return 0;
}

// ---- Linear layers, each followed by a ReLU ----
//
// Layer l takes values[l], [samples, widths[l]], to values[l + 1]. `parameters` and `gradients`
// have each layer's weight and bias in turn. With `rounded`, all operands and results are bf16.

int mlp_forward(int64_t layers, const int64_t *widths, float *const *parameters,
                float *const *values, int64_t samples, int64_t rounded, int64_t threads) {
  int failed = 0;
  for (int64_t l = 0; l < layers && !failed; l++) {
    int64_t k = widths[l], n = widths[l + 1];
    View inputs = {values[l], k, 1, rounded}, weight = {parameters[2 * l], 1, k, rounded};
    float *bias = floats(n);
    if (!bias) return 1;
    pack((View){parameters[2 * l + 1], n, 1, rounded}, 0, 0, 1, n, bias, n);
    failed = l ? product(inputs, weight, values[l + 1], samples, k, n, bias, NULL, threads)
               : full_product(inputs, weight, values[1], samples, k, n, bias, threads);
    free(bias);
  }
  return failed;
}

// In each product, the left factor is the gradient, which the ReLU has filled with zeros.
int mlp_backward(int64_t layers, const int64_t *widths, float *const *parameters,
                 float *const *values, int64_t samples, int64_t rounded, const float *of_output,
                 float *const *gradients, float *of_input, int64_t threads) {
  float *gradient = floats(samples * widths[layers]);
  int failed = !gradient;
  if (gradient) finish_row(of_output, gradient, samples * widths[layers], NULL, values[layers]);
  if (gradient && rounded) round_all(gradient, samples * widths[layers]);
  for (int64_t l = layers - 1; l >= 0 && !failed; l--) {
    int64_t k = widths[l], n = widths[l + 1];
    float *restrict of_bias = memset(gradients[2 * l + 1], 0, n * 4);
    for (int64_t top = 0; top < samples; top += BAND)
      for (int64_t left = 0; left < n; left += TILE) {  // in parts, since a long sum loses digits
        float part[TILE] = {0};
        for (int64_t i = top; i < MIN(samples, top + BAND); i++)
          for (int64_t j = 0; j < MIN(TILE, n - left); j++) part[j] += gradient[i * n + left + j];
        for (int64_t j = 0; j < MIN(TILE, n - left); j++) of_bias[left + j] += part[j];
      }
    if (rounded) round_all(of_bias, n);
    failed = product((View){gradient, 1, n, rounded}, (View){values[l], k, 1, rounded},
                     gradients[2 * l], n, samples, k, NULL, NULL, threads);
    float *earlier = l ? floats(samples * k) : of_input;
    failed |= l && !earlier;
    if (earlier && !failed)
      failed = product((View){gradient, n, 1, rounded}, (View){parameters[2 * l], k, 1, rounded},
                       earlier, samples, n, k, NULL, l ? values[l] : NULL, threads);
    free(gradient);
    gradient = l ? earlier : NULL;
  }
  free(gradient);
  return failed;
}

// ---- The dot interaction ----
//
// A sample has `count` vectors of `dim` values: one in `dense` and the rest in `pooled`. Its output
// is the dense vector, then the product of vectors i and j for each i < j.

// c[4, 16] = a[4, depth] b[depth, 16]. Rows of b and c are `width` apart.
static inline void small_product(const float *a, int64_t a_row, const float *b, float *c,
                                 int64_t width, int64_t depth) {
  __m256 sum[8];
  UNROLLED for (int v = 0; v < 8; v++) sum[v] = _mm256_setzero_ps();
  for (int64_t k = 0; k < depth; k++) {
    __m256 low = _mm256_load_ps(b + k * width), high = _mm256_load_ps(b + k * width + 8);
    UNROLLED for (int i = 0; i < 4; i++) {
      __m256 factor = _mm256_broadcast_ss(a + i * a_row + k);
      sum[2 * i] = _mm256_fmadd_ps(factor, low, sum[2 * i]);
      sum[2 * i + 1] = _mm256_fmadd_ps(factor, high, sum[2 * i + 1]);
    }
  }
  UNROLLED for (int v = 0; v < 8; v++) _mm256_store_ps(c + v / 2 * width + v % 2 * 8, sum[v]);
}

// The next sample's vectors are asked for in parts, while this one's are multiplied.
static inline void prefetch(const float *values, int64_t count) {
  for (int64_t j = 0; j < count; j += 16) __builtin_prefetch(values + j, 0, 2);
}

// Without `gradient`, fills `output`. With the output's gradient, fills `to_dense` and `to_pooled`.
int interact(const float *dense, const float *pooled, int64_t samples, int64_t count, int64_t dim,
             float *output, const float *gradient, float *to_dense, float *to_pooled,
             int64_t threads) {
  int64_t side = UP(count, 16), wide = UP(dim, 16), own = side * (2 * wide + side);
  int64_t outputs = dim + count * (count - 1) / 2, rest = (count - 1) * dim;
  float *scratch = floats(threads * own);
  if (!scratch) return 1;
  memset(scratch, 0, threads * own * 4);
#pragma omp parallel for num_threads(threads)
  for (int64_t s = 0; s < samples; s++) {
    float *vectors = scratch + omp_get_thread_num() * own, *other = vectors + side * wide;
    float *square = other + side * wide;
    pack((View){dense + s * dim, dim, 1}, 0, 0, 1, dim, vectors, wide);
    pack((View){pooled + s * rest, dim, 1}, 0, 0, count - 1, dim, vectors + wide, wide);
    if (!gradient) {
      pack((View){vectors, 1, wide}, 0, 0, wide, side, other, side);
      for (int64_t i = 0; i < count - 1; i += 4) {
        prefetch(pooled + (s + 1) * rest + i * dim, 4 * dim);
        for (int64_t j = i / 16 * 16; j < count; j += 16)
          small_product(vectors + i * wide, wide, other + j, square + i * side + j, side, dim);
      }
      float *out = memcpy(output + s * outputs, vectors, dim * 4);
      out += dim;
      for (int64_t i = 1; i < count; out += count - i, i++)
        memcpy(out, square + (i - 1) * side + i, (count - i) * 4);
      continue;
    }
    const float *pair = gradient + s * outputs + dim;
    for (int64_t i = 0; i < count; i++)
      for (int64_t j = i + 1; j < count; j++) square[i * side + j] = square[j * side + i] = *pair++;
    for (int64_t i = 0; i < count; i += 4)
      for (int64_t j = 0; j < dim; j += 16) {
        prefetch(pooled + (s + 1) * rest + i * dim + 4 * j, 64);
        prefetch(to_pooled + s * rest + i * dim + 4 * j, 64);
        small_product(square + i * side, side, vectors + j, other + i * wide + j, wide, count);
      }
    for (int64_t j = 0; j < dim; j++) to_dense[s * dim + j] = other[j] + gradient[s * outputs + j];
    pack((View){other, wide, 1}, 1, 0, count - 1, dim, to_pooled + s * rest, dim);
  }
  free(scratch);
  return 0;
}

#endif
