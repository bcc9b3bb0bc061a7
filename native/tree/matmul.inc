// out = a @ b, a tile at a time. A tile of `out` fills the vector registers: each step multiplies
// one number from each of a's rows by a few vectors from one of b's rows.
//
// b is copied into panels as wide as a tile. a is read where it lies, so in decoding, where it is
// the weight, there is no packed copy to go stale.
constexpr int kHeight = REGISTERS == 32 ? 8 : 6, kVectors = REGISTERS == 32 ? 3 : 2;
constexpr int kWidth = kVectors * kLanes;
// A thread takes a band of a's rows at a time, against a block of b that fits its L2 cache.
constexpr int64_t kBand = 48, kBlockWidth = 192, kBlockSize = 64 << 10;

struct Tile {
  const float* rows[kHeight];  // Of a.
  int64_t step, depth;         // From one of a row's numbers to the next, and how many there are.
  uintptr_t ahead, pace;       // What to fetch from memory meanwhile, and how many bytes a step.
};

// `out` is at most one tile, and `panel` is [depth, kUsed vectors].
template <int kUsed = kVectors>
void multiply(const Tile& tile, const float* panel, const Matrix& out, bool add) {
  if constexpr (kUsed > 1)
    if (out.columns <= (kUsed - 1) * kLanes) return multiply<kUsed - 1>(tile, panel, out, add);
  const bool whole = out.column_step == 1 && out.rows == kHeight && out.columns == kUsed * kLanes;
  for (int r = 0; whole && r < kHeight; ++r)
    for (int c = 0; c < kUsed * kLanes + 15; c += 16)
      PREFETCH(out.at(r, least(c, kUsed * kLanes - 1)));

  Vec sums[kHeight][kUsed] = {};
  uintptr_t ahead = tile.ahead;
  for (int64_t k = 0, at = 0; k < tile.depth; ++k, at += tile.step, ahead += tile.pace) {
    PREFETCH(ahead);
    Vec b[kUsed];
    UNROLL for (int v = 0; v < kUsed; ++v) b[v] = load(panel + (k * kUsed + v) * kLanes);
    UNROLL for (int r = 0; r < kHeight; ++r) {
      const Vec a = all(tile.rows[r][at]);
      UNROLL for (int v = 0; v < kUsed; ++v) sums[r][v] += a * b[v];
    }
  }

  if (whole) {
    UNROLL for (int r = 0; r < kHeight; ++r) {
      UNROLL for (int v = 0; v < kUsed; ++v) {
        float* to = out.data + r * out.row_step + v * kLanes;
        store(to, add ? load(to) + sums[r][v] : sums[r][v]);
      }
    }
    return;
  }
  float spilled[kHeight][kUsed * kLanes];
  UNROLL for (int r = 0; r < kHeight; ++r) {
    UNROLL for (int v = 0; v < kUsed; ++v) store(spilled[r] + v * kLanes, sums[r][v]);
  }
  for (int64_t c = 0; c < out.columns; ++c) {
    UNROLL for (int r = 0; r < kHeight; ++r) {
      if (r < out.rows) *out.at(r, c) = add ? *out.at(r, c) + spilled[r][c] : spilled[r][c];
    }
  }
}

INLINE Matrix part(const Matrix& of, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  return {of.at(row, column), least(rows, of.rows - row), least(columns, of.columns - column),
          of.row_step, of.column_step};
}

// Copies `from` into panels of kPanel columns. The last is filled with zeros to a multiple of kUnit.
template <int kPanel, int kUnit>
void pack(const Matrix from, float* panels) {
  const int64_t whole = from.columns / kPanel * kPanel, rest = from.columns - whole;
  if (from.column_step == 1) {
    for (int64_t k = 0; k < from.rows; ++k) {
      const float* row = from.at(k, 0);
      for (int64_t c = 0; c < whole; c += kPanel) {
        PREFETCH(reinterpret_cast<uintptr_t>(row + c) + 8 * from.row_step * sizeof(float));
        std::memcpy(panels + c * from.rows + k * kPanel, row + c, kPanel * sizeof(float));
      }
    }
  } else {
    for (int64_t c = 0; c < whole; c += kPanel)
      for (int64_t k = 0; k < from.rows; ++k) {
        UNROLL for (int i = 0; i < kPanel; ++i)
          panels[c * from.rows + k * kPanel + i] = *from.at(k, c + i);
      }
  }
  const int64_t width = pieces_of(rest, kUnit) * kUnit;
  float* last = panels + whole * from.rows;
  std::fill_n(last, width * from.rows, 0.0f);
  for (int64_t i = 0; i < rest; ++i)
    for (int64_t k = 0; k < from.rows; ++k) last[k * width + i] = *from.at(k, whole + i);
}

// Memory that a thread keeps from call to call, aligned to a cache line.
template <int kPurpose>
float* scratch(int64_t size) {
  thread_local std::vector<float> kept;
  if (static_cast<int64_t>(kept.size()) < size + 16) kept.resize(size + 16);
  return kept.data() + -reinterpret_cast<uintptr_t>(kept.data()) % 64 / sizeof(float);
}

// One band of a's rows, times one packed block of b.
void multiply_band(const Matrix& a, const float* panels, const Matrix& out, bool add) {
  const int64_t depth = a.columns;
  // Read in place, a transposed a would take a cache line for every step.
  float* packed = a.column_step == 1 ? nullptr : scratch<0>(kBand * depth);
  if (packed) pack<kHeight, kHeight>(a.transposed(), packed);
  const bool is_dense = a.row_step == depth && out.columns < kHeight * kWidth;
  for (int64_t top = 0; top < a.rows; top += kHeight) {
    Tile tile{{}, packed ? kHeight : 1, depth, 0, 0};
    for (int r = 0; r < kHeight; ++r)
      tile.rows[r] = packed ? packed + top * depth + r : a.at(least(top + r, a.rows - 1), 0);
    for (int64_t left = 0; left < out.columns; left += kWidth) {
      // Fetch the next tile's rows at the pace of the arithmetic: all during the first panel if
      // there are few panels, and else one row during each.
      const int64_t row = left / kWidth, bytes = sizeof(float);
      const bool fetches = !packed && row < (is_dense ? 1 : kHeight);
      tile.ahead = reinterpret_cast<uintptr_t>(tile.rows[0]);
      tile.ahead += fetches ? (kHeight + row) * a.row_step * bytes : 0;
      tile.pace = fetches ? (is_dense ? kHeight : 1) * bytes : 0;
      multiply(tile, panels + left * depth, part(out, top, kHeight, left, kWidth), add);
    }
  }
}

void matmul(Matrix a, Matrix b, Matrix out, bool add, int threads) {
  if (out.rows == 0 || out.columns == 0) return;
  const int64_t blocks = pieces_of(b.columns, kBlockWidth), bands = pieces_of(a.rows, kBand);
  const int64_t width = pieces_of(pieces_of(b.columns, blocks), kWidth) * kWidth;
  const int64_t depth = pieces_of(b.rows, pieces_of(b.rows, kBlockSize / width));
  float* panels = scratch<1>(blocks * width * depth);
  for (int64_t k = 0; k < b.rows; k += depth) {
    Pool::run(blocks, threads, [&](int64_t block) {
      pack<kWidth, kLanes>(part(b, k, depth, block * width, width), panels + block * width * depth);
    });
    // A piece is a run of bands, so that what was fetched ahead is used. Each thread gets several.
    const int64_t run = kBand * pieces_of(bands * blocks, 12 * threads);
    const int64_t runs = pieces_of(a.rows, run);
    Pool::run(blocks * runs, threads, [&](int64_t piece) {
      const int64_t block = piece / runs, first = piece % runs * run;
      for (int64_t top = first; top < least(first + run, a.rows); top += kBand)
        multiply_band(part(a, top, kBand, k, depth), panels + block * width * depth,
                      part(out, top, kBand, block * width, width), add || k > 0);
    });
  }
}
