// A compiled graph on a device: its programs, with a launcher for each operation and token range.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "device/backend.h"
#include "graph/binding.h"
#include "graph/model_buffers.h"
#include "graph/program.h"

namespace nybble {

class Executable {
 public:
  // Keeps no reference to the graph or its checkpoint.
  Executable(const Graph& graph, const Analysis& analysis, std::span<const Selection> selections,
             Addresses addresses, const ModelBuffers& buffers, Backend& backend);

  enum class Blocks : uint8_t { all, distinct };  // see Launch::distinct

  void run(Stage stage, const Step& step, Blocks blocks = Blocks::all) const;
  // Only the decoder's launches for step.verified. For sequences with no new tokens, these apply
  // the accepted ones to the recurrent state.
  void commit(const Step& step) const;
  // An operation of the needs that no node has, such as sampling. It is known by its type.
  void launch(int num_tokens, const OpArgs& args) const;
  std::byte* address(Value value) const { return addresses_.values[value.id]; }
  // Device memory. Null unless experts are offloaded.
  const ExpertCounts* expert_counts() const { return experts_ ? experts_->counts() : nullptr; }

  // While this is on, each launch waits for its kernel, and throws a KernelFault if that fails.
  // Ranks then exchange nothing, since a warm-up may leave out other layers on each.
  void watch_kernels(bool on);
  // Null for a rank that is alone.
  Communicator* peers() const { return addresses_.peers; }

 private:
  struct Kernel {
    int max_tokens;
    const KernelInfo* info;
    const Launcher* launcher;
  };

  OpArgs bind(int node, const Step& step, const Batch& batch = {}) const;
  void launch(const Launch& launch, const Step& step) const;
  void launch_batches(int index, const Step& step) const;  // of a node that takes them
  void fetch(WeightId weight) const;
  bool streams_experts(const Step& step) const;
  void fetch_experts(int node, const Step& step) const;
  void call(int operation, int num_tokens, const OpArgs& args) const;

  Backend& backend_;
  std::vector<Node> nodes_;
  std::vector<int> operations_;  // of each node
  Addresses addresses_;
  Workspace workspace_;
  std::array<std::vector<Program>, kStageCount> programs_;
  std::vector<std::vector<Kernel>> kernels_;                // of each operation
  std::array<int, std::variant_size_v<OpArgs>> by_type_{};  // an operation of each type
  std::unique_ptr<ExpertCache> experts_;
  std::map<int, int> expert_visits_;  // by the node that fetches
  bool watching_ = false;
};

}  // namespace nybble
