#include "engine/startup/loaded_model.h"

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <future>
#include <utility>

#include "base/host.h"
#include "base/log.h"
#include "engine/startup/model_spec.h"
#include "engine/startup/planning.h"
#include "graph/forced_kernels.h"
#include "kernels/catalog/kernel_fault.h"
#include "kernels/catalog/named_gpus.h"
#include "kernels/open.h"

namespace nybble {
namespace {

// With dummy weights, the tokenizer may be another model's and its ids out of range.
std::vector<Token> end_tokens(std::vector<Token> tokens, std::optional<Token> eos, int vocab) {
  if (eos && std::find(tokens.begin(), tokens.end(), *eos) == tokens.end()) tokens.push_back(*eos);
  std::erase_if(tokens, [&](Token token) { return token < 0 || token >= vocab; });
  return tokens;
}

std::map<Token, int> newline_tokens(const Tokenizer& tokenizer, int vocab) {
  std::map<Token, int> found;
  for (Token token = 0; token < vocab; ++token) {
    const std::string_view bytes = tokenizer.bytes_of(token);
    if (bytes == "\n" || bytes == "\n\n") found[token] = static_cast<int>(bytes.size());
  }
  return found;
}

[[noreturn]] void fail_with_way_round(const KernelFault& fault, const ModelNeeds& needs,
                                      const SelectionRules& rules) {
  const std::string flags = flags_to_avoid(fault.kernel(), needs, rules);
  fail("{}. {}. Please report this, with the output of nybble selftest", fault.what(),
       flags.empty()
           ? "No other kernel can take its place, but --device cpu needs none of the GPU's"
           : "To do without it, start again with " + flags);
}

// A default drafter never stops a model from starting.
Plan make_best_plan(ModelSpec& spec, Backend& backend, const EngineOptions& options,
                    SelectionRules& rules) {
  const size_t free = backend.free_bytes();
  spec.fit_to(rules, measured_supply(rules.device, free, free));
  while (true) {
    try {
      return make_checked_plan(spec.needs(), backend, options, rules);
    } catch (const KernelFault& fault) {
      fail_with_way_round(fault, spec.needs(), rules);
    } catch (const Error& error) {
      if (!spec.give_up_default(format_text("with the MTP layer, {}", error.what()))) throw;
    }
  }
}

}  // namespace

LoadedModel load_model(const EngineOptions& options, std::unique_ptr<Backend> backend) {
  const auto folder = fetch_model(options);
  const auto start = std::chrono::steady_clock::now();
  ModelSpec spec(folder, options);
  // A large tokenizer takes as long to parse as a GPU takes to open.
  auto tokenizer = std::async(std::launch::async, [&, vocab = spec.info().vocab] {
    if (options.load_tokenizer) return options.load_tokenizer(folder, vocab);
    const auto file = folder / "tokenizer.json";
    return exists(file) ? std::make_shared<const Tokenizer>(file) : nullptr;
  });

  LoadedModel model{.backend = std::move(backend)};
  std::string note;
  if (model.backend == nullptr) {
    OpenedBackend opened = open_backend(options.device, options.cpu_threads);
    model.backend = std::move(opened.backend);
    if (!opened.note.empty()) note = "; " + opened.note;
  }
  EngineInfo& info = model.info;
  info.device = model.backend->device();
  info.model = spec.info();
  log_info("{}{} on {} ({}, {}){}", info.model.architecture,
           options.dummy_weights ? " with dummy weights" : "", info.device.name,
           info.device.architecture, processors_text(info.device), note);

  SelectionRules rules = selection_rules(options, *model.backend);
  const Plan plan = make_best_plan(spec, *model.backend, options, rules);
  describe_plan(spec.needs(), plan, info);
  log_plan(spec.needs(), plan, info.device);
  log_info("{}", spec.summary());
  info.speculation = spec.method();
  if (info.speculation != Speculation::none) {
    model.speculation = {
        options.speculation,
        estimate_step_costs(spec.needs(), plan.selections, info.device, plan.memory),
        spec.draft_vocab()};
    model.speculation->options.method = info.speculation;
  }

  model.tokenizer = tokenizer.get();
  info.generation_defaults = spec.checkpoint().files().generation;
  std::vector<Token>& ends = info.generation_defaults.end_tokens;
  ends =
      end_tokens(ends, model.tokenizer ? model.tokenizer->eos() : std::nullopt, info.model.vocab);
  model.context = {model.tokenizer.get(), ends, info.model.vocab, info.max_model_len, options.seed};
  if (model.tokenizer) {
    model.context.newline_tokens = newline_tokens(*model.tokenizer, info.model.vocab);
  }
  model.limits = plan.memory;

  try {
    model.resident =
        std::make_unique<ResidentModel>(*model.backend, spec, plan.selections, plan.memory);
    model.cache_layout = model.resident->cache_layout();
    model.executor = std::make_unique<Executor>(*model.backend, *model.resident, spec, plan);
  } catch (const KernelFault& fault) {
    fail_with_way_round(fault, spec.needs(), rules);
  }
  // To CUDA programs that start later, this second copy of the weights would look like used memory.
  if (info.device.unified) drop_from_page_cache(folder);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  const int graphs = model.executor->graph_count();
  log_info("model ready in {:.2f} s{}", elapsed.count(),
           graphs > 0 ? format_text(", with decode graphs for {} batch sizes", graphs) : "");
  return model;
}

}  // namespace nybble
