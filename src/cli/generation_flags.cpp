#include "cli/generation_flags.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <climits>
#include <filesystem>

#include "base/error.h"
#include "checkpoint/config_files.h"
#include "cli/flag_json.h"

namespace nybble::cli {
namespace {

// Throws now for what apply() would throw for once the model has loaded.
void try_values(const Json& config, const std::string& source) {
  GenerationDefaults defaults;
  read_generation_config(config, defaults);
  log_unread_keys(config, source);
}

// The engine has taken its end tokens from the checkpoint by now.
void check_end_tokens(const Json& ids, const std::vector<Token>& end_tokens) {
  if (!ids.present()) return;
  for (const Json& id : ids.is_array() ? ids.items() : std::vector{ids}) {
    if (std::ranges::count(end_tokens, id.integer(INT_MIN, INT_MAX)) > 0) continue;
    id.refuse(
        "which a flag cannot make an end token; add it to the checkpoint's own "
        "generation_config.json, or send it in stop_token_ids");
  }
}

}  // namespace

Flag GenerationFlags::source_flag() {
  return {"--generation-config", "SOURCE", "Sampling defaults: auto, vllm for none, or a folder",
          [this](const std::string& value) {
            if (value == "auto") return;
            const auto file = std::filesystem::path(value) / "generation_config.json";
            replacement_ = value == "vllm" ? Json::parse("{}", value) : Json::read_if_exists(file);
            if (!replacement_.present()) {
              fail("must be auto, vllm or a folder with a generation_config.json, not '{}'", value);
            }
            try_values(replacement_, file);
          }};
}

Flag GenerationFlags::override_flag() {
  return {"--override-generation-config", "JSON", R"(On top of those: {"temperature": 0.6})",
          [this](const std::string& value) {
            parse_object(value);  // for its message
            overrides_ = Json::parse(value, "value");
            try_values(overrides_, "--override-generation-config");
          },
          Flag::Takes::object};
}

void GenerationFlags::apply(GenerationDefaults& defaults,
                            server::AdmissionOptions& admission) const {
  if (replacement_.present()) defaults = {.end_tokens = defaults.end_tokens};
  for (const Json& config : {replacement_, overrides_}) {
    read_generation_config(config, defaults);
    check_end_tokens(config["eos_token_id"], defaults.end_tokens);
  }
  if (overrides_["max_new_tokens"].present()) admission.max_new_tokens = defaults.max_new_tokens;
}

}  // namespace nybble::cli
