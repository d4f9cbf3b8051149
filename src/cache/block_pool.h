// Allocates KV blocks, and counts the references to each.
#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace nybble {

class BlockPool {
 public:
  explicit BlockPool(int blocks) : references_(blocks), free_(blocks) {
    std::iota(free_.rbegin(), free_.rend(), 0);
  }

  // A block with one reference. Needs num_free() > 0.
  int32_t allocate() {
    const int32_t block = free_.back();
    free_.pop_back();
    retain(block);
    return block;
  }
  void retain(int32_t block) { ++references_[block]; }
  void release(int32_t block) {
    if (--references_[block] == 0) free_.push_back(block);
  }

  int references(int32_t block) const { return references_[block]; }
  int num_free() const { return static_cast<int>(free_.size()); }

 private:
  std::vector<int> references_;
  // A stack, so that an engine that caches nothing keeps to the memory that it has touched.
  std::vector<int32_t> free_;
};

}  // namespace nybble
