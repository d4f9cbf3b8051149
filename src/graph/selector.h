// The one selector: which kernel computes each operation at each row count, and why no other does.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/buckets.h"
#include "graph/needs.h"
#include "graph/timings.h"
#include "kernels/catalog/catalog.h"

namespace nybble {

using KernelNames = std::set<std::string, std::less<>>;

struct SelectionRules {
  DeviceInfo device;
  std::span<const KernelInfo> catalog;
  std::optional<KernelNames> built;                        // unset is a full build
  std::optional<int> activation_bits;                      // unset follows each layer's declaration
  KernelNames forced;                                      // these win wherever they can serve
  std::map<std::string, std::string, std::less<>> failed;  // name -> what its self-check found
  Timings timings;                                         // these overrule the estimates
};

// The fewest bits to which a kernel may round this problem's activations.
int activation_floor(const Problem& problem, const SelectionRules& rules);

struct Rejection {
  const KernelInfo* kernel;
  Refusal refusal;
  bool by_flag = false;  // one of the user's flags decided it

  // "device", "checkpoint", "build", "rows", "slower", "self-check" or "flag".
  std::string_view cause_name() const;
};

// What rules a kernel out at every row count. The cause that is hardest to change comes first.
std::optional<Rejection> rejection(const KernelInfo& kernel, const Problem& problem,
                                   const SelectionRules& rules);

struct KernelChoice {
  const KernelInfo* kernel;
  int min_tokens;
  int max_tokens;
  std::string reason;
  std::vector<Rejection> rejected;  // every other kernel of the operation
};

struct Selection {
  Layout layout = Layout::none;
  // Ascending, from 1 row to kAnyTokens. Empty when the kernels do not cover every row count.
  std::vector<KernelChoice> choices;
  std::vector<Rejection> unserved;  // then, why not

  const KernelInfo& kernel_for(int rows) const;
  // The choices for 1 to `rows` rows.
  std::vector<KernelChoice> up_to(int rows) const;
};

// One selection for each problem. They read the same weight, if any, and so get the same layout.
std::vector<Selection> select_kernels(std::span<const Problem> problems,
                                      const SelectionRules& rules);

// One selection for each operation.
std::vector<Selection> select_kernels(const ModelNeeds& needs, const SelectionRules& rules);

// Throws, with every candidate's reason, if an operation is left without a kernel.
void require_kernels(const ModelNeeds& needs, std::span<const Selection> selections);

// The row counts at which the candidates are compared: the ladder, their own limits, and `limit`.
std::vector<int> compared_rows(const Problem& problem, const SelectionRules& rules, int limit);

}  // namespace nybble
