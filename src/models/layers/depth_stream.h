// A residual stream that restarts at each block of layers. A layer's input is a learned mix of the
// finished blocks and the open one, and in a loop it may take a message from the pass before.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "models/layers/layers.h"

namespace nybble {

// One of the queries that a tensor holds, as its rows or as its whole.
struct DepthQuery {
  std::string tensor;
  int rows = 1;
  int row = 0;
};

// One input of a layer.
struct DepthInput {
  Module norm;
  DepthQuery query;
  // These two are only for a pass that has messages.
  Module gate;
  DepthQuery message_query;
};

class DepthStream {
 public:
  // `first` is FP32. A message gate has `gate_rank` inner columns.
  DepthStream(Graph& g, Value first, const NormSpec& norm, int gate_rank)
      : g_(g), norm_(norm), gate_rank_(gate_rank), width_(first.width), open_(first) {}

  // At most kMaxMessages, in BF16. `cleared` is made zeros on the way.
  std::vector<Value> read(const Module& module, std::span<const DepthInput> inputs,
                          std::optional<Value> cleared = {});
  // The next branch opens another.
  void close_block();
  // Adds a branch's short convolution. Its weight is `module`'s.
  void add_convolved(const Module& module, Value branch);

  size_t closed_blocks() const { return closed_.size(); }
  // Goes back to where that block was still open. What came after it becomes the messages.
  void rewind(size_t block);
  bool has_messages() const { return !messages_.empty(); }
  void drop_messages() { messages_.clear(); }

 private:
  std::vector<Value> sources() const;
  VectorId add_query(const DepthQuery& query);
  std::vector<Value> gate(const Module& module, std::span<const DepthInput> inputs,
                          const std::vector<Value>& pairs, Value sizes);

  Graph& g_;
  NormSpec norm_;
  int gate_rank_;
  int width_;
  std::vector<Value> closed_;
  std::optional<Value> open_;
  std::vector<Value> messages_;
};

}  // namespace nybble
