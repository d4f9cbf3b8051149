// Sorts a model's layers into cache groups, and says how many KV blocks a sequence needs.
//
// The layers of a paged group have the same window and share a block table. Every group has room
// for the same layers, and the n-th layers of one size in all groups lie in the same arrays. So all
// blocks have one size and come from one pool, and a block serves one group at a time.
//
// A group whose layers have smaller blocks than the others' may split each array's blocks among
// several layers. To them, the pool's block b is number b * split, from their own part's address.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "graph/cache_spec.h"

namespace nybble {

struct CacheGroup {
  int window = 0;  // 0 for full attention
  int split = 1;   // layers in each array

  // The first block that a query at this position reads.
  int first_block(int position) const;
  // The most blocks that a sequence holds, however long it is.
  int max_blocks(int max_num_batched_tokens) const;
};

struct CacheLayout {
  struct Layer {
    int group;        // -1 for a recurrent layer
    int first_array;  // in block_arrays, or for a recurrent layer in state_arrays
    int part = 0;     // of its group's split
  };
  std::vector<CacheGroup> groups;    // the paged ones
  std::vector<Layer> layers;         // one for each spec
  std::vector<size_t> block_arrays;  // the bytes of one block in each array
  std::vector<size_t> state_arrays;  // the bytes of one state slot in each array

  size_t block_bytes() const;
  size_t state_bytes() const;
  bool has_state() const { return !state_arrays.empty(); }

  // The least pool in which one sequence can grow to that length.
  int blocks_for(int context_len, int max_num_batched_tokens) const;
  // The inverse. It is near INT_MAX if every group has a window and the pool holds them all.
  int longest_context(int blocks, int max_num_batched_tokens) const;
  // The tokens that so many blocks hold, of which a window group beside a full one keeps the last.
  size_t tokens_in(int blocks, int max_num_batched_tokens) const;
};

CacheLayout form_cache_groups(std::span<const CacheSpec> specs);

}  // namespace nybble
