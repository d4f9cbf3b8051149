#include "graph/forced_kernels.h"

#include <algorithm>

#include "base/error.h"

namespace nybble {
namespace {

void require_forced_kernel(std::string_view name, const ModelNeeds& needs,
                           std::span<const Selection> selections) {
  std::string reason = "this model has no such operation";
  const auto note = [&](const Operation& operation, const std::vector<Rejection>& rejections) {
    for (const Rejection& rejected : rejections) {
      if (rejected.kernel->name != name) continue;
      reason = format_text("for {}, {}", operation.name, rejected.refusal.reason);
    }
  };
  for (size_t index = 0; index < selections.size(); ++index) {
    note(needs.operations[index], selections[index].unserved);
    for (const KernelChoice& choice : selections[index].choices) {
      if (choice.kernel->name == name) return;
      note(needs.operations[index], choice.rejected);
    }
  }
  fail("--kernel cannot force {}: {}", name, reason);
}

}  // namespace

KernelNames parse_forced_kernels(std::span<const std::string> flags,
                                 std::span<const KernelInfo> catalog) {
  KernelNames names;
  for (const std::string& flag : flags) {
    const size_t equals = flag.find('=');
    if (equals == std::string::npos) fail("--kernel takes OP=NAME, not '{}'", flag);
    const std::string op = flag.substr(0, equals);
    const std::string name = flag.substr(equals + 1);
    std::set<std::string_view> ops;
    std::set<std::string_view> kernels;
    for (const KernelInfo& kernel : catalog) {
      ops.insert(kernel.op);
      if (kernel.op == op) kernels.insert(kernel.name);
    }
    if (!kernels.contains(name)) {
      std::string known;
      for (const std::string_view each : kernels.empty() ? ops : kernels) {
        known += format_text("{}{}", known.empty() ? "" : ", ", each);
      }
      fail("--kernel {}: this device has no such {}; it has {}", flag,
           kernels.empty() ? "operation" : "kernel", known.empty() ? "none" : known);
    }
    names.insert(name);
  }
  return names;
}

void require_forced_kernels(const ModelNeeds& needs, std::span<const Selection> selections,
                            const SelectionRules& rules) {
  for (const std::string& name : rules.forced) require_forced_kernel(name, needs, selections);
}

// Forces the kernels that would take its place, and then sees whether that is enough.
std::string flags_to_avoid(const KernelInfo& avoided, const ModelNeeds& needs,
                           SelectionRules rules) {
  const std::vector<Selection> before = select_kernels(needs, rules);
  SelectionRules without = rules;
  without.failed.emplace(avoided.name, "");
  const std::vector<Selection> after = select_kernels(needs, without);
  rules.forced.erase(std::string(avoided.name));
  for (size_t index = 0; index < before.size(); ++index) {
    for (const KernelChoice& choice : before[index].choices) {
      if (choice.kernel != &avoided) continue;
      for (const KernelChoice& other : after[index].up_to(choice.max_tokens)) {
        if (other.max_tokens >= choice.min_tokens) rules.forced.emplace(other.kernel->name);
      }
    }
  }
  for (const Selection& selection : select_kernels(needs, rules)) {
    if (std::ranges::count(selection.choices, &avoided, &KernelChoice::kernel) > 0) return {};
  }
  std::string flags;
  for (const KernelInfo& kernel : rules.catalog) {
    if (!rules.forced.contains(kernel.name)) continue;
    flags += format_text("{}--kernel {}={}", flags.empty() ? "" : " ", kernel.op, kernel.name);
  }
  return flags;
}

}  // namespace nybble
