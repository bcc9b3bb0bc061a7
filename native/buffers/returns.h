// The backward scans of GAE and TD(lambda) over [rows, steps] arrays, summed in double precision.
#pragma once

#include <algorithm>
#include <type_traits>

#include "bytes.h"

namespace workbench {

template <class T>
struct Steps {
  std::size_t rows, steps;
  const T *reward, *next_value;
  const T* value;   // null for TD(lambda)
  const T* gammas;  // null when `gamma` holds for every step
  const std::uint8_t *done, *terminated;
  double gamma, lambda;
};

// `zero ? 0 : x`. A branch would be mispredicted at every episode's end, and a product would let a
// NaN through from a value that does not count.
template <class T>
T unless(bool zero, T x) {
  std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t> bits;
  std::memcpy(&bits, &x, sizeof x);
  bits &= static_cast<decltype(bits)>(zero) - 1;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

// Both estimators are x[t] = base[t] + decay[t] * x[t + 1], with no second term at an episode's
// end. `out` gets x: the advantage if there are values, and the return if there are none.
template <class T>
void scan_blocks(const Steps<T>& in, T* out) {
  // Each step waits for the one after it, so several rows run side by side. Blocks of time keep
  // the terms in the first-level cache, and the loops that make them can be vectorised. A block's
  // length is no power of two, so that its rows fall in different sets of that cache.
  constexpr std::size_t kRows = 6, kSteps = 264;
  const T no_value[kSteps] = {};
  double base[kRows][kSteps] = {}, decay[kRows][kSteps] = {}, gamma[kSteps];
  std::fill_n(gamma, kSteps, in.gamma);
  const double lambda = in.lambda, own_share = in.value ? 1 : 1 - lambda;

  for (std::size_t first = 0; first < in.rows; first += kRows) {
    const std::size_t rows = std::min(kRows, in.rows - first);
    double x[kRows] = {};
    for (std::size_t end = in.steps, n; end > 0; end -= n) {
      n = std::min(kSteps, end);
      for (std::size_t r = 0; r < rows; ++r) {
        const std::size_t at = (first + r) * in.steps + end - n;
        if (in.gammas) std::copy_n(in.gammas + at, n, gamma);
        float goes_on[kSteps];
        T next[kSteps];
        for (std::size_t t = 0; t < n; ++t) {
          goes_on[t] = unless(in.done[at + t] | in.terminated[at + t], 1.0f);
          next[t] = unless(in.terminated[at + t], in.next_value[at + t]);
        }
        if (end == in.steps) goes_on[n - 1] = 0;
        const T* value = in.value ? in.value + at : no_value;
        for (std::size_t t = 0; t < n; ++t) {
          const double share = 1 - goes_on[t] * (1 - own_share);
          base[r][t] = in.reward[at + t] + gamma[t] * share * next[t] - value[t];
          decay[r][t] = gamma[t] * lambda * goes_on[t];
        }
      }
      // `unless` would be slower here, as it moves each sum to an integer register and back.
      for (std::size_t t = n; t-- > 0;)
        for (std::size_t r = 0; r < kRows; ++r)
          base[r][t] = x[r] = base[r][t] + decay[r][t] * (decay[r][t] > 0 ? x[r] : 0);
      for (std::size_t r = 0; r < rows; ++r)
        for (std::size_t t = 0; t < n; ++t)
          out[(first + r) * in.steps + end - n + t] = static_cast<T>(base[r][t]);
    }
  }
}

#if defined(__x86_64__) && defined(__GNUC__) && !defined(_WIN32)
// The same code, compiled for wider vectors. Without FMA it rounds exactly as the other does.
template <class T>
__attribute__((target("avx2"), flatten)) void scan_avx2(const Steps<T>& in, T* out) {
  scan_blocks(in, out);
}

template <class T>
void scan(const Steps<T>& in, T* out) {
  __builtin_cpu_supports("avx2") ? scan_avx2(in, out) : scan_blocks(in, out);
}
#else
template <class T>
void scan(const Steps<T>& in, T* out) {
  scan_blocks(in, out);
}
#endif

}  // namespace workbench
