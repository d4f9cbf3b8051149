// A compiled graph on a device: its programs, with a launcher for each operation and token range.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "device/backend.h"
#include "graph/binding.h"
#include "graph/program.h"

namespace nybble {

class Executable {
 public:
  // Keeps no reference to the graph or its checkpoint.
  Executable(const Graph& graph, const Analysis& analysis, std::span<const Selection> selections,
             Addresses addresses, Workspace workspace, Backend& backend);

  enum class Blocks : uint8_t { all, distinct };  // see Launch::distinct

  void run(Stage stage, const Step& step, Blocks blocks = Blocks::all) const;
  // Only the decoder's launches for step.verified. For sequences with no new tokens, these apply
  // the accepted ones to the recurrent state.
  void commit(const Step& step) const;
  // An operation of the needs that no node has, such as sampling. It is known by its type.
  void launch(int num_tokens, const OpArgs& args) const;
  std::byte* address(Value value) const { return addresses_.values[value.id]; }

  // While this is on, each launch waits for its kernel, and throws a KernelFault if that fails.
  void watch_kernels(bool on) { watching_ = on; }

 private:
  struct Kernel {
    int max_tokens;
    const KernelInfo* info;
    const Launcher* launcher;
  };

  OpArgs bind(int node, const Step& step, const Batch& batch = {}) const;
  void launch(const Launch& launch, const Step& step) const;
  void fetch(WeightId weight) const;
  void call(int operation, int num_tokens, const OpArgs& args) const;

  Backend& backend_;
  std::vector<Node> nodes_;
  std::vector<int> operations_;  // of each node
  Addresses addresses_;
  Workspace workspace_;
  std::array<std::vector<Program>, kStageCount> programs_;
  std::vector<std::vector<Kernel>> kernels_;                // of each operation
  std::array<int, std::variant_size_v<OpArgs>> by_type_{};  // an operation of each type
  bool watching_ = false;
};

}  // namespace nybble
