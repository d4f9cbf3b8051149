#include "python/ops_device.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "engine/startup/planning.h"
#include "kernels/catalog/layouts.h"
#include "kernels/open.h"
#include "kernels/selftest/conformance.h"

namespace nybble::python {

OpsDevice::OpsDevice(const std::string& name, int cpu_threads)
    : backend_(open_backend(name, cpu_threads).backend) {}

Backend& OpsDevice::backend() {
  backend_->bind_thread();
  return *backend_;
}

bool OpsDevice::passes(const KernelInfo& kernel, const Problem& problem) {
  std::pair check(&kernel, self_check_problem(problem));
  if (std::find(passed_.begin(), passed_.end(), check) != passed_.end()) return true;
  const CheckResult result = check_kernel(backend(), kernel, problem);
  if (result.passed) {
    passed_.push_back(std::move(check));
  } else {
    log_warning("{} failed its self-check and gives way to the next candidate: {}", kernel.name,
                result.detail);
    failed_.emplace(kernel.name, result.detail);
  }
  return result.passed;
}

std::vector<Selection> OpsDevice::select(const std::vector<Problem>& problems,
                                         std::optional<int> activation_bits,
                                         const std::string& only) {
  SelectionRules rules = selection_rules({.activation_bits = activation_bits}, *backend_);
  if (!only.empty()) rules.built = KernelNames{only};
  ModelNeeds needs;
  for (const Problem& problem : problems) {
    needs.operations.push_back({std::string(problem.op()), problem});
  }
  while (true) {
    rules.failed = failed_;
    std::vector<Selection> selections = select_kernels(problems, rules);
    require_kernels(needs, selections);
    bool proven = true;
    for (size_t i = 0; i < problems.size(); ++i) {
      for (const KernelChoice& choice : selections[i].choices) {
        proven = proven && passes(*choice.kernel, problems[i]);
      }
    }
    if (proven) return selections;
  }
}

PackedWeight OpsDevice::pack(const HostWeight& weight, Layout layout, void* destination) {
  const size_t bytes = pack_scratch_bytes(layout);
  const DeviceMemory scratch = backend().allocate(bytes);
  PackedWeight packed = backend_->pack(weight, layout, destination, {scratch.get(), bytes});
  backend_->synchronize();
  return packed;
}

void OpsDevice::launch(const KernelInfo& kernel, const OpArgs& args, Workspace workspace,
                       const ForeignStream& stream) {
  const std::unique_ptr<Backend, void (*)(Backend*)> borrowed(
      &backend(), [](Backend* device) { device->use_stream(std::nullopt); });
  borrowed->use_stream(stream);
  (*borrowed->find_launcher(kernel.name))(args, workspace);
}

}  // namespace nybble::python
