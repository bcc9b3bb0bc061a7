// The two kernels of a decoding step. All arrays are dense float32 in row-major order. No result
// depends on the number of threads. `vector` asks for the AVX2 form, and needs has_avx2().
#pragma once

#include <cstdint>

namespace workbench {

bool has_avx2();

// out[rows, outputs] = x[rows, inputs] @ weight[outputs, inputs].T, for few rows.
void linear(const float* x, const float* weight, float* out, int64_t rows, int64_t inputs,
            int64_t outputs, int threads, bool vector);

struct AttentionShape {
  int64_t rows, heads, kv_heads, dim;
};

// Row r of query[rows, heads, dim] attends to the slots path[offsets[r]:offsets[r + 1]] of
// keys and values[slots, kv_heads, dim], where they lie.
void attend(const float* query, const float* keys, const float* values, const int64_t* path,
            const int64_t* offsets, float* out, AttentionShape shape, float scale, int threads,
            bool vector);

}  // namespace workbench
