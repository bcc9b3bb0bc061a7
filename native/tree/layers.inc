// What lies between a layer's matmuls. kernels.h says what each function computes.

// Calls body(first, stop) on runs of `run` items.
template <class Body>
void for_runs(int64_t items, int64_t run, int threads, Body body) {
  Pool::run(pieces_of(items, run), threads,
            [&](int64_t piece) { body(piece * run, least(items, (piece + 1) * run)); });
}

INLINE float dot(const float* a, const float* b, int64_t size) {
  Vec total{};
  for_vectors(size, [&](int64_t i, int64_t n) { total += load(a + i, n) * load(b + i, n); });
  return sum(total);
}

// scores[i] = query . keys[path[i]], for kAtOnce keys.
template <int kAtOnce>
INLINE void score(const float* query, const float* keys, const int64_t* path, int64_t stride,
                  int64_t dim, float* scores) {
  Vec totals[kAtOnce] = {};
  for_vectors(dim, [&](int64_t d, int64_t n) {
    UNROLL for (int i = 0; i < kAtOnce; ++i)
      totals[i] += load(query + d, n) * load(keys + path[i] * stride + d, n);
  });
  UNROLL for (int i = 0; i < kAtOnce; ++i) scores[i] = sum(totals[i]);
}

// out = the sum of weights[i] * values[path[i]] / total, for kAtOnce vectors of n floats.
template <int kAtOnce>
INLINE void mix(const float* weights, float total, const float* values, const int64_t* path,
                int64_t length, int64_t stride, int64_t n, float* out) {
  Vec sums[kAtOnce] = {};
  for (int64_t i = 0; i < length; ++i) {
    UNROLL for (int v = 0; v < kAtOnce; ++v)
      sums[v] += all(weights[i]) * load(values + path[i] * stride + v * kLanes, n);
  }
  UNROLL for (int v = 0; v < kAtOnce; ++v) store(out + v * kLanes, sums[v] / total, n);
}

void attend(const float* query, const float* keys, const float* values, const int64_t* path,
            const int64_t* offsets, float* out, Heads shape, float scale, int threads) {
  const int64_t dim = shape.dim, stride = shape.kv_heads * dim;
  const int64_t sharing = shape.heads / shape.kv_heads;
  constexpr int kMixed = kLanes > 1 ? 64 / kLanes : 4;
  Pool::run(shape.rows * shape.kv_heads, threads, [&](int64_t piece) {
    const int64_t kv_head = piece / shape.rows, row = piece % shape.rows;
    const int64_t* slots = path + offsets[row];
    const int64_t length = offsets[row + 1] - offsets[row];
    const float *key = keys + kv_head * dim, *value = values + kv_head * dim;
    float* weights = scratch<0>(length);
    for (int64_t head = kv_head * sharing; head < (kv_head + 1) * sharing; ++head) {
      const int64_t at = (row * shape.heads + head) * dim;
      int64_t i = 0;
      for (; i + 4 <= length; i += 4) {
        // The cache is far out in memory, and no CPU can guess a path's next slots.
        for (int64_t j = i; j < i + 4 && head == kv_head * sharing; ++j)
          for (int64_t d = 0; d < dim; d += 16) {
            PREFETCH(key + slots[least(j + 8, length - 1)] * stride + d);
            PREFETCH(value + slots[j] * stride + d);
          }
        score<4>(query + at, key, slots + i, stride, dim, weights + i);
      }
      for (; i < length; ++i) score<1>(query + at, key, slots + i, stride, dim, weights + i);

      const float largest = *std::max_element(weights, weights + length);
      Vec totals{};
      for_vectors(length, [&](int64_t j, int64_t n) {
        store(weights + j, exponential((load(weights + j, n) - largest) * scale), n);
        totals += load(weights + j, n);
      });

      const float total = sum(totals);
      int64_t d = 0;
      for (; d + kMixed * kLanes <= dim; d += kMixed * kLanes)
        mix<kMixed>(weights, total, value + d, slots, length, stride, kLanes, out + at + d);
      for_vectors(dim - d, [&](int64_t j, int64_t n) {
        mix<1>(weights, total, value + d + j, slots, length, stride, n, out + at + d + j);
      });
    }
  });
}

INLINE float inverse_rms(const float* x, int64_t width, float epsilon) {
  return 1 / std::sqrt(dot(x, x, width) / width + epsilon);
}

void rms_norm(const float* x, const float* weight, float* out, int64_t rows, int64_t width,
              float epsilon, int threads) {
  for_runs(rows, kNormRows, threads, [&](int64_t first, int64_t stop) {
    for (int64_t at = first * width; at < stop * width; at += width) {
      const float scale = inverse_rms(x + at, width, epsilon);
      for_vectors(width, [&](int64_t i, int64_t n) {
        store(out + at + i, load(x + at + i, n) * scale * load(weight + i, n), n);
      });
    }
  });
}

void rms_norm_backward(const float* x, const float* weight, const float* grad, float* x_grad,
                       float* weight_grads, int64_t rows, int64_t width, float epsilon,
                       int threads) {
  for_runs(rows, kNormRows, threads, [&](int64_t first, int64_t stop) {
    float* weight_grad = weight_grads + first / kNormRows * width;
    std::fill_n(weight_grad, width, 0.0f);
    for (int64_t at = first * width; at < stop * width; at += width) {
      // With u = x * scale and g = grad * weight: x_grad = scale * (g - u * mean(g * u)).
      const float scale = inverse_rms(x + at, width, epsilon);
      Vec along{};
      for_vectors(width, [&](int64_t i, int64_t n) {
        const Vec share = load(grad + at + i, n) * (load(x + at + i, n) * scale);
        store(weight_grad + i, load(weight_grad + i, n) + share, n);
        along += share * load(weight + i, n);
      });
      const float mean = sum(along) / width;
      for_vectors(width, [&](int64_t i, int64_t n) {
        const Vec g = load(grad + at + i, n) * load(weight + i, n);
        store(x_grad + at + i, (g - load(x + at + i, n) * scale * mean) * scale, n);
      });
    }
  });
}

void rotate(const float* x, const float* cos, const float* sin, float* out, Heads shape,
            float direction, int threads) {
  const int64_t dim = shape.dim, half = dim / 2;
  for_runs(shape.rows, 32, threads, [&](int64_t first, int64_t stop) {
    for (int64_t head = first * shape.heads; head < stop * shape.heads; ++head) {
      const int64_t angles = head / shape.heads * dim, at = head * dim;
      for_vectors(half, [&](int64_t i, int64_t n) {
        const Vec c = load(cos + angles + i, n), s = load(sin + angles + i, n) * direction;
        const Vec low = load(x + at + i, n), high = load(x + at + half + i, n);
        store(out + at + i, low * c - high * s, n);
        store(out + at + half + i, high * c + low * s, n);
      });
    }
  });
}

constexpr int64_t kRun = 4096;

INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exponential(-x)); }

void swiglu(const float* gate, const float* up, float* out, int64_t size, int threads) {
  for_runs(size, kRun, threads, [&](int64_t first, int64_t stop) {
    for_vectors(stop - first, [&](int64_t i, int64_t n) {
      const Vec g = load(gate + first + i, n);
      store(out + first + i, g * sigmoid(g) * load(up + first + i, n), n);
    });
  });
}

void swiglu_backward(const float* gate, const float* up, const float* grad, float* gate_grad,
                     float* up_grad, int64_t size, int threads) {
  for_runs(size, kRun, threads, [&](int64_t first, int64_t stop) {
    for_vectors(stop - first, [&](int64_t i, int64_t n) {
      const int64_t at = first + i;
      const Vec g = load(gate + at, n), open = sigmoid(g), through = load(grad + at, n) * open;
      store(up_grad + at, through * g, n);
      store(gate_grad + at, through * load(up + at, n) * (1.0f + g * (1.0f - open)), n);
    });
  });
}
