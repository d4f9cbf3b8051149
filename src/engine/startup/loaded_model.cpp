#include "engine/startup/loaded_model.h"

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <future>
#include <utility>

#include "base/host.h"
#include "base/log.h"
#include "checkpoint/hub.h"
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
Plan plan_best_design(ModelDesigns& designs, Backend& backend, const EngineOptions& options,
                      SelectionRules& rules) {
  const size_t free = backend.free_bytes();
  designs.fit_to(rules, measured_supply(rules.device, free, free));
  while (true) {
    try {
      return make_checked_plan(designs.chosen().blueprint.needs(), backend, options, rules);
    } catch (const KernelFault& fault) {
      fail_with_way_round(fault, designs.chosen().blueprint.needs(), rules);
    } catch (const Error& error) {
      if (!designs.give_up_default(format_text("with the MTP layer, {}", error.what()))) throw;
    }
  }
}

void log_findings(const ResidentModel& model) {
  for (const SkippedTensors& skipped : model.skipped_tensors()) {
    log_info("skipped {} tensor{} ({})", skipped.count, skipped.count == 1 ? "" : "s",
             skipped.reason);
  }
  if (model.derived_scales() > 0) {
    log_info(
        "the checkpoint has no KV-cache scales for {} of its layers, so the FP8 cache takes them "
        "from bounds on the weights",
        model.derived_scales());
  }
}

}  // namespace

LoadedModel load_model(const EngineOptions& options, std::unique_ptr<Backend> backend) {
  const auto folder = resolve_model(options.model, {options.revision, !options.dummy_weights});
  const auto start = std::chrono::steady_clock::now();
  ModelDesigns designs(folder, options);
  // A large tokenizer takes as long to parse as a GPU takes to open.
  auto tokenizer = std::async(std::launch::async, [&, vocab = designs.checkpoint().config().vocab] {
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
  info.config = designs.checkpoint().config();
  log_info("{}{} on {} ({}, {}){}", info.config.architecture,
           options.dummy_weights ? " with dummy weights" : "", info.device.name,
           info.device.architecture, processors_text(info.device), note);

  SelectionRules rules = selection_rules(options, *model.backend);
  const Plan plan = plan_best_design(designs, *model.backend, options, rules);
  const ModelDesign& design = designs.chosen();
  const Blueprint& blueprint = design.blueprint;
  describe_plan(blueprint.needs(), plan, info);
  log_plan(blueprint.needs(), plan, info.device);
  log_info("{}", designs.summary());
  info.speculation = designs.method();
  if (info.speculation != Speculation::none) {
    model.speculation = {
        options.speculation,
        estimate_step_costs(blueprint.needs(), plan.selections, info.device, plan.memory),
        design.mtp ? design.mtp->draft_vocab() : info.config.vocab};
    model.speculation->options.method = info.speculation;
  }

  model.tokenizer = tokenizer.get();
  info.generation_defaults = designs.checkpoint().generation_defaults();
  std::vector<Token>& ends = info.generation_defaults.end_tokens;
  ends =
      end_tokens(ends, model.tokenizer ? model.tokenizer->eos() : std::nullopt, info.config.vocab);
  model.context = {model.tokenizer.get(), ends, info.config.vocab, info.max_model_len,
                   options.seed};
  if (model.tokenizer) {
    model.context.newline_tokens = newline_tokens(*model.tokenizer, info.config.vocab);
  }
  model.limits = plan.memory;
  model.cache_layout = {.groups = {{}}, .state_arrays = blueprint.needs().state_bytes_per_slot};

  try {
    model.executor = std::make_unique<Executor>(*model.backend, design, plan);
  } catch (const KernelFault& fault) {
    fail_with_way_round(fault, blueprint.needs(), rules);
  }
  // To CUDA programs that start later, this second copy of the weights would look like used memory.
  if (info.device.unified) drop_from_page_cache(folder);
  log_findings(model.executor->model());
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  const int graphs = model.executor->graph_count();
  log_info("model ready in {:.2f} s{}", elapsed.count(),
           graphs > 0 ? format_text(", with decode graphs for {} batch sizes", graphs) : "");
  return model;
}

}  // namespace nybble
