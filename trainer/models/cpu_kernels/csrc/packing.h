// Copies parts of matrices into the layouts that the products of mlp_fp32.c read.

#pragma once

#include "../../../../sharding/csrc/vectors.h"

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

// to[columns, rows] = the transpose of from[rows, columns], a cache line of each at a time.
static void transpose(const float *from, int64_t from_row, int64_t rows, int64_t columns, float *to,
                      int64_t to_row) {
  int64_t whole_rows = rows & ~7;
  int64_t whole_columns = columns & ~7;
  for (int64_t top = 0; top < whole_rows; top += LINE_FLOATS)
    for (int64_t j = 0; j < whole_columns; j += 8)
      for (int64_t i = top; i < MIN(whole_rows, top + LINE_FLOATS); i += 8)
        transpose8(from + i * from_row + j, from_row, to + j * to_row + i, to_row);
  for (int64_t i = whole_columns == columns ? whole_rows : 0; i < rows; i++)
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; j++)
      to[j * to_row + i] = from[i * from_row + j];
}

// The part of `matrix` that starts at (top, left).
static inline View from_corner(View matrix, int64_t top, int64_t left) {
  matrix.data += top * matrix.row_stride + left * matrix.column_stride;
  return matrix;
}

// Copies the first rows x columns of `from` into rows of `width`, padded with 0.
static void pack(View from, int64_t rows, int64_t columns, float *to, int64_t width) {
  if (from.column_stride == 1) {
    for (int64_t i = 0; i < rows; i++) {
      const float *row = from.data + i * from.row_stride;
      int64_t j = 0;
      for (; j + 8 <= columns; j += 8) _mm256_storeu_ps(to + i * width + j, _mm256_loadu_ps(row + j));
      if (j < columns) memcpy(to + i * width + j, row + j, (columns - j) * sizeof(float));
    }
  } else {
    transpose(from.data, from.column_stride, columns, rows, to, width);
  }
  for (int64_t i = 0; columns < width && i < rows; i++)
    memset(to + i * width + columns, 0, (width - columns) * sizeof(float));
  if (from.rounded) round_to_bf16(to, rows * width);
}

// What is to be packed next: `runs` stretches of `length` floats, each `stride` after the last.
// A product asks for a few of them with each row, so that they arrive while it computes.
typedef struct {
  const float *data;
  int64_t runs, length, stride;
} Upcoming;

static inline Upcoming upcoming(View from, int64_t rows, int64_t columns) {
  if (from.column_stride == 1) return (Upcoming){from.data, rows, columns, from.row_stride};
  return (Upcoming){from.data, columns, rows, from.column_stride};
}

INLINE void prefetch_run(Upcoming *next) {
  if (next->runs <= 0) return;
  prefetch(next->data, next->length);
  __builtin_prefetch(next->data + next->length - 1);
  next->data += next->stride;
  next->runs--;
}
