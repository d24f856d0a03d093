// Applies gradients, by the one formula of settings.py that covers every table optimizer.

#include <math.h>

#include "visit.h"

#if HAS_KERNELS

// See `Settings` in settings.py.
typedef struct {
  double every_row, rate, eps, decay, decoupled_decay, momentum, momentum_gain;
  double gradient_share, momentum_share, squares_kept, squares_gain;
} Settings;

// LAMB takes its step in two halves, with a norm over all ranks in between.
enum { MOVES_STATE = 1, MOVES_WEIGHTS = 2 };

typedef struct {
  const Settings *settings;               // [shards]
  const float *const *whole_row_squares;  // [shards][rows visited], or NULL
} Step;

INLINE void add_decay(const Chunk *chunk, int64_t width, float decay) {
  for (int64_t i = 0; decay != 0 && i < chunk->count; i++) {
    const float *restrict row = chunk->shard->weights + chunk->rows[i] * width;
    float *restrict gradient = chunk->sums + i * width;
    for (int64_t j = 0; j < width; j++) gradient[j] += decay * row[j];
  }
}

// Row-wise Adagrad. The roots and quotients of a chunk's rows are taken side by side.
INLINE void step_by_row(const Chunk *chunk, int64_t width, const Step *step) {
  const Settings *settings = step->settings + chunk->number;
  float rate = settings->rate;
  float eps = settings->eps;
  float gain = settings->squares_gain;
  const float *given = step->whole_row_squares ? step->whole_row_squares[chunk->number] : NULL;
  float states[CHUNK] = {0};
  float rates[CHUNK];
  for (int64_t i = 0; i < chunk->count; i++) {
    float *state = chunk->shard->row_squares + chunk->rows[i];
    float squares = given ? given[chunk->first + i] : sum_of_squares(chunk->sums + i * width, width);
    states[i] = *state += gain * squares;
  }
  for (int64_t i = 0; i < CHUNK; i++) rates[i] = rate / (sqrtf(states[i]) + eps);
  for (int64_t i = 0; i < chunk->count; i++) {
    float *restrict row = chunk->shard->weights + chunk->rows[i] * width;
    const float *restrict gradient = chunk->sums + i * width;
    for (int64_t j = 0; j < width; j++) row[j] -= rates[i] * gradient[j];
  }
}

// The other rules. The last three arguments are constants. A half of LAMB's step adds to the
// chunk's result: the squared norm of the direction, or the change in that of the weights.
INLINE void step_by_value(const Chunk *chunk, const Step *step, int has_momentum, int has_squares,
                          int moves) {
  const Shard *shard = chunk->shard;
  const Settings *settings = step->settings + chunk->number;
  int64_t width = shard->width;
  float rate = settings->rate;
  float eps = settings->eps;
  float decoupled_decay = settings->decoupled_decay;
  float momentum_kept = settings->momentum;
  float momentum_gain = settings->momentum_gain;
  float gradient_share = settings->gradient_share;
  float momentum_share = settings->momentum_share;
  float squares_kept = settings->squares_kept;
  float squares_gain = settings->squares_gain;
  int is_half = moves != (MOVES_STATE | MOVES_WEIGHTS);
  for (int64_t i = 0; i < chunk->count; i++) {
    int64_t start = chunk->rows[i] * width;
    float *restrict row = shard->weights + start;
    float *restrict momentum = has_momentum ? shard->momentum + start : NULL;
    float *restrict squares = has_squares ? shard->squares + start : NULL;
    float *restrict values = chunk->sums + i * width;  // the gradient, and then the direction
    if (moves == MOVES_WEIGHTS) *chunk->result -= sum_of_squares(row, width);
#pragma omp simd
    for (int64_t j = 0; j < width; j++) {
      if (moves & MOVES_STATE) {
        float gradient = values[j];
        if (has_momentum) momentum[j] = momentum_kept * momentum[j] + momentum_gain * gradient;
        if (has_squares) squares[j] = squares_kept * squares[j] + squares_gain * gradient * gradient;
      }
      float direction = has_momentum ? momentum_share * momentum[j] : values[j];
      if (has_momentum && !has_squares) direction += gradient_share * values[j];
      if (has_squares) direction /= sqrtf(squares[j]) + eps;
      if (has_momentum && has_squares) direction += decoupled_decay * row[j];
      if (moves & MOVES_WEIGHTS) row[j] -= rate * direction;
      if (moves == MOVES_STATE) values[j] = direction;
    }
    if (is_half) *chunk->result += sum_of_squares(moves == MOVES_STATE ? values : row, width);
  }
}

static void read_step(const Chunk *chunk, const void *context) {
  const Step *step = context;
  const Shard *shard = chunk->shard;
  int both = MOVES_STATE | MOVES_WEIGHTS;
  add_decay(chunk, shard->width, step->settings[chunk->number].decay);
  if (shard->row_squares) {
#define STEP_BY_ROW(width) step_by_row(chunk, width, step)
    BY_WIDTH(shard->width, STEP_BY_ROW)
  } else if (shard->momentum && shard->squares) {
    step_by_value(chunk, step, 1, 1, both);
  } else if (shard->momentum) {
    step_by_value(chunk, step, 1, 0, both);
  } else if (shard->squares) {
    step_by_value(chunk, step, 0, 1, both);
  } else {
    step_by_value(chunk, step, 0, 0, both);
  }
}

// See `JointGradient` in tables/joint.py for these four. settings, results: [shards].

EXPORTED int update(const Gradients *gradients, const Settings *settings,
                    const float *const *whole_row_squares, int64_t threads) {
  Step step = {settings, whole_row_squares};
  Reader reader = {read_step, &step, READS_SUMS | READS_WEIGHTS | READS_STATE};
  return visit(gradients, reader, NULL, threads);
}

static void read_moments(const Chunk *chunk, const void *step) {
  step_by_value(chunk, step, 1, 1, MOVES_STATE);
}

EXPORTED int update_moments(const Gradients *gradients, const Settings *settings, double *results,
                            int64_t threads) {
  Step step = {settings, NULL};
  Reader reader = {read_moments, &step, READS_SUMS | READS_WEIGHTS | READS_STATE};
  return visit(gradients, reader, results, threads);
}

static void read_weights(const Chunk *chunk, const void *step) {
  step_by_value(chunk, step, 1, 1, MOVES_WEIGHTS);
}

// Each rate has been multiplied by its table's trust ratio.
EXPORTED int update_weights(const Gradients *gradients, const Settings *settings, double *results,
                            int64_t threads) {
  Step step = {settings, NULL};
  Reader reader = {read_weights, &step, READS_WEIGHTS | READS_STATE};
  return visit(gradients, reader, results, threads);
}

typedef struct {
  const Settings *settings;
  float *const *squares;
} RowSquares;

static void read_row_squares(const Chunk *chunk, const void *context) {
  const RowSquares *out = context;
  int64_t width = chunk->shard->width;
  add_decay(chunk, width, out->settings[chunk->number].decay);
  for (int64_t i = 0; i < chunk->count; i++)
    out->squares[chunk->number][chunk->first + i] = sum_of_squares(chunk->sums + i * width, width);
}

// Fills squares [shards][rows visited].
EXPORTED int row_squares(const Gradients *gradients, const Settings *settings,
                         float *const *squares, int64_t threads) {
  RowSquares out = {settings, squares};
  return visit(gradients, (Reader){read_row_squares, &out, READS_SUMS}, NULL, threads);
}

#endif
