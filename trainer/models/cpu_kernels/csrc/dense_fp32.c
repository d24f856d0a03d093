// fp32 kernels for DLRM's dense part, for x86-64 with AVX2 and FMA. dense.py calls them.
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
#define ROUND_UP(n, step) (((n) + (step) - 1) / (step) * (step))
#define UNROLLED _Pragma("GCC unroll 8")

// A matrix in any layout: element (i, j) is at data[i * row_stride + j * column_stride].
typedef struct {
  const float *data;
  int64_t row_stride;
  int64_t column_stride;
  int64_t rounded;  // whether its values count as rounded to bf16
} View;

// A matrix whose rows of `width` values lie one after the other.
static inline View row_major(const float *data, int64_t width, int64_t rounded) {
  return (View){.data = data, .row_stride = width, .column_stride = 1, .rounded = rounded};
}

// The transpose of such a matrix.
static inline View transposed(const float *data, int64_t width, int64_t rounded) {
  return (View){.data = data, .row_stride = 1, .column_stride = width, .rounded = rounded};
}

// Room for `count` floats, aligned to a cache line, or NULL. A count of 0 is allowed.
static float *alloc_floats(int64_t count) { return aligned_alloc(64, ROUND_UP(count * 4 + 1, 64)); }

// Rounds values[count] in place to the nearest bf16, ties to even, as torch does. A NaN stays.
static void round_to_bf16(float *values, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    uint32_t bits;
    memcpy(&bits, values + i, 4);
    int is_number = values[i] == values[i];
    uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
    bits = is_number ? rounded : bits;
    memcpy(values + i, &bits, 4);
  }
}

// to[8, 8] = the transpose of from[8, 8]. Their rows are `to_row` and `from_row` apart.
static inline void transpose8(const float *from, int64_t from_row, float *to, int64_t to_row) {
  UNROLLED for (int half = 0; half < 2; half++) {
    __m256 r[4];
    UNROLLED for (int i = 0; i < 4; i++) {
      const float *low = from + i * from_row + 4 * half;
      r[i] = _mm256_set_m128(_mm_loadu_ps(low + 4 * from_row), _mm_loadu_ps(low));
    }
    __m256 a = _mm256_unpacklo_ps(r[0], r[1]);
    __m256 b = _mm256_unpackhi_ps(r[0], r[1]);
    __m256 c = _mm256_unpacklo_ps(r[2], r[3]);
    __m256 d = _mm256_unpackhi_ps(r[2], r[3]);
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
  const float *data = from.data + top * from.row_stride + left * from.column_stride;
  // The vector loops copy the first done_rows x done_columns, and the last loop what is left.
  int64_t done_rows = 0;
  int64_t done_columns = columns & ~7;
  if (from.column_stride == 1) {
    for (done_rows = 0; done_rows < rows; done_rows++)
      for (int64_t j = 0; j < done_columns; j += 8)
        _mm256_storeu_ps(to + done_rows * width + j,
                         _mm256_loadu_ps(data + done_rows * from.row_stride + j));
  } else if (from.row_stride == 1) {
    done_rows = rows & ~7;
    for (int64_t j = 0; j < done_columns; j += 8)
      for (int64_t i = 0; i < done_rows; i += 8)
        transpose8(data + j * from.column_stride + i, from.column_stride, to + i * width + j,
                   width);
  }
  int64_t first_row = done_columns == width ? done_rows : 0;
  for (int64_t i = first_row; i < rows; i++) {
    int64_t first_column = i < done_rows ? done_columns : 0;
    for (int64_t j = first_column; j < columns; j++)
      to[i * width + j] = data[i * from.row_stride + j * from.column_stride];
    memset(to + i * width + columns, 0, (width - columns) * 4);
  }
  if (from.rounded) round_to_bf16(to, rows * width);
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

// Bit j is set if values[j] is not 0, for values[TILE].
static inline uint64_t nonzero_mask(const float *values) {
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
  for (int64_t i = 0; i < rows; i++)
    UNROLLED for (int v = 0; v < 8; v++) {
      __m256 x = _mm256_load_ps(values + i * TILE + 8 * v);
      seen = _mm256_or_ps(seen, _mm256_sub_ps(x, x));  // 0 if x is finite, else NaN
    }
  return !_mm256_movemask_ps(_mm256_cmp_ps(seen, seen, _CMP_UNORD_Q));
}

// sums[rows, TILE] += a[rows, TILE] b[TILE, TILE], over the columns of `a` that masks[rows] list.
// With `from_zero`, what `sums` held is ignored.
static void add_tile(const float *a, const uint64_t *masks, const float *b, float *sums,
                     int64_t rows, int from_zero) {
  for (int64_t i = 0; i < rows; i++) {
    __m256 sum[8];
    UNROLLED for (int v = 0; v < 8; v++)
      sum[v] = from_zero ? _mm256_setzero_ps() : _mm256_load_ps(sums + 8 * v);
    for (uint64_t bits = masks[i]; bits; bits &= bits - 1) {
      uint64_t k = _tzcnt_u64(bits);
      __m256 factor = _mm256_broadcast_ss(a + k);
      const float *row = b + k * TILE;
      UNROLLED for (int v = 0; v < 8; v++)
        sum[v] = _mm256_fmadd_ps(factor, _mm256_load_ps(row + 8 * v), sum[v]);
    }
    UNROLLED for (int v = 0; v < 8; v++) _mm256_store_ps(sums + 8 * v, sum[v]);
    a += TILE;
    sums += TILE;
  }
}

// c[count] = sums[count]: with bias[count], relu(sums + bias); with gate[count], 0 where gate <= 0.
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

// c[m, n] = a[m, k] b[k, n]. With bias[n], c = relu(c + bias). With gate[m, n], c = 0 where
// gate <= 0.
static int sparse_matmul(View a, View b, float *c, int64_t m, int64_t k, int64_t n,
                         const float *bias, const float *gate, int64_t threads) {
  int64_t padded_n = ROUND_UP(n, TILE);
  int64_t band = MIN(BAND, ROUND_UP((m + threads - 1) / threads, 8));
  // A thread's scratch holds packed A, the sums and the masks.
  int64_t per_thread = band * (STRETCH + padded_n + 2 * STRETCH / TILE);
  float *panels = alloc_floats(k * padded_n + threads * per_thread);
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
    float *tiles = panels + k * padded_n + omp_get_thread_num() * per_thread;
    float *sums = tiles + band * STRETCH;
    uint64_t *masks = (uint64_t *)(sums + band * padded_n);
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
            masks[d / TILE * band + i] = nonzero_mask(tile + i * TILE) | never_skipped;
        }
        for (int64_t left = 0; left < n; left += TILE)
          for (int64_t d = 0; d < depth; d += TILE) {
            const float *b_tile = panels + left * k + (start + d) * TILE;
            int from_zero = start + d == 0;
            add_tile(tiles + d * band, masks + d / TILE * band, b_tile, sums + left * band, rows,
                     from_zero);
          }
      }
      for (int64_t i = 0; i < rows; i++)
        for (int64_t left = 0; left < n; left += TILE) {
          int64_t at = (top + i) * n + left;
          finish_row(sums + left * band + i * TILE, c + at, MIN(TILE, n - left),
                     bias ? bias + left : NULL, gate ? gate + at : NULL);
        }
      if (a.rounded) round_to_bf16(c + top * n, rows * n);
    }
  }
  free(panels);
  return 0;
}

// ---- The same with a bias, for a left factor without zeros ----

#define STRIP 16  // columns of B whose whole depth stays in the L1 cache
#define STRIP_DEPTH 384  // columns of A that are packed at a time
#define STRIP_ROWS 6     // rows of A whose sums fit in the registers
#define DENSE_BAND 96    // rows of A that a thread takes at a time

// sums[STRIP_ROWS, STRIP] += a[STRIP_ROWS, depth] b[depth, STRIP]. The rows of `a` and `sums` are
// `a_row` and `sums_row` apart. With `from_zero`, what `sums` held is ignored.
static inline void add_strip(const float *a, int64_t a_row, const float *b, int64_t depth,
                             float *sums, int64_t sums_row, int from_zero) {
  __m256 sum[2 * STRIP_ROWS];
  _Pragma("GCC unroll 12") for (int v = 0; v < 2 * STRIP_ROWS; v++)
    sum[v] = from_zero ? _mm256_setzero_ps() : _mm256_load_ps(sums + v / 2 * sums_row + v % 2 * 8);
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++) {
    __m256 low = _mm256_load_ps(b + k * STRIP);
    __m256 high = _mm256_load_ps(b + k * STRIP + 8);
    UNROLLED for (int i = 0; i < STRIP_ROWS; i++) {
      __m256 factor = _mm256_broadcast_ss(a + i * a_row + k);
      sum[2 * i] = _mm256_fmadd_ps(factor, low, sum[2 * i]);
      sum[2 * i + 1] = _mm256_fmadd_ps(factor, high, sum[2 * i + 1]);
    }
  }
  _Pragma("GCC unroll 12") for (int v = 0; v < 2 * STRIP_ROWS; v++)
    _mm256_store_ps(sums + v / 2 * sums_row + v % 2 * 8, sum[v]);
}

// c[m, n] = relu(a[m, k] b[k, n] + bias[n])
static int dense_matmul(View a, View b, float *c, int64_t m, int64_t k, int64_t n,
                        const float *bias, int64_t threads) {
  int64_t padded_n = ROUND_UP(n, STRIP);
  int64_t band = MIN(DENSE_BAND, ROUND_UP((m + threads - 1) / threads, STRIP_ROWS));
  int64_t a_row = STRIP_DEPTH + 16;
  int64_t sums_row = padded_n + 16;
  int64_t per_thread = band * (a_row + sums_row);
  float *panels = alloc_floats(k * padded_n + threads * per_thread);
  if (!panels) return 1;
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int64_t left = 0; left < n; left += STRIP)
      pack(b, 0, left, k, MIN(STRIP, n - left), panels + left * k, STRIP);
    float *packed = panels + k * padded_n + omp_get_thread_num() * per_thread;
    float *sums = packed + band * a_row;
#pragma omp for
    for (int64_t top = 0; top < m; top += band) {
      int64_t rows = MIN(band, m - top);
      memset(packed + rows * a_row, 0, (ROUND_UP(rows, STRIP_ROWS) - rows) * a_row * 4);
      for (int64_t start = 0; start < k; start += STRIP_DEPTH) {
        int64_t depth = MIN(STRIP_DEPTH, k - start);
        for (int64_t i = 0; i < rows; i++)
          pack(a, top + i, start, 1, depth, packed + i * a_row, depth);
        for (int64_t left = 0; left < n; left += STRIP)
          for (int64_t i = 0; i < rows; i += STRIP_ROWS)
            add_strip(packed + i * a_row, a_row, panels + left * k + start * STRIP, depth,
                      sums + i * sums_row + left, sums_row, start == 0);
      }
      for (int64_t i = 0; i < rows; i++)
        finish_row(sums + i * sums_row, c + (top + i) * n, n, bias, NULL);
      if (a.rounded) round_to_bf16(c + top * n, rows * n);
    }
  }
  free(panels);
  return 0;
}

// ---- Linear layers, each followed by a ReLU ----
//
// Layer l takes values[l], [samples, widths[l]], to values[l + 1]. `parameters` and `gradients`
// have each layer's weight and bias in turn. With `rounded`, all operands and results are bf16.

// Fills values[1] to values[layers].
int mlp_forward(int64_t layers, const int64_t *widths, float *const *parameters,
                float *const *values, int64_t samples, int64_t rounded, int64_t threads) {
  int failed = 0;
  for (int64_t l = 0; l < layers && !failed; l++) {
    int64_t k = widths[l];
    int64_t n = widths[l + 1];
    View inputs = row_major(values[l], k, rounded);
    View weight = transposed(parameters[2 * l], k, rounded);
    float *bias = alloc_floats(n);
    if (!bias) return 1;
    pack(row_major(parameters[2 * l + 1], n, rounded), 0, 0, 1, n, bias, n);
    if (l == 0)  // no ReLU has put zeros into the first input
      failed = dense_matmul(inputs, weight, values[1], samples, k, n, bias, threads);
    else
      failed = sparse_matmul(inputs, weight, values[l + 1], samples, k, n, bias, NULL, threads);
    free(bias);
  }
  return failed;
}

// sums[n] = the sum of the rows of matrix[rows, n]. It adds in parts: a long sum loses digits.
static void sum_rows(const float *matrix, int64_t rows, int64_t n, float *restrict sums) {
  memset(sums, 0, n * sizeof(float));
  for (int64_t top = 0; top < rows; top += BAND)
    for (int64_t left = 0; left < n; left += TILE) {
      int64_t columns = MIN(TILE, n - left);
      float partial[TILE] = {0};
      for (int64_t i = top; i < MIN(rows, top + BAND); i++)
        for (int64_t j = 0; j < columns; j++) partial[j] += matrix[i * n + left + j];
      for (int64_t j = 0; j < columns; j++) sums[left + j] += partial[j];
    }
}

// From grad_output[samples, widths[layers]], fills `gradients` and, unless it is NULL,
// grad_input[samples, widths[0]]. In each product, the left factor is the gradient, which the ReLU
// has filled with zeros.
int mlp_backward(int64_t layers, const int64_t *widths, float *const *parameters,
                 float *const *values, int64_t samples, int64_t rounded, const float *grad_output,
                 float *const *gradients, float *grad_input, int64_t threads) {
  int64_t outputs = samples * widths[layers];
  float *gradient = alloc_floats(outputs);  // of the current layer's result before its ReLU
  if (!gradient) return 1;
  finish_row(grad_output, gradient, outputs, NULL, values[layers]);
  if (rounded) round_to_bf16(gradient, outputs);
  int failed = 0;
  for (int64_t l = layers - 1; l >= 0 && !failed; l--) {
    int64_t k = widths[l];
    int64_t n = widths[l + 1];
    View inputs = row_major(values[l], k, rounded);
    View weight = row_major(parameters[2 * l], k, rounded);
    float *grad_weight = gradients[2 * l];
    float *grad_bias = gradients[2 * l + 1];
    sum_rows(gradient, samples, n, grad_bias);
    if (rounded) round_to_bf16(grad_bias, n);
    failed = sparse_matmul(transposed(gradient, n, rounded), inputs, grad_weight, n, samples, k,
                           NULL, NULL, threads);
    float *grad_below = grad_input;
    const float *gate = NULL;
    if (l > 0) {
      grad_below = alloc_floats(samples * k);
      gate = values[l];
      if (!grad_below) failed = 1;
    }
    if (grad_below && !failed)
      failed = sparse_matmul(row_major(gradient, n, rounded), weight, grad_below, samples, n, k,
                             NULL, gate, threads);
    free(gradient);
    gradient = l > 0 ? grad_below : NULL;
  }
  free(gradient);
  return failed;
}

// ---- The dot interaction ----
//
// A sample has `count` vectors of `dim` values: one in `dense` and the rest in `pooled`. Its output
// is the dense vector, then the product of vectors i and j for each i < j.

// c[4, 16] = a[4, depth] b[depth, 16]. Rows of b and c are `width` apart.
static inline void matmul_4x16(const float *a, int64_t a_row, const float *b, float *c,
                               int64_t width, int64_t depth) {
  __m256 sum[8];
  UNROLLED for (int v = 0; v < 8; v++) sum[v] = _mm256_setzero_ps();
  for (int64_t k = 0; k < depth; k++) {
    __m256 low = _mm256_load_ps(b + k * width);
    __m256 high = _mm256_load_ps(b + k * width + 8);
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

// dense is [samples, dim], and pooled [samples, (count - 1) * dim]. Without `gradient`, fills
// output[samples, dim + pairs]. With the output's gradient, fills `grad_dense` and `grad_pooled`.
int interact(const float *dense, const float *pooled, int64_t samples, int64_t count, int64_t dim,
             float *output, const float *gradient, float *grad_dense, float *grad_pooled,
             int64_t threads) {
  int64_t side = ROUND_UP(count, 16);
  int64_t padded_dim = ROUND_UP(dim, 16);
  int64_t per_thread = side * (2 * padded_dim + side);
  int64_t outputs = dim + count * (count - 1) / 2;
  int64_t pooled_width = (count - 1) * dim;
  float *scratch = alloc_floats(threads * per_thread);
  if (!scratch) return 1;
  memset(scratch, 0, threads * per_thread * sizeof(float));
#pragma omp parallel for num_threads(threads)
  for (int64_t s = 0; s < samples; s++) {
    float *vectors = scratch + omp_get_thread_num() * per_thread;  // [side, padded_dim]
    float *square = vectors + 2 * side * padded_dim;  // [side, side]: products, or their gradients
    const float *next_pooled = pooled + (s + 1) * pooled_width;
    pack(row_major(dense + s * dim, dim, 0), 0, 0, 1, dim, vectors, padded_dim);
    pack(row_major(pooled + s * pooled_width, dim, 0), 0, 0, count - 1, dim, vectors + padded_dim,
         padded_dim);
    if (!gradient) {
      float *columns = vectors + side * padded_dim;  // [padded_dim, side]: `vectors` transposed
      pack(transposed(vectors, padded_dim, 0), 0, 0, padded_dim, side, columns, side);
      for (int64_t i = 0; i < count - 1; i += 4) {
        prefetch(next_pooled + i * dim, 4 * dim);
        for (int64_t j = i / 16 * 16; j < count; j += 16)
          matmul_4x16(vectors + i * padded_dim, padded_dim, columns + j, square + i * side + j,
                      side, dim);
      }
      float *out = output + s * outputs;
      memcpy(out, vectors, dim * sizeof(float));
      out += dim;
      for (int64_t i = 1; i < count; i++) {
        memcpy(out, square + (i - 1) * side + i, (count - i) * sizeof(float));
        out += count - i;
      }
    } else {
      float *grad_vectors = vectors + side * padded_dim;  // [side, padded_dim]
      const float *grad_pair = gradient + s * outputs + dim;
      for (int64_t i = 0; i < count; i++)
        for (int64_t j = i + 1; j < count; j++) {
          float value = *grad_pair;
          square[j * side + i] = value;
          square[i * side + j] = value;
          grad_pair++;
        }
      for (int64_t i = 0; i < count; i += 4)
        for (int64_t j = 0; j < dim; j += 16) {
          prefetch(next_pooled + i * dim + 4 * j, 64);
          prefetch(grad_pooled + s * pooled_width + i * dim + 4 * j, 64);
          matmul_4x16(square + i * side, side, vectors + j, grad_vectors + i * padded_dim + j,
                      padded_dim, count);
        }
      for (int64_t j = 0; j < dim; j++)
        grad_dense[s * dim + j] = grad_vectors[j] + gradient[s * outputs + j];
      pack(row_major(grad_vectors, padded_dim, 0), 1, 0, count - 1, dim,
           grad_pooled + s * pooled_width, dim);
    }
  }
  free(scratch);
  return 0;
}

#endif
