// Reading and writing the rows of many columns in one call. A column is `capacity` equal rows.
#pragma once

#include <algorithm>

#include "bytes.h"

namespace workbench {

constexpr std::size_t kLine = 64, kPage = 4096;

inline std::size_t row_size(Bytes column, std::size_t capacity) {
  require(capacity > 0 && column.size % capacity == 0, "A column must hold `capacity` equal rows.");
  return column.size / capacity;
}

// With the size known to the compiler, a small row is one move in place of a call.
template <std::size_t Size>
void gather_rows(const char* from, char* to, const Indices& index, std::size_t size = Size) {
  if (Size) size = Size;
  for (auto i : index) {
    copy(to, from + i * size, size);
    to += size;
  }
}

// Rows lie far apart, so the processor cannot guess the next. Each cache line that is copied asks
// for the same line of a later row. It goes to the second-level cache, which can wait for more
// lines at once than the first.
inline void gather_long_rows(const char* from, char* to, const Indices& index, std::size_t size) {
  constexpr std::size_t kAhead = 4;
  for (std::size_t k = 0; k < index.size(); ++k, to += size) {
    const char* row = from + index[k] * size;
    [[maybe_unused]] const char* later =
        from + index[std::min(k + kAhead, index.size() - 1)] * size;
    std::size_t at = 0;
    for (; at + kLine <= size; at += kLine) {
#if defined(__GNUC__)
      __builtin_prefetch(later + at, /*write=*/0, /*locality=*/2);
#endif
      std::memcpy(to + at, row + at, kLine);
    }
    copy(to + at, row + at, size - at);
  }
}

// outs[c][k] = columns[c][index[k]]
inline void gather(const std::vector<Bytes>& columns, std::size_t capacity, const Indices& index,
                   const std::vector<Bytes>& outs) {
  require(columns.size() == outs.size(), "Give one output for each column.");
  check_range(index, capacity);
  for (std::size_t c = 0; c < columns.size(); ++c) {
    const std::size_t size = row_size(columns[c], capacity);
    require(index.empty() || row_size(outs[c], index.size()) == size,
            "An output must hold one row for each index.");
    const char* from = columns[c].data;
    char* to = outs[c].data;
    if (size == 1) gather_rows<1>(from, to, index);
    else if (size == 4) gather_rows<4>(from, to, index);
    else if (size == 8) gather_rows<8>(from, to, index);
    else if (size >= 4 * kLine && size <= kPage) gather_long_rows(from, to, index, size);
    else gather_rows<0>(from, to, index, size);
  }
}

// Writes `count` rows to each column from row `start`, wrapping at the end. A column's rows may
// come in several pieces, so separate items need no stacking. Writes everything or nothing.
inline void write(const std::vector<Bytes>& columns, std::size_t capacity, std::size_t start,
                  std::size_t count, const std::vector<std::vector<Bytes>>& pieces) {
  require(columns.size() == pieces.size(), "Give one list of pieces for each column.");
  require(start < capacity && count <= capacity, "The rows must fit the capacity.");
  for (std::size_t c = 0; c < columns.size(); ++c) {
    std::size_t given = 0;
    for (Bytes piece : pieces[c]) given += piece.size;
    require(given == count * row_size(columns[c], capacity), "The pieces must make `count` rows.");
  }
  for (std::size_t c = 0; c < columns.size(); ++c) {
    const Bytes column = columns[c];
    if (column.size == 0) continue;
    std::size_t at = start * row_size(column, capacity);
    for (Bytes piece : pieces[c]) {
      const std::size_t first = std::min(piece.size, column.size - at);
      copy(column.data + at, piece.data, first);
      copy(column.data, piece.data + first, piece.size - first);
      at = (at + piece.size) % column.size;
    }
  }
}

}  // namespace workbench
