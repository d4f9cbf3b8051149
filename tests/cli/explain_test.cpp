#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <set>

#include "cli/command.h"
#include "engine/engine.h"
#include "kernels/catalog/catalog.h"
#include "kernels/catalog/named_gpus.h"
#include "support/test_support.h"

namespace nybble::cli {
namespace {

using nlohmann::json;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

std::string small_model() { return testing::source_dir() / "tests/fixtures/qwen3-fp8"; }
std::string config(const char* name) {
  return testing::source_dir() / "tests/fixtures/configs" / name;
}
std::string large_config() {
  return testing::test_data() / "checkpoint-configs/nvidia--Qwen3.6-27B-NVFP4";
}

// What it prints, or its log if it fails.
std::string explain(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), "explain");
  std::vector<std::unique_ptr<Command>> commands;
  commands.push_back(explain_command());
  ::testing::internal::CaptureStdout();
  ::testing::internal::CaptureStderr();
  const int status = run_command_line(arguments, commands);
  const std::string output = ::testing::internal::GetCapturedStdout();
  const std::string log = ::testing::internal::GetCapturedStderr();
  return status == 0 ? output : "failed: " + log;
}

json plan(std::vector<std::string> arguments) {
  arguments.emplace_back("--json");
  return json::parse(explain(std::move(arguments)));
}

TEST(Explain, GivesThePlanThatTheEngineRuns) {
  const json memory = plan({small_model(), "--device", "cpu", "--max-num-seqs", "3", "--port", "1",
                            "--host", "127.0.0.1"})["memory"];
  const Engine engine({.model = small_model(), .device = "cpu", .max_num_seqs = 3});
  EXPECT_EQ(memory["weights_bytes"], engine.info().resident_weight_bytes);
  EXPECT_EQ(memory["max_model_len"], engine.info().max_model_len);
  EXPECT_EQ(memory["kv_cache_tokens"], engine.info().kv_cache_tokens);
  EXPECT_EQ(memory["max_num_seqs"], 3);
}

TEST(Explain, PlansTheReferenceModelForEveryCardFromItsConfigs) {
  REQUIRE_TEST_DATA();
  for (const std::string_view card : gpu_names()) {
    SCOPED_TRACE(card);
    const json report = plan({large_config(), "--device", std::string(card)});
    const json& memory = report["memory"];
    const bool has_room = report["device"]["memory_bytes"] > 20e9;
    EXPECT_EQ(memory["fits"], has_room);
    if (!has_room) continue;
    EXPECT_LE(memory["planned_bytes"], memory["budget_bytes"]);
    // 17.61 GB that a decode step reads, and 2.54 GB of embedding. The drafter has 425 million
    // weights and two fifths of the head, at 4.5 bits.
    EXPECT_EQ(report["speculation"]["method"], "mtp");
    EXPECT_NEAR(
        memory["weights_bytes"].get<double>() + memory["host_embedding_bytes"].get<double>(),
        20.15e9 + 0.525e9, 0.2e9);
    std::set<std::string> formats;
    for (const json& layer : report["layers"]) {
      if (layer["op"] == "linear") formats.insert(layer["format"]);
      EXPECT_FALSE(layer["kernels"].empty());
      int next_row = 1;
      for (const json& kernel : layer["kernels"]) {
        EXPECT_EQ(kernel.at("min_rows"), next_row);
        next_row = kernel.at("max_rows").get<int>() + 1;
        EXPECT_NE(kernel.at("reason"), "");
        EXPECT_GE(kernel.at("activation_bits"), layer["format"] == "FP8 W8A8" ? 8 : 16);
      }
    }
    EXPECT_THAT(formats, ::testing::ElementsAre("BF16", "FP8 W8A8", "NVFP4 W4A16"));
  }
}

TEST(Explain, KeepsEightTokensOnTheVectorKernelWhereItComputesTheGatesToo) {
  REQUIRE_TEST_DATA();
  const json report = plan({large_config(), "--device", "h200"});
  std::map<std::string, int> max_tokens;
  for (const json& layer : report["layers"]) {
    const json& first = layer["kernels"].front();
    if (first["name"] == "linear_vector") max_tokens[layer["name"]] = first["max_rows"];
  }
  EXPECT_EQ(max_tokens["linear_attn.in_proj_qkv+in_proj_z"], 8);
  EXPECT_EQ(max_tokens["self_attn.q_proj+k_proj+v_proj"], 2);
}

TEST(Explain, PutsW4a16LayersOnTheFp4UnitsOfAnRtx5090) {
  REQUIRE_TEST_DATA();
  for (const auto& [flag, bits] : {std::pair{"auto", 16}, {"8", 8}, {"4", 4}}) {
    SCOPED_TRACE(flag);
    const std::string text =
        explain({large_config(), "--device", "rtx5090", "--json", "--activation-bits", flag,
                 "--max-model-len", "32768", "--gpu-memory-utilization", "0.88"});
    EXPECT_THAT(text, AllOf(Not(HasSubstr("has no FP")), Not(HasSubstr("is written yet"))));
    const json report = json::parse(text);
    EXPECT_TRUE(report["memory"]["fits"]);
    int mlps = 0;
    for (const json& layer : report["layers"]) {
      if (!layer["name"].get<std::string>().starts_with("mlp.")) continue;
      ++mlps;
      EXPECT_EQ(layer["kernels"].back()["matrix_unit"], "fp4");
      EXPECT_EQ(layer["kernels"].back()["activation_bits"], bits);
    }
    EXPECT_EQ(mlps, 2);
  }
  EXPECT_THAT(explain({large_config(), "--device", "h100"}), HasSubstr("has no FP4 matrix units"));
}

TEST(Explain, FitsLlama70bOnOneAmdDieWithItsWeightsPacked) {
  for (const char* card : {"mi250", "mi300x"}) {
    SCOPED_TRACE(card);
    const json report = plan({config("llama-70b-nvfp4"), "--device", card});
    EXPECT_EQ(report["memory"]["fits"], true);
    EXPECT_GE(report["memory"]["max_model_len"], 8192);
    // 68.45 billion weights of 4.5 bits, and two BF16 tables of 2.10 GB.
    EXPECT_NEAR(report["memory"]["weights_bytes"], 42.7e9, 0.3e9);
    EXPECT_THAT(report["notes"].dump(),
                AllOf(HasSubstr("has no FP4 matrix units"), HasSubstr("weights stay packed")));
    for (const json& layer : report["layers"]) {
      if (layer["op"] != "linear" && layer["op"] != "attention") continue;
      ASSERT_FALSE(layer["kernels"].empty());
      for (const json& kernel : layer["kernels"]) EXPECT_THAT(kernel["name"], HasSubstr("mfma"));
    }
  }
}

TEST(Explain, FitsTheAwqModelsOnAnRtx5090WithGraphsAndTunedKernels) {
  for (const char* name : {"qwen3.5-27b-awq", "qwen3.5-35b-a3b-awq"}) {
    SCOPED_TRACE(name);
    const json report = plan({config(name), "--device", "rtx5090"});
    EXPECT_EQ(report["memory"]["fits"], true);
    EXPECT_GT(report["memory"]["graphs_bytes"], 0);
    EXPECT_GE(report["memory"]["max_model_len"], 8192);
    for (const json& layer : report["layers"]) {
      ASSERT_FALSE(layer["kernels"].empty());
      for (const json& kernel : layer["kernels"]) {
        EXPECT_THAT(kernel["name"], Not(HasSubstr("plain"))) << layer["name"];
      }
    }
  }
}

TEST(Explain, PlansTheFusedMixtureOnEveryGpu) {
  REQUIRE_TEST_DATA();
  const std::string model =
      testing::test_data() / "checkpoint-configs/nvidia--Qwen3.6-35B-A3B-NVFP4";
  for (const std::string_view card : gpu_names()) {
    SCOPED_TRACE(card);
    const json layers = plan({model, "--device", std::string(card)})["layers"];
    const auto gate_up = std::find_if(layers.begin(), layers.end(), [](const json& layer) {
      return layer["op"] == "expert_linear";
    });
    ASSERT_FALSE(gate_up->at("fusions").empty());
    EXPECT_EQ(gate_up->at("fusions")[0]["min_rows"], 1);
    EXPECT_EQ(gate_up->at("fusions")[0]["layers"].size(), 3U);
  }
}

TEST(Explain, MultipliesAnFp8CacheInFp8OnlyWithTheFlagAndTheUnits) {
  const auto in_prefill = [](const char* card, const char* cache, const char* bits) -> std::string {
    const json report = plan({config("qwen3.5-27b-awq"), "--device", card, "--kv-cache-dtype",
                              cache, "--activation-bits", bits});
    for (const json& layer : report["layers"]) {
      if (layer["op"] == "attention") return layer["kernels"].back()["name"];
    }
    return "";
  };
  EXPECT_EQ(in_prefill("rtx4090", "fp8", "8"), "attention_mma_fp8");
  EXPECT_EQ(in_prefill("rtx5090", "fp8", "4"), "attention_mma_fp8");
  EXPECT_EQ(in_prefill("mi300x", "fp8", "8"), "attention_mfma_fp8");
  EXPECT_EQ(in_prefill("b200", "fp8", "8"), "attention_mma");
  EXPECT_EQ(in_prefill("rtx4090", "fp8", "auto"), "attention_mma");
  EXPECT_EQ(in_prefill("rtx4090", "bfloat16", "8"), "attention_mma");
  EXPECT_EQ(in_prefill("rtx3090", "fp8", "8"), "attention_mma");
}

TEST(Explain, ComputesCeilingsFromTheGpusPeaks) {
  REQUIRE_TEST_DATA();
  // A step reads 17.61 GB of weights and 0.19 of state. A token takes 48.7 GFLOP in its linear
  // layers, and 1.6 in attention.
  const json ceilings = plan({large_config(), "--device", "rtx3090"})["ceilings"];
  EXPECT_NEAR(ceilings["decode_tokens_per_second"], 936 / 17.8, 0.5);
  EXPECT_NEAR(ceilings["prefill_tokens_per_second"], 71.2e3 / 50.3, 15);
  EXPECT_THAT(explain({large_config(), "--device", "rtx3090"}),
              HasSubstr("Computed ceilings: 53 tokens/s"));
  EXPECT_EQ(plan({small_model(), "--device", "cpu"})["ceilings"], nullptr);
}

TEST(Explain, DescribesExperts) {
  const std::string model = config("qwen3.5-35b-a3b-awq");
  EXPECT_THAT(explain({model, "--device", "h100", "--verbose"}),
              AllOf(HasSubstr("mlp.experts.down_proj (39 layers): INT4 W4A16 by 128 with zero "
                              "points, 2048 x 512, 8 of 256 experts for each token"),
                    HasSubstr("FP16, 2048 x 512, 8 of 256 experts and the shared one for each"),
                    HasSubstr("mlp.shared_expert.down_proj (39 layers): FP16")));
  const json layers = plan({model, "--device", "cpu"})["layers"];
  const auto route = std::find_if(layers.begin(), layers.end(),
                                  [](const json& layer) { return layer["op"] == "route"; });
  ASSERT_NE(route, layers.end());
  EXPECT_EQ(route->at("experts"), json({{"routed", 256}, {"chosen", 8}, {"shared", true}}));
}

TEST(Explain, NamesTheFlagsThatWouldHelp) {
  REQUIRE_TEST_DATA();
  EXPECT_THAT(explain({large_config(), "--device", "h100", "--activation-bits", "16", "--verbose"}),
              AllOf(HasSubstr("[flag]"), HasSubstr("--activation-bits 8 would run")));
  EXPECT_THAT(explain({large_config(), "--device", "rtx4090", "--max-model-len", "256K"}),
              AllOf(HasSubstr("It does not fit"), HasSubstr("would fit with --max-model-len")));
}

TEST(Explain, AnswersFirstAndInFortyLines) {
  for (const char* name : {"llama-70b-nvfp4", "qwen3.5-35b-a3b-awq"}) {
    for (const char* card : {"rtx4090", "dgx-spark", "mi300x"}) {
      SCOPED_TRACE(format_text("{} on {}", name, card));
      const std::string summary = explain({config(name), "--device", card});
      const std::vector<std::string> lines = split(trimmed(summary), '\n');
      EXPECT_LE(lines.size(), 40);
      const json memory = plan({config(name), "--device", card})["memory"];
      EXPECT_THAT(lines.at(2),
                  ::testing::StartsWith(memory["fits"] == true
                                            ? format_text("It fits, with a context of {} tokens",
                                                          memory["max_model_len"].get<int>())
                                            : "It does not fit"));
      EXPECT_THAT(summary, AllOf(HasSubstr("\n  weights "), HasSubstr("\n  attention, "),
                                 Not(HasSubstr("[slower]"))));
    }
  }
}

TEST(Explain, TheAdvisedFlagGivesTheContextThatItPromises) {
  REQUIRE_TEST_DATA();
  for (const char* card : {"rtx4090", "rx7900xtx"}) {
    SCOPED_TRACE(card);
    const json before = plan({large_config(), "--device", card});
    const std::string advice = before["advice"];
    const std::vector<std::string> words = split(advice, ' ');
    const int context =
        plan({large_config(), "--device", card, words[0], words[1]})["memory"]["max_model_len"];
    EXPECT_GT(context, 1.25 * before["memory"]["max_model_len"].get<int>());
    EXPECT_THAT(advice, HasSubstr(format_text("a context of {} tokens", context)));
    EXPECT_THAT(explain({large_config(), "--device", card}), HasSubstr(advice));
  }
}

TEST(Explain, AdvisesNoFlagThatTheUserHasSet) {
  REQUIRE_TEST_DATA();
  const auto advice = [](std::vector<std::string> flags) {
    flags.insert(flags.end(), {large_config(), "--device", "rtx4090"});
    return plan(flags)["advice"].dump();
  };
  EXPECT_THAT(advice({}), HasSubstr("--kv-cache-dtype nvfp4"));
  // Without speculation this kernel could not be forced, which must not fail the plan that has it.
  EXPECT_THAT(advice({"--kernel", "draft_input=draft_input"}), HasSubstr("--kv-cache-dtype nvfp4"));
  EXPECT_THAT(advice({"--kv-cache-dtype", "fp8"}), HasSubstr("--gpu-memory-utilization"));
  EXPECT_THAT(advice({"--max-model-len", "32K"}), HasSubstr("--activation-bits 8 would run"));
  EXPECT_EQ(advice({"--max-model-len", "32K", "--activation-bits", "4"}), "null");
}

TEST(Explain, FailsWithTheReason) {
  const std::span<const KernelInfo> catalog = cuda_kernels();
  const auto hopper = std::ranges::find_if(
      catalog, [](const KernelInfo& kernel) { return (kernel.needs & kWgmma) != 0; });
  ASSERT_NE(hopper, catalog.end());
  const std::string forced = format_text("{}={}", hopper->op, hopper->name);
  EXPECT_THAT(explain({small_model(), "--device", "a100", "--kernel", forced}),
              AllOf(HasSubstr("failed: "), HasSubstr("has no wgmma")));
  EXPECT_THAT(explain({small_model(), "--device", "rtx9090"}),
              AllOf(HasSubstr("failed: "), HasSubstr("rtx5090")));
}

}  // namespace
}  // namespace nybble::cli
