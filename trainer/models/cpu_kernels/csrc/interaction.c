// DLRM's dot interaction. dense.py calls it.
// Each exported function returns 0, or 1 if it could not allocate its scratch memory.
//
// A sample has `count` vectors of `dim` values: one in dense[samples, dim], and the rest in
// pooled[samples, (count - 1) * dim]. Its output is the dense vector, then the product of vectors
// i and j for each i < j.

#if !defined(__x86_64__)
#include "../../../../sharding/csrc/vectors.h"
#else

#include <immintrin.h>

#include "../../../../sharding/csrc/vectors.h"

#define SPARE 8  // blocks of vectors may reach so far past the last

typedef struct {
  const float *dense, *pooled;
  int64_t count, dim;
} Inputs;

// A thread's memory for one sample. Its vectors are read in place if `dim` is a multiple of 16.
typedef struct {
  int64_t padded_dim, side;
  const float **vectors;  // [side]: past `count`, they are zeros
  float *square;          // [side, side]: the products, or their gradients
  float *padded;          // [2, side, padded_dim]: copies of the vectors, and their gradients
} Scratch;

// The caller frees `vectors`, which is NULL if there is no memory.
static Scratch make_scratch(Inputs inputs) {
  Scratch scratch = {.padded_dim = ROUND_UP(inputs.dim, 16), .side = inputs.count + SPARE};
  int64_t side = scratch.side;
  scratch.vectors = calloc(side, sizeof(float *) + (side + 2 * scratch.padded_dim) * sizeof(float));
  if (!scratch.vectors) return scratch;
  scratch.square = (float *)(scratch.vectors + side);
  scratch.padded = scratch.square + side * side;
  for (int64_t i = 0; i < side; i++) scratch.vectors[i] = scratch.padded + i * scratch.padded_dim;
  return scratch;
}

// Where vector i of sample s starts: in `dense` if i is 0, and else in `pooled`.
INLINE int64_t start_of(Inputs inputs, int64_t s, int64_t i) {
  return (i ? s * (inputs.count - 1) + i - 1 : s) * inputs.dim;
}

INLINE void find_vectors(Inputs inputs, int64_t s, Scratch scratch) {
  for (int64_t i = 0; i < inputs.count; i++) {
    const float *vector = (i ? inputs.pooled : inputs.dense) + start_of(inputs, s, i);
    if (inputs.dim == scratch.padded_dim) {
      scratch.vectors[i] = vector;
    } else {
      memcpy(scratch.padded + i * scratch.padded_dim, vector, inputs.dim * sizeof(float));
    }
  }
}

// products[3, 4] = those of a[3][dim] with b[4][dim]. Its rows are `side` apart. It also asks for
// upcoming[dim].
INLINE void multiply_3x4(const float *const *a, const float *const *b, int64_t dim, float *products,
                         int64_t side, const float *upcoming) {
  __m256 sum[3][4] = {0};
  prefetch(upcoming, dim);
  for (int64_t k = 0; k < dim; k += 8) {
    __m256 left[3];
    UNROLLED for (int i = 0; i < 3; i++) left[i] = _mm256_loadu_ps(a[i] + k);
    UNROLLED for (int j = 0; j < 4; j++) {
      __m256 right = _mm256_loadu_ps(b[j] + k);
      __asm__("" : "+x"(right));  // or the compiler loads it once for each product
      UNROLLED for (int i = 0; i < 3; i++) sum[i][j] = _mm256_fmadd_ps(left[i], right, sum[i][j]);
    }
  }
  UNROLLED for (int i = 0; i < 3; i++) {
    __m256 *s = sum[i];
    __m256 first = _mm256_unpacklo_ps(s[0], s[1]) + _mm256_unpackhi_ps(s[0], s[1]);
    __m256 second = _mm256_unpacklo_ps(s[2], s[3]) + _mm256_unpackhi_ps(s[2], s[3]);
    __m256 all = _mm256_shuffle_ps(first, second, 0x44) + _mm256_shuffle_ps(first, second, 0xEE);
    _mm_storeu_ps(products + i * side, _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
  }
}

// Fills output[samples, dim + pairs].
EXPORTED int interact(const float *dense, const float *pooled, int64_t samples, int64_t count,
                      int64_t dim, float *output, int64_t threads) {
  Inputs inputs = {dense, pooled, count, dim};
  int failed = 0;
#pragma omp parallel num_threads(threads) if (threads > 1) reduction(| : failed)
  {
    Scratch scratch = make_scratch(inputs);
    int64_t side = scratch.side;
    failed = !scratch.vectors;
#pragma omp for
    for (int64_t s = 0; s < samples; s++) {
      if (failed) continue;
      find_vectors(inputs, s, scratch);
      int64_t block = 0;  // each asks for one vector of the next sample
      for (int64_t i = 0; i < count - 1; i += 3)
        for (int64_t j = i + 1; j < count; j += 4) {
          block += block < count - 1;
          multiply_3x4(scratch.vectors + i, scratch.vectors + j, scratch.padded_dim,
                       scratch.square + i * side + j, side, pooled + start_of(inputs, s + 1, block));
        }
      float *out = output + s * (dim + count * (count - 1) / 2);
      memcpy(out, dense + s * dim, dim * sizeof(float));
      out += dim;
      for (int64_t i = 1; i < count; i++) {
        memcpy(out, scratch.square + (i - 1) * side + i, (count - i) * sizeof(float));
        out += count - i;
      }
    }
    free(scratch.vectors);
  }
  return failed;
}

#define BLOCK 6  // vectors whose gradients are summed together

// Columns [left, left + 16) of c[BLOCK][...] = a[BLOCK, count] b[count][...]. The transpose of `a`
// is given, with rows that are `side` apart.
INLINE void multiply_6x16(const float *a, int64_t side, const float *const *b, int64_t count,
                          int64_t left, float *const *c) {
  __m256 sum[BLOCK][2] = {0};
  for (int64_t k = 0; k < count; k++) {
    __m256 low = _mm256_loadu_ps(b[k] + left);
    __m256 high = _mm256_loadu_ps(b[k] + left + 8);
    UNROLLED for (int i = 0; i < BLOCK; i++) {
      __m256 factor = _mm256_set1_ps(a[k * side + i]);
      sum[i][0] = _mm256_fmadd_ps(factor, low, sum[i][0]);
      sum[i][1] = _mm256_fmadd_ps(factor, high, sum[i][1]);
    }
  }
  UNROLLED for (int i = 0; i < BLOCK; i++) {
    _mm256_storeu_ps(c[i] + left, sum[i][0]);
    _mm256_storeu_ps(c[i] + left + 8, sum[i][1]);
  }
}

// From gradient[samples, dim + pairs], fills `grad_dense` and `grad_pooled`.
EXPORTED int interact_backward(const float *dense, const float *pooled, int64_t samples,
                               int64_t count, int64_t dim, const float *gradient, float *grad_dense,
                               float *grad_pooled, int64_t threads) {
  Inputs inputs = {dense, pooled, count, dim};
  int failed = 0;
#pragma omp parallel num_threads(threads) if (threads > 1) reduction(| : failed)
  {
    Scratch scratch = make_scratch(inputs);
    int64_t side = scratch.side;
    int64_t padded_dim = scratch.padded_dim;
    failed = !scratch.vectors;
#pragma omp for
    for (int64_t s = 0; s < samples; s++) {
      if (failed) continue;
      find_vectors(inputs, s, scratch);
      const float *own = gradient + s * (dim + count * (count - 1) / 2);
      const float *of_pair = own + dim;
      for (int64_t i = 0; i < count; i++)
        for (int64_t j = i + 1; j < count; j++)
          scratch.square[j * side + i] = scratch.square[i * side + j] = *of_pair++;
      for (int64_t top = 0; top < count; top += BLOCK) {
        float *targets[BLOCK], *sums[BLOCK];
        for (int64_t r = 0, i = top; r < BLOCK; r++, i++) {
          targets[r] = (i ? grad_pooled : grad_dense) + start_of(inputs, s, i);
          int in_place = i < count && dim == padded_dim;
          sums[r] = in_place ? targets[r] : scratch.padded + (side + i) * padded_dim;
        }
        for (int64_t left = 0; left < dim; left += 16) {
          int64_t ahead = start_of(inputs, s + 1, 1) + top * dim + BLOCK * left;
          prefetch(pooled + ahead, BLOCK * 16);
          prefetch(grad_pooled + ahead, BLOCK * 16);
          multiply_6x16(scratch.square + top, side, scratch.vectors, count, left, sums);
        }
        for (int64_t r = 0; dim != padded_dim && r < MIN(BLOCK, count - top); r++)
          memcpy(targets[r], sums[r], dim * sizeof(float));
      }
      for (int64_t j = 0; j < dim; j++) grad_dense[s * dim + j] += own[j];
    }
    free(scratch.vectors);
  }
  return failed;
}

#endif
