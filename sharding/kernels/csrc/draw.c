// Initial weights. tables/init.py calls it.

#include "../../csrc/vectors.h"

#if HAS_KERNELS

// What NumPy's SFC64 gives as uniform floats from this state, times a scale, plus a shift.
// state: [4]. bits: [count + 1], which takes the random bits and then, in their place, the floats.
EXPORTED __attribute__((optimize("fp-contract=off"))) int draw_uniform(
    const uint64_t *state, uint32_t *restrict bits, int64_t count, const double *scale_and_shift) {
  uint64_t a = state[0];
  uint64_t b = state[1];
  uint64_t c = state[2];
  uint64_t counter = state[3];
  for (int64_t i = 0; i < count; i += 2) {  // there is room for one more
    uint64_t drawn = a + b + counter;
    counter++;
    a = b ^ (b >> 11);
    b = c + (c << 3);
    c = (c << 24 | c >> 40) + drawn;
    memcpy(bits + i, &drawn, sizeof drawn);
  }
  float scale = scale_and_shift[0];
  float shift = scale_and_shift[1];
  for (int64_t i = 0; i < count; i++) {
    float value = (int32_t)(bits[i] >> 8) * 0x1p-24f * scale + shift;
    memcpy(bits + i, &value, sizeof value);
  }
  return 0;
}

#endif
