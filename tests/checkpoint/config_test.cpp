#include "checkpoint/config_files.h"
#include "checkpoint_support.h"

namespace nybble::testing {
namespace {

using ::testing::ElementsAre;

ModelConfig parse(const Fields& changes) {
  return parse_model_config(Json::parse(small_config(changes), "config.json"));
}

const Fields::value_type kQwen35{"model_type", R"("qwen3_5_text")"};

TEST(ModelConfig, NullKeysTakeTheDefaults) {
  Fields nulls;
  for (const char* key : {"architectures", "head_dim", "num_key_value_heads", "rope_scaling",
                          "rope_parameters", "rope_theta", "layer_types", "tie_word_embeddings",
                          "text_config", "hidden_act", "attention_bias"}) {
    nulls[key] = "null";
  }
  const ModelConfig model = parse(nulls);
  EXPECT_EQ(model.head_dim, 32);
  EXPECT_EQ(model.rotary_dim, 32);
  EXPECT_EQ(model.kv_heads, 2);
  EXPECT_EQ(model.rope_theta, 10000);
  EXPECT_FALSE(model.tied_head);
  EXPECT_EQ(model.layers, std::vector(4, Mixer::attention));
  EXPECT_EQ(parse({{"model_type", R"("qwen3")"}}).head_dim, 128);
}

TEST(ModelConfig, ReadsBothSpellingsOfRope) {
  const std::string scaling = R"("factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4,
                                 "original_max_position_embeddings": 8192})";
  for (const Fields& rope :
       {Fields{{"rope_theta", "5e5"}, {"rope_scaling", R"({"type": "llama3", )" + scaling}},
        Fields{{"rope_parameters", R"({"rope_type": "llama3", "rope_theta": 5e5, )" + scaling}}}) {
    const ModelConfig model = parse(rope);
    EXPECT_EQ(model.rope_theta, 5e5);
    EXPECT_THAT(model.llama3_rope, ::testing::Optional(::testing::FieldsAre(8, 1, 4, 8192)));
  }
}

TEST(ModelConfig, ReadsATextOnlyHybrid) {
  const ModelConfig model = parse({kQwen35, {"full_attention_interval", "2"}});
  EXPECT_THAT(model.layers, ElementsAre(Mixer::gated_delta, Mixer::attention, Mixer::gated_delta,
                                        Mixer::attention));
  EXPECT_EQ(model.rotary_dim, 64);
  EXPECT_TRUE(model.gated_attention);
}

TEST(ModelConfig, ReadsExperts) {
  using ::testing::FieldsAre;
  using ::testing::Optional;
  const ModelConfig sparse = parse(with(
      kSmallExperts,
      {{"num_hidden_layers", "6"}, {"decoder_sparse_step", "2"}, {"mlp_only_layers", "[3, 9]"}}));
  EXPECT_THAT(sparse.experts, Optional(FieldsAre(3, 2, 32, 0, false, ElementsAre(0, 2, 3, 4))));
  EXPECT_EQ(sparse.mlp_width, 96);
  const ModelConfig hybrid =
      parse(with(kSmallExperts, {{"model_type", R"("qwen3_5_moe_text")"},
                                 {"num_experts", "null"},
                                 {"num_local_experts", "5"},
                                 {"shared_expert_intermediate_size", "48"}}));
  EXPECT_THAT(hybrid.experts, Optional(FieldsAre(5, 2, 32, 48, true, ElementsAre())));
  EXPECT_EQ(hybrid.mlp_width, 0);
}

TEST(ModelConfig, RefusesByNameWhatItCannotCompute) {
  const std::pair<Fields, const char*> cases[] = {
      {{{"model_type", R"("mamba")"}}, "mamba"},
      {{{"architectures", R"(["LlamaForSequenceClassification"])"}}, "SequenceClassification"},
      {{{"attention_bias", "true"}}, "attention_bias"},
      {{{"mlp_bias", "true"}}, "mlp_bias"},
      {{{"hidden_act", R"("gelu")"}}, "gelu"},
      {{{"num_experts", "8"}}, "has no experts"},
      {with(kSmallExperts, {{"num_experts", "513"}}), "from 1 to 512"},
      {with(kSmallExperts, {{"num_experts_per_tok", "4"}}), "from 1 to 3"},
      {with(kSmallExperts, {{"num_experts", "64"}, {"num_experts_per_tok", "17"}}), "from 1 to 16"},
      {with(kSmallExperts, {{"mlp_only_layers", "[-1]"}}), "mlp_only_layers[0] is -1"},
      {with(kSmallExperts, {{"architectures", R"(["Qwen3ForCausalLM"])"}}), "qwen3_moe"},
      {{{"use_sliding_window", "true"}}, "sliding"},
      {{{"layer_types", R"(["sliding_attention"])"}}, "sliding_attention"},
      {{{"layer_types", R"(["full_attention"])"}}, "layer_types has 1"},
      {{{"rope_scaling", R"({"rope_type": "yarn", "factor": 4})"}}, "yarn"},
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
    EXPECT_THAT(error_of([&] { parse(bad.first); }), Mentions("config.json", bad.second));
  }
}

using Configs = CheckpointFolder;

TEST_F(Configs, MergeEndTokensFromFilesSavedOnWindows) {
  write("config.json", "\xEF\xBB\xBF" + small_config({{"eos_token_id", "\r\n7"}}) + "\r\n");
  write("generation_config.json",
        "\xEF\xBB\xBF{\"eos_token_id\": [9, 7, 100],\r\n\"temperature\": 0.5, \"top_p\": null}");
  const GenerationDefaults defaults = read_config_files(folder_).generation;
  EXPECT_THAT(defaults.end_tokens, ElementsAre(9, 7));
  EXPECT_EQ(defaults.temperature, 0.5F);
  EXPECT_EQ(defaults.top_p, std::nullopt);
}

TEST_F(Configs, OtherQuantizationsAreRefusedByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"quant_method": "bitsandbytes"})", "bitsandbytes"},
      {R"({"quant_method": "awq", "version": "GEMV"})", "GEMV"},
      {R"({"quant_method": "awq", "w_bit": 3})", "w_bit is 3"},
      {R"({"quant_method": "gptq", "checkpoint_format": "marlin"})", "marlin"},
      {R"({"quant_method": "gptq", "dynamic": {"+:.*": {"bits": 8}}})", "bits is 8"},
      {R"({"quant_method": "fp8", "fmt": "e5m2"})", "e5m2"},
      {R"({"load_in_4bit": true})", "load_in_4bit"},
      {R"({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"})", "W4A8_AWQ"},
      {R"({"quant_algo": "NVFP4", "group_size": 32})", "group_size is 32"},
      {R"({"quant_algo": "MIXED_PRECISION"})", "quantized_layers"},
      {R"({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": {"quant_algo": "MXFP8"}}})",
       "MXFP8"}};
  for (const auto& [block, name] : cases) {
    write("config.json", small_config({{"quantization_config", block}}));
    EXPECT_THAT(error_of([&] { read_config_files(folder_); }), Mentions(name));
  }
  write("config.json", small_config());
  write("quantize_config.json", R"({"bits": 2})");
  EXPECT_THAT(error_of([&] { read_config_files(folder_); }), Mentions("GPTQ", "bits is 2"));
}

TEST_F(Configs, EachExporterSkipsModulesInItsOwnWay) {
  const auto formats = [&](const char* block) {
    write("config.json", small_config({{"quantization_config", block}}));
    const QuantConfig quant = read_config_files(folder_).quantization;
    std::vector<int> groups;
    for (const std::string module :
         {"0.mlp.gate_proj", "10.mlp.up_proj", "1.mlp.experts.2.up_proj"}) {
      const auto format = quant.declared_format("model.language_model.layers." + module);
      groups.push_back(format ? format->group_size : -1);
    }
    EXPECT_FALSE(quant.declared_format("model.layers.5.mlp.gate"));
    EXPECT_FALSE(quant.declared_format("lm_head"));
    return groups;
  };
  EXPECT_THAT(formats(R"({"quant_method": "awq", "q_group_size": 64,
                          "modules_to_not_convert": ["model.layers.0.", "xper"]})"),
              ElementsAre(-1, 64, -1));
  EXPECT_THAT(formats(R"({"quant_method": "gptq", "group_size": -1,
                          "dynamic": {"+:.*up_proj": {"group_size": 32}, "-:.*experts": {}}})"),
              ElementsAre(0, 32, -1));
  EXPECT_THAT(formats(R"({"quant_method": "fp8", "weight_block_size": [128, 128],
                          "modules_to_not_convert": ["mlp.gate", "model.layers.1"]})"),
              ElementsAre(128, 128, -1));
  EXPECT_THAT(
      formats(R"({"quant_algo": "NVFP4", "ignore": ["lm_head", "model.layers.1.mlp.experts"]})"),
      ElementsAre(16, 16, -1));
}

TEST_F(Configs, ExclusionsAreGlobsOverTheWholeName) {
  write("config.json", small_config());
  write("hf_quant_config.json", R"({"quantization": {"quant_algo": "nvfp4", "group_size": null,
      "exclude_modules": ["model.layers.0.mlp.gate", "model.language_model.layers.1.*"]}})");
  const QuantConfig quant = read_config_files(folder_).quantization;
  EXPECT_EQ(quant.declared_format("model.layers.0.mlp.gate_proj"), kNvfp4Weights);
  EXPECT_EQ(quant.declared_format("model.layers.1.mlp.gate_proj"), std::nullopt);
  EXPECT_EQ(quant.declared_format("model.layers.10.mlp.gate_proj"), kNvfp4Weights);
  EXPECT_EQ(quant.cache, CacheFormat::unquantized);
}

TEST(RealConfigs, TheReferenceModelIsRead) {
  REQUIRE_TEST_DATA();
  const ModelConfig model =
      read_config_files(test_data() / "checkpoint-configs/nvidia--Qwen3.6-27B-NVFP4").model;
  EXPECT_THAT(std::tuple(model.vocab, model.hidden, model.mlp_width, model.query_heads,
                         model.kv_heads, model.head_dim, model.rotary_dim, model.delta_key_heads,
                         model.delta_value_heads, model.max_positions, model.rope_theta),
              ::testing::FieldsAre(248320, 5120, 17408, 24, 4, 256, 64, 16, 48, 262144, 1e7));
}

// Some folders hold only quantization settings, which are tried on Qwen3.5-27B, or only a template.
TEST_F(Configs, EveryRealOneGivesItsFormatsOrIsRefusedByName) {
  REQUIRE_TEST_DATA();
  const std::map<std::string, FormatCounts> models{
      {"nvidia--Qwen3.6-27B-NVFP4", {{"FP8 W8A8", 208}, {"NVFP4 W4A16", 193}, {"BF16", 97}}},
      {"nvidia--Llama-3.1-70B-Instruct-FP8", {{"FP8 W8A8", 560}, {"BF16", 2}}},
      {"Qwen--Qwen3-32B-FP8-Static-PerTensor", {{"FP8 W8A8", 448}, {"BF16", 2}}},
      {"Qwen--Qwen3.5-27B", {{"BF16", 498}}},
      {"Qwen--Qwen3-0.6B", {{"BF16", 197}}},
      {"Qwen--Qwen3-8B", {{"BF16", 254}}},
      {"meta-llama--Llama-3.1-8B-Instruct", {{"BF16", 226}}},
      {"meta-llama--Meta-Llama-3.1-70B", {{"BF16", 562}}},
      {"Qwen--Qwen3-32B-FP8", {{"FP8 W8A16 by 128", 448}, {"BF16", 2}}},
      {"Qwen--Qwen3.5-35B-A3B", {{"BF16", 31112}}},
      {"nvidia--Qwen3.6-35B-A3B-NVFP4",
       {{"FP8 W8A8", 130}, {"NVFP4 W4A16", 40 * 257 * 3 + 1}, {"BF16", 1 + 60 + 80}}},
      {"nvidia--Qwen3-235B-A22B-NVFP4", {{"NVFP4 W4A4", 94 * (4 + 128 * 3)}, {"BF16", 2 + 94}}},
      {"nvidia--Qwen3.5-122B-A10B-NVFP4",
       {{"NVFP4 W4A4", 48 * 256 * 3}, {"BF16", 2 + 48 * 5 + 36 * 5 + 12 * 4}}},
      {"unsloth--Qwen3.8-27B-NVFP4",
       {{"NVFP4 W4A4", 56 * 3}, {"FP8 W8A16 by row", 208 + 8 * 3 + 1}, {"BF16", 97}}},
      // Its shortened list ignores six of the model's modules, and the embedding is no Linear.
      {"Kbenkhaled--Qwen3.5-27B-NVFP4", {{"NVFP4 W4A4", 491}, {"BF16", 7}}},
      {"bg-digitalservices--Gemma-4-26B-A4B-it-NVFP4A16", {{"NVFP4 W4A4", 496}, {"BF16", 2}}}};
  const Fields refusals{{"RedHatAI--Llama-4-Scout-17B-16E-Instruct-FP8-dynamic", "llama4"},
                        {"TheBloke--Genz-70b-GPTQ", "bits is 3"},
                        {"moonshotai--Kimi-K2.5", "kimi_k25"},
                        {"moonshotai--Kimi-K3", "Kimi"},
                        {"openai--gpt-oss-20b", "gpt_oss"}};
  const fs::path configs = test_data() / "checkpoint-configs";
  const auto formats_of = [&](const std::string& name) {
    const fs::path real = configs / name;
    if (exists(real / "config.json")) return count_formats(*open_checkpoint(real, {.dummy = true}));
    fs::remove_all(folder_);
    std::string config = read_file(configs / "Qwen--Qwen3.5-27B/config.json");
    if (const fs::path block = real / "quantization_config.trimmed.json"; exists(block)) {
      config.insert(1, "\"quantization_config\": " + read_file(block) + ",");
    } else {
      write("hf_quant_config.json", read_file(real / "hf_quant_config.json"));
    }
    write("config.json", config);
    return count_formats(*open_checkpoint(folder_, {.dummy = true}));
  };
  for (const auto& entry : fs::directory_iterator(configs)) {
    const std::string name = entry.path().filename();
    const bool only_template =
        exists(entry.path() / "chat_template.jinja") && !exists(entry.path() / "config.json");
    EXPECT_TRUE(!entry.is_directory() || only_template || models.contains(name) ||
                refusals.contains(name))
        << name;
  }
  for (const auto& [name, formats] : models) EXPECT_EQ(formats_of(name), formats) << name;
  for (const auto& bad : refusals) {
    EXPECT_THAT(error_of([&] { formats_of(bad.first); }), Mentions(bad.second, "not supported"));
  }
}

}  // namespace
}  // namespace nybble::testing
