// Whole models against transformers.
#include <nlohmann/json.hpp>

#include <cmath>
#include <fstream>

#include "engine/harness.h"

namespace nybble::testing {
namespace {

using nlohmann::json;

json read_json(const std::filesystem::path& path) { return json::parse(std::ifstream(path)); }

EngineOptions exact_options(const std::filesystem::path& folder) {
  EngineOptions options = options_for(folder);
  options.activation_bits = 16;
  options.kv_type = KvType::bf16;
  return options;
}

double mean_error(const EngineOptions& options, const json& expected) {
  Engine engine(options);
  return mean_logprob_error(engine, expected["ids"], expected["logprobs"],
                            std::ssize(expected["ids"]));
}

json sample_expectations() { return read_json(test_data() / "sample-checkpoint/expected.json"); }

TEST(SampleCheckpoint, MatchesTransformersAt16Bits) {
  REQUIRE_TEST_DATA();
  EXPECT_LT(mean_error(exact_options(sample_checkpoint()), sample_expectations()), 0.03);
}

TEST(SampleCheckpoint, FollowsItsFp8CacheByDefault) {
  REQUIRE_TEST_DATA();
  const EngineOptions options = options_for(sample_checkpoint());
  EXPECT_EQ(Engine(options).info().work.kv_bytes_per_token, 2 * 256);
  EXPECT_LT(mean_error(options, sample_expectations()), 0.03);
}

TEST(SampleCheckpoint, ContinuesGreedilyAsTransformersDoes) {
  REQUIRE_TEST_DATA();
  const json expected = sample_expectations();
  const std::vector<Token> ids = expected["ids"];
  const std::vector<Token> continuation = expected["greedy_after_70"];
  Engine engine(exact_options(sample_checkpoint()));
  const RequestOutput result =
      run(engine, greedy({ids.begin(), ids.begin() + 70}, continuation.size()));
  EXPECT_EQ(result.tokens, continuation);
  EXPECT_EQ(result.text, engine.tokenizer()->decode(continuation, true));
}

std::vector<std::string> fixture_names() {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(fixture(""))) {
    if (exists(entry.path() / "config.json")) names.push_back(entry.path().filename());
  }
  return names;
}

class Fixture : public ::testing::TestWithParam<std::string> {};

TEST_P(Fixture, MatchesTransformersAt16Bits) {
  const auto folder = fixture(GetParam());
  EXPECT_LT(mean_error(exact_options(folder), read_json(folder / "expected.json")), 0.04);
}

INSTANTIATE_TEST_SUITE_P(All, Fixture, ::testing::ValuesIn(fixture_names()), [](const auto& info) {
  std::string name = info.param;
  std::replace_if(
      name.begin(), name.end(), [](char c) { return c == '-' || c == '.'; }, '_');
  return name;
});

}  // namespace
}  // namespace nybble::testing
