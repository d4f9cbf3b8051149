#include "checkpoint/config_files.h"

#include <algorithm>
#include <climits>

#include "checkpoint/files.h"
#include "core/error.h"

namespace nybble {
namespace {

void add_end_tokens(const Json& ids, int vocab, std::vector<Token>& tokens) {
  if (!ids.present()) return;
  for (const Json& id : ids.is_array() ? ids.items() : std::vector{ids}) {
    const int token = id.integer_or(-1, INT_MIN, INT_MAX);
    const bool can_be_generated = token >= 0 && token < vocab;
    if (can_be_generated && std::find(tokens.begin(), tokens.end(), token) == tokens.end()) {
      tokens.push_back(token);
    }
  }
}

std::optional<float> optional_number(const Json& value, double lowest, double highest) {
  if (!value.present()) return std::nullopt;
  return static_cast<float>(value.number(lowest, highest));
}

GenerationDefaults parse_generation(const Json& generation, const Json& config, int vocab) {
  GenerationDefaults defaults;
  for (const Json& source : {generation, config, config["text_config"]}) {
    add_end_tokens(source["eos_token_id"], vocab, defaults.end_tokens);
  }
  defaults.temperature = optional_number(generation["temperature"], 0, 100);
  defaults.top_p = optional_number(generation["top_p"], 0, 1);
  defaults.min_p = optional_number(generation["min_p"], 0, 1);
  defaults.repetition_penalty = optional_number(generation["repetition_penalty"], 0.01, 100);
  if (const Json top_k = generation["top_k"]; top_k.present()) {
    defaults.top_k = std::max(0, top_k.integer_or(0, -1, INT_MAX));  // -1 and 0 both mean all.
  }
  return defaults;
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

ConfigFiles read_config_files(const std::filesystem::path& folder) {
  const Json config = Json::read_if_exists(folder / "config.json");
  if (!config.present()) refuse_folder(folder);
  ConfigFiles files;
  files.model = parse_model_config(config);
  files.generation = parse_generation(Json::read_if_exists(folder / "generation_config.json"),
                                      config, files.model.vocab);

  const Json text = config["text_config"];
  files.prefix = text.present() ? kNestedPrefix : kFlatPrefix;
  const Json dtype = config["dtype"].otherwise(config["torch_dtype"]).otherwise(text["dtype"]);
  files.unquantized_format = dtype.text_or("") == "float16" ? kF16Weights : kBf16Weights;
  files.quantization = read_quant_config(folder, config, files.unquantized_format);
  return files;
}

}  // namespace nybble
