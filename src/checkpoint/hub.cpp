#include "checkpoint/hub.h"

#include <algorithm>
#include <cctype>

#include "checkpoint/config_files.h"
#include "checkpoint/hub/repository.h"
#include "checkpoint/tensor_store.h"
#include "core/log.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

// Segments of letters, digits, '-', '_' and '.', joined by slashes: safe in a path and in a URL.
bool is_plain_name(std::string_view name, int max_slashes) {
  constexpr size_t kMaxBytes = 200;
  const std::string framed = "/" + std::string(name) + "/";
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.' || c == '/';
  };
  return name.size() <= kMaxBytes && std::all_of(name.begin(), name.end(), allowed) &&
         std::count(name.begin(), name.end(), '/') <= max_slashes &&
         framed.find("//") == framed.npos && framed.find("/.") == framed.npos;
}

std::vector<std::string> weight_files(const fs::path& snapshot) {
  if (path_exists(snapshot / kSingleShard)) return {kSingleShard};
  const Json index = Json::read_if_exists(snapshot / kShardIndex);
  if (!index.present()) return {kSingleShard};
  const std::set<std::string> shards = shards_in_index(index);
  return {shards.begin(), shards.end()};
}

// Empty if the snapshot is complete. The weights come last, so they vouch for the optional files.
std::string first_missing_file(const fs::path& snapshot, const HubOptions& options) {
  if (!path_exists(snapshot / "config.json")) return "config.json";
  if (!options.weights) return "";
  for (const std::string& name : weight_files(snapshot)) {
    if (!path_exists(snapshot / name)) return name;
  }
  return "";
}

fs::path fetch_snapshot(const std::string& model, const HubOptions& options,
                        const HubSettings& settings, const ModelCache& cache) {
  const Repository repository(settings, cache, model, options.revision);
  fs::path snapshot = cache.snapshot(repository.commit());
  repository.fetch({"config.json", "generation_config.json", "hf_quant_config.json",
                    "quantize_config.json", "quant_config.json", "tokenizer.json",
                    "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
                    "chat_template.json"});
  repository.fetch(options.extra_files);
  if (options.weights) {
    read_config_files(snapshot);  // Refuses an unsupported model before its gigabytes arrive.
    repository.fetch({kSingleShard});
    if (!path_exists(snapshot / kSingleShard)) {
      repository.fetch({kShardIndex});
      repository.fetch(weight_files(snapshot));
    }
  }
  if (const std::string missing = first_missing_file(snapshot, options); !missing.empty()) {
    fail("{} has no {} at revision {}; use a complete checkpoint in safetensors", model, missing,
         options.revision);
  }
  // A snapshot without weights must not take the place of one that has them.
  if (options.weights || cache.commit_of(options.revision).empty()) {
    cache.record_commit(options.revision, repository.commit());
  }
  return snapshot;
}

// `obstacle` says why the Hub is not used.
fs::path cached_snapshot(const std::string& model, const HubOptions& options,
                         const ModelCache& cache, const std::string& obstacle) {
  const std::string commit = cache.commit_of(options.revision);
  if (commit.empty()) {
    fail("{} is no local folder and is not in the Hugging Face cache, and {}", model, obstacle);
  }
  const std::string missing = first_missing_file(cache.snapshot(commit), options);
  if (!missing.empty()) fail("the cached copy of {} lacks {}, and {}", model, missing, obstacle);
  return cache.snapshot(commit);
}

}  // namespace

fs::path resolve_model(const std::string& model, const HubOptions& options) {
  std::error_code ignored;
  if (fs::is_directory(model, ignored)) return model;
  if (path_exists(model)) {
    fail("{} is a file{}; give the folder that holds config.json and the .safetensors files", model,
         model.ends_with(".gguf") ? ", and GGUF is not supported" : "");
  }
  if (!is_plain_name(model, 1) || model.find("--") != model.npos) {
    fail("\"{}\" is neither a folder nor a Hugging Face id of the form owner/name", model);
  }
  if (!is_plain_name(options.revision, 8)) {
    fail("the revision \"{}\" is not the name of a branch, a tag or a commit", options.revision);
  }

  const HubSettings settings = read_hub_settings();
  const ModelCache cache(settings.cache, model);
  if (settings.offline) return cached_snapshot(model, options, cache, "HF_HUB_OFFLINE is set");
  try {
    return fetch_snapshot(model, options, settings, cache);
  } catch (const NetworkError& error) {
    const std::string obstacle =
        format_text("{} cannot be reached: {}", settings.endpoint, error.what());
    fs::path snapshot = cached_snapshot(model, options, cache, obstacle);
    log_warning("using the cached copy of {}, since {}", model, obstacle);
    return snapshot;
  }
}

}  // namespace nybble
