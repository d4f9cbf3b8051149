#include "checkpoint/config_files.h"

#include <algorithm>
#include <climits>
#include <set>
#include <string_view>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "checkpoint/module_names.h"

namespace nybble {
namespace {

struct Number {
  const char* key;
  std::optional<float> GenerationDefaults::*member;
  double lowest;
  double highest;
};

constexpr Number kNumbers[] = {
    {"temperature", &GenerationDefaults::temperature, 0, 100},
    {"top_p", &GenerationDefaults::top_p, 1e-6, 1},
    {"min_p", &GenerationDefaults::min_p, 0, 1},
    {"repetition_penalty", &GenerationDefaults::repetition_penalty, 0.01, 100},
    {"presence_penalty", &GenerationDefaults::presence_penalty, -2, 2},
    {"frequency_penalty", &GenerationDefaults::frequency_penalty, -2, 2},
};

bool is_read(const std::string& key) {
  return key == "top_k" || key == "max_new_tokens" || key == "skip_special_tokens" ||
         key == "eos_token_id" ||
         std::ranges::any_of(kNumbers, [&](const Number& number) { return key == number.key; });
}

// What transformers writes for itself.
bool is_bookkeeping(const std::string& key) {
  static const std::set<std::string_view> kKeys = {
      "_from_model_config", "bos_token_id", "output_attentions",   "output_hidden_states",
      "pad_token_id",       "use_cache",    "transformers_version"};
  return kKeys.contains(key);
}

void add_end_tokens(const Json& ids, std::vector<Token>& tokens) {
  if (!ids.present()) return;
  for (const Json& id : ids.is_array() ? ids.items() : std::vector{ids}) {
    const int token = id.integer_or(-1, INT_MIN, INT_MAX);
    if (token >= 0 && std::ranges::find(tokens, token) == tokens.end()) {
      tokens.push_back(token);
    }
  }
}

GenerationDefaults parse_generation(const Json& generation, const Json& config) {
  GenerationDefaults defaults;
  for (const Json& source : {generation, config, config["text_config"]}) {
    add_end_tokens(source["eos_token_id"], defaults.end_tokens);
  }
  read_generation_config(generation, defaults);
  log_unread_keys(generation, "generation_config.json");
  return defaults;
}

Json merged(Json object, const Json& changes) {
  for (const auto& [key, value] : changes.members()) {
    const bool nests = value.is_object() && object[key].is_object();
    object = object.with(key, nests ? merged(object[key], value) : value);
  }
  return object;
}

// As in vLLM, a top-level value replaces the config's, and text_config is merged at every depth. A
// top-level value reaches the text model too, since it would otherwise do nothing.
Json overridden(Json config, const Json& overrides) {
  const auto replace = [](const Json& object, const std::string& key, const Json& value) {
    // rope_scaling is the older name, and would win.
    return (key == "rope_parameters" ? object.with("rope_scaling", {}) : object).with(key, value);
  };
  for (const auto& [key, value] : overrides.members()) {
    const Json text = config["text_config"];
    if (key == "text_config" && text.present()) {
      config = config.with(key, merged(text, value));
    } else if (key == "text_config") {
      config = merged(config, value);
    } else {
      config = replace(config, key, value);
      if (text.present()) config = config.with("text_config", replace(text, key, value));
    }
  }
  return config;
}

[[noreturn]] void refuse_folder(const std::filesystem::path& folder) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    if (entry.path().extension() != ".gguf") continue;
    fail("{} is a GGUF file, which is not supported; use the model's safetensors checkpoint",
         entry.path().string());
  }
  if (path_exists(folder / "snapshots")) {
    fail("{} is a Hugging Face cache folder; give the model's id, or a folder inside snapshots/",
         folder.string());
  }
  fail("{} has no config.json; give the folder of a Hugging Face checkpoint in safetensors",
       folder.string());
}

}  // namespace

void read_generation_config(const Json& config, GenerationDefaults& defaults) {
  for (const auto& [key, member, lowest, highest] : kNumbers) {
    if (const Json value = config[key]; value.present()) {
      defaults.*member = static_cast<float>(value.number(lowest, highest));
    }
  }
  if (const Json value = config["top_k"]; value.present()) {
    defaults.top_k = std::max(0, value.integer_or(0, -1, INT_MAX));  // -1 and 0 both mean all.
  }
  if (const Json value = config["max_new_tokens"]; value.present()) {
    defaults.max_new_tokens = value.integer_or(0, 1, INT_MAX);
  }
  if (const Json value = config["skip_special_tokens"]; value.present()) {
    defaults.skip_special_tokens = value.boolean_or(true);
  }
}

void log_unread_keys(const Json& config, const std::string& source) {
  std::string keys;
  for (const auto& [key, value] : config.members()) {
    if (!value.present() || is_read(key) || is_bookkeeping(key)) continue;
    if (key == "do_sample" && value.boolean_or(true)) continue;
    keys += (keys.empty() ? "" : ", ") + key;
  }
  if (!keys.empty()) log_warning("{}: these are not read, as in vLLM: {:.400}", source, keys);
}

Json read_config(const std::filesystem::path& folder, const std::string& overrides) {
  const Json config = Json::read_if_exists(folder / "config.json");
  if (!config.present()) refuse_folder(folder);
  return overridden(config, overrides.empty() ? Json() : Json::parse(overrides, "--hf-overrides"));
}

ConfigFiles read_config_files(const std::filesystem::path& folder, const Json& config) {
  ConfigFiles files{.config = config, .folder = folder};
  files.generation =
      parse_generation(Json::read_if_exists(folder / "generation_config.json"), config);

  const Json text = config["text_config"];
  files.prefix = text.present() ? kNestedPrefix : kFlatPrefix;
  const Json dtype = config["dtype"].otherwise(config["torch_dtype"]).otherwise(text["dtype"]);
  files.unquantized_format = dtype.text_or("") == "float16" ? kF16Weights : kBf16Weights;
  files.quantization = read_quant_config(folder, config, files.unquantized_format);
  return files;
}

Json read_preprocessor(const std::filesystem::path& folder) {
  const Json nested = Json::read_if_exists(folder / "processor_config.json")["image_processor"];
  return nested.present() ? nested : Json::read_if_exists(folder / "preprocessor_config.json");
}

}  // namespace nybble
