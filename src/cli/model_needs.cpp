#include "cli/model_needs.h"

#include <algorithm>
#include <filesystem>

#include "checkpoint/hub.h"
#include "core/error.h"
#include "engine/planning.h"
#include "models/decoder.h"

namespace nybble::cli {
namespace {

DescribedModel describe(const std::filesystem::path& folder, const EngineOptions& options,
                        bool dummy) {
  const auto checkpoint = open_checkpoint(folder, {dummy, options.quantize_nvfp4});
  Blueprint blueprint(*checkpoint, cache_type(options, *checkpoint));
  describe_model(blueprint);
  return {checkpoint->config().architecture, blueprint.needs()};
}

}  // namespace

// The tensors' headers overrule the configs when serving, so they do here too.
DescribedModel describe_checkpoint(const EngineOptions& options) {
  const auto folder = resolve_model(options.model, {options.revision, /*weights=*/false});
  DescribedModel model = describe(folder, options, /*dummy=*/true);
  const auto is_shard = [](const auto& file) { return file.path().extension() == ".safetensors"; };
  const std::filesystem::directory_iterator files(folder);
  if (options.dummy_weights || std::none_of(begin(files), end(files), is_shard)) return model;
  try {
    return describe(folder, options, /*dummy=*/false);
  } catch (const Error& error) {
    model.note = format_text(
        "This plan is from the config files, because the weights cannot be used: {}", error.what());
    return model;
  }
}

}  // namespace nybble::cli
