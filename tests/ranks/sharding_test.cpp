// A model on several ranks gives what it gives on one, or is refused by name.
#include <algorithm>
#include <map>

#include "engine/startup/model_spec.h"
#include "ranks/ranked.h"

namespace nybble::testing {
namespace {

using nlohmann::json;
using ::testing::AllOf;
using ::testing::HasSubstr;

std::string as_test_name(std::string name) {
  std::ranges::replace(name, '-', '_');
  return name;
}

std::vector<std::string> fixtures_with_logprobs() {
  std::vector<std::string> names;
  for (const auto& folder : std::filesystem::directory_iterator(fixture(""))) {
    if (exists(folder.path() / "expected.json")) names.push_back(folder.path().filename());
  }
  return names;
}

const std::map<std::string, std::string> kTooNarrow = {
    {"block-fp8", "self_attn has 1 head to share"},
    {"modelopt-fp8-block", "self_attn has 1 head to share"},
    {"gptq-act-order", "o_proj has reordered columns (act-order)"},
    {"qwen35-moe-awq", "linear_attn has 1 head to share"},
    {"qwen35-moe-modelopt", "linear_attn has 1 head to share"},
    {"qwen35-moe-vision", "linear_attn has 1 head to share"},
    {"qwen35-nvfp4", "linear_attn has 1 head to share"},
    {"qwen35-vision", "linear_attn has 1 head to share"},
    {"qwen4", "linear_attn has 1 head to share"},
    {"qwen4-nvfp4", "linear_attn has 1 head to share"},
    {"qwen35-yarn", "linear_attn has 1 head to share"}};

class TwoRanks : public ::testing::TestWithParam<std::string> {};

// Ranks add in another order, and each rounds its own part of an expert's output. That is rounding
// like any other, so the fixture's own bounds hold against transformers, and against one rank.
TEST_P(TwoRanks, MatchTransformersAndOneRank) {
  const json expected = json_at(fixture(GetParam()) / "expected.json");
  EngineOptions options = options_for(fixture(expected.value("model", GetParam())));
  options.hf_overrides = expected.value("hf_overrides", json::object()).dump();
  if (const auto narrow = kTooNarrow.find(GetParam()); narrow != kTooNarrow.end()) {
    EXPECT_THAT(error_of([&] { Engine(on_ranks(options, 2)); }),
                AllOf(HasSubstr(narrow->second), HasSubstr("--tensor-parallel-size")));
    return;
  }
  const Request request = greedy(expected["ids"], 0);
  Engine one(on_ranks(options, 1));
  const WatchedRanks two(on_ranks(options, 2));
  const json bound = json_at(fixture("accuracy.json")).at(GetParam());
  for (const std::vector<double>& reference :
       {expected["logprobs"].get<std::vector<double>>(), prompt_logprobs(one, request)}) {
    const LogprobError error = logprob_error(*two.engine, request, reference);
    EXPECT_LE(error.mean, bound.at("mean").get<double>());
    EXPECT_LE(error.worst, bound.at("worst").get<double>());
  }
}

INSTANTIATE_TEST_SUITE_P(All, TwoRanks, ::testing::ValuesIn(fixtures_with_logprobs()),
                         [](const auto& test) { return as_test_name(test.param); });

// A fixture's config with more heads and odd widths, and with dummy weights.
struct Widened {
  const char* name;
  const char* changes;
  KvFormat cache = kBf16Kv;
  double rounding = 0.0035;  // less where the layers weigh less
};

constexpr Widened kWidened[] = {
    {"llama-nvfp4", R"({"num_attention_heads": 14, "num_key_value_heads": 2, "head_dim": 32})",
     kFp8Kv},
    {"qwen2", R"({"num_attention_heads": 16, "num_key_value_heads": 8})", kNvfp4Kv},
    {"qwen3-tied-nvfp4", R"({"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 32})"},
    {"awq", R"({"num_attention_heads": 16, "num_key_value_heads": 4, "intermediate_size": 1152})"},
    {"block-fp8",
     R"({"num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 1152})"},
    {"qwen3-moe-nvfp4", R"({"num_attention_heads": 8, "moe_intermediate_size": 144})"},
    {"qwen35-nvfp4",
     R"({"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_key_heads": 4,
         "linear_num_value_heads": 12})"},
    {"qwen35-moe-modelopt",
     R"({"num_attention_heads": 8, "linear_num_key_heads": 8, "linear_num_value_heads": 8,
         "moe_intermediate_size": 128, "shared_expert_intermediate_size": 272})"},
    {"qwen4-nvfp4",
     R"({"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_key_heads": 2,
         "linear_num_value_heads": 8, "moe_intermediate_size": 768,
         "shared_expert_intermediate_size": 768})",
     kBf16Kv, 0.0005},
    {"gpt-oss-mxfp4",
     R"({"num_attention_heads": 16, "num_key_value_heads": 2, "intermediate_size": 288})"},
    {"gemma4-moe-nvfp4",
     R"({"num_attention_heads": 8, "num_key_value_heads": 8, "moe_intermediate_size": 176})"},
    {"nemotron-nvfp4",
     R"({"num_attention_heads": 8, "n_groups": 8, "mamba_num_heads": 16, "moe_intermediate_size": 144,
         "moe_shared_expert_intermediate_size": 208})"},
    {"nemotron-latent",
     R"({"num_attention_heads": 8, "n_groups": 8, "mamba_num_heads": 16, "moe_intermediate_size": 384,
         "moe_shared_expert_intermediate_size": 208, "n_routed_experts": 24,
         "num_experts_per_tok": 22, "routed_scaling_factor": 400})"},
    {"inkling2-nvfp4",
     R"({"num_attention_heads": 8, "swa_num_attention_heads": 16, "intermediate_size": 1152})"},
    {"muse-glimmer-nvfp4", R"({"num_attention_heads": 16, "num_key_value_heads": 2})"},
};

EngineOptions widened_options(const Widened& model) {
  json changes = {{"hidden_size", 512}, {"intermediate_size", 400}, {"vocab_size", 1003}};
  changes.merge_patch(json::parse(model.changes));
  if (json_at(fixture(model.name) / "config.json").contains("text_config"))
    changes = {{"text_config", changes}};
  // A head that is a mixture's dummy embedding would have huge logits.
  changes["tie_word_embeddings"] =
      std::string_view(model.name).find("tied") != std::string_view::npos;
  EngineOptions options = options_for(fixture(model.name));
  options.hf_overrides = changes.dump();
  options.dummy_weights = true;
  options.kv_format = model.cache;
  options.max_num_seqs = 2;
  return options;
}

// A mixture's dummy embedding would drown its layers, so each is scaled to the others' size. The
// rank's term of all-reduce number `lost` is zeros.
WrappedBackend::Interceptor with_small_embedding(bool has_experts, int lost = -1) {
  return [=](std::string_view, const OpArgs& args, const auto& launch) mutable {
    if (const auto* sum = std::get_if<AllReduceArgs>(&args); sum != nullptr && lost-- == 0)
      std::fill_n(static_cast<float*>(sum->branch), sum->num_tokens * sum->stride, 0.0F);
    launch();
    const auto* embed = std::get_if<EmbedArgs>(&args);
    for (int row = 0; has_experts && embed != nullptr && row < embed->num_tokens; ++row) {
      for (int k = 0; k < embed->table->desc.size_k; ++k)
        embed->residual[row * embed->stride + k] /= 1024;
    }
  };
}

class ManyRanks : public ::testing::TestWithParam<Widened> {};

// By the median, since a rounding may send a token to another expert.
TEST_P(ManyRanks, MatchOneRankUntilATermIsLost) {
  const double rounding = GetParam().rounding;
  const EngineOptions options = widened_options(GetParam());
  const bool has_experts = ModelSpec(options.model, options).needs().offloadable.has_value();
  const auto scores = [&](const WatchedRanks& ranks, int lost = -1) {
    for (WrappedBackend* backend : ranks.backends)
      backend->intercept =
          with_small_embedding(has_experts, backend == ranks.backends.back() ? lost : -1);
    return prompt_logprobs(*ranks.engine, greedy(random_prompt(40, 1), 0));
  };
  const std::vector<double> expected = scores(WatchedRanks(on_ranks(options, 1)));
  const auto median_error = [&](std::vector<double> errors) {
    for (size_t i = 0; i < expected.size(); ++i)
      errors.at(i) = std::abs(errors.at(i) - expected[i]);
    std::ranges::sort(errors);
    std::printf("  median error %.4f\n", errors[errors.size() / 2]);
    return errors[errors.size() / 2];
  };
  for (const int ranks : {3, 4, 8}) {
    SCOPED_TRACE(ranks);
    const WatchedRanks many(on_ranks(options, ranks));
    EXPECT_LT(median_error(scores(many)), rounding);
    if (ranks < 8) continue;
    for (const int lost : {0, 1, 2}) EXPECT_GT(median_error(scores(many, lost)), rounding) << lost;
  }
}

INSTANTIATE_TEST_SUITE_P(All, ManyRanks, ::testing::ValuesIn(kWidened),
                         [](const auto& test) { return as_test_name(test.param.name); });

TEST(Shares, MakeUpTheWholeModelAndLittleMore) {
  const auto weight_bytes = [](const ModelSpec& spec) {
    size_t bytes = 0;
    for (const Weight& weight : spec.graph().weights()) bytes += weight.desc.stored_bytes();
    return bytes;
  };
  const auto folder = fixture("configs/llama-70b-nvfp4");
  const EngineOptions options{.dummy_weights = true};
  const ModelSpec whole(folder, on_ranks(options, 1));
  for (const int ranks : {2, 4, 8}) {
    const ModelSpec first(folder, on_ranks(options, ranks));
    size_t sum = weight_bytes(first);
    for (int rank = 1; rank < ranks; ++rank) sum += weight_bytes(ModelSpec(first, rank));
    EXPECT_EQ(sum, weight_bytes(whole));
    EXPECT_LT(weight_bytes(first), 1.01 * weight_bytes(whole) / ranks);
    EXPECT_EQ(ranks * first.needs().kv_bytes_per_token(), whole.needs().kv_bytes_per_token());
  }
}

TEST(Shares, NarrowExpertsAreSharedOutWhole) {
  const auto folder = fixture("configs/qwen3.5-35b-a3b-awq");
  const auto first_experts = [&](int ranks, int rank) {
    const ModelSpec first(folder, on_ranks({.dummy_weights = true}, ranks));
    const ModelSpec spec(first, rank);
    return std::ranges::find_if(spec.needs().operations,
                                [](const Operation& operation) {
                                  return operation.problem.is<ExpertLinearProblem>();
                                })
        ->problem.as<ExpertLinearProblem>();
  };
  EXPECT_EQ(first_experts(4, 3).weight.part_sizes[0], 128);
  EXPECT_EQ(first_experts(4, 3).route.routed, 256);
  EXPECT_EQ(first_experts(8, 3).weight.part_sizes[0], 512);
  EXPECT_EQ(first_experts(8, 3).weight.experts, 32);
  EXPECT_EQ(first_experts(8, 3).route.before, 96);
}

TEST(Shares, WhatIsTooNarrowIsRefusedByName) {
  const auto refusal = [](const char* name, const char* changes) {
    EngineOptions options = on_ranks(options_for(fixture(name)), 4);
    options.dummy_weights = true;
    options.hf_overrides = changes;
    return error_of([&] { Engine engine(options); });
  };
  EXPECT_THAT(refusal("qwen3-nvfp4", "{}"),
              HasSubstr("model.layers.0.self_attn has 2 heads to share, too few for 4 ranks"));
  EXPECT_THAT(refusal("llama-nvfp4", R"({"intermediate_size": 48})"),
              HasSubstr("mlp.down_proj has 48 inputs in NVFP4"));
  EXPECT_THAT(refusal("nemotron", "{}"), HasSubstr("mixer has 2 groups of heads"));
  EXPECT_THAT(refusal("block-fp8", R"({"num_attention_heads": 12, "head_dim": 64})"),
              AllOf(HasSubstr("o_proj is FP8"), HasSubstr("inputs 192 to 383 do not fall on")));
}

}  // namespace
}  // namespace nybble::testing
