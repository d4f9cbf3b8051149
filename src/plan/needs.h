// What a model asks of a device, as plain data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "catalog/catalog.h"

namespace nybble {

// Which rows of a step an operation sees.
enum class RowScope : uint8_t {
  step,      // all of them
  sequence,  // all of them, but its kernel is chosen by the longest sequence
  logits,    // one slice of the rows that need logits
};

// The layers that share a name and a problem, such as every "mlp.down_proj".
struct Operation {
  std::string name;
  Problem problem;
  RowScope scope = RowScope::step;
  std::optional<int> tied_to;  // the earlier operation whose weight this one reads
  int count = 1;

  bool has_weight() const { return problem.op == Op::embed || problem.op == Op::linear; }
  bool owns_weight() const { return has_weight() && !tied_to; }
};

// The lists hold one entry per buffer, because each buffer is aligned on its own.
struct ModelNeeds {
  std::vector<Operation> operations;
  std::vector<size_t> vector_bytes;  // norm weights and the like
  std::vector<size_t> activation_bytes_per_row;
  std::vector<size_t> state_bytes_per_slot;
  std::vector<size_t> cache_bytes_per_page;
  KvType kv_type = KvType::bf16;
  int vocab = 0;
  int max_positions = 0;
};

}  // namespace nybble
