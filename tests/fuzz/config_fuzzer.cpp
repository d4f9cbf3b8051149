// The input is a checkpoint's config files and the index of its shards.
#include "checkpoint/shard_files.h"
#include "fuzz_target.h"
#include "graph/analysis.h"
#include "models/registry.h"

namespace nybble::fuzzing {

void fuzz(std::string_view input) {
  const auto folder = write_files(
      {"config.json", "hf_quant_config.json", "quantize_config.json", "generation_config.json"},
      input);
  allow_refusal([&] {
    for (const std::string& shard : shards_in_index(Json::parse(input, kShardIndex))) {
      require((folder / shard).lexically_normal().string().starts_with(folder.string() + "/"));
    }
  });
  const auto checkpoint = open_checkpoint(folder, {.dummy = true});
  const Json text = checkpoint->files().config["text_config"].otherwise(checkpoint->files().config);
  if (text["num_hidden_layers"].integer_or(0, 0, INT32_MAX) > 8) return;  // More only take longer.
  Graph graph(*checkpoint, kBf16Kv);
  record_model(graph);
  for (const Operation& operation : analyze(graph, 0).needs.operations) {
    require(operation.problem.weight().format.group_size % kNvfp4Group == 0);
    require(operation.problem.route().top_k <= operation.problem.route().routed);
    if (!operation.problem.is<AttentionProblem>()) continue;
    const AttentionShape& shape = operation.problem.as<AttentionProblem>().shape;
    require(shape.query_heads % shape.kv_heads == 0 && shape.rotary_dim <= shape.head_dim);
  }
}

}  // namespace nybble::fuzzing
