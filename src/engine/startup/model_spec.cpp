#include "engine/startup/model_spec.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/dummy.h"
#include "checkpoint/hub.h"
#include "checkpoint/with_drafter.h"
#include "engine/ranks/rank_devices.h"
#include "engine/startup/planning.h"
#include "engine/worker/operations.h"
#include "models/registry.h"

namespace nybble {
namespace {

// Of one image. Attention over them takes seconds even on the fastest card.
constexpr int kMaxPatches = 1 << 17;

void check_options(const SpeculationOptions& options) {
  if (const int drafts = options.drafts.value_or(1); drafts < 1 || drafts > kMaxDrafts) {
    fail("num_speculative_tokens must be between 1 and {}, not {}", kMaxDrafts, drafts);
  }
  if (options.shortest_match < 1 || options.shortest_match > options.longest_match) {
    fail("prompt_lookup_min must be between 1 and prompt_lookup_max, which is {}, not {}",
         options.longest_match, options.shortest_match);
  }
}

KvFormat kv_format_for(const EngineOptions& options, const Checkpoint& checkpoint) {
  const bool declares_fp8 = checkpoint.files().quantization.cache == CacheFormat::fp8;
  return options.kv_format.value_or(declares_fp8 ? kFp8Kv : kBf16Kv);
}

void report_unread_keys(const std::vector<std::string>& unread, const std::string& reader) {
  if (unread.empty()) return;
  std::string keys;
  for (const std::string& key : unread) keys += (keys.empty() ? "" : ", ") + key;
  log_warning("config.json: these keys mean nothing to {}, and are not read: {:.400}", reader,
              keys);
}

void describe_images(const Tower& tower, TowerNeeds& needs) {
  const ImageProcessing& processing = tower.processing;
  needs.embedding_bytes_per_token = tower.embedding_bytes();
  needs.pixels_per_token = processing.token_side() * processing.token_side();
  needs.patches_per_token = processing.merge * processing.merge;
  const auto tokens = [&](int64_t count) {
    return static_cast<int>(std::clamp<int64_t>(count, 1, kMaxPatches / needs.patches_per_token));
  };
  needs.max_tokens = tokens(processing.max_pixels / needs.pixels_per_token);
  needs.min_tokens =
      std::min(tokens(ceil_div(processing.min_pixels, needs.pixels_per_token)), needs.max_tokens);
  needs.max_chosen = processing.max_pixels_chosen;
  needs.has_mrope = tower.has_mrope;
}

}  // namespace

std::filesystem::path fetch_model(const EngineOptions& options,
                                  std::vector<std::string> extra_files) {
  const auto check_configs = [&](const std::filesystem::path& folder) {
    const Json config = read_config(folder, options.hf_overrides);
    require_known_family(config);
    ConfigFiles files = read_config_files(folder, config);
    files.quantization.maps_inputs = false;  // Only the tensors can tell whether they really do.
    const auto checkpoint = make_dummy_checkpoint(std::move(files), /*quantize_nvfp4=*/false);
    Graph graph(*checkpoint, kBf16Kv);
    const Model model = record_model(graph);
    EngineOptions configs_alone = options;
    configs_alone.dummy_weights = true;
    const DrafterCheckpoint drafter = open_drafter(configs_alone);
    if (drafter.tensors != nullptr) drafter.require_match(graph, model.embedding);
  };
  return resolve_model(options.model, {.revision = options.revision,
                                       .weights = !options.dummy_weights,
                                       .extra_files = std::move(extra_files),
                                       .check_configs = check_configs});
}

ModelSpec::ModelSpec(const std::filesystem::path& folder, const EngineOptions& options)
    : ModelSpec(open_checkpoint(folder, {options.dummy_weights, options.quantize_nvfp4,
                                         options.hf_overrides, require_known_family}),
                options) {}

ModelSpec::ModelSpec(std::unique_ptr<Checkpoint> checkpoint, EngineOptions options)
    : options_(std::move(options)),
      drafter_(open_drafter(options_)),
      checkpoint_(
          drafter_.tensors == nullptr
              ? std::move(checkpoint)
              : with_drafter(std::move(checkpoint), std::move(drafter_.tensors), drafter_.name)),
      shard_{0, rank_count(options_)},
      graph_(*checkpoint_, kv_format_for(options_, *checkpoint_)) {
  record_decoder();
  report_unread_keys(model_.unread_keys, info().architecture);
  report_unread_keys(drafter_.spec.unread_keys, drafter_.name);
  check_options(options_.speculation);
  const Speculation wanted = options_.speculation.method;
  if (wanted == Speculation::none) {
    why_off_ = "--speculative-config turns it off";
  } else if (wanted != Speculation::ngram && wanted != Speculation::dflash && !model_.record_mtp) {
    why_off_ =
        R"(the checkpoint has no MTP layer; --speculative-config '{"method":"ngram"}' needs none)";
    if (wanted == Speculation::mtp) fail("cannot draft with MTP: {}", why_off_);
  } else {
    method_ = wanted == Speculation::automatic ? Speculation::mtp : wanted;
    try {
      record_drafter();
    } catch (const Error& error) {
      if (!give_up_default(format_text("the MTP layer cannot be used: {}", error.what()))) throw;
      return;
    }
  }
  record_tower();
}

ModelSpec::ModelSpec(const ModelSpec& first, int rank)
    : options_(first.options_),
      drafter_{first.drafter_.name, first.drafter_.folder, first.drafter_.spec},
      checkpoint_(first.checkpoint_),
      shard_{rank, first.shard_.size},
      graph_(*checkpoint_, first.graph_.kv_format()) {
  record_decoder();
  method_ = first.method_;
  if (method_ != Speculation::none) record_drafter();
  if (first.tower_) record_tower();
}

void ModelSpec::record_decoder() {
  graph_ = Graph(*checkpoint_, graph_.kv_format(), shard_);
  if (options_.parallel.first_rank_alone) graph_.leave_out_sums();
  model_ = record_model(graph_);
  method_ = Speculation::none;
  tower_.reset();
  draft_vocab_ = info().vocab;
  analysis_ = analyze_for(method_);
}

void ModelSpec::record_drafter() {
  for (const Node& node : graph_.nodes()) {
    if (!node.state || node.rewinds || node.domain == Domain::unverified) continue;
    fail(
        "--speculative-config cannot be used with {}: {} cannot take back a rejected draft; leave "
        "the flag out",
        info().architecture, node.name);
  }
  needs_without_drafts_ = needs();
  if (method_ == Speculation::mtp) {
    const size_t known = graph_.vectors().size();
    draft_vocab_ = model_.record_mtp(graph_, options_.speculation.quantized);
    // A missing norm must show now, while the model can still do without the layer.
    for (const Vector& vector : std::span(graph_.vectors()).subspan(known))
      vector.read(*checkpoint_);
  } else if (method_ == Speculation::dflash) {
    drafter_.require_match(graph_, model_.embedding);
    block_drafter(graph_, model_.embedding, drafter_.spec, options_.speculation.quantized);
  }
  analysis_ = analyze_for(method_);
}

// A checkpoint whose tower is of no use still serves text, unless the user asked for images.
void ModelSpec::record_tower() {
  if (!options_.images.enabled || !model_.record_tower || !tower_fault_.empty()) return;
  const std::string& text = options_.images.processor_overrides;
  const Json overrides = text.empty() ? Json() : Json::parse(text, "--mm-processor-kwargs");
  const size_t known = graph_.vectors().size();
  try {
    Tower tower = model_.record_tower(graph_, overrides);
    for (const Vector& vector : std::span(graph_.vectors()).subspan(known))
      vector.read(*checkpoint_);
    for (const std::string& module : tower.modules) checkpoint_->expect_all_used(module + ".");
    if (tower.processing.placeholder >= info().vocab) {
      fail("image_token_id is {}, and this model's ids end at {}", tower.processing.placeholder,
           info().vocab - 1);
    }
    tower_ = std::move(tower);
    analysis_ = analyze_for(method_);
  } catch (const Error& error) {
    if (!overrides.members().empty()) throw;
    give_up_tower(error);
  }
}

// A graph cannot forget a part, so the others are recorded again.
void ModelSpec::give_up_tower(const Error& error) {
  tower_fault_ =
      format_text("images are not served, since the vision tower cannot be used: {}", error.what());
  const Speculation method = method_;
  record_decoder();
  method_ = method;
  if (method != Speculation::none) record_drafter();
}

int ModelSpec::max_drafts() const {
  if (method_ == Speculation::dflash) return block_layout().max_drafts();
  return options_.speculation.drafts.value_or(kDefaultDrafts);
}

Analysis ModelSpec::analyze_for(Speculation method) const {
  Analysis analysis = analyze(graph_, method == Speculation::none ? 0 : max_drafts());
  ModelNeeds& needs = analysis.needs;
  needs.drafts_blocks = method == Speculation::dflash;
  needs.vocab = info().vocab;
  needs.max_positions = info().max_positions;
  if (tower_) describe_images(*tower_, needs.tower);
  const bool advances =
      method == Speculation::mtp || (needs.drafts_blocks && block_layout().has_bias);
  for (Operation& operation : worker_operations(needs, advances))
    needs.operations.push_back(std::move(operation));
  return analysis;
}

void ModelSpec::check_tower_kernels(const SelectionRules& rules) {
  ModelNeeds of_tower{.operations = needs().operations};
  std::erase_if(of_tower.operations, [](const Operation& each) { return !each.of_tower(); });
  try {
    require_kernels(of_tower, select_kernels(of_tower, rules));
  } catch (const Error& error) {
    give_up_tower(error);
  }
}

void ModelSpec::fit_to(const SelectionRules& rules, const MemorySupply& supply) {
  if (tower_) check_tower_kernels(rules);
  if (method_ == Speculation::none || options_.speculation.method != Speculation::automatic) return;
  const auto plan_for = [&](ModelNeeds needs) {
    needs.tower.max_tokens = 0;  // Images get what is left.
    return plan_memory(needs, select_kernels(needs, rules), rules.device, supply,
                       memory_request(options_));
  };
  const MemoryPlan with = plan_for(needs());
  const MemoryPlan without = plan_for(needs_without_drafts_);
  // A small card's further sequences are only those that cost nothing.
  const bool is_small =
      MemoryInputs{{}, {}, rules.device, supply, memory_request(options_)}.is_small();
  const int sequences_that_count = is_small ? kOwnSequences : INT_MAX;
  const std::string size = size_text(with.bytes.weights - without.bytes.weights);
  if (!with.refusal.empty()) {
    give_up_default(format_text("the memory plan has no room for the MTP layer's {}", size));
  } else if (with.cached_experts > 0 && without.cached_experts == 0) {
    give_up_default(format_text("the MTP layer's {} would push experts off the device", size));
  } else if (2 * with.max_model_len < without.max_model_len ||
             2 * with.max_num_seqs < std::min(without.max_num_seqs, sequences_that_count)) {
    give_up_default(format_text(
        R"(the MTP layer's {} would leave a context of {} tokens and {} sequences; --speculative-config '{{"method":"mtp"}}' accepts that)",
        size, with.max_model_len, with.max_num_seqs));
  }
}

bool ModelSpec::give_up_default(const std::string& reason) {
  if (method_ == Speculation::none || options_.speculation.method != Speculation::automatic)
    return false;
  record_decoder();
  record_tower();
  why_off_ = reason;
  return true;
}

std::vector<SkippedTensors> ModelSpec::check_tensors() const {
  for (const Vector& vector : graph_.vectors()) vector.read(*checkpoint_);
  return checkpoint_->account_for_tensors(info().architecture);
}

std::string ModelSpec::summary() const {
  if (method_ == Speculation::none) return "speculative decoding is off: " + why_off_;
  std::string source = "n-grams of the context";
  if (method_ == Speculation::mtp) source = "the checkpoint's MTP layer";
  if (method_ == Speculation::dflash)
    source = format_text("{} ({})", drafter_.name, drafter_.spec.kind);
  return format_text("speculative decoding tries up to {} token{} a step from {}{}", max_drafts(),
                     max_drafts() == 1 ? "" : "s", source,
                     options_.speculation.method == Speculation::automatic
                         ? "; --speculative-config none turns it off"
                         : "");
}

}  // namespace nybble
