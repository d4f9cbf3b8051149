// What families make of their configs. The fixtures of tests/engine check the mathematics.
#include "models/config.h"
#include "models/drafters/block_config.h"

#include "checkpoint/checkpoint_support.h"

namespace nybble::testing {
namespace {

const Fields::value_type kQwen35{"model_type", R"("qwen3_5_text")"};

class Families : public CheckpointFolder {
 protected:
  void record_folder(const std::filesystem::path& folder, const std::string& overrides = {}) {
    checkpoint_ = open_checkpoint(folder, {.dummy = true, .hf_overrides = overrides});
    Graph graph(*checkpoint_, kBf16Kv);
    model_ = record_model(graph);
    nodes_ = graph.nodes();
  }
  void record(const Fields& changes, const std::string& overrides = {}) {
    write("config.json", small_config(changes));
    record_folder(folder_, overrides);
  }

  // What `of` gives for each node of that kind.
  template <class P>
  auto each(const auto& of) const {
    std::vector<decltype(of(P{}))> found;
    for (const Node& node : nodes_) {
      if (node.problem.is<P>()) found.push_back(of(node.problem.as<P>()));
    }
    return found;
  }
  AttentionShape attention() const {
    return each<AttentionProblem>([](const auto& problem) { return problem.shape; }).at(0);
  }
  std::vector<int> windows() const {
    return each<AttentionProblem>([](const auto& problem) { return problem.shape.window; });
  }
  std::vector<std::string> modules_of(const std::string& name) const {
    std::vector<std::string> modules;
    for (const Node& node : nodes_) {
      if (node.name == name) modules.push_back(node.module);
    }
    return modules;
  }
  RopeSpec rope() const { return read_rope(Config(checkpoint_->files().config), 32, 2048); }

  std::unique_ptr<Checkpoint> checkpoint_;
  Model model_;
  std::vector<Node> nodes_;
};

TEST_F(Families, NullKeysTakeTheDefaults) {
  Fields nulls;
  for (const char* key : {"architectures", "head_dim", "num_key_value_heads", "rope_scaling",
                          "rope_parameters", "rope_theta", "layer_types", "tie_word_embeddings",
                          "text_config", "hidden_act", "attention_bias"}) {
    nulls[key] = "null";
  }
  record(nulls);
  EXPECT_EQ(attention(), (AttentionShape{2, 2, 32, 32}));
  EXPECT_FLOAT_EQ(rope().frequencies[4], 0.1F);
  EXPECT_THAT(modules_of("lm_head"), ElementsAre("lm_head"));
  EXPECT_THAT(windows(), ElementsAre(0, 0, 0, 0));
  record({{"model_type", R"("qwen3")"}});
  EXPECT_EQ(attention().head_dim, 128);
}

// Pair 4 turns 49 times in the original context, and pair 12 a fourteenth of a time.
TEST_F(Families, ReadBothSpellingsOfRope) {
  const std::string scaling = R"("factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4,
                                 "original_max_position_embeddings": 8192})";
  for (const Fields& settings :
       {Fields{{"rope_theta", "5e5"}, {"rope_scaling", R"({"type": "llama3", )" + scaling}},
        Fields{{"rope_parameters", R"({"rope_type": "llama3", "rope_theta": 5e5, )" + scaling}}}) {
    record(settings);
    EXPECT_FLOAT_EQ(rope().frequencies[4], std::pow(5e5, -0.25));
    EXPECT_FLOAT_EQ(rope().frequencies[12], std::pow(5e5, -0.75) / 8);
    EXPECT_THAT(model_.unread_keys, IsEmpty());
  }
}

TEST_F(Families, OverridesReachTheTextModelAndReplaceOlderSpellings) {
  const std::string yarn =
      R"({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 2048})";
  const Fields nested{
      {"text_config", small_config({{"rope_parameters", R"({"rope_theta": 1e8})"}})}};
  for (const std::string& overrides :
       {json_object({{"rope_scaling", yarn}}),
        json_object({{"text_config", json_object({{"rope_parameters", yarn}})}})}) {
    record(nested, overrides);
    EXPECT_EQ(model_.info.max_positions, 8192);
    EXPECT_FLOAT_EQ(rope().frequencies[15], std::pow(1e8, -15.0 / 16) / 4);
  }
  record({{"rope_scaling", yarn}}, R"({"rope_parameters": {"rope_type": "default"}})");
  EXPECT_EQ(rope().magnitude, 1);
  record({{"rope_scaling", yarn}}, R"({"rope_scaling": null})");
  EXPECT_EQ(model_.info.max_positions, 2048);
  EXPECT_THAT(error_of([&] { record(Fields{}, "[1]"); }), Mentions("--hf-overrides", "object"));
}

TEST_F(Families, WindowsAreOnWhereTransformersHasThem) {
  const Fields mistral{{"model_type", R"("mistral")"}, {"num_key_value_heads", "1"}};
  record(mistral);
  EXPECT_THAT(windows(), ElementsAre(4096, 4096, 4096, 4096));
  record(with(mistral, {{"sliding_window", "null"}}));
  EXPECT_THAT(windows(), ElementsAre(0, 0, 0, 0));

  const Fields qwen2{
      {"model_type", R"("qwen2")"}, {"sliding_window", "9"}, {"max_window_layers", "3"}};
  record(qwen2);
  EXPECT_THAT(windows(), ElementsAre(0, 0, 0, 0));
  record(qwen2, R"({"use_sliding_window": true})");
  EXPECT_THAT(windows(), ElementsAre(0, 0, 0, 9));
  record(
      qwen2,
      R"({"use_sliding_window": true, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]})");
  EXPECT_THAT(windows(), ElementsAre(9, 0));
}

TEST_F(Families, ReadATextOnlyHybrid) {
  record({kQwen35, {"full_attention_interval", "2"}});
  EXPECT_THAT(modules_of("linear_attn.gated_delta"),
              ElementsAre("model.layers.0.linear_attn", "model.layers.2.linear_attn"));
  EXPECT_EQ(attention(), (AttentionShape{2, 2, 256, 64, true}));
}

TEST_F(Families, ReadExperts) {
  const auto routes = [&] {
    return each<RouteProblem>([](const auto& problem) { return problem.route; });
  };
  record(with(
      kSmallExperts,
      {{"num_hidden_layers", "6"}, {"decoder_sparse_step", "2"}, {"mlp_only_layers", "[3, 9]"}}));
  EXPECT_THAT(modules_of("mlp.experts.route"),
              ElementsAre("model.layers.1.mlp.experts", "model.layers.5.mlp.experts"));
  EXPECT_THAT(routes()[0], FieldsAre(3, 2, false, false, false, 0, 0));
  record(with(kSmallExperts, {{"model_type", R"("qwen3_5_moe_text")"},
                              {"num_experts", "null"},
                              {"num_local_experts", "5"},
                              {"intermediate_size", "null"},
                              {"shared_expert_intermediate_size", "32"}}));
  EXPECT_EQ(routes(), std::vector(4, RouteShape{5, 2, true, true}));
}

TEST_F(Families, ReportTheKeysThatNothingReads) {
  record({{"swiglu_limit", "7"},
          {"sliding_window", "64"},
          {"rope_scaling", R"({"beta_fast": 3})"},
          {"unset", "null"},
          {"attention_dropout", "0.1"},
          {"pad_token_id", "0"},
          {"mlp_bias", "false"}});
  EXPECT_THAT(model_.unread_keys, ElementsAre("beta_fast", "sliding_window", "swiglu_limit"));
  record({{"text_config", small_config({{"inner", "1"}})}, {"outer", "1"}});
  EXPECT_THAT(model_.unread_keys, ElementsAre("inner", "outer"));
}

TEST_F(Families, AccountForEveryKeyOfTheFixtures) {
  for (const auto& entry : fs::recursive_directory_iterator(source_dir() / "tests/fixtures")) {
    if (entry.path().filename() != "config.json") continue;
    const fs::path folder = entry.path().parent_path();
    if (folder.parent_path().filename() == "drafters") {
      EXPECT_THAT(read_block_drafter(Json::read_if_exists(entry.path())).unread_keys, IsEmpty())
          << folder;
      continue;
    }
    record_folder(folder);
    EXPECT_THAT(model_.unread_keys, IsEmpty()) << folder;
  }
}

TEST_F(Families, AccountForEveryKeyOfPublishedConfigs) {
  REQUIRE_TEST_DATA();
  for (const char* name : {"Qwen--Qwen3-0.6B", "Qwen--Qwen3-32B-FP8",
                           "meta-llama--Llama-3.1-8B-Instruct", "nvidia--Qwen3-235B-A22B-NVFP4",
                           "nvidia--Qwen3.6-35B-A3B-NVFP4", "nvidia--Qwen3.6-27B-NVFP4"}) {
    record_folder(test_data() / "checkpoint-configs" / name);
    EXPECT_THAT(model_.unread_keys, IsEmpty()) << name;
  }
  EXPECT_THAT(model_.info, FieldsAre("Qwen3_5ForConditionalGeneration", 248320, 262144,
                                     ::testing::Eq(std::nullopt)));
  EXPECT_EQ(attention(), (AttentionShape{24, 4, 256, 64, true}));
}

TEST_F(Families, ReadTheNewerPublishedConfigs) {
  REQUIRE_TEST_DATA();
  const auto shapes_of = [&](const char* name) {
    record_folder(test_data() / "next-configs" / name);
    EXPECT_THAT(model_.unread_keys, IsEmpty()) << name;
    std::map<std::string, int> counts;
    for (const std::string& key :
         each<AttentionProblem>([](const auto& each) { return each.key(); }))
      ++counts[key];
    return counts;
  };
  using ::testing::Pair;
  EXPECT_THAT(
      shapes_of("openai--gpt-oss-120b"),
      ElementsAre(Pair("64/8x64 bf16 sinks", 18), Pair("64/8x64 bf16 window 128 sinks", 18)));
  EXPECT_THAT(shapes_of("nvidia--Gemma-4-31B-IT-NVFP4"),
              ElementsAre(Pair("32/16x256 bf16 window 1024 non-causal v-norm", 50),
                          Pair("32/16x256 bf16 window 1024 v-norm", 50),
                          Pair("32/4x512 bf16 v-norm k=v", 10)));
  EXPECT_THAT(shapes_of("nvidia--Gemma-4-26B-A4B-NVFP4"),
              ElementsAre(Pair("16/2x512 bf16 v-norm k=v", 5),
                          Pair("16/8x256 bf16 window 1024 non-causal v-norm", 25),
                          Pair("16/8x256 bf16 window 1024 v-norm", 25)));
  EXPECT_EQ(modules_of("experts.route").size(), 30);
  EXPECT_THAT(shapes_of("meta-models--Muse-Glimmer-30B"),
              ElementsAre(Pair("32/2x128 gates last bf16", 13),
                          Pair("32/2x128 gates last bf16 window 2048", 39)));
  EXPECT_THAT(shapes_of("nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4"),
              ElementsAre(Pair("32/2x128 bf16", 6)));
  EXPECT_EQ(modules_of("mixer.state_space").size(), 23);
  EXPECT_EQ(attention().rotary_dim, 0);
}

TEST_F(Families, ReadGemmasHeadsAsTransformersSavesThem) {
  const fs::path gemma = source_dir() / "tests/fixtures/gemma4-nvfp4";
  const auto heads = [&] {
    return each<AttentionProblem>(
        [](const auto& each) { return std::pair(each.shape.kv_heads, each.shape.head_dim); });
  };
  // The window's layer attends once more, for images.
  record_folder(gemma, R"({"global_head_dim": null, "num_global_key_value_heads": null,
                           "per_layer_config": {"01": {"head_dim": 128, "num_key_value_heads": 1}}})");
  EXPECT_THAT(heads(), ElementsAre(std::pair(2, 64), std::pair(2, 64), std::pair(1, 128)));
  // Only layers whose keys are their values have fewer heads, and the last layer is always full.
  record_folder(gemma, R"({"attention_k_eq_v": false, "layer_types": null})");
  EXPECT_THAT(heads(), ElementsAre(std::pair(2, 64), std::pair(2, 64), std::pair(2, 512)));
  EXPECT_THAT(windows(), ElementsAre(9, 9, 0));

  record_folder(gemma, R"({"text_config": {"rope_parameters": {"full_attention": {"odd": 1}}}})");
  EXPECT_THAT(model_.unread_keys, ElementsAre("odd"));
  Graph graph(*checkpoint_, kNvfp4Kv);
  EXPECT_THAT(error_of([&] { record_model(graph); }), Mentions("nvfp4", "512", "use fp8"));
}

TEST_F(Families, RefuseByNameTheFormsOfNewerOnesThatTheyLack) {
  const std::array<const char*, 3> cases[] = {
      {"gpt-oss", R"({"swiglu_limit": 10})", "swiglu_limit is 10"},
      {"gpt-oss", R"({"rope_scaling": null})", "type is missing"},
      {"gemma4-moe", R"({"hidden_size_per_layer_input": 256})", "E2B"},
      {"gemma4-moe", R"({"num_kv_shared_layers": 1})", "num_kv_shared_layers is 1"},
      {"gemma4-moe", R"({"use_bidirectional_attention": "all"})", "use_bidirectional_attention"},
      {"gemma4-moe", R"({"hidden_activation": "gelu"})", "hidden_activation"},
      {"gemma4-moe", R"({"attention_bias": true})", "attention_bias"},
      {"gemma4-moe", R"({"top_k_experts": null})", "top_k_experts is missing"},
      {"gemma4-moe", R"({"per_layer_config": {"2": {}}})", "end at 1"},
      {"gemma4-moe", R"({"per_layer_config": {"0": {"sliding_window": 3}}})", "only the heads"},
      {"gemma4-moe", R"({"rope_scaling": {"rope_type": "yarn", "factor": 2}})", "each layer type"},
      {"gemma4-moe",
       R"({"text_config": {"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}})",
       "yarn"},
      {"muse-glimmer", R"({"layer_rope_theta": [10, 0]})", "layer_rope_theta[0] is 10"},
      {"muse-glimmer", R"({"layer_rope_theta": [0]})", "2 layers"},
      {"qwen4", R"({"indexer_compress_ratio": 8})", "indexer_compress_ratio is 8"},
      {"qwen4", R"({"indexer_kv_heads": 2})", "indexer_kv_heads is 2"},
      {"qwen4", R"({"indexer_budget": 30})", "multiple of 4"},
      {"qwen4", R"({"indexer_head_dim": 16})", "32 elements that rotate"},
      {"qwen4", R"({"hc_count": 1})", "hc_count is 1"},
      {"qwen4", R"({"output_gate_type": "gelu"})", "sigmoid or silu"},
      {"qwen4", R"({"ple_layer_ids": [0]})", "ple_layer_ids[0] is 0"},
      {"qwen4", R"({"ple_conv_kernel_size": 3})", "ple_conv_kernel_size is 3"},
      {"qwen4", R"({"heads_per_ngram": 5})", "its 10 heads"},
      {"qwen4", R"({"eos_token_id": null})", "eos_token_id is missing"},
      {"inkling2", R"({"d_rel": 8})", "d_rel is 8"},
      {"inkling2", R"({"sconv_kernel_size": 3})", "sconv_kernel_size is 3"},
      {"inkling2", R"({"n_shared_experts": 1})", "n_shared_experts is 1"},
      {"inkling2", R"({"mlp_gate_softcap": 7})", "mlp_gate_softcap is 7, but only 4"},
      {"inkling2", R"({"mlp_up_softcap": 7})", "mlp_up_softcap is 7, but only 25"},
      {"inkling2", R"({"q_bias": true})", "q_bias"},
      {"inkling2", R"({"attn_res_normalize_values": false})", "attn_res_normalize_values"},
      {"inkling2", R"({"head_dim": 256})", "head_dim is 256"},
      {"inkling2", R"({"swa_head_dim": 20})", "multiples of 8"},
      {"inkling2", R"({"swa_num_key_value_heads": 3})", "does not divide"},
      {"inkling2", R"({"hidden_size": 8192})", "hidden_size is 8192"},
      {"inkling2", R"({"num_hidden_layers": 16})", "at most 7 blocks"},
      {"inkling2", R"({"local_layer_ids": [7]})", "local_layer_ids[0] is 7"},
      {"inkling2", R"({"unpadded_vocab_size": 401})", "unpadded_vocab_size is 401"},
      {"inkling2", R"({"loop_config": {"is_varloop": true}})", "is_varloop"},
      {"inkling2", R"({"loop_config": {"core_start": 1, "core_end": 4}})", "whole blocks of 2"},
      {"nemotron", R"({"hybrid_override_pattern": "M*X"})", "letters"},
      {"nemotron", R"({"hybrid_override_pattern": "MM"})", "one of attention"},
      {"nemotron", R"({"layers_block_type": ["attention", "kda"]})", "kda"},
      {"nemotron", R"({"moe_latent_size": 68})", "multiple of"},
      {"nemotron", R"({"n_group": 2})", "n_group is 2"},
      {"nemotron", R"({"n_groups": 3})", "does not divide"},
      {"nemotron", R"({"ssm_state_size": 256})", "ssm_state_size is 256"},
      {"nemotron", R"({"time_step_limit": [0, 0.1]})", "time step"},
      {"nemotron", R"({"use_conv_bias": false})", "use_conv_bias"},
      {"nemotron", R"({"mlp_hidden_act": "silu"})", "relu2"}};
  for (const auto& bad : cases) {
    EXPECT_THAT(error_of([&] { record_folder(source_dir() / "tests/fixtures" / bad[0], bad[1]); }),
                Mentions(bad[2]))
        << bad[1];
  }
  record_folder(source_dir() / "tests/fixtures/nemotron",
                R"({"time_step_limit": [0.0, Infinity]})");
  EXPECT_THAT(model_.unread_keys, IsEmpty());
}

TEST_F(Families, RefuseByNameWhatTheyCannotCompute) {
  const std::pair<Fields, const char*> cases[] = {
      {{{"model_type", R"("mamba")"}}, "mamba"},
      {{{"architectures", R"(["LlamaForSequenceClassification"])"}}, "SequenceClassification"},
      {{{"attention_bias", "true"}}, "attention_bias"},
      {{{"mlp_bias", "true"}}, "mlp_bias"},
      {{{"hidden_act", R"("gelu")"}}, "gelu"},
      {{{"num_experts", "8"}}, "has no experts"},
      {with(kSmallExperts, {{"num_experts", "513"}}), "from 1 to 512"},
      {with(kSmallExperts, {{"num_experts_per_tok", "4"}}), "from 1 to 3"},
      {with(kSmallExperts, {{"num_experts", "64"}, {"num_experts_per_tok", "23"}}), "from 1 to 22"},
      {with(kSmallExperts, {{"mlp_only_layers", "[-1]"}}), "mlp_only_layers[0] is -1"},
      {with(kSmallExperts, {{"architectures", R"(["Qwen3ForCausalLM"])"}}), "qwen3_moe"},
      {{{"use_sliding_window", "true"}}, "sliding"},
      {{{"layer_types", R"(["sliding_attention"])"}}, "sliding_attention"},
      {{{"layer_types", R"(["full_attention"])"}}, "layer_types has 1"},
      {{{"rope_scaling", R"({"rope_type": "longrope", "factor": 4})"}}, "longrope"},
      {{{"rope_scaling", R"({"type": "yarn"})"}}, "factor is missing"},
      {{{"model_type", R"("mistral")"},
        {"num_key_value_heads", "1"},
        {"layer_types", R"(["full_attention"])"}},
       "layer_types[0]"},
      {{{"rope_scaling", R"({"rope_type": "llama3"})"}}, "factor is missing"},
      {{{"rope_parameters", R"({"full_attention": {"rope_theta": 5}})"}}, "per layer type"},
      {{{"partial_rotary_factor", "0.5"}}, "partial_rotary_factor"},
      {{kQwen35, {"linear_key_head_dim", "64"}}, "linear_key_head_dim is 64"},
      {{kQwen35, {"linear_value_head_dim", "256"}}, "linear_value_head_dim is 256"},
      {{kQwen35, {"linear_conv_kernel_dim", "3"}}, "linear_conv_kernel_dim is 3"},
      {{kQwen35, {"linear_num_key_heads", "5"}}, "does not divide"},
      {{kQwen35, {"attn_output_gate", "false"}}, "attn_output_gate"},
      {{{"num_key_value_heads", "3"}}, "does not divide"},
      {{{"num_attention_heads", "0"}}, "num_attention_heads is 0"},
      {{{"head_dim", "33"}}, "head_dim"},
      {{{"hidden_size", "null"}}, "hidden_size is missing"},
      {{{"hidden_size", R"("64")"}}, "hidden_size"},
      {{{"hidden_size", "64.5"}}, "hidden_size"},
      {{{"num_hidden_layers", "1e12"}}, "from 1 to 1024"},
      {{{"rms_norm_eps", "-1"}}, "rms_norm_eps is -1"}};
  for (const auto& bad : cases) {
    EXPECT_THAT(error_of([&] { record(bad.first); }), Mentions("config.json", bad.second));
  }
}

}  // namespace
}  // namespace nybble::testing
