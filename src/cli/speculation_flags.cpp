#include "cli/speculation_flags.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include "cli/flag_json.h"
#include "cli/flag_values.h"
#include "core/error.h"
#include "core/log.h"

namespace nybble::cli {
namespace {

using Value = const std::string&;

constexpr int kLongestMatch = 64;

void set_method(SpeculationOptions& options, Value name) {
  if (name == "ngram" || name == "ngram_gpu" || name == "[ngram]") {
    options.method = Speculation::ngram;
  } else if (name == "mtp" || name == "qwen3_5_mtp" || name == "qwen3_next_mtp") {
    options.method = Speculation::mtp;
  } else {
    fail("must be mtp or ngram, not '{}': a separate draft model cannot run",
         server::abridged(name));
  }
}

void set_drafts(SpeculationOptions& options, Value text) {
  const int64_t drafts = parse_integer(text, 1);
  if (drafts > kMostDrafts) log_info("a step tries at most {} drafts, not {}", kMostDrafts, drafts);
  options.drafts = static_cast<int>(std::min<int64_t>(drafts, kMostDrafts));
}

void set_member(SpeculationOptions& options, Value key, Value value) {
  static const std::set<std::string> kTuning = {"attention_backend",
                                                "disable_by_batch_size",
                                                "disable_padded_drafter_batch",
                                                "draft_sample_method",
                                                "draft_tensor_parallel_size",
                                                "enforce_eager",
                                                "max_model_len",
                                                "moe_backend",
                                                "use_local_argmax_reduction"};
  if (key == "method" || key == "model") {
    set_method(options, value);
  } else if (key == "num_speculative_tokens") {
    set_drafts(options, value);
  } else if (key == "prompt_lookup_min") {
    options.shortest_match = static_cast<int>(parse_integer(value, 1, kLongestMatch));
  } else if (key == "prompt_lookup_max") {
    options.longest_match = static_cast<int>(parse_integer(value, 1, kLongestMatch));
  } else if (key == "quantization") {
    require_one_of(value, {"nvfp4", "none"});
    options.quantized = value != "none";
  } else if (kTuning.contains(key)) {
    log_info("{} in --speculative-config changes nothing: the engine decides that", key);
  } else {
    fail(
        "is not supported; the keys are method, num_speculative_tokens, prompt_lookup_min, "
        "prompt_lookup_max and quantization");
  }
}

void set_config(SpeculationOptions& options, Value text) {
  if (text == "none" || text == "None" || text == "null") {
    options.method = Speculation::none;
    return;
  }
  const server::Json config = parse_object(text);
  for (const auto& [key, value] : config.items()) {
    if (value.is_null()) continue;
    try {
      set_member(options, key,
                 value.is_string() ? value.get<std::string>() : server::json_text(value));
    } catch (const Error& error) {
      fail("key '{}' {}", server::abridged(key), error.what());
    }
  }
  // One bound that is given takes the other along.
  if (options.shortest_match <= options.longest_match) return;
  if (!config.contains("prompt_lookup_min")) options.shortest_match = options.longest_match;
  if (!config.contains("prompt_lookup_max")) options.longest_match = options.shortest_match;
}

}  // namespace

Flag speculation_flag(SpeculationOptions& options) {
  return {"-sc,--speculative-config", "JSON",
          R"(none, or such as {"method":"ngram"} (default: MTP))",
          [&](Value value) { set_config(options, value); }, Flag::Takes::object};
}

std::vector<Flag> speculation_shorthands(SpeculationOptions& options) {
  return {
      {"--spec-method,--spec-model,--speculative-model", "", "",
       [&](Value value) { set_method(options, value); }},
      {"--spec-tokens,--num-speculative-tokens", "", "",
       [&](Value value) { set_drafts(options, value); }},
  };
}

}  // namespace nybble::cli
