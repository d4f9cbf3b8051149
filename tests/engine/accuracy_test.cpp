// Whole models against transformers. Each folder of tests/fixtures with an expected.json is tested,
// by its entry in tests/fixtures/accuracy.json:
//
//   mean, worst  Bounds on the error in log-probability: over all tokens, and at the worst one.
//                They are about 1.25 and 1.5 times what this test prints.
//   mutation     A small fault in what the fixture is for, which must break a bound. It is one of:
//                  config         a JSON merge patch of config.json, or of a variant's hf_overrides
//                  tensor, add    steps in the last place, added to the first `count` elements or
//                  all tensor, swap   two elements that change places
//   mutations    In its place, a list of them: one for each of a family's features.
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <numeric>

#include "checkpoint/safetensors.h"
#include "engine/harness.h"
#include "text/tokenizer.h"

namespace nybble::testing {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

json read_json(const fs::path& path) { return json::parse(std::ifstream(path)); }

EngineOptions exact_options(const fs::path& folder) {
  EngineOptions options = options_for(folder);
  options.activation_bits = 16;
  options.kv_format = kBf16Kv;
  return options;
}

LogprobError error_with(const EngineOptions& options, const json& expected) {
  Engine engine(options);
  return logprob_error(engine, expected["ids"], expected["logprobs"], std::ssize(expected["ids"]));
}

void mutate(const Tensor& tensor, const fs::path& file, const json& mutation) {
  const size_t count = std::reduce(tensor.shape.begin(), tensor.shape.end(), 1L, std::multiplies());
  const size_t width = tensor.bytes.size() / count;
  std::vector<uint64_t> elements(count);
  for (size_t i = 0; i < count; ++i) std::memcpy(&elements[i], &tensor.bytes[i * width], width);

  if (mutation.contains("swap")) {
    std::swap(elements.at(mutation["swap"][0]), elements.at(mutation["swap"][1]));
  } else {
    elements.resize(mutation.value("count", count));
    for (uint64_t& element : elements) element += mutation.at("add").get<uint64_t>();
  }

  std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
  stream.seekp(tensor.bytes.data() - tensor.file->bytes().data());
  for (const uint64_t& element : elements) {
    stream.write(reinterpret_cast<const char*>(&element), static_cast<std::streamsize>(width));
  }
}

class Accuracy : public ::testing::TestWithParam<std::string> {
 protected:
  LogprobError error_after(const json& mutation) const {
    const json expected = read_json(fixture(GetParam()) / "expected.json");
    const TempDir copy;
    fs::copy(fixture(expected.value("model", GetParam())), copy.path());
    for (const auto& file : fs::directory_iterator(copy.path())) {
      if (file.path().extension() != ".safetensors") continue;
      for (const Tensor& tensor : map_safetensors(file)) {
        if (tensor.name == mutation.value("tensor", "")) mutate(tensor, file, mutation);
      }
    }
    json overrides = expected.value("hf_overrides", json::object());
    json config = read_json(copy.path() / "config.json");
    (overrides.empty() ? config : overrides).merge_patch(mutation.value("config", json::object()));
    std::ofstream(copy.path() / "config.json") << config;
    EngineOptions options = exact_options(copy.path());
    options.hf_overrides = overrides.dump();
    return error_with(options, expected);
  }
};

TEST_P(Accuracy, MatchesTransformersUntilItIsMutated) {
  const LogprobError error = error_after(json::object());
  const json table = read_json(fixture("accuracy.json"));
  ASSERT_TRUE(table.contains(GetParam())) << "give it an entry in tests/fixtures/accuracy.json";
  const json& entry = table[GetParam()];
  const LogprobError bound{.mean = entry.at("mean"), .worst = entry.at("worst")};
  EXPECT_LE(error.mean, bound.mean);
  EXPECT_LE(error.worst, bound.worst);

  const bool has_list = entry.contains("mutations");
  for (const json& mutation : has_list ? entry["mutations"] : json::array({entry.at("mutation")})) {
    const LogprobError mutated = error_after(mutation);
    EXPECT_TRUE(mutated.mean > bound.mean || mutated.worst > bound.worst)
        << "the bounds miss " << mutation;
  }
}

std::vector<std::string> fixture_names() {
  std::vector<std::string> names;
  for (const auto& folder : fs::directory_iterator(fixture(""))) {
    if (exists(folder.path() / "expected.json")) names.push_back(folder.path().filename());
  }
  return names;
}

INSTANTIATE_TEST_SUITE_P(All, Accuracy, ::testing::ValuesIn(fixture_names()), [](const auto& test) {
  std::string name = test.param;
  std::ranges::replace(name, '-', '_');
  return name;
});

TEST(SampleCheckpoint, FollowsItsFp8CacheByDefault) {
  const EngineOptions options = options_for(sample_checkpoint());
  EXPECT_EQ(Engine(options).info().work.kv_bytes_per_token, 2 * 256);
  EXPECT_LT(error_with(options, read_json(sample_checkpoint() / "expected.json")).mean, 0.03);
}

TEST(SampleCheckpoint, ContinuesGreedilyAsTransformersDoes) {
  const json expected = read_json(sample_checkpoint() / "expected.json");
  const std::vector<Token> ids = expected["ids"];
  const std::vector<Token> continuation = expected["greedy_after_70"];
  Engine engine(exact_options(sample_checkpoint()));
  const RequestOutput result =
      run(engine, greedy({ids.begin(), ids.begin() + 70}, continuation.size()));
  EXPECT_EQ(result.tokens, continuation);
  const Tokenizer tokenizer(sample_checkpoint() / "tokenizer.json");
  EXPECT_EQ(result.text, tokenizer.decode(continuation, true));
}

}  // namespace
}  // namespace nybble::testing
