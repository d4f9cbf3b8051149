// What `nybble explain` prints first.
#include <array>
#include <map>
#include <set>

#include "cli/explanation.h"
#include "cli/output.h"

namespace nybble::cli {
namespace {

// With these, the summary and its last line stay within 40 lines.
constexpr size_t kMaxKernelRows = 6;
constexpr size_t kMaxSummaryNotes = 3;

void print_fit(const Explanation& explanation, const std::string& advice) {
  const auto& [selections, memory] = explanation.plan;
  const auto unserved = std::ranges::find_if(
      selections, [](const Selection& selection) { return selection.choices.empty(); });
  if (unserved != selections.end()) {
    return print_line("It cannot run: no kernel serves {}.",
                      explanation.needs.operations[unserved - selections.begin()].name);
  }
  if (!memory.refusal.empty()) return print_line("It does not fit: {}.", memory.refusal);
  print_line("It fits, with a context of {} tokens, {} sequence{} at once and {} tokens a step.",
             memory.max_model_len, memory.max_num_seqs, memory.max_num_seqs == 1 ? "" : "s",
             memory.max_num_batched_tokens);
  if (!advice.empty()) print_line("{}.", advice);
}

void print_memory(const Explanation& explanation) {
  const MemoryPlan& memory = explanation.plan.memory;
  const size_t ranks = explanation.ranks.size();
  const auto columns = [&](const auto& text_for) {
    std::string line;
    for (size_t rank = 0; rank < ranks; ++rank) line += format_text("{:>12}", text_for(rank));
    return line;
  };
  const auto bytes_of = [&](size_t rank) { return explanation.ranks[rank].bytes; };
  const std::string names = columns([](size_t rank) { return format_text("rank {}", rank); });
  print_line("\nMemory{}", ranks > 1 ? std::string(14, ' ') + names : "");
  const auto regions = named_regions(memory.bytes);
  for (size_t region = 0; region < regions.size(); ++region) {
    const auto size = [&](size_t rank) {
      return size_text(named_regions(bytes_of(rank))[region].second);
    };
    if (regions[region].second > 0) print_line("  {:<18}{}", regions[region].first, columns(size));
  }
  print_line("  {:<18}{} of a budget of {}{}", "planned",
             columns([&](size_t rank) { return size_text(bytes_of(rank).total()); }),
             size_text(memory.budget_bytes), ranks > 1 ? " each" : "");
  if (!memory.refusal.empty()) return;
  print_line("The {} KV cache holds {} tokens, or {:.1f} full contexts.",
             explanation.needs.kv_format.name(), memory.cache_tokens,
             static_cast<double>(memory.kv_blocks) / std::max(memory.context_blocks, 1));
  std::string prefixes;
  if (memory.snapshots() > 0)
    prefixes = format_text("The prefix cache has {}.", snapshots_text(memory));
  if (explanation.host_tier_bytes > 0) {
    prefixes += format_text("{}Evicted prefixes take up to {} of spare host memory.",
                            prefixes.empty() ? "" : " ", size_text(explanation.host_tier_bytes));
  }
  if (!prefixes.empty()) print_line("{}", prefixes);
  if (const std::string host = host_text(memory); !host.empty())
    print_line("{} needs host memory: {}.", ranks > 1 ? "Each rank" : "It", host);
  if (memory.cached_experts > 0)
    print_line("In this plan, {}.", experts_text(explanation.needs, memory));
  if (const TowerNeeds& tower = explanation.needs.tower; tower.max_tokens > 0) {
    print_line("In this plan, {}.", images_text(tower, memory));
  }
  if (const std::string margin = margin_text(memory, explanation.rules.device); !margin.empty()) {
    print_line("The budget leaves at least {}.", margin);
  }
}

// Of the operations that take the time, by their kind and format.
void print_kernels(const Explanation& explanation) {
  struct Kernels {
    std::set<std::string_view> decode;
    std::set<std::string_view> prefill;
  };
  std::map<std::string, Kernels> groups;
  for (int index = 0; index < std::ssize(explanation.needs.operations); ++index) {
    const Operation& operation = explanation.needs.operations[index];
    const Problem& problem = operation.problem;
    const bool heavy = problem.is_gemm() || problem.dense_attention() != nullptr ||
                       problem.is<GatedDeltaProblem>() || problem.is<StateSpaceProblem>() ||
                       problem.is<SparseAttentionProblem>();
    const std::vector<KernelChoice> choices = explanation.choices(index);
    if (!heavy || operation.drafts || operation.of_tower() || choices.empty()) continue;
    const std::string format = format_of(operation);
    Kernels& group =
        groups[format_text("{}{}{}", problem.op(), format.empty() ? "" : ", ", format)];
    group.decode.insert(choices.front().kernel->name);
    // The head sees only a prompt's last token.
    if (operation.scope != TokenScope::logits) group.prefill.insert(choices.back().kernel->name);
  }
  std::vector<std::array<std::string, 3>> rows = {{"Kernels", "Decode, 1 sequence", "Prefill"}};
  for (const auto& [name, group] : groups) {
    if (rows.size() > kMaxKernelRows) {
      rows.back() = {format_text("  and {} more", groups.size() - kMaxKernelRows + 1)};
      break;
    }
    rows.push_back({"  " + name, name_list(group.decode), name_list(group.prefill)});
  }
  const auto width = [&](size_t column) {
    size_t widest = 0;
    for (const auto& row : rows) widest = std::max(widest, row[column].size());
    return widest + 3;
  };
  print_line("");
  for (const auto& [name, decode, prefill] : rows) {
    std::string line = format_text("{:<{}}{:<{}}{}", name, width(0), decode, width(1), prefill);
    print_line("{}", line.erase(line.find_last_not_of(' ') + 1));
  }
}

}  // namespace

void print_summary(const Explanation& explanation, const std::string& advice) {
  const size_t ranks = explanation.ranks.size();
  print_line("{} on {}{}{}\n", safe_for_terminal(explanation.architecture),
             ranks > 1 ? format_text("{} ranks of ", ranks) : "",
             describe_device(explanation.rules.device),
             explanation.present ? "" : ", planned as for a full build on an idle card");
  print_fit(explanation, advice);
  print_memory(explanation);
  print_kernels(explanation);
  if (const auto& ceilings = explanation.ceilings) {
    print_line(
        "Computed ceilings: {:.0f} tokens/s in decode without drafts, and {:.0f} in a prefill of "
        "{}{}.",
        ceilings->decode, ceilings->prefill, ceilings->prompt_tokens,
        ranks > 1 ? ", if the bus took no time" : "");
  }
  print_line("\nIn this plan, {}.", safe_for_terminal(explanation.speculation_summary));
  const std::vector<std::string>& notes = explanation.notes;
  // Further notes share the last line.
  for (size_t index = 0; index < notes.size(); ++index) {
    const bool ends_line = index + 1 < kMaxSummaryNotes || index + 1 == notes.size();
    print_text(safe_for_terminal(notes[index]) + (ends_line ? '\n' : ' '));
  }
}

}  // namespace nybble::cli
