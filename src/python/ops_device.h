// A device that runs single operations on another library's memory and streams.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/safetensors.h"
#include "device/backend.h"
#include "graph/selector.h"

namespace nybble::python {

// One thread at a time may use it.
class OpsDevice {
 public:
  OpsDevice(const std::string& name, int cpu_threads);

  Backend& backend();

  // Every kernel in the result has passed its self-check, which allocates and waits on first use.
  // `only` names the one kernel that may serve, if it is not empty.
  std::vector<Selection> select(const std::vector<Problem>& problems,
                                std::optional<int> activation_bits, const std::string& only);

  PackedWeight pack(const HostWeight& weight, Layout layout, void* destination);
  void launch(const KernelInfo& kernel, const OpArgs& args, Workspace workspace,
              const ForeignStream& stream);

 private:
  bool passes(const KernelInfo& kernel, const Problem& problem);

  std::unique_ptr<Backend> backend_;
  std::vector<std::pair<const KernelInfo*, Problem>> passed_;
  decltype(SelectionRules::failed) failed_;
};

// One matrix's tensors, named by what follows its module's name in a checkpoint.
struct LoosePart {
  int rows;
  std::vector<Tensor> tensors;
};

// Through the checkpoint readers. The result points into the tensors. `gptq_version` is 0 if
// unknown.
HostWeight read_loose_weight(const std::vector<LoosePart>& parts, int cols, bool gated,
                             int gptq_version);

}  // namespace nybble::python
