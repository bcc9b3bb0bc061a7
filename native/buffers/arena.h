// Byte strings of any length, packed end to end in one block.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>

#include "bytes.h"

namespace workbench {

// A write appends, and what it replaces becomes a hole. When the block is full, the live records
// move to a new one with an eighth to spare, so a write costs amortised time in its own size.
class Arena {
 public:
  explicit Arena(std::size_t cells) : cells_(cells) {}

  std::size_t nbytes() const {
    std::lock_guard<std::mutex> lock(mutex_);
    return room_ + spans_.size() * sizeof(Span);
  }

  // Replaces all of the cells or, if memory runs out, none.
  void write(const Indices& cells, const std::vector<Bytes>& records) {
    require(cells.size() == records.size(), "Give one record for each cell.");
    check_range(cells, cells_);
    if (cells.empty()) return;
    std::lock_guard<std::mutex> lock(mutex_);
    const std::size_t last = *std::max_element(cells.begin(), cells.end());
    if (last >= spans_.size()) spans_.resize(last + 1);

    std::size_t incoming = 0;
    for (Bytes record : records) incoming += record.size;
    if (incoming > room_ - used_) repack(cells, incoming);
    for (std::size_t k = 0; k < cells.size(); ++k) {
      copy(block_.get() + used_, records[k].data, records[k].size);
      spans_[cells[k]] = {used_, records[k].size};
      used_ += records[k].size;
    }
  }

  void sizes(const Indices& cells, std::int64_t* out) const {
    std::lock_guard<std::mutex> lock(mutex_);
    check_range(cells, spans_.size());
    for (auto cell : cells) *out++ = static_cast<std::int64_t>(spans_[cell].size);
  }

  // Copies the cells' records end to end into `out`.
  void read(const Indices& cells, Bytes out) const {
    std::lock_guard<std::mutex> lock(mutex_);
    check_range(cells, spans_.size());
    std::size_t wanted = 0;
    for (auto cell : cells) wanted += spans_[cell].size;
    require(wanted == out.size, "The output must be as large as the records together.");
    for (auto cell : cells) {
      copy(out.data, block_.get() + spans_[cell].start, spans_[cell].size);
      out.data += spans_[cell].size;
    }
  }

 private:
  struct Span {
    std::size_t start = 0, size = 0;
  };

  void repack(const Indices& replaced, std::size_t incoming) {
    std::vector<Span> spans = spans_;
    for (auto cell : replaced) spans[cell] = {};
    std::size_t room = incoming, used = 0;
    for (Span span : spans) room += span.size;
    room += room / 8;
    std::unique_ptr<char[]> block(new char[room]);
    for (Span& span : spans) {
      copy(block.get() + used, block_.get() + span.start, span.size);
      span.start = used;
      used += span.size;
    }
    spans_ = std::move(spans);
    block_ = std::move(block);
    room_ = room;
    used_ = used;
  }

  std::size_t cells_, room_ = 0, used_ = 0;
  std::vector<Span> spans_;
  std::unique_ptr<char[]> block_;
  mutable std::mutex mutex_;
};

}  // namespace workbench
