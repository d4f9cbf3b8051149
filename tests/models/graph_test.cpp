// What compiling makes of the fixtures' graphs, for GPUs that need not be here.
#include <map>
#include <set>

#include "engine/startup/model_spec.h"
#include "engine/startup/planning.h"
#include "graph/program.h"
#include "kernels/catalog/named_gpus.h"
#include "models/layers/layers.h"
#include "support/test_support.h"

namespace nybble::testing {
namespace {

using ::testing::Contains;
using ::testing::IsSupersetOf;

struct Compiled {
  Compiled(const std::string& fixture, const char* gpu, const std::string& overrides = {})
      : options{.hf_overrides = overrides, .dummy_weights = true},
        spec(source_dir() / "tests/fixtures" / fixture, options),
        selections(select_kernels(
            spec.needs(), selection_rules(options, find_named_gpu(gpu).value_or(DeviceInfo{})))) {}

  std::vector<Launch> launches(Stage stage, int num_tokens) const {
    const std::vector<Program> programs = compile(spec.graph(), spec.analysis(), selections, stage);
    return std::ranges::lower_bound(programs, num_tokens, {}, &Program::max_tokens)->launches;
  }
  // In the order that their results depend on each other.
  std::vector<const Node*> nodes_of(const Launch& launch) const {
    std::vector<const Node*> nodes;
    for (const auto node : {launch.fused.first(), std::optional(launch.node), launch.fused.sibling,
                            launch.fused.next, launch.fused.down, launch.fused.combine}) {
      if (node) nodes.push_back(&spec.graph().nodes()[*node]);
    }
    return nodes;
  }
  std::set<std::string> launch_names(int num_tokens) const {
    std::set<std::string> names;
    for (const Launch& launch : launches(Stage::decoder, num_tokens)) {
      std::string name;
      for (const Node* node : nodes_of(launch)) name += (name.empty() ? "" : " & ") + node->name;
      names.insert(name);
    }
    return names;
  }

  EngineOptions options;
  ModelSpec spec;
  std::vector<Selection> selections;
};

// Follows which value each 16 bytes of a token's activations hold. A launch's writes all come
// before its reads, as they may in a fused kernel.
bool reads_only_what_was_written(const Compiled& model, const std::vector<size_t>& offsets,
                                 int num_tokens) {
  using enum Stage;
  const Graph& graph = model.spec.graph();
  std::map<size_t, int> memory;
  bool intact = true;
  const auto visit = [&](const std::vector<Value>& values, bool writes) {
    for (const Value value : values) {
      const Graph::Storage& storage = graph.values()[value.id];
      for (size_t at = 0; at < storage.bytes_per_token; at += 16) {
        int& holder = memory.try_emplace(offsets[value.id] + at, -1).first->second;
        if (writes) holder = storage.home;
        intact = intact && holder == storage.home;
      }
    }
  };
  for (const Stage stage :
       {decoder, head, head, draft_first_input, draft_cache, draft_layer, draft_head,
        draft_next_input, draft_cache, draft_layer, draft_full_head, draft_next_input}) {
    size_t computed = 0;
    for (const Launch& launch : model.launches(stage, num_tokens)) {
      for (const bool writes : {true, false}) {
        for (const Node* node : model.nodes_of(launch))
          visit(writes ? node->writes : node->reads, writes);
      }
      computed += model.nodes_of(launch).size();
    }
    const auto runs = [&](const Node& node) {
      // Only the decoder's experts can be offloaded.
      return node.stage == stage && (stage == decoder || !node.problem.is<FetchExpertsProblem>()) &&
             (node.domain != Domain::verified || model.spec.needs().max_drafts > 0);
    };
    EXPECT_EQ(computed, std::ranges::count_if(graph.nodes(), runs));
  }
  return intact;
}

TEST(Programs, ComputeEachNodeOnceAndNeverOverwriteALiveValue) {
  for (const char* fixture : {"sample", "qwen35-moe-modelopt", "gptq-act-order", "llama-nvfp4"}) {
    for (const char* gpu : {"h100", "rtx5090", "mi300x"}) {
      SCOPED_TRACE(std::string(fixture) + " " + gpu);
      const Compiled model(fixture, gpu, R"({"mtp_num_hidden_layers": 1})");
      std::vector<size_t> offsets = model.spec.analysis().offsets;
      for (const int num_tokens : {1, 16, 2048})
        EXPECT_TRUE(reads_only_what_was_written(model, offsets, num_tokens));
      std::ranges::fill(offsets, 0);
      EXPECT_FALSE(reads_only_what_was_written(model, offsets, 1));
    }
  }
}

// At the 27B's widths.
TEST(Programs, FuseWhatTheChosenKernelsDeclare) {
  const std::string wide =
      R"({"hidden_size": 5120, "intermediate_size": 17408, "linear_num_key_heads": 16, "linear_num_value_heads": 48})";
  const Compiled hopper("sample", "h100", wide);
  EXPECT_THAT(
      hopper.launch_names(1),
      IsSupersetOf(
          {"input_layernorm & linear_attn.in_proj_qkv+in_proj_z & linear_attn.in_proj_a+in_proj_b",
           "post_attention_layernorm & mlp.gate_proj+up_proj"}));
  EXPECT_THAT(hopper.launch_names(32), Contains("post_attention_layernorm"));
  // The residual, the MLP's input and its intermediate: no add, and no buffer of the other layers'.
  EXPECT_LE(hopper.spec.needs().activation_bytes_per_token, 5120 * (4 + 2 + 2) + 17408 * 2 + 1024);

  const Compiled blackwell("llama-nvfp4", "rtx5090",
                           R"({"hidden_size": 5120, "intermediate_size": 17408})");
  EXPECT_THAT(blackwell.launch_names(2048),
              Contains("post_attention_layernorm & mlp.gate_proj+up_proj & mlp.down_proj"));
  EXPECT_THAT(blackwell.launch_names(2048), Not(Contains("mlp.down_proj")));
}

TEST(Programs, ComputeAMixtureForFewTokensInOneCall) {
  const std::string whole =
      "mlp.experts.route & mlp.experts.gate_proj+up_proj & mlp.experts.down_proj & "
      "mlp.experts.combine";
  for (const char* gpu : {"h100", "rtx3090"}) {
    const Compiled model("qwen35-moe-modelopt", gpu, R"({"hidden_size": 2048})");
    EXPECT_THAT(model.launch_names(1), Contains(whole)) << gpu;
    EXPECT_THAT(model.launch_names(32), Contains("mlp.experts.route")) << gpu;
  }
}

TEST(Graphs, RefuseAValueOfTheWrongTypeOrOneThatAnAddHasReplaced) {
  const auto checkpoint =
      open_checkpoint(source_dir() / "tests/fixtures/llama-nvfp4", {.dummy = true});
  Graph g(*checkpoint, kBf16Kv);
  const Module model = text_model(g);
  const Value x = embed(g, model, {.vocab = 64, .hidden = 32});
  const Value normed = rms_norm(g, model / "a", x, {1});
  EXPECT_THROW(g.add(x, normed), std::logic_error);
  EXPECT_THROW(mlp(g, model / "b", x, {32}), std::logic_error);
  const Value sum = g.add(x, mlp(g, model / "b", normed, {32}));
  EXPECT_THROW(rms_norm(g, model / "c", x, {1}), std::logic_error);

  const Value branch = mlp(g, model / "d", normed, {32});
  rms_norm(g, model / "e", sum, {1});  // It would see the branch added already.
  EXPECT_THROW(g.add(sum, branch), std::logic_error);
}

}  // namespace
}  // namespace nybble::testing
