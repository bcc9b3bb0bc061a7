// The float32 kernels of a CPU. Arrays are dense and row-major unless they are a Matrix. No result
// depends on the number of threads.
//
// They have one source, kernels.inc, which is compiled once for each instruction set.
#pragma once

// Included here, before any instruction set is switched on, so that their inline functions, which
// the linker merges, run on every CPU.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "pool.h"

#if defined(__x86_64__) && defined(__GNUC__) && !defined(_WIN32)
#define WORKBENCH_X86
#elif defined(__aarch64__) && defined(__GNUC__)
#define WORKBENCH_NEON
#endif

namespace workbench {

struct Matrix {
  float* data;
  int64_t rows, columns, row_step, column_step;

  float* at(int64_t row, int64_t column) const {
    return data + row * row_step + column * column_step;
  }
  Matrix transposed() const { return {data, columns, rows, column_step, row_step}; }
};

struct Heads {
  int64_t rows, heads, kv_heads, dim;
};

// The rows that add to one row of rms_norm_backward's `weight_grads`.
constexpr int64_t kNormRows = 32;

struct Form {
  const char* name;

  // out = a @ b, or with `add`, out += a @ b. All of b is repacked first.
  void (*matmul)(Matrix a, Matrix b, Matrix out, bool add, int threads);

  // Row r of query[rows, heads, dim] attends to the slots path[offsets[r]:offsets[r + 1]] of
  // keys and values[slots, kv_heads, dim], where they lie.
  void (*attend)(const float* query, const float* keys, const float* values, const int64_t* path,
                 const int64_t* offsets, float* out, Heads shape, float scale, int threads);

  // out = weight * x / sqrt(mean(x * x) + epsilon), for each row of x[rows, width].
  void (*rms_norm)(const float* x, const float* weight, float* out, int64_t rows, int64_t width,
                   float epsilon, int threads);
  void (*rms_norm_backward)(const float* x, const float* weight, const float* grad, float* x_grad,
                            float* weight_grads, int64_t rows, int64_t width, float epsilon,
                            int threads);

  // Turns each pair (i, i + dim / 2) of x[rows, heads, dim] by the angle at [row, i] of cos and
  // sin[rows, dim]. A `direction` of -1 turns it back.
  void (*rotate)(const float* x, const float* cos, const float* sin, float* out, Heads shape,
                 float direction, int threads);

  // out = silu(gate) * up
  void (*swiglu)(const float* gate, const float* up, float* out, int64_t size, int threads);
  void (*swiglu_backward)(const float* gate, const float* up, const float* grad, float* gate_grad,
                          float* up_grad, int64_t size, int threads);
};

extern const Form kScalar, kAvx2, kAvx512, kNeon;

// The forms that this CPU can run, the fastest first.
std::vector<const Form*> forms();

bool is_amd();

}  // namespace workbench
