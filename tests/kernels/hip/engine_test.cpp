// Whole models on the emulator of each GPU, against transformers.
#include <nlohmann/json.hpp>

#include <fstream>

#include "engine/harness.h"
#include "kernels/hip/emulator.h"

namespace nybble::testing {
namespace {

using nlohmann::json;

class EngineOnTheEmulator : public ::testing::TestWithParam<const char*> {
 protected:
  static Engine start(const std::filesystem::path& folder, bool at_16_bits,
                      std::vector<std::string> forced = {}) {
    EngineOptions options = options_for(folder);
    options.forced_kernels = std::move(forced);
    if (at_16_bits) {
      options.activation_bits = 16;
      options.kv_format = kBf16Kv;
    }
    options.max_num_seqs = 1;
    options.max_num_batched_tokens = 128;
    options.kv_cache_bytes = 4 << 20;
    return {options, gpu::amd::open_emulator(GetParam())};
  }
};

// With the checkpoint's own precision: an FP8 cache and, on an MI300X, FP8 GEMMs where they pay.
TEST_P(EngineOnTheEmulator, RunsTheSampleCheckpoint) {
  const json expected = json::parse(std::ifstream(sample_checkpoint() / "expected.json"));
  Engine engine = start(sample_checkpoint(), false);
  EXPECT_LT(mean_logprob_error(engine, expected["ids"], expected["logprobs"], 70), 0.03);

  const std::vector<Token> ids = expected["ids"];
  std::vector<Token> continuation = expected["greedy_after_70"];
  continuation.resize(4);
  EXPECT_EQ(run(engine, greedy({ids.begin(), ids.begin() + 70}, 4)).tokens, continuation);
}

// The first prompt's kernel saves the state before its last token, and the second prompt goes on
// from there with other tokens.
TEST_P(EngineOnTheEmulator, ResumesFromTheSnapshotOfAShortPrompt) {
  const auto folder = fixture("mtp/dense");
  const std::vector<Token> ids = fixture_tokens("mtp/dense");
  Request first = greedy({ids.begin(), ids.begin() + 21}, 1);
  first.prompt.back() = ids.front();
  const Request second = greedy({ids.begin(), ids.begin() + 22}, 3);
  Engine engine = start(folder, true, {"gated_delta=gated_delta_recurrent"});
  run(engine, first);
  const RequestOutput resumed = run(engine, second);
  EXPECT_EQ(resumed.cached_tokens, 20);

  Engine cpu(options_for(folder));
  const RequestOutput expected = run(cpu, second);
  ASSERT_EQ(resumed.tokens, expected.tokens);
  for (size_t i = 0; i < expected.tokens.size(); ++i) {
    EXPECT_NEAR(resumed.logprobs[i].top.back().logprob, expected.logprobs[i].top.back().logprob,
                0.1);
  }
}

TEST_P(EngineOnTheEmulator, RunsLlamaInNvfp4) {
  const auto folder = fixture("llama-nvfp4");
  Engine engine = start(folder, true);
  const json expected = json::parse(std::ifstream(folder / "expected.json"));
  EXPECT_LT(mean_logprob_error(engine, expected["ids"], expected["logprobs"], 70), 0.04);
}

// The prompt ends in a step of one token, which takes the kernels that decode.
TEST_P(EngineOnTheEmulator, RunsEachFamily) {
  for (const char* name : kFamilyFixtures) {
    EngineOptions options = options_for(fixture(name));
    options.activation_bits = 16;
    options.kv_format = kBf16Kv;
    options.max_num_seqs = 1;
    options.max_num_batched_tokens = 20;
    options.kv_cache_bytes = 4 << 20;
    Engine engine(options, gpu::amd::open_emulator(GetParam()));
    const json expected = json::parse(std::ifstream(fixture(name) / "expected.json"));
    EXPECT_LT(mean_logprob_error(engine, expected["ids"], expected["logprobs"], 22), 0.02) << name;
  }
}

// On a Radeon the tower's weights wait in host memory.
TEST_P(EngineOnTheEmulator, SeesAnImage) {
  for (const char* name : {"qwen35-vision", "gemma4-vision", "gemma4-unified-vision"}) {
    Engine engine = start(fixture(name), true);
    EXPECT_LT(first_image_error(engine, name).mean, 0.04) << name;
  }
}

// A token at a time, each mixture takes two launches.
TEST_P(EngineOnTheEmulator, DecodesAMixtureOfExperts) {
  const auto folder = fixture("qwen35-moe-modelopt");
  const std::vector<Token> ids = json::parse(std::ifstream(folder / "expected.json"))["ids"];
  const Request request = greedy({ids.begin(), ids.begin() + 6}, 4);
  const bool is_cdna = gpu::kWaveLanes == 64;
  Engine engine = start(
      folder, true, {is_cdna ? "expert_linear=expert_mfma_direct" : "expert_linear=expert_dot"});
  Engine cpu(options_for(folder));
  EXPECT_EQ(run(engine, request).tokens, run(cpu, request).tokens);
}

// The prompt's experts are streamed, and then each step fetches its own.
TEST_P(EngineOnTheEmulator, OffloadsExperts) {
  EngineOptions options = options_for(fixture("qwen35-moe-modelopt"));
  options.max_num_seqs = 1;
  options.max_num_batched_tokens = 64;
  options.kv_cache_bytes = 4 << 20;
  options.prefix_caching = false;
  expect_offloading_changes_nothing(options, 50,
                                    [] { return gpu::amd::open_emulator(GetParam()); });
}

TEST_P(EngineOnTheEmulator, VerifiesDraftsFromTheMtpLayer) {
  const auto folder = fixture("mtp/dense");
  const std::vector<Token> ids = json::parse(std::ifstream(folder / "expected.json"))["ids"];
  Request request = greedy({ids.begin(), ids.begin() + 9}, 12);
  Engine engine = start(folder, true);
  engine.fix_drafts(FixedDrafts{.whole_vocabulary = true});
  Engine cpu(options_for(folder));
  EXPECT_EQ(run(engine, request).tokens, run(cpu, request).tokens);
  EXPECT_GT(engine.stats().drafts.accepted, 3);
}

INSTANTIATE_TEST_SUITE_P(Card, EngineOnTheEmulator, ::testing::ValuesIn(gpu::amd::emulated_gpus()),
                         [](const auto& gpu_name) { return gpu_name.param; });

}  // namespace
}  // namespace nybble::testing
