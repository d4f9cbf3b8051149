#include "engine/startup/loaded_model.h"

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <future>
#include <utility>

#include "base/elapsed.h"
#include "base/host.h"
#include "base/log.h"
#include "engine/ranks/joined_backend.h"
#include "engine/startup/estimates.h"
#include "engine/startup/file_stamps.h"
#include "engine/startup/model_spec.h"
#include "engine/startup/planning.h"
#include "engine/startup/rank_plans.h"
#include "engine/startup/tier_plan.h"
#include "graph/forced_kernels.h"
#include "kernels/catalog/kernel_fault.h"
#include "kernels/catalog/named_gpus.h"
#include "kernels/open.h"

namespace nybble {

struct Blueprint {
  Blueprint(const std::filesystem::path& model_folder, const EngineOptions& given)
      : folder(model_folder), spec(folder, given), options(given) {
    options.load_tokenizer = nullptr;  // These two serve only the start.
    options.more_end_tokens = nullptr;
  }

  std::filesystem::path folder;
  ModelSpec spec;  // rank 0's
  EngineOptions options;
  std::unique_ptr<RankSpecs> specs;
  std::vector<Plan> plans;         // for each rank
  std::vector<FileStamps> stamps;  // of each folder that weights come from
  bool can_open = false;           // false for back ends that were given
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
void make_best_plans(Blueprint& blueprint, std::span<Backend* const> ranks, SelectionRules& rules) {
  ModelSpec& spec = blueprint.spec;
  spec.fit_to(rules, rank_supply(ranks, free_bytes_of(ranks)));
  while (true) {
    try {
      blueprint.specs = std::make_unique<RankSpecs>(spec, ranks.size());
      blueprint.plans =
          make_checked_plans(blueprint.specs->needs(), ranks, blueprint.options, rules);
      return;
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

using HostParts = std::vector<DeviceMemory>;  // for each rank

std::optional<HostParts> try_host_parts(const Blueprint& blueprint, const Backends& backends) {
  HostParts parts;
  for (size_t rank = 0; rank < backends.size(); ++rank) {
    backends[rank]->bind_thread();
    std::optional<DeviceMemory> part =
        try_host_part(*backends[rank], blueprint.plans[rank].memory.on_host);
    if (!part) return std::nullopt;
    parts.push_back(std::move(*part));
  }
  return parts;
}

[[noreturn]] void fail_to_pin(const MemoryPlan& plan) {
  fail("cannot pin {} of host memory. Close other programs, or under WSL2 give it more memory",
       host_text(plan));
}

// Where pinning fails for the embedding alone, as it may under WSL2, the plan changes.
HostParts allocate_host_parts(Blueprint& blueprint, const Backends& backends,
                              SelectionRules& rules) {
  if (std::optional<HostParts> parts = try_host_parts(blueprint, backends))
    return std::move(*parts);
  const MemoryPlan& plan = blueprint.plans.front().memory;
  if (plan.on_host.experts > 0) fail_to_pin(plan);
  log_warning("cannot pin {} of host memory, so the embedding stays on the device",
              size_text(plan.on_host.arena()));
  blueprint.options.embedding_on_host = false;
  make_best_plans(blueprint, pointers_to(backends), rules);
  return allocate_host_parts(blueprint, backends, rules);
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

std::unique_ptr<Drafter> make_drafter(const ModelSpec& spec, const SpeculationOptions& options,
                                      Executable& executable, Backend& backend) {
  const int vocab = spec.info().vocab;
  if (spec.method() == Speculation::mtp)
    return make_mtp_drafter(executable, backend, vocab, spec.draft_vocab());
  if (spec.method() == Speculation::dflash)
    return make_block_drafter(executable, backend, vocab, spec.block_layout());
  return spec.method() == Speculation::ngram ? make_ngram_drafter(options) : nullptr;
}

void load_rank(const Blueprint& blueprint, int index, DeviceMemory host_memory,
               LoadedModel& model) {
  const ModelSpec& spec = (*blueprint.specs)[index];
  const auto& [selections, memory] = blueprint.plans[index];
  Backend& backend = *model.backends[index];
  LoadedRank& rank = model.ranks[index];
  rank.resident =
      std::make_unique<ResidentModel>(backend, spec, selections, memory, std::move(host_memory),
                                      model.group ? &model.group->communicator(index) : nullptr);
  Executable& executable = rank.resident->executable();
  const DeviceBuffers& buffers = rank.resident->buffers();
  if (const std::optional<Tower>& tower = spec.tower(); tower && memory.max_image_tokens > 0) {
    rank.encoder = std::make_unique<ImageEncoder>(backend, executable, *tower, buffers.model.tower);
    rank.encoder->warm_up(
        warm_up_image_tokens(spec.needs(), selections, model.info.device, memory));
  }
  rank.drafter = make_drafter(spec, blueprint.options.speculation, executable, backend);
  rank.worker = std::make_unique<Worker>(backend, executable, buffers.cache, rank.drafter.get(),
                                         rank.encoder.get(), model.limits, buffers.step);
  rank.worker->warm_up(warm_up_token_counts(spec.needs(), selections, model.info.device, memory));
}

std::unique_ptr<JoinedCache> join_caches(const Blueprint& blueprint, const LoadedModel& model) {
  const ResidentModel& first = *model.ranks.front().resident;
  auto joined =
      std::make_unique<JoinedCache>(JoinedCache{first.cache_layout(), first.buffers().cache});
  std::vector<Extents> arenas;
  for (size_t rank = 0; rank < model.ranks.size(); ++rank) {
    const ResidentModel& own = *model.ranks[rank].resident;
    const MemoryPlan& plan = blueprint.plans[rank].memory;
    arenas.push_back(
        {{own.device_arena(), plan.bytes.arena()}, {own.host_arena(), plan.on_host.arena()}});
    if (rank == 0) continue;
    joined->storage.append(own.buffers().cache);
    std::ranges::copy(own.cache_layout().block_arrays,
                      std::back_inserter(joined->layout.block_arrays));
    std::ranges::copy(own.cache_layout().state_arrays,
                      std::back_inserter(joined->layout.state_arrays));
  }
  if (model.group) joined->backend = join_backends(*model.group, std::move(arenas));
  return joined;
}

// Other threads may be reading the model's info and context.
void fill_device(const Blueprint& blueprint, HostParts host_parts, LoadedModel& model) {
  model.ranks.resize(model.backends.size());
  const auto load = [&](int rank) {
    load_rank(blueprint, rank, std::move(host_parts[rank]), model);
  };
  model.group ? model.group->threads().run_to_end(load) : load(0);
  std::vector<Worker*> workers;
  workers.reserve(model.ranks.size());
  for (const LoadedRank& rank : model.ranks) workers.push_back(rank.worker.get());
  const auto finish = [workers](int rank) { workers[rank]->finish_warm_up(); };
  model.group ? model.group->run(finish) : finish(0);

  const Drafter* drafter = model.ranks.front().drafter.get();
  model.cache = join_caches(blueprint, model);
  model.workers = std::make_unique<Workers>(std::move(workers), model.group.get(),
                                            drafter != nullptr && !drafter->drafts_on_host());
  // To CUDA programs that start later, this second copy of the weights would look like used memory.
  if (model.info.device.unified) drop_from_page_cache(blueprint.folder);
}

void connect_ranks(const EngineOptions& options, LoadedModel& model) {
  if (model.backends.size() == 1) return;
  model.group =
      std::make_unique<RankGroup>(pointers_to(model.backends), options.parallel.timeout_seconds);
  model.group->connect(options);
}

template <class T>
void leak(T& owner) {
  static_cast<void>(new T(std::exchange(owner, {})));  // NOLINT(*NewDeleteLeaks)
}

// "auto" could choose another device the next time.
std::string exact_device(const std::string& asked, DeviceKind kind) {
  if (asked != "auto") return asked;
  return kind == DeviceKind::cuda ? "cuda" : kind == DeviceKind::hip ? "hip" : "cpu";
}

// Windows would grant memory that the GPU lacks, and Linux what the host lacks.
void expect_room(const MemoryPlan& plan, Backend& backend, std::span<Backend* const> ranks) {
  const size_t needed = (plan.bytes.arena() + plan.bytes.graphs) * ranks_per_device(ranks);
  const size_t experts = plan.on_host.experts * ranks.size();
  if (const size_t free = backend.free_bytes(); free < needed) {
    fail("it needs {} of memory on {}, and {} is free; stop the program that has taken the rest",
         size_text(needed), backend.device().name, size_text(free));
  }
  if (const size_t free = available_memory(); experts > free) {
    fail("its experts need {} of host memory, and {} is available; close other programs",
         size_text(experts), size_text(free));
  }
}

void start_model(const EngineOptions& options, LoadedModel& model) {
  const auto folder = fetch_model(options);
  const auto start = std::chrono::steady_clock::now();
  const auto blueprint = std::make_shared<Blueprint>(folder, options);
  ModelSpec& spec = blueprint->spec;
  // A large tokenizer takes as long to parse as a GPU takes to open.
  auto tokenizer = std::async(std::launch::async, [&, vocab = spec.info().vocab] {
    return options.load_tokenizer ? options.load_tokenizer(folder, vocab) : nullptr;
  });

  std::string note;
  if (model.backends.empty()) {
    OpenedBackend opened = open_first_rank(options);
    if (!opened.note.empty()) note = "; " + opened.note;
    blueprint->options.device = exact_device(options.device, opened.backend->device().kind);
    blueprint->can_open = true;
    model.backends = open_ranks(options, std::move(opened.backend));
  }
  const std::vector<Backend*> ranks = pointers_to(model.backends);
  if (!options.parallel.first_rank_alone && std::ssize(ranks) != rank_count(options))
    fail("{} ranks need as many back ends, not {}", rank_count(options), ranks.size());
  if (options.sleep.may_sleep()) {
    if (!options.dummy_weights) blueprint->stamps.emplace_back(folder);
    if (!options.dummy_weights && spec.needs().drafts_blocks)
      blueprint->stamps.emplace_back(spec.drafter_folder());
    model.blueprint = blueprint;
  }
  EngineInfo& info = model.info;
  info.device = ranks.front()->device();
  info.ranks = static_cast<int>(ranks.size());
  info.model = spec.info();
  log_info("{}{} on {} ({}, {}){}", info.model.architecture,
           options.dummy_weights ? " with dummy weights" : "", info.device.name,
           info.device.architecture, processors_text(info.device), note);

  connect_ranks(options, model);
  if (model.group) {
    log_info("{} ranks share the model, through {}; the plan below is rank 0's", ranks.size(),
             model.group->description());
  }

  SelectionRules rules = rank_rules(options, ranks, model.group && model.group->has_library());
  make_best_plans(*blueprint, ranks, rules);
  const size_t host_available = available_memory();
  // Pinning takes seconds.
  check_tiers(options, spec, blueprint->plans.front().memory, info.device, host_available);
  HostParts host_parts = allocate_host_parts(*blueprint, model.backends, rules);
  const Plan& plan = blueprint->plans.front();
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
    fill_device(*blueprint, std::move(host_parts), model);
  } catch (const KernelFault& fault) {
    fail_with_way_round(fault, spec.needs(), rules);
  }
  const double elapsed = seconds_since(start);
  const int graphs = model.ranks.front().worker->num_graphs();
  log_info("model ready in {:.2f} s{}", elapsed,
           graphs > 0 ? format_text(", with decode graphs for {} batch sizes", graphs) : "");
}

}  // namespace

LoadedModel load_model(const EngineOptions& options, Backends backends) {
  LoadedModel model{.backends = std::move(backends)};
  try {
    start_model(options, model);
  } catch (...) {
    free_device(model);
    throw;
  }
  return model;
}

void free_device(LoadedModel& model) {
  if (model.group) model.group->drain();
  if (model.group && model.group->is_stuck()) {
    leak(model.workers);
    leak(model.ranks);
    leak(model.group);
    leak(model.backends);
  }
  model.workers.reset();
  model.cache.reset();
  model.ranks.clear();
  model.group.reset();
}

void put_to_sleep(LoadedModel& model) {
  free_device(model);
  if (!model.blueprint->can_open) return;
  const Backends closing = std::exchange(model.backends, {});
  for (const auto& backend : closing) backend->shrink_context();
}

bool is_lost(const LoadedModel& model) {
  return (model.group && model.group->is_stuck()) ||
         std::ranges::any_of(model.backends, &Backend::is_lost);
}

void expect_same_checkpoint(const LoadedModel& model) {
  for (const FileStamps& stamps : model.blueprint->stamps) stamps.expect_unwritten();
}

void reload_model(LoadedModel& model) {
  const Blueprint& blueprint = *model.blueprint;
  const EngineOptions& options = blueprint.options;
  if (model.backends.empty())
    model.backends = open_ranks(options, open_first_rank(options).backend);
  connect_ranks(options, model);
  const std::vector<Backend*> ranks = pointers_to(model.backends);
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    ranks[rank]->bind_thread();
    expect_room(blueprint.plans[rank].memory, *ranks[rank], ranks);
  }
  std::optional<HostParts> host_parts = try_host_parts(blueprint, model.backends);
  if (!host_parts) fail_to_pin(blueprint.plans.front().memory);
  fill_device(blueprint, std::move(*host_parts), model);
}

}  // namespace nybble
