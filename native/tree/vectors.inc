// Vectors of LANES floats, in the vector extension that GCC and Clang share. With one lane they
// are plain floats, for any compiler.
constexpr int kLanes = LANES;

#if LANES > 1
using Vec = float __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define PREFETCH(address) __builtin_prefetch(reinterpret_cast<const void*>(address))
#else
using Vec = float;
using Bits = uint32_t;
#define INLINE inline
#define UNROLL
#define PREFETCH(address) static_cast<void>(address)
#endif

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t pieces_of(int64_t count, int64_t size) { return (count + size - 1) / size; }
INLINE Vec all(float value) { return value - Vec{}; }

// Lanes from `count` on are 0.
INLINE Vec load(const float* from, int64_t count = kLanes) {
  Vec x{};
  std::memcpy(&x, from, count * sizeof(float));
  return x;
}

INLINE void store(float* to, Vec x, int64_t count = kLanes) {
  std::memcpy(to, &x, count * sizeof(float));
}

// Calls body(i, count) for each whole vector in `size` floats, and then for what is left.
template <class Body>
INLINE void for_vectors(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, size - i);
}

template <int kWidth = kLanes, class Wide>
INLINE float sum(Wide x) {
  if constexpr (kWidth == 1) {
    return x;
  } else if constexpr (kWidth == 4) {
    return (x[0] + x[2]) + (x[1] + x[3]);
  } else {
#if LANES > 1
    typedef float Half __attribute__((vector_size(2 * kWidth)));
    Half halves[2];
    std::memcpy(halves, &x, sizeof x);
    return sum<kWidth / 2>(halves[0] + halves[1]);
#endif
  }
}

// e^x to two units in the last place, for x within ±80. Other x count as the nearer limit, which
// keeps slow subnormal numbers out. NaN stays NaN.
INLINE Vec exponential(Vec x) {
  x = x < all(-80) ? all(-80) : x;
  x = x > all(80) ? all(80) : x;
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to a whole number, which then lies in the low bits.
  const Vec shifted = x * 1.44269504f + 12582912.0f, n = shifted - 12582912.0f;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact.
  Vec series = all(1.0f / 5040);
  UNROLL
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * r + term;
  Bits bits;
  std::memcpy(&bits, &shifted, sizeof bits);
  bits = (bits + 127) << 23;
  Vec power;
  std::memcpy(&power, &bits, sizeof bits);
  return series * power;
}
