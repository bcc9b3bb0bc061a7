// Views of memory that Python owns, and the checks that the other files share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

namespace workbench {

// Indices are copied out of Python's memory, so none can change between its check and its use.
using Indices = std::vector<std::int64_t>;

struct Bytes {
  char* data;
  std::size_t size;
};

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

inline void check_range(const Indices& indices, std::size_t size) {
  for (auto i : indices)
    if (i < 0 || static_cast<std::uint64_t>(i) >= size)
      throw std::out_of_range("Index " + std::to_string(i) + " is out of range: it must be at " +
                              "least 0 and less than " + std::to_string(size) + ".");
}

// Unlike memcpy, this is defined for overlapping memory and for an empty array's null pointer.
inline void copy(char* to, const char* from, std::size_t size) {
  if (size) std::memmove(to, from, size);
}

}  // namespace workbench
