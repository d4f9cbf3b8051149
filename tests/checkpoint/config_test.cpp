#include "checkpoint_support.h"

namespace nybble::testing {
namespace {

using Configs = CheckpointFolder;

TEST_F(Configs, MergeEndTokensFromFilesSavedOnWindows) {
  write("config.json", "\xEF\xBB\xBF" + small_config({{"eos_token_id", "\r\n7"}}) + "\r\n");
  write("generation_config.json",
        "\xEF\xBB\xBF{\"eos_token_id\": [9, 7, -1],\r\n\"temperature\": 0.5, \"top_p\": null}");
  const GenerationDefaults defaults = read_config_files(folder_, read_config(folder_)).generation;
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
      {R"({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}})",
       "MXFP8"}};
  for (const auto& [block, name] : cases) {
    EXPECT_THAT(error_of([&] { count_formats(*open_dummy(quantized_by(block))); }), Mentions(name));
  }
  write("quantize_config.json", R"({"bits": 2})");
  EXPECT_THAT(error_of([&] { open_dummy({}); }), Mentions("GPTQ", "bits is 2"));
}

TEST_F(Configs, EachExporterSkipsModulesInItsOwnWay) {
  const auto formats = [&](const char* block) {
    const QuantConfig quant = open_dummy(quantized_by(block))->files().quantization;
    std::vector<int> groups;
    for (const std::string module :
         {"0.mlp.gate_proj", "10.mlp.up_proj", "1.mlp.experts.2.up_proj"}) {
      const auto format = quant.declared_format("model.language_model.layers." + module);
      groups.push_back(format ? format->group_size : -1);
    }
    EXPECT_FALSE(quant.declared_format("model.layers.5.mlp.gate", Role::router));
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
  write("hf_quant_config.json", R"({"quantization": {"quant_algo": "nvfp4", "group_size": null,
      "exclude_modules": ["model.layers.0.mlp.gate", "model.language_model.layers.1.*"]}})");
  const QuantConfig quant = open_dummy({})->files().quantization;
  EXPECT_EQ(quant.declared_format("model.layers.0.mlp.gate_proj"), kNvfp4Weights);
  EXPECT_EQ(quant.declared_format("model.layers.1.mlp.gate_proj"), std::nullopt);
  EXPECT_EQ(quant.declared_format("model.layers.10.mlp.gate_proj"), kNvfp4Weights);
  EXPECT_EQ(quant.cache, CacheFormat::unquantized);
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
      {"openai--gpt-oss-20b", {{"MXFP4 W4A16", 24 * 32 * 3}, {"BF16", 2 + 24 * 5}}},
      // Its shortened list ignores six of the model's modules, and the embedding is no Linear.
      {"Kbenkhaled--Qwen3.5-27B-NVFP4", {{"NVFP4 W4A4", 491}, {"BF16", 7}}},
      {"bg-digitalservices--Gemma-4-26B-A4B-it-NVFP4A16", {{"NVFP4 W4A4", 496}, {"BF16", 2}}}};
  const Fields refusals{{"RedHatAI--Llama-4-Scout-17B-16E-Instruct-FP8-dynamic", "llama4"},
                        {"TheBloke--Genz-70b-GPTQ", "bits is 3"},
                        {"moonshotai--Kimi-K2.5", "kimi_k25"},
                        {"moonshotai--Kimi-K3", "Kimi"}};
  const fs::path configs = test_data() / "checkpoint-configs";
  const auto formats_of = [&](const std::string& name) {
    const fs::path real = configs / name;
    if (exists(real / "config.json"))
      return count_formats(
          *open_checkpoint(real, {.dummy = true, .check_config = require_known_family}));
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
