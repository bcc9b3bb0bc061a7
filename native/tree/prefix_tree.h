// A trie of token ids. Each node is one distinct prefix, numbered in the order of creation, so a
// parent's number is always below its children's.
#pragma once

#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

namespace workbench {

class PrefixTree {
 public:
  static constexpr int64_t kRoot = -1;

  int64_t size() const { return static_cast<int64_t>(tokens_.size()); }
  int64_t token(int64_t node) const { return tokens_[node]; }
  int64_t parent(int64_t node) const { return parents_[node]; }
  int64_t depth(int64_t node) const { return depths_[node]; }

  void check_token(int64_t token) const {
    if (token < 0 || token > kLargest)
      throw std::invalid_argument("Token id " + std::to_string(token) + " is out of range.");
  }

  void check_parent(int64_t node) const {
    if (node < kRoot || node >= size())
      throw std::out_of_range("Node " + std::to_string(node) + " is not in the tree.");
  }

  void check_range(int64_t start, int64_t stop) const {
    if (start < 0 || start > stop || stop > size())
      throw std::out_of_range("Nodes " + std::to_string(start) + " to " + std::to_string(stop) +
                              " are not in a tree of " + std::to_string(size()) + ".");
  }

  // The node for `token` after `parent`, made if it is new.
  int64_t child(int64_t parent, int64_t token) {
    if (size() >= kLargest) throw std::length_error("The prefix tree is full.");
    const uint64_t key = static_cast<uint64_t>(parent + 1) << 32 | static_cast<uint64_t>(token);
    const auto [entry, is_new] = children_.try_emplace(key, size());
    if (is_new) {
      tokens_.push_back(token);
      parents_.push_back(parent);
      depths_.push_back(parent == kRoot ? 0 : depths_[parent] + 1);
    }
    return entry->second;
  }

 private:
  static constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();

  std::vector<int64_t> tokens_, parents_, depths_;
  std::unordered_map<uint64_t, int64_t> children_;
};

}  // namespace workbench
