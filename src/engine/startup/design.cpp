#include "engine/startup/design.h"

#include <utility>

#include "base/error.h"
#include "checkpoint/draft_weights.h"
#include "engine/startup/planning.h"

namespace nybble {
namespace {

ModelDesign describe_plain(Checkpoint& checkpoint, const EngineOptions& options) {
  Blueprint blueprint(checkpoint, cache_type(options, checkpoint));
  Decoder decoder = describe_model(blueprint);
  return {std::move(blueprint), std::move(decoder), std::nullopt};
}

void check_options(const SpeculationOptions& options) {
  if (options.drafts < 1 || options.drafts > kMaxDrafts) {
    fail("num_speculative_tokens must be between 1 and {}, not {}", kMaxDrafts, options.drafts);
  }
  if (options.shortest_match < 1 || options.shortest_match > options.longest_match) {
    fail("prompt_lookup_min must be between 1 and prompt_lookup_max, which is {}, not {}",
         options.longest_match, options.shortest_match);
  }
}

}  // namespace

ModelDesigns::ModelDesigns(const std::filesystem::path& folder, const EngineOptions& options)
    : options_(options),
      checkpoint_(with_draft_weights(
          open_checkpoint(folder, {options.dummy_weights, options.quantize_nvfp4}),
          options.speculation.quantized)),
      plain_(describe_plain(*checkpoint_, options)) {
  check_options(options.speculation);
  const Speculation wanted = options.speculation.method;
  if (wanted == Speculation::none) {
    why_off_ = "--speculative-config turns it off";
  } else if (wanted != Speculation::ngram && checkpoint_->mtp_prefix().empty()) {
    why_off_ =
        R"(the checkpoint has no MTP layer; --speculative-config '{"method":"ngram"}' needs none)";
    if (wanted == Speculation::mtp) fail("cannot draft with MTP: {}", why_off_);
  } else {
    try {
      describe_speculation();
    } catch (const Error& error) {
      if (!give_up_default(format_text("the MTP layer cannot be used: {}", error.what()))) throw;
    }
  }
}

void ModelDesigns::describe_speculation() {
  auto& [blueprint, decoder, mtp] = speculative_.emplace(plain_);
  decoder.describe_verification(blueprint, options_.speculation.drafts);
  if (options_.speculation.method == Speculation::ngram) return;
  blueprint.begin_drafter();
  mtp.emplace(blueprint);
  // A missing norm must show now, while the model can still do without the layer.
  for (size_t index = plain_.blueprint.vectors().size(); index < blueprint.vectors().size();
       ++index) {
    blueprint.vectors()[index](*checkpoint_);
  }
}

void ModelDesigns::fit_to(const SelectionRules& rules, const MemorySupply& supply) {
  if (!speculative_ || options_.speculation.method != Speculation::automatic) return;
  const auto plan_for = [&](const ModelDesign& design) {
    const ModelNeeds& needs = design.blueprint.needs();
    return plan_memory(needs, select_kernels(needs, rules), rules.device, supply,
                       memory_request(options_));
  };
  const MemoryPlan with = plan_for(*speculative_);
  const MemoryPlan without = plan_for(plain_);
  const std::string size = size_text(with.bytes.weights - without.bytes.weights);
  if (!with.refusal.empty()) {
    give_up_default(format_text("the memory plan has no room for the MTP layer's {}", size));
  } else if (2 * with.max_model_len < without.max_model_len ||
             2 * with.max_num_seqs < without.max_num_seqs) {
    give_up_default(format_text(
        R"(the MTP layer's {} would leave a context of {} tokens and {} sequences; --speculative-config '{{"method":"mtp"}}' accepts that)",
        size, with.max_model_len, with.max_num_seqs));
  }
}

bool ModelDesigns::give_up_default(const std::string& reason) {
  if (!speculative_ || options_.speculation.method != Speculation::automatic) return false;
  speculative_.reset();
  why_off_ = reason;
  return true;
}

Speculation ModelDesigns::method() const {
  if (!speculative_) return Speculation::none;
  return speculative_->mtp ? Speculation::mtp : Speculation::ngram;
}

std::string ModelDesigns::summary() const {
  if (!speculative_) return "speculative decoding is off: " + why_off_;
  const SpeculationOptions& options = options_.speculation;
  return format_text(
      "speculative decoding tries up to {} token{} a step from {}{}", options.drafts,
      options.drafts == 1 ? "" : "s",
      speculative_->mtp ? "the checkpoint's MTP layer" : "n-grams of the context",
      options.method == Speculation::automatic ? "; --speculative-config none turns it off" : "");
}

}  // namespace nybble
