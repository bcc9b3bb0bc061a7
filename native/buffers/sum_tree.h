// Sum and min trees over non-negative priorities.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <mutex>
#include <sstream>

#include "bytes.h"

namespace workbench {

// A node has eight children, a cache line's worth. It is always recomputed from them and never
// adjusted by a difference, so rounding does not build up and depends on the leaves alone.
class SumTree {
 public:
  explicit SumTree(std::size_t capacity) : capacity_(capacity) {
    require(capacity > 0 && capacity < (std::uint64_t{1} << 48), "The capacity is out of range.");
    for (std::size_t nodes = capacity;;) {
      nodes = (nodes + kFan - 1) / kFan;
      mins_.emplace_back(sums_.empty() ? 0 : nodes * kFan, kInfinity);  // leaves need no copy
      sums_.emplace_back(nodes * kFan, 0.0);
      if (nodes == 1) break;
    }
    sums_.emplace_back(1, 0.0);
    mins_.emplace_back(1, kInfinity);
  }

  double total() const {
    std::lock_guard<std::mutex> lock(mutex_);
    return sums_.back()[0];
  }

  // The smallest priority above zero, or infinity.
  double smallest() const {
    std::lock_guard<std::mutex> lock(mutex_);
    return mins_.back()[0];
  }

  void get(const Indices& index, double* out) const {
    check_range(index, capacity_);
    std::lock_guard<std::mutex> lock(mutex_);
    for (auto i : index) *out++ = sums_[0][i];
  }

  // Sets leaves to (priority + eps)^alpha: all of them or none. The last of a repeated index wins,
  // and each must be below `filled`. Returns the largest priority.
  double update(Indices index, std::vector<double> priority, std::size_t filled, double eps,
                double alpha) {
    require(index.size() == priority.size(), "Give one priority for each index.");
    check_range(index, std::min(filled, capacity_));
    const double limit = std::numeric_limits<double>::max() / 2 / capacity_;  // a finite total
    double largest = 0;
    for (std::size_t k = 0; k < index.size(); ++k) {
      const double given = priority[k];
      priority[k] = alpha == 1 ? given + eps : std::pow(given + eps, alpha);
      if (!(given >= 0 && given < kInfinity && priority[k] >= 0 && priority[k] <= limit))
        refuse("A priority must be finite, at least 0 and small enough to sum, but the one for ",
               "index ", index[k], " is ", given, ". Pass absolute errors, and check for NaN.");
      largest = std::max(largest, given);
    }

    std::lock_guard<std::mutex> lock(mutex_);
    for (std::size_t k = 0; k < index.size(); ++k) sums_[0][index[k]] = priority[k];
    for (std::size_t level = 1; level < sums_.size(); ++level) {
      for (auto& i : index) i /= kFan;
      index.erase(std::unique(index.begin(), index.end()), index.end());
      for (auto i : index) recompute(level, i);
    }
    return largest;
  }

  // For each mass, the first leaf at which the running sum passes it. The total itself gives the
  // last leaf above zero.
  void search(std::vector<double> mass, std::int64_t* out) const {
    std::lock_guard<std::mutex> lock(mutex_);
    const double total = sums_.back()[0];
    require(total > 0, "Every priority in the tree is 0. Call update() before search().");
    for (double m : mass)
      if (!(m >= 0 && m <= total)) refuse("A mass must be from 0 to ", total, ", not ", m, ".");
    std::fill_n(out, mass.size(), 0);
    // The whole batch goes down a level at a time, so that its cache misses overlap.
    for (std::size_t level = sums_.size() - 1; level-- > 0;)
      for (std::size_t k = 0; k < mass.size(); ++k)
        out[k] = out[k] * kFan + descend(&sums_[level][out[k] * kFan], mass[k]);
  }

 private:
  static constexpr int kFan = 8;
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();

  template <class... Parts>
  [[noreturn]] static void refuse(Parts... parts) {
    std::ostringstream message;
    message.precision(17);
    (message << ... << parts);
    throw std::invalid_argument(message.str());
  }

  // Picks the child that holds `mass`, and leaves in `mass` the part that falls inside it.
  static int descend(const double* children, double& mass) {
    double before[kFan + 1] = {0};
    int child = 0;
    for (int c = 0; c < kFan; ++c) {
      before[c + 1] = before[c] + children[c];
      child += before[c + 1] <= mass;
    }
    // A mass at the very end, or rounded past it, belongs to the last child that is not empty.
    if (child == kFan)
      for (--child; child > 0 && children[child] == 0;) --child;
    mass -= before[child];
    return child;
  }

  void recompute(std::size_t level, std::size_t node) {
    const double* sums = &sums_[level - 1][node * kFan];
    const double* mins = level == 1 ? sums : &mins_[level - 1][node * kFan];
    double sum = 0, least = kInfinity;
    for (int c = 0; c < kFan; ++c) {
      sum += sums[c];
      least = std::min(least, mins[c] > 0 ? mins[c] : kInfinity);
    }
    sums_[level][node] = sum;
    mins_[level][node] = least;
  }

  std::size_t capacity_;
  std::vector<std::vector<double>> sums_, mins_;  // by level: leaves first, root last
  mutable std::mutex mutex_;
};

}  // namespace workbench
