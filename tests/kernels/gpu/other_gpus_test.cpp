// Kernels in emulation, and the engine under the plans of GPUs that are not here.
#include "kernels/gpu/other_gpus.h"

#include <nlohmann/json.hpp>

#include <fstream>

#include "checkpoint/checkpoint.h"
#include "engine/harness.h"
#include "kernels/catalog/layouts.h"
#include "kernels/catalog/named_gpus.h"
#include "kernels/expect_conformance.h"

namespace nybble::testing {
namespace {

using nlohmann::json;

std::unique_ptr<Backend> open_gpu(std::string_view name) {
  return gpu::open_as(find_named_gpu(name).value_or(DeviceInfo{}));
}

json read_json(const std::filesystem::path& path) { return json::parse(std::ifstream(path)); }

// The kernels that Hopper lacks. The emulator takes the rest of an RTX 5090's too, which `nybble
// selftest` covers on a GPU. The portable kernels run at 32 lanes here, and at 64 in ../hip.
std::vector<std::string> emulated_kernels() {
  std::vector<std::string> names;
  for (const KernelInfo& kernel : cuda_kernels()) {
    if ((kernel.needs & (kFp4Units | kScaledMma | kFp8Mma)) != 0 ||
        (gpu::is_emulator() && (kernel.needs & kWgmma) == 0)) {
      names.emplace_back(kernel.name);
    }
  }
  return names;
}

class Emulated : public ::testing::TestWithParam<std::string> {};

// compute-sanitizer takes the quick cases too.
TEST_P(Emulated, Conforms) {
  const bool quick = gpu::is_emulator() || std::getenv("NYBBLE_QUICK") != nullptr;
  expect_conformance(*open_gpu("rtx5090"), {.filter = GetParam() + "/", .quick = quick});
}

INSTANTIATE_TEST_SUITE_P(Kernel, Emulated, ::testing::ValuesIn(emulated_kernels()),
                         [](const auto& kernel) { return kernel.param; });

EngineOptions options_at(const std::filesystem::path& folder, std::optional<int> bits) {
  EngineOptions options = options_for(folder);
  options.activation_bits = bits;
  options.kv_format = kBf16Kv;
  options.max_num_seqs = 1;
  options.max_num_batched_tokens = 256;
  options.kv_cache_bytes = 8 << 20;
  return options;
}

// Layers as small as these would never be given SM120's own kernels.
Engine start_under(std::string_view gpu_name, EngineOptions options,
                   std::vector<std::string> on_sm120) {
  if (gpu_name == "rtx5090") options.forced_kernels = std::move(on_sm120);
  return {options, open_gpu(gpu_name)};
}

double mean_error(Engine engine, const json& expected) {
  const int tokens = gpu::is_emulator() ? 40 : static_cast<int>(expected["ids"].size());
  return mean_logprob_error(engine, expected["ids"], expected["logprobs"], tokens);
}

class UnderThePlanOf : public ::testing::TestWithParam<const char*> {};

TEST_P(UnderThePlanOf, TheSampleCheckpointGivesItsExpectedValues) {
  const json expected = read_json(sample_checkpoint() / "expected.json");
  EXPECT_LT(mean_error(start_under(GetParam(), options_at(sample_checkpoint(), 16),
                                   {"linear=linear_fp4x3"}),
                       expected),
            0.03);
  if (gpu::is_emulator()) return;

  Engine engine = start_under(GetParam(), options_at(sample_checkpoint(), std::nullopt),
                              {"linear=linear_fp4x3", "linear=linear_fp8_mma"});
  const std::vector<Token> ids = expected["ids"];
  EXPECT_LT(mean_logprob_error(engine, ids, expected["logprobs"], std::ssize(ids)), 0.03);
  const std::vector<Token> continuation = expected["greedy_after_70"];
  EXPECT_EQ(run(engine, greedy({ids.begin(), ids.begin() + 70}, std::ssize(continuation))).tokens,
            continuation);
}

TEST_P(UnderThePlanOf, TheFixturesGiveTheirExpectedValues) {
  const std::pair<const char*, std::vector<std::string>> fixtures[] = {
      {"qwen35-moe-modelopt", {"linear=linear_fp4x3", "expert_linear=expert_fp4x3"}},
      {"llama-nvfp4", {"linear=linear_fp4x3"}},
      {"qwen35-moe-awq", {}},
      {"awq", {}},
      {"block-fp8", {}}};
  for (const auto& [name, on_sm120] : fixtures) {
    const json expected = read_json(fixture(name) / "expected.json");
    EXPECT_LT(
        mean_error(start_under(GetParam(), options_at(fixture(name), 16), on_sm120), expected),
        0.04)
        << name;
    if (gpu::is_emulator()) break;
  }
}

TEST_P(UnderThePlanOf, EachFamilyGivesItsExpectedValues) {
  for (const char* name : kFamilyFixtures) {
    EXPECT_LT(mean_error(start_under(GetParam(), options_at(fixture(name), 16), {}),
                         read_json(fixture(name) / "expected.json")),
              0.02)
        << name;
  }
}

// On the GeForce cards the tower's weights wait in host memory.
TEST_P(UnderThePlanOf, ImagesGiveTheirExpectedValues) {
  for (const char* name : {"idefics3", "qwen35-vision", "qwen35-moe-vision", "qwen4",
                           "gemma4-vision", "gemma4-unified-vision"}) {
    if (gpu::is_emulator() && std::string_view(name).starts_with("qwen")) continue;
    EngineOptions options = options_at(fixture(name), 16);
    options.max_model_len = 256;
    Engine engine = start_under(GetParam(), options, {});
    EXPECT_LT(gpu::is_emulator()
                  ? first_image_error(engine, name).mean
                  : mean_logprob_error(engine, image_request(name, 0), image_logprobs(name)),
              0.04)
        << name;
  }
}

TEST_P(UnderThePlanOf, OffloadedExpertsGiveTheSameBits) {
  for (const char* name : {"qwen35-moe-modelopt", "qwen35-moe-awq", "mtp/moe", "inkling2-nvfp4"}) {
    EngineOptions options = options_at(fixture(name), 16);
    options.prefix_caching = false;
    if (GetParam() == std::string("rtx5090") && name == std::string("qwen35-moe-modelopt")) {
      options.forced_kernels = {"expert_linear=expert_fp4x3"};
    }
    expect_offloading_changes_nothing(options, gpu::is_emulator() ? 50 : 200,
                                      [] { return open_gpu(GetParam()); });
    if (gpu::is_emulator()) break;
  }
}

INSTANTIATE_TEST_SUITE_P(Card, UnderThePlanOf, ::testing::Values("rtx5090", "rtx4090", "a100"),
                         [](const auto& gpu_name) { return gpu_name.param; });

// No other GPU here has its blocks work in pairs.
TEST(LinearVector, SharesTilesBetweenBlocksOnAnH200) {
  if (!gpu::is_emulator()) GTEST_SKIP() << "nybble selftest covers it";
  expect_conformance(*open_gpu("h200"), {.filter = "linear_vector/", .quick = true});
}

// No quick case has scores that move a softmax's base far.
TEST(Fp8Attention, FollowsPeakedScores) {
  expect_conformance(*open_gpu("rtx4090"), {.filter = "attention_mma_fp8/h3x3-d64-fp8-ragged"});
}

// The bound is that of the BF16 products on the same cache, which the sample checkpoint declares.
TEST(Fp8Attention, KeepsTheSampleCheckpointsExpectedValues) {
  EngineOptions options = options_at(sample_checkpoint(), 8);
  options.kv_format = kFp8Kv;
  options.forced_kernels = {"attention=attention_mma_fp8"};
  const json expected = read_json(sample_checkpoint() / "expected.json");
  EXPECT_LT(mean_error({options, open_gpu("rtx4090")}, expected), 0.03);
}

class W4a4 : public ::testing::TestWithParam<const char*> {
 protected:
  const json modelopt = read_json(fixture("llama-nvfp4.w4a4.json"));
};

// On the input that the layer really gets. With 16-bit activations the error would be about 0.1.
TEST_P(W4a4, ALayerMatchesModelOptimizer) {
  const std::vector<float> x = modelopt["layer"]["input"];
  const std::vector<float> expected = modelopt["layer"]["output"];
  const int num_tokens = modelopt["layer"]["tokens"];
  const int size_k = static_cast<int>(x.size()) / num_tokens;
  const int outputs = static_cast<int>(expected.size()) / num_tokens;
  const auto checkpoint = open_checkpoint(fixture("llama-nvfp4"));
  const Matrix matrix{modelopt["layer"]["module"].get<std::string>(), outputs, size_k};
  const HostWeight weight{{checkpoint->describe_matrix(matrix), size_k, {outputs}},
                          {checkpoint->read_matrix(matrix)}};

  const auto backend = open_gpu("rtx5090");
  const KernelInfo& kernel = *std::ranges::find(cuda_kernels(), GetParam(), &KernelInfo::name);
  const size_t scratch_bytes = size_t{128} << 20;
  const DeviceMemory scratch = backend->allocate(scratch_bytes);
  const DeviceMemory tiles = backend->allocate(packed_bytes(kernel.layout, weight.desc));
  const DeviceMemory input = backend->allocate(sizeof(Bf16) * x.size());
  const DeviceMemory output = backend->allocate(sizeof(float) * expected.size());
  const PackedWeight packed =
      backend->pack(weight, kernel.layout, tiles.get(), {scratch.get(), scratch_bytes});
  std::vector<Bf16> halves(x.size());
  std::ranges::transform(x, halves.begin(), to_bf16);
  backend->upload(input.get(), halves.data(), sizeof(Bf16) * x.size());
  (*backend->find_launcher(kernel.name))(
      LinearArgs{&packed, reinterpret_cast<Bf16*>(input.get()), size_k, num_tokens, kF32Output,
                 output.get(), outputs},
      {scratch.get(), scratch_bytes});
  std::vector<float> y(expected.size());
  backend->download(y.data(), output.get(), sizeof(float) * y.size());

  for (size_t i = 0; i < y.size(); ++i) {
    ASSERT_NEAR(y[i], expected[i],
                1e-4 + (kernel.rounds_accumulators ? 0x1p-8 * std::abs(expected[i]) : 0));
  }
}

// Rounding to four bits turns small differences into large ones, so the simulation itself moves
// this far between FP32 and BF16.
TEST_P(W4a4, TheModelIsAsNearModelOptimizerAsThatIsToItself) {
  EngineOptions options = options_at(fixture("llama-nvfp4"), std::nullopt);
  options.forced_kernels = {std::string("linear=") + GetParam()};
  Engine engine(options, open_gpu("rtx5090"));
  const std::vector<Token> ids = modelopt["ids"];
  EXPECT_LT(mean_logprob_error(engine, ids, modelopt["logprobs"], std::ssize(ids)),
            1.25 * modelopt["distance_in_bf16"].get<double>());
}

INSTANTIATE_TEST_SUITE_P(Kernel, W4a4, ::testing::Values("linear_fp4x1", "linear_cublaslt_fp4"),
                         [](const auto& kernel) { return kernel.param; });

}  // namespace
}  // namespace nybble::testing
