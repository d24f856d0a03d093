// Linear layers, each followed by a ReLU, in fp32. dense.py calls them.
// Each exported function returns 0, or 1 if it could not allocate its scratch memory.
//
// Samples pass through all layers a slab at a time. A weight is packed a tile at a time, just
// before the tile is used. So the scratch memory does not grow with the batch or with the weights.

#if !defined(__x86_64__)
#include "../../../../sharding/csrc/vectors.h"
#else

#include <immintrin.h>

#include "packing.h"

#define SLAB 256  // samples

// How a product's sums become its result c[rows, columns].
typedef struct {
  float *c;
  int64_t columns;
  const float *bias;  // [columns], or NULL: c = relu(sums + bias)
  const float *gate;  // like c, or NULL: c = 0 where gate <= 0
  int64_t adds;       // c += sums
  int64_t rounded;    // c is then rounded to bf16
} Result;

// Writes sums[count] to the result's row `row`, from column `left` on.
INLINE void finish_row(Result result, int64_t row, int64_t left, const float *restrict sums,
                       int64_t count) {
  float *restrict c = result.c + row * result.columns + left;
  if (result.bias) {
    const float *restrict bias = result.bias + left;
    for (int64_t j = 0; j < count; j++) c[j] = sums[j] + bias[j] < 0 ? 0 : sums[j] + bias[j];
  } else if (result.gate) {
    const float *restrict gate = result.gate + row * result.columns + left;
    for (int64_t j = 0; j < count; j++) {
      float sum = sums[j];
      c[j] = gate[j] <= 0 ? 0 : sum;
    }
  } else if (result.adds) {
    for (int64_t j = 0; j < count; j++) c[j] += sums[j];
  } else {
#pragma omp simd
    for (int64_t j = 0; j < count; j++) c[j] = sums[j];
  }
  if (result.rounded) round_to_bf16(c, count);
}

INLINE void prefetch_result(Result result, int64_t row, int64_t left, int64_t count) {
  prefetch(result.c + row * result.columns + left, count);
  if (result.gate) prefetch(result.gate + row * result.columns + left, count);
}

// ---- A matrix product that skips the zeros of its left factor ----
//
// After a ReLU, half or more of the activations are 0, and so are their gradients. A row of the
// result is a sum of rows of B, one for each non-zero of A. A tile of B, DEPTH x STRIP, stays in
// the L1 cache, and one bit mask for each DEPTH values of A lists its rows to add.
//
// 0 times a NaN or an infinity is NaN, so nothing is skipped for a tile that holds one of those.

#define DEPTH (4096 / STRIP)
#define BAND 512    // rows of A that meet a packed tile
#define ROW_LEAD 4  // a row of A is prefetched this many rows early

typedef struct {
  const float *data;  // [rows, depth]
  int64_t rows, depth, row_stride;
  uint64_t *masks;  // [tiles of depth, rows]: bit j is set if the tile's value j is not 0
} Sparse;

static void find_nonzeros(Sparse a, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int64_t i = 0; i < a.rows; i++)
    for (int64_t d = 0; d < a.depth; d += DEPTH) {
      const float *values = a.data + i * a.row_stride + d;
      uint64_t bits = 0;
      if (d + DEPTH <= a.depth) {
        UNROLLED for (int j = 0; j < DEPTH; j += 8) {
          __m256 set = _mm256_cmp_ps(_mm256_loadu_ps(values + j), _mm256_setzero_ps(), _CMP_NEQ_UQ);
          bits |= (uint64_t)_mm256_movemask_ps(set) << j;
        }
      } else {
        for (int64_t j = 0; j < a.depth - d; j++) bits |= (uint64_t)(values[j] != 0) << j;
      }
      a.masks[d / DEPTH * a.rows + i] = bits;
    }
}

// Whether values[count] hold no NaN and no infinity. `count` is a multiple of 16.
static int all_finite(const float *values, int64_t count) {
  __m256 seen = _mm256_setzero_ps();
  for (int64_t j = 0; j < count; j += 16) {
    __m256 x = _mm256_load_ps(values + j);
    __m256 y = _mm256_load_ps(values + j + 8);
    seen = _mm256_or_ps(seen, _mm256_or_ps(x - x, y - y));  // 0 if both are finite, else NaN
  }
  return !_mm256_movemask_ps(_mm256_cmp_ps(seen, seen, _CMP_UNORD_Q));
}

// One tile of B, and the rows of A that it meets.
typedef struct {
  const float *a;  // [rows, DEPTH]
  int64_t a_row, rows;
  const uint64_t *masks;  // [rows]
  uint64_t never_skipped;
  const float *b;  // [DEPTH, width]
  int is_first;    // what the sums hold is to be ignored
  Upcoming next;
} Tile;

// sums[rows, width] += a b, over the columns of `a` that the masks list. `width` is a constant.
INLINE void add_tile_of(Tile tile, int64_t width, float *sums) {
  const float *a = tile.a;
  for (int64_t i = 0; i < tile.rows; i++, a += tile.a_row, sums += width) {
    prefetch(a + ROW_LEAD * tile.a_row, DEPTH);
    if (i + 2 * DEPTH >= tile.rows) prefetch_run(&tile.next);
    uint64_t bits = tile.masks[i] | tile.never_skipped;
    if (!bits && !tile.is_first) continue;
    Sum sum;
    UNROLLED for (int v = 0; v < width / LANES; v++)
      sum.whole[v] = tile.is_first ? (Floats){0} : ((Floats *)sums)[v];
    for (; bits; bits &= bits - 1) {
      uint64_t k = _tzcnt_u64(bits);
      add_to_sum(&sum, width, tile.b + k * width, a[k]);
    }
    store_sum(&sum, width, sums);
  }
}

static __attribute__((noinline)) void add_tile(const Tile *tile, int64_t width, float *sums) {
  switch (width / LANES) {
    case 2: return add_tile_of(*tile, 2 * LANES, sums);
    case 4: return add_tile_of(*tile, 4 * LANES, sums);
    case 6: return add_tile_of(*tile, 6 * LANES, sums);
    default: return add_tile_of(*tile, STRIP, sums);
  }
}

// The rows [top, top + rows) of the result, in STRIP columns from `left` on.
// scratch: [DEPTH + BAND, STRIP].
static void sparse_block(Sparse a, View b, Result result, int64_t top, int64_t rows, int64_t left,
                         float *scratch) {
  int64_t columns = MIN(STRIP, result.columns - left);
  int64_t width = ROUND_UP(columns, 2 * LANES);
  float *sums = scratch + DEPTH * STRIP;
  for (int64_t d = 0; d < a.depth; d += DEPTH) {
    int64_t depth = MIN(DEPTH, a.depth - d);
    pack(from_corner(b, d, left), depth, columns, scratch, width);
    int64_t next_d = d + DEPTH < a.depth ? d + DEPTH : 0;
    int64_t next_left = next_d ? left : left + columns;
    Tile tile = {
        .a = a.data + top * a.row_stride + d,
        .a_row = a.row_stride,
        .rows = rows,
        .masks = a.masks + d / DEPTH * a.rows + top,
        .never_skipped = all_finite(scratch, depth * width) ? 0 : UINT64_MAX >> (64 - depth),
        .b = scratch,
        .is_first = d == 0,
        .next = upcoming(from_corner(b, next_d, next_left), MIN(DEPTH, a.depth - next_d),
                         MIN(STRIP, result.columns - next_left)),
    };
    add_tile(&tile, width, sums);
  }
  for (int64_t i = 0; i < rows; i++) {
    prefetch_result(result, top + i + 2 * ROW_LEAD, left, columns);
    if (columns == STRIP) {
      finish_row(result, top + i, left, sums + i * width, STRIP);
    } else {
      finish_row(result, top + i, left, sums + i * width, columns);
    }
  }
}

// The result of a[rows, depth] b[depth, columns]. It fills in the masks of `a` first.
static int sparse_matmul(Sparse a, View b, Result result, int64_t threads) {
  find_nonzeros(a, threads);
  int64_t strips = (result.columns + STRIP - 1) / STRIP;
  int64_t least_bands = (threads + strips - 1) / strips;
  int64_t band = MIN(BAND, (a.rows + least_bands - 1) / least_bands);
  int failed = 0;
#pragma omp parallel num_threads(threads) if (threads > 1) reduction(| : failed)
  {
    float *scratch = alloc_lines((DEPTH + band) * STRIP * sizeof(float));
    failed = !scratch;
#pragma omp for collapse(2) schedule(dynamic)
    for (int64_t top = 0; top < a.rows; top += band)
      for (int64_t left = 0; left < result.columns; left += STRIP)
        if (scratch) sparse_block(a, b, result, top, MIN(band, a.rows - top), left, scratch);
    free(scratch);
  }
  return failed;
}

// ---- The same for a left factor without zeros ----

#define PANEL (2 * LANES)    // columns of B whose sums are in registers
#define PANEL_ROWS 6         // and rows of A
#define PACKED_FLOATS 6144   // of B, which stay in the L1 cache

// sums[PANEL_ROWS, PANEL] += a[PANEL_ROWS][depth] b[depth, PANEL]. The rows of `sums` are
// `sums_row` apart. With `is_first`, what they held is ignored.
INLINE void add_panel(const float *const *a, const float *b, int64_t depth, float *sums,
                      int64_t sums_row, int is_first) {
  Floats sum[PANEL_ROWS][2];
  UNROLLED for (int i = 0; i < PANEL_ROWS; i++)
    UNROLLED for (int v = 0; v < 2; v++)
      sum[i][v] = is_first ? (Floats){0} : ((Floats *)(sums + i * sums_row))[v];
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++) {
    Floats low = ((const Floats *)b)[2 * k];
    Floats high = ((const Floats *)b)[2 * k + 1];
    UNROLLED for (int i = 0; i < PANEL_ROWS; i++) {
      sum[i][0] += a[i][k] * low;
      sum[i][1] += a[i][k] * high;
      IN_REGISTER(sum[i][0]);
      IN_REGISTER(sum[i][1]);
    }
  }
  UNROLLED for (int i = 0; i < PANEL_ROWS; i++)
    UNROLLED for (int v = 0; v < 2; v++) ((Floats *)(sums + i * sums_row))[v] = sum[i][v];
}

// The rows [top, top + rows) of the result, in `width` columns from `left` on. It takes `stretch`
// of the depth at a time. scratch: PACKED_FLOATS, and then room for the sums.
static void dense_block(const float *a, int64_t k, View b, Result result, int64_t top, int64_t rows,
                        int64_t left, int64_t width, int64_t stretch, float *scratch) {
  int64_t columns = MIN(width, result.columns - left);
  for (int64_t d = 0; d < k; d += stretch) {
    int64_t depth = MIN(stretch, k - d);
    for (int64_t j = 0; j < columns; j += PANEL)
      pack(from_corner(b, d, left + j), depth, MIN(PANEL, columns - j), scratch + j * depth, PANEL);
    int64_t next_d = d + stretch < k ? d + stretch : 0;
    int64_t next_left = next_d ? left : left + columns;
    Upcoming next = upcoming(from_corner(b, next_d, next_left), MIN(stretch, k - next_d),
                             MIN(width, result.columns - next_left));
    for (int64_t i = 0; i < rows; i += PANEL_ROWS) {
      const float *factors[PANEL_ROWS];  // past the last row, that one is taken again
      for (int r = 0; r < PANEL_ROWS; r++) factors[r] = a + (top + MIN(i + r, rows - 1)) * k + d;
      prefetch_run(&next);
      prefetch_run(&next);
      for (int r = 0; !next_d && r < PANEL_ROWS; r++)
        prefetch_result(result, top + i + r, left, columns);
      float *sums = scratch + PACKED_FLOATS + (stretch < k ? i * width : 0);
      for (int64_t j = 0; j < columns; j += PANEL)
        add_panel(factors, scratch + j * depth, depth, sums + j, width, d == 0);
      for (int r = 0; !next_d && r < MIN(PANEL_ROWS, rows - i); r++)
        finish_row(result, top + i + r, left, sums + r * width, columns);
    }
  }
}

// The result of a[m, k] b[k, columns]. `a` is a slab, and so stays in the L2 cache.
static int dense_matmul(const float *a, int64_t m, int64_t k, View b, Result result,
                        int64_t threads) {
  int64_t stretches = (k * PANEL + PACKED_FLOATS - 1) / PACKED_FLOATS;
  int64_t stretch = (k + stretches - 1) / stretches;
  int64_t width = MIN(4 * STRIP, PACKED_FLOATS / PANEL / stretch * PANEL);
  int64_t blocks = (result.columns + width - 1) / width;
  int64_t bands = (threads + blocks - 1) / blocks;
  int64_t band = ROUND_UP((m + bands - 1) / bands, PANEL_ROWS);
  int64_t sums = (stretches > 1 ? band : PANEL_ROWS) * width;
  int failed = 0;
#pragma omp parallel num_threads(threads) if (threads > 1) reduction(| : failed)
  {
    float *scratch = alloc_lines((PACKED_FLOATS + sums) * sizeof(float));
    failed = !scratch;
#pragma omp for collapse(2)
    for (int64_t top = 0; top < m; top += band)
      for (int64_t left = 0; left < result.columns; left += width)
        if (scratch)
          dense_block(a, k, b, result, top, MIN(band, m - top), left, width, stretch, scratch);
    free(scratch);
  }
  return failed;
}

// ---- The layers ----
//
// Layer l takes values[l], [samples, widths[l]], to values[l + 1]. `parameters` and `gradients`
// have each layer's weight and bias in turn. With `rounded`, all operands and results are bf16.

// Of widths[count].
static int64_t widest_of(const int64_t *widths, int64_t count) {
  int64_t widest = 0;
  for (int64_t l = 0; l < count; l++) widest = MAX(widest, widths[l]);
  return widest;
}

// Room for the masks of a slab of `rows` samples, or of its transpose.
static uint64_t *alloc_masks(int64_t rows, int64_t widest) {
  return alloc_lines(ROUND_UP(rows, DEPTH) * ROUND_UP(widest, DEPTH) / DEPTH * sizeof(uint64_t));
}

// Fills values[1] to values[layers].
EXPORTED int mlp_forward(int64_t layers, const int64_t *widths, float *const *parameters,
                         float *const *values, int64_t samples, int64_t rounded, int64_t threads) {
  int64_t slab = MIN(SLAB, samples);
  int64_t widest = widest_of(widths + 1, layers);
  uint64_t *masks = alloc_masks(slab, widest);
  float *bias = alloc_lines((widest + rounded * slab * widths[0]) * sizeof(float));
  int failed = !masks || !bias;
  for (int64_t top = 0; top < samples; top += slab)
    for (int64_t l = 0; l < layers && !failed; l++) {
      int64_t rows = MIN(slab, samples - top);
      int64_t k = widths[l];
      int64_t n = widths[l + 1];
      const float *inputs = values[l] + top * k;
      View weight = transposed(parameters[2 * l], k, rounded);
      pack(row_major(parameters[2 * l + 1], n, rounded), 1, n, bias, n);
      Result result = {values[l + 1] + top * n, n, .bias = bias, .rounded = rounded};
      if (l > 0) {
        failed = sparse_matmul((Sparse){inputs, rows, k, k, masks}, weight, result, threads);
        continue;
      }
      if (rounded) {
        pack(row_major(inputs, k, rounded), rows, k, bias + widest, k);
        inputs = bias + widest;
      }
      failed = dense_matmul(inputs, rows, k, weight, result, threads);  // no ReLU has left zeros
    }
  free(masks);
  free(bias);
  return failed;
}

// by_unit[n, rows] = the transpose of gradient[rows, n], with rows that are `stride` apart.
// Each unit's sum is added to grad_bias[n].
static void list_by_unit(const float *gradient, int64_t rows, int64_t n, float *by_unit,
                         int64_t stride, float *grad_bias, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int64_t left = 0; left < n; left += STRIP) {
    int64_t columns = MIN(STRIP, n - left);
    float sums[STRIP] = {0};
    for (int64_t top = 0; top < rows; top += LINE_FLOATS) {
      const float *block = gradient + top * n + left;
      int64_t count = MIN(LINE_FLOATS, rows - top);
      for (int64_t i = 0; i < count; i++) {
        prefetch(block + (i + LINE_FLOATS) * n, columns);
        for (int64_t j = 0; j < columns; j++) sums[j] += block[i * n + j];
      }
      transpose(block, n, count, columns, by_unit + left * stride + top, stride);
    }
    for (int64_t j = 0; j < columns; j++) grad_bias[left + j] += sums[j];
  }
}

// From grad_output[samples, widths[layers]], fills `gradients` and, unless it is NULL,
// grad_input[samples, widths[0]]. In each product, the left factor is the gradient, which the ReLU
// has filled with zeros.
EXPORTED int mlp_backward(int64_t layers, const int64_t *widths, float *const *parameters,
                          float *const *values, int64_t samples, int64_t rounded,
                          const float *grad_output, float *const *gradients, float *grad_input,
                          int64_t threads) {
  int64_t slab = MIN(SLAB, samples);
  int64_t widest = widest_of(widths + 1, layers);
  int64_t stride = ROUND_UP(slab, LINE_FLOATS) + LINE_FLOATS;  // a power of two would share sets
  uint64_t *masks = alloc_masks(slab, widest);
  // The first half has the gradient of a layer's result before its ReLU. The second has its
  // transpose, and then the gradient of the layer below. The halves then change places.
  float *scratch = alloc_lines(2 * stride * widest * sizeof(float));
  int failed = !masks || !scratch;
  for (int64_t top = 0; top < samples && !failed; top += slab) {
    int64_t rows = MIN(slab, samples - top);
    int is_last = top + rows == samples;
    float *gradient = scratch;
    float *spare = scratch + stride * widest;
    int64_t outputs = widths[layers];
    Result gated = {gradient, outputs, .gate = values[layers] + top * outputs, .rounded = rounded};
    finish_row(gated, 0, 0, grad_output + top * outputs, rows * outputs);
    for (int64_t l = layers - 1; l >= 0 && !failed; l--) {
      int64_t k = widths[l];
      int64_t n = widths[l + 1];
      const float *inputs = values[l] + top * k;
      float *grad_bias = gradients[2 * l + 1];
      if (top == 0) memset(grad_bias, 0, n * sizeof(float));
      list_by_unit(gradient, rows, n, spare, stride, grad_bias, threads);
      if (rounded && is_last) round_to_bf16(grad_bias, n);
      Result grad_weight = {gradients[2 * l], k, .adds = top > 0, .rounded = rounded && is_last};
      failed = sparse_matmul((Sparse){spare, n, rows, stride, masks},
                             row_major(inputs, k, rounded && l == 0), grad_weight, threads);
      if (failed || (l == 0 && !grad_input)) break;
      Result below = {spare, k, .gate = inputs, .rounded = rounded};
      if (l == 0) below = (Result){grad_input + top * k, k, .rounded = rounded};
      failed = sparse_matmul((Sparse){gradient, rows, n, n, masks},
                             row_major(parameters[2 * l], k, rounded), below, threads);
      spare = gradient;
      gradient = below.c;
    }
  }
  free(masks);
  free(scratch);
  return failed;
}

#endif
