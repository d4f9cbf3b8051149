#include "cli/generation_flags.h"

#include <nlohmann/json.hpp>

#include <filesystem>

#include "cli/flag_json.h"
#include "cli/flag_values.h"
#include "core/log.h"
#include "text/text_files.h"

namespace nybble::cli {
namespace {

using server::AdmissionOptions;
using server::Field;

// Returns the keys that it does not know.
std::vector<std::string> read_values(const std::string& text, GenerationDefaults& defaults,
                                     AdmissionOptions& admission) {
  const server::Json json = parse_object(text);
  const Field object(json);
  std::vector<std::string> unknown;
  for (const std::string& key : object.keys()) {
    const Field value = object[key];
    if (key == "temperature") {
      defaults.temperature = value.number(0, 100);
    } else if (key == "top_p") {
      defaults.top_p = value.number(1e-6, 1);
    } else if (key == "top_k") {
      defaults.top_k = value.integer(-1, kLargestInt);
    } else if (key == "min_p") {
      defaults.min_p = value.number(0, 1);
    } else if (key == "repetition_penalty") {
      defaults.repetition_penalty = value.number(0.01, 100);
    } else if (key == "presence_penalty") {
      admission.presence_penalty = value.number(-2, 2).value_or(0);
    } else if (key == "frequency_penalty") {
      admission.frequency_penalty = value.number(-2, 2).value_or(0);
    } else if (key == "max_new_tokens") {
      admission.max_new_tokens = value.integer(1, kLargestInt);
    } else {
      unknown.push_back(key);
    }
  }
  return unknown;
}

// Throws now for what apply() would throw for once the model has loaded.
std::vector<std::string> try_values(const std::string& text) {
  GenerationDefaults defaults;
  AdmissionOptions admission;
  return read_values(text, defaults, admission);
}

}  // namespace

Flag GenerationFlags::source_flag() {
  return {"--generation-config", "SOURCE", "Sampling defaults: auto, vllm for none, or a folder",
          [this](const std::string& value) {
            if (value == "auto") return;
            const auto file = std::filesystem::path(value) / "generation_config.json";
            std::error_code ignored;
            if (value != "vllm" && !std::filesystem::exists(file, ignored)) {
              fail("must be auto, vllm or a folder with a generation_config.json, not '{}'", value);
            }
            replacement_ = value == "vllm" ? "{}" : read_text_file(file);
            try_values(replacement_);
          }};
}

Flag GenerationFlags::override_flag() {
  return {"--override-generation-config", "JSON", R"(On top of those: {"temperature": 0.6})",
          [this](const std::string& value) {
            for (const std::string& key : try_values(value)) {
              log_warning("--override-generation-config: {} has no default to set, and is ignored",
                          server::json_string(key));
            }
            overrides_ = value;
          },
          Flag::Takes::object};
}

void GenerationFlags::apply(GenerationDefaults& defaults, AdmissionOptions& admission) const {
  if (!replacement_.empty()) {
    defaults = {.end_tokens = defaults.end_tokens};
    read_values(replacement_, defaults, admission);
  }
  read_values(overrides_, defaults, admission);
}

}  // namespace nybble::cli
