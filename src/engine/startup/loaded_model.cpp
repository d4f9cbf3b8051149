#include "engine/startup/loaded_model.h"

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <future>
#include <utility>

#include "base/host.h"
#include "base/log.h"
#include "engine/startup/estimates.h"
#include "engine/startup/file_stamps.h"
#include "engine/startup/model_spec.h"
#include "engine/startup/planning.h"
#include "engine/startup/tier_plan.h"
#include "graph/forced_kernels.h"
#include "kernels/catalog/kernel_fault.h"
#include "kernels/catalog/named_gpus.h"
#include "kernels/open.h"

namespace nybble {

struct Blueprint {
  Blueprint(const std::filesystem::path& model_folder, const EngineOptions& options)
      : folder(model_folder), spec(folder, options), speculation(options.speculation) {}

  std::filesystem::path folder;
  ModelSpec spec;
  SpeculationOptions speculation;
  Plan plan;
  std::vector<FileStamps> stamps;                  // of each folder that weights come from
  std::function<std::unique_ptr<Backend>()> open;  // null for a back end that was given
};

namespace {

// With dummy weights, the tokenizer may be another model's and its ids out of range.
std::vector<Token> end_tokens(std::vector<Token> tokens, const Tokenizer* tokenizer,
                              const EngineOptions& options, int vocab) {
  auto more = options.more_end_tokens ? options.more_end_tokens() : std::vector<Token>();
  if (tokenizer != nullptr) more.insert(more.begin(), tokenizer->eos().value_or(-1));
  for (const Token token : more) {
    if (std::ranges::count(tokens, token) == 0) tokens.push_back(token);
  }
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

// Weights that kernels read from the host must be pinned. Nothing if they cannot be.
std::optional<DeviceMemory> try_host_part(Backend& backend, const MemoryRegions& bytes) {
  if (bytes.weights + bytes.experts == 0) {
    return bytes.arena() > 0 ? backend.allocate_on_host(bytes.arena()) : nullptr;
  }
  if (DeviceMemory memory = backend.allocate_mapped(bytes.arena())) return memory;
  return std::nullopt;
}

[[noreturn]] void fail_to_pin(const MemoryPlan& plan) {
  fail("cannot pin {} of host memory. Close other programs, or under WSL2 give it more memory",
       host_text(plan));
}

// Where pinning fails for the embedding alone, as it may under WSL2, the plan changes.
DeviceMemory allocate_host_part(ModelSpec& spec, Backend& backend, EngineOptions options,
                                SelectionRules& rules, Plan& plan) {
  const MemoryRegions& bytes = plan.memory.on_host;
  if (std::optional<DeviceMemory> memory = try_host_part(backend, bytes)) return std::move(*memory);
  if (bytes.experts > 0) fail_to_pin(plan.memory);
  log_warning("cannot pin {} of host memory, so the embedding stays on the device",
              size_text(bytes.arena()));
  options.embedding_on_host = false;
  plan = make_best_plan(spec, backend, options, rules);
  return allocate_host_part(spec, backend, options, rules, plan);
}

void describe_images(const ModelSpec& spec, const Plan& plan, LoadedModel& model) {
  const std::optional<Tower>& tower = spec.tower();
  if (!tower || plan.memory.max_image_tokens == 0) return;
  ImageProcessing& processing = model.info.model.images.emplace(tower->processing);
  int tokens = plan.memory.max_image_tokens;
  model.context.whole_images =
      std::ranges::count(spec.graph().nodes(), Domain::images, &Node::domain) > 0;
  if (model.context.whole_images) {  // Each must then fit in one step, beside the decodes.
    const int step = plan.memory.max_num_batched_tokens;
    tokens = std::min(tokens, std::max(step - plan.memory.max_spans(), ceil_div(step, 2)));
  }
  processing.max_pixels =
      std::min(processing.max_pixels, int64_t{tokens} * spec.needs().tower.pixels_per_token);
  model.context.image_token_side = processing.token_side();
  model.context.has_mrope = tower->has_mrope;
}

void start_encoder(const ModelSpec& spec, const Plan& plan, LoadedModel& model) {
  const std::optional<Tower>& tower = spec.tower();
  if (!tower || plan.memory.max_image_tokens == 0) return;
  model.encoder = std::make_unique<ImageEncoder>(*model.backend, model.resident->executable(),
                                                 *tower, model.resident->buffers().model.tower);
  model.encoder->warm_up(
      warm_up_image_tokens(spec.needs(), plan.selections, model.info.device, plan.memory));
}

void start_worker(const ModelSpec& spec, const SpeculationOptions& speculation,
                  LoadedModel& model) {
  Executable& executable = model.resident->executable();
  if (model.info.speculation == Speculation::mtp) {
    model.drafter = make_mtp_drafter(executable, *model.backend, model.info.model.vocab,
                                     model.speculation.draft_vocab);
  } else if (model.info.speculation == Speculation::dflash) {
    model.drafter =
        make_block_drafter(executable, *model.backend, model.info.model.vocab, spec.block_layout());
  } else if (model.info.speculation == Speculation::ngram) {
    model.drafter = make_ngram_drafter(speculation);
  }
  const DeviceBuffers& buffers = model.resident->buffers();
  model.worker =
      std::make_unique<Worker>(*model.backend, executable, buffers.cache, model.drafter.get(),
                               model.encoder.get(), model.limits, buffers.step);
}

// Other threads may be reading the model's info and context.
void fill_device(const Blueprint& blueprint, DeviceMemory host_memory, LoadedModel& model) {
  const ModelSpec& spec = blueprint.spec;
  const Plan& plan = blueprint.plan;
  model.resident = std::make_unique<ResidentModel>(*model.backend, spec, plan.selections,
                                                   plan.memory, std::move(host_memory));
  start_encoder(spec, plan, model);
  start_worker(spec, blueprint.speculation, model);
  model.worker->warm_up(
      warm_up_token_counts(spec.needs(), plan.selections, model.info.device, plan.memory));
  // To CUDA programs that start later, this second copy of the weights would look like used memory.
  if (model.info.device.unified) drop_from_page_cache(blueprint.folder);
}

// "auto" could choose another device the next time.
std::string exact_device(const std::string& asked, DeviceKind kind) {
  if (asked != "auto") return asked;
  return kind == DeviceKind::cuda ? "cuda" : kind == DeviceKind::hip ? "hip" : "cpu";
}

// Windows would grant memory that the GPU lacks, and Linux what the host lacks.
void expect_room(const MemoryPlan& plan, Backend& backend) {
  const size_t needed = plan.bytes.arena() + plan.bytes.graphs;
  if (const size_t free = backend.free_bytes(); free < needed) {
    fail("it needs {} of memory on {}, and {} is free; stop the program that has taken the rest",
         size_text(needed), backend.device().name, size_text(free));
  }
  if (const size_t free = available_memory(); plan.on_host.experts > free) {
    fail("its experts need {} of host memory, and {} is available; close other programs",
         size_text(plan.on_host.experts), size_text(free));
  }
}

}  // namespace

LoadedModel load_model(const EngineOptions& options, std::unique_ptr<Backend> backend) {
  const auto folder = fetch_model(options);
  const auto start = std::chrono::steady_clock::now();
  const auto blueprint = std::make_shared<Blueprint>(folder, options);
  ModelSpec& spec = blueprint->spec;
  // A large tokenizer takes as long to parse as a GPU takes to open.
  auto tokenizer = std::async(std::launch::async, [&, vocab = spec.info().vocab] {
    return options.load_tokenizer ? options.load_tokenizer(folder, vocab) : nullptr;
  });

  LoadedModel model{.backend = std::move(backend)};
  std::string note;
  if (model.backend == nullptr) {
    OpenedBackend opened = open_backend(options.device, options.cpu_threads);
    model.backend = std::move(opened.backend);
    if (!opened.note.empty()) note = "; " + opened.note;
    blueprint->open = [device = exact_device(options.device, model.backend->device().kind),
                       threads = options.cpu_threads] {
      return open_backend(device, threads).backend;
    };
  }
  if (options.sleep.may_sleep()) {
    if (!options.dummy_weights) blueprint->stamps.emplace_back(folder);
    if (!options.dummy_weights && spec.needs().drafts_blocks)
      blueprint->stamps.emplace_back(spec.drafter_folder());
    model.blueprint = blueprint;
  }
  EngineInfo& info = model.info;
  info.device = model.backend->device();
  info.model = spec.info();
  log_info("{}{} on {} ({}, {}){}", info.model.architecture,
           options.dummy_weights ? " with dummy weights" : "", info.device.name,
           info.device.architecture, processors_text(info.device), note);

  SelectionRules rules = selection_rules(options, *model.backend);
  Plan& plan = blueprint->plan = make_best_plan(spec, *model.backend, options, rules);
  const size_t host_available = available_memory();
  check_tiers(options, spec, plan.memory, info.device, host_available);  // Pinning takes seconds.
  DeviceMemory host_memory = allocate_host_part(spec, *model.backend, options, rules, plan);
  describe_plan(spec.needs(), plan, info);
  info.memory_regions = named_regions(plan.memory.bytes);
  log_plan(spec.needs(), plan, info.device);
  log_info("{}", spec.summary());
  if (!spec.tower_fault().empty()) log_warning("{}", spec.tower_fault());
  info.time_budget = estimate_time_budget(spec.needs(), plan.selections, info.device, plan.memory);
  info.speculation = spec.method();
  if (info.speculation != Speculation::none) {
    model.speculation = {
        .max_drafts = spec.needs().max_drafts,
        .draft_vocab = spec.draft_vocab(),
        .costs = estimate_step_costs(spec.needs(), plan.selections, info.device, plan.memory)};
  }

  model.tokenizer = tokenizer.get();
  info.generation_defaults = spec.checkpoint().files().generation;
  std::vector<Token>& ends = info.generation_defaults.end_tokens;
  ends = end_tokens(ends, model.tokenizer.get(), options, info.model.vocab);
  model.context = {model.tokenizer.get(), ends, info.model.vocab, info.max_model_len, options.seed};
  if (model.tokenizer) {
    model.context.newline_tokens = newline_tokens(*model.tokenizer, info.model.vocab);
  }
  model.limits = plan.memory;
  model.tiers = set_up_tiers(options, folder, spec, plan.memory, info.device, host_available);
  info.prefix_folder = model.tiers.folder;
  describe_images(spec, plan, model);

  try {
    fill_device(*blueprint, std::move(host_memory), model);
  } catch (const KernelFault& fault) {
    fail_with_way_round(fault, spec.needs(), rules);
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  const int graphs = model.worker->num_graphs();
  log_info("model ready in {:.2f} s{}", elapsed.count(),
           graphs > 0 ? format_text(", with decode graphs for {} batch sizes", graphs) : "");
  return model;
}

void free_device(LoadedModel& model) {
  model.worker.reset();
  model.drafter.reset();
  model.encoder.reset();
  model.resident.reset();
  if (model.blueprint != nullptr && model.blueprint->open) model.backend.reset();
}

void expect_same_checkpoint(const LoadedModel& model) {
  for (const FileStamps& stamps : model.blueprint->stamps) stamps.expect_unwritten();
}

void reload_model(LoadedModel& model) {
  const Blueprint& blueprint = *model.blueprint;
  const MemoryPlan& plan = blueprint.plan.memory;
  if (model.backend == nullptr) model.backend = blueprint.open();
  expect_room(plan, *model.backend);
  std::optional<DeviceMemory> host_memory = try_host_part(*model.backend, plan.on_host);
  if (!host_memory) fail_to_pin(plan);
  fill_device(blueprint, std::move(*host_memory), model);
}

}  // namespace nybble
