#include "kernels.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "pool.h"

#if defined(__x86_64__) && defined(__GNUC__) && !defined(_WIN32)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,fma")))
#endif

namespace workbench {
namespace {

// A tile is 6 rows of the weight against 16 rows of x, which fills the vector registers. Only x
// is repacked. The weight is read once, where it lies, so there is no packed copy to go stale.
constexpr int kOutputs = 6, kRows = 16;
using Tile = float[kOutputs][kRows];

struct Portable {
  static void tile(const float* const* weight, const float* panel, int64_t inputs, int64_t rows,
                   Tile& sums) {
    for (int o = 0; o < kOutputs; ++o) {
      std::fill_n(sums[o], kRows, 0.0f);
      for (int64_t k = 0; k < inputs; ++k)
        for (int64_t r = 0; r < rows; ++r) sums[o][r] += weight[o][k] * panel[k * kRows + r];
    }
  }

  // scores[i] = query . keys[path[i]]
  static void score(const float* query, const float* keys, const int64_t* path, int64_t length,
                    int64_t stride, int64_t dim, float* scores) {
    for (int64_t i = 0; i < length; ++i) {
      scores[i] = 0;
      for (int64_t d = 0; d < dim; ++d) scores[i] += query[d] * keys[path[i] * stride + d];
    }
  }

  // out = the sum of weights[i] * values[path[i]]
  static void mix(const float* weights, const float* values, const int64_t* path, int64_t length,
                  int64_t stride, int64_t dim, float* out) {
    std::fill_n(out, dim, 0.0f);
    for (int64_t i = 0; i < length; ++i)
      for (int64_t d = 0; d < dim; ++d) out[d] += weights[i] * values[path[i] * stride + d];
  }
};

#ifdef AVX2
struct Vector {
  template <int kVectors>
  AVX2 static void tile_of(const float* const* weight, const float* panel, int64_t inputs,
                           Tile& sums) {
    __m256 total[kOutputs][kVectors];
    for (auto& row : total)
      for (auto& sum : row) sum = _mm256_setzero_ps();
    // The next tile's weights follow these in memory. Fetch them at the pace of the arithmetic.
    uintptr_t ahead = reinterpret_cast<uintptr_t>(weight[kOutputs - 1] + inputs);
#pragma GCC unroll 2
    for (int64_t k = 0; k < inputs; ++k, ahead += kOutputs * sizeof(float)) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead));
      __m256 x[kVectors];
      for (int v = 0; v < kVectors; ++v) x[v] = _mm256_loadu_ps(panel + k * kRows + 8 * v);
      for (int o = 0; o < kOutputs; ++o) {
        const __m256 w = _mm256_set1_ps(weight[o][k]);
        for (int v = 0; v < kVectors; ++v) total[o][v] = _mm256_fmadd_ps(w, x[v], total[o][v]);
      }
    }
    for (int o = 0; o < kOutputs; ++o)
      for (int v = 0; v < kVectors; ++v) _mm256_storeu_ps(sums[o] + 8 * v, total[o][v]);
  }

  static void tile(const float* const* weight, const float* panel, int64_t inputs, int64_t rows,
                   Tile& sums) {
    rows > 8 ? tile_of<2>(weight, panel, inputs, sums) : tile_of<1>(weight, panel, inputs, sums);
  }

  AVX2 static void score(const float* query, const float* keys, const int64_t* path,
                         int64_t length, int64_t stride, int64_t dim, float* scores) {
    int64_t i = 0;
    for (; dim % 8 == 0 && i + 4 <= length; i += 4) {
      __m256 total[4];
      for (auto& sum : total) sum = _mm256_setzero_ps();
      for (int64_t d = 0; d < dim; d += 8)
        for (int j = 0; j < 4; ++j)
          total[j] = _mm256_fmadd_ps(_mm256_loadu_ps(query + d),
                                     _mm256_loadu_ps(keys + path[i + j] * stride + d), total[j]);
      const __m256 halves =
          _mm256_hadd_ps(_mm256_hadd_ps(total[0], total[1]), _mm256_hadd_ps(total[2], total[3]));
      _mm_storeu_ps(scores + i,
                    _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1)));
    }
    Portable::score(query, keys, path + i, length - i, stride, dim, scores + i);
  }

  AVX2 static void mix(const float* weights, const float* values, const int64_t* path,
                       int64_t length, int64_t stride, int64_t dim, float* out) {
    int64_t d = 0;
    for (; d + 32 <= dim; d += 32) {
      __m256 total[4];
      for (auto& sum : total) sum = _mm256_setzero_ps();
      for (int64_t i = 0; i < length; ++i)
        for (int j = 0; j < 4; ++j)
          total[j] = _mm256_fmadd_ps(_mm256_set1_ps(weights[i]),
                                     _mm256_loadu_ps(values + path[i] * stride + d + 8 * j),
                                     total[j]);
      for (int j = 0; j < 4; ++j) _mm256_storeu_ps(out + d + 8 * j, total[j]);
    }
    if (d < dim) Portable::mix(weights, values + d, path, length, stride, dim - d, out + d);
  }
};
#else
using Vector = Portable;
#endif

int64_t pieces_of(int64_t count, int64_t size) { return (count + size - 1) / size; }

}  // namespace

bool has_avx2() {
#ifdef AVX2
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

void linear(const float* x, const float* weight, float* out, int64_t rows, int64_t inputs,
            int64_t outputs, int threads, bool vector) {
  const auto tile = vector ? Vector::tile : Portable::tile;
  struct alignas(64) Column {
    float row[kRows];
  };
  std::vector<Column> panels(pieces_of(rows, kRows) * inputs, Column{});
  for (int64_t r = 0; r < rows; ++r)
    for (int64_t k = 0; k < inputs; ++k)
      panels[r / kRows * inputs + k].row[r % kRows] = x[r * inputs + k];

  // A piece is whole tiles and whole cache lines of `out`, and there are several for each thread.
  const int64_t span = 48 * std::max<int64_t>(1, outputs / (48 * 8 * threads));
  Pool::run(pieces_of(outputs, span), threads, [&](int64_t piece) {
    const int64_t stop = std::min(outputs, (piece + 1) * span);
    for (int64_t first = piece * span; first < stop; first += kOutputs) {
      const int64_t width = std::min<int64_t>(kOutputs, stop - first);
      const float* weights[kOutputs];
      for (int64_t o = 0; o < kOutputs; ++o)
        weights[o] = weight + (first + std::min(o, width - 1)) * inputs;
      for (int64_t top = 0; top < rows; top += kRows) {
        const int64_t height = std::min<int64_t>(kRows, rows - top);
        Tile sums;
        tile(weights, reinterpret_cast<const float*>(panels.data() + top / kRows * inputs), inputs,
             height, sums);
        for (int64_t r = 0; r < height; ++r)
          for (int64_t o = 0; o < width; ++o) out[(top + r) * outputs + first + o] = sums[o][r];
      }
    }
  });
}

void attend(const float* query, const float* keys, const float* values, const int64_t* path,
            const int64_t* offsets, float* out, AttentionShape shape, float scale, int threads,
            bool vector) {
  const auto score = vector ? Vector::score : Portable::score;
  const auto mix = vector ? Vector::mix : Portable::mix;
  const int64_t dim = shape.dim, stride = shape.kv_heads * dim;
  const int64_t sharing = shape.heads / shape.kv_heads;
  std::vector<float> scratch(offsets[shape.rows] * shape.kv_heads);

  Pool::run(shape.rows * shape.kv_heads, threads, [&](int64_t piece) {
    const int64_t kv_head = piece / shape.rows, row = piece % shape.rows;
    const int64_t* slots = path + offsets[row];
    const int64_t length = offsets[row + 1] - offsets[row];
    float* weights = scratch.data() + kv_head * offsets[shape.rows] + offsets[row];
    for (int64_t head = kv_head * sharing; head < (kv_head + 1) * sharing; ++head) {
      const int64_t at = (row * shape.heads + head) * dim;
      score(query + at, keys + kv_head * dim, slots, length, stride, dim, weights);
      const float largest = *std::max_element(weights, weights + length);
      float total = 0;
      for (int64_t i = 0; i < length; ++i)
        total += weights[i] = std::exp((weights[i] - largest) * scale);
      mix(weights, values + kv_head * dim, slots, length, stride, dim, out + at);
      for (int64_t d = 0; d < dim; ++d) out[at + d] /= total;
    }
  });
}

}  // namespace workbench
