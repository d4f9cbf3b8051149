// Accuracy against transformers is tested through the engine, in tests/engine.
#include "models/decoder.h"

#include <cmath>
#include <numeric>

#include "backends/open.h"
#include "support/test_support.h"

namespace nybble {
namespace {

using ::testing::Contains;
using ::testing::IsSupersetOf;
using ::testing::Not;

// Counts reads, and declares another activation precision for some modules: their values stay, but
// they no longer fuse with their neighbours.
class AlteredCheckpoint : public Checkpoint {
 public:
  AlteredCheckpoint(std::unique_ptr<Checkpoint> inner, std::vector<std::string> altered)
      : inner_(std::move(inner)), altered_(std::move(altered)) {}

  std::atomic<int> reads = 0;

  const ModelConfig& config() const override { return inner_->config(); }
  const GenerationDefaults& generation_defaults() const override {
    return inner_->generation_defaults();
  }
  const std::string& prefix() const override { return inner_->prefix(); }
  bool declares_fp8_cache() const override { return inner_->declares_fp8_cache(); }
  WeightFormat describe_matrix(const std::string& module, int rows, int cols) override {
    WeightFormat format = inner_->describe_matrix(module, rows, cols);
    for (const std::string& suffix : altered_) {
      if (module.ends_with(suffix)) format.activation_bits = format.activation_bits == 4 ? 16 : 4;
    }
    return format;
  }
  WeightPart read_matrix(const std::string& module, int rows, int cols) override {
    ++reads;
    return inner_->read_matrix(module, rows, cols);
  }
  std::vector<float> read_floats(const std::string& name,
                                 std::initializer_list<int> shape) override {
    ++reads;
    return inner_->read_floats(name, shape);
  }
  std::optional<KvScales> read_kv_scales(const std::string& module) override {
    inner_->read_kv_scales(module);
    return kv_scales;
  }
  std::vector<SkippedTensors> account_for_tensors() const override {
    return inner_->account_for_tensors();
  }

  std::optional<KvScales> kv_scales;

 private:
  std::unique_ptr<Checkpoint> inner_;
  std::vector<std::string> altered_;
};

// A model on the CPU, where device memory is host memory.
struct TestModel {
  explicit TestModel(const std::filesystem::path& folder, std::vector<std::string> altered = {},
                     KvType kv_type = KvType::bf16)
      : checkpoint(open_checkpoint(folder), std::move(altered)),
        blueprint(checkpoint, kv_type),
        decoder(describe_model(blueprint)) {}

  std::vector<std::string> operation_names() const {
    std::vector<std::string> names;
    for (const Operation& operation : blueprint.needs().operations) names.push_back(operation.name);
    return names;
  }

  const ResidentModel& load() {
    const DeviceInfo& device = backend->device();
    const auto selections = select_kernels(
        blueprint.needs(),
        {.device = device, .catalog = kernels_for(device.kind), .activation_bits = 16});
    const MemoryPlan plan = plan_memory(blueprint.needs(), selections, device,
                                        {backend->free_bytes()}, {kPageTokens, 1});
    memory = backend->allocate(plan.bytes.arena());
    Arena arena(memory.get(), plan.bytes.arena());
    return resident.emplace(blueprint, selections, plan, *backend, arena);
  }

  // Of the tokens 0, 1, 2 and so on.
  std::vector<float> hidden_states() {
    constexpr int kRows = 20;
    std::vector<int32_t> counting(kRows);
    std::iota(counting.begin(), counting.end(), 0);
    const SequenceSpan span{0, kRows, 0, 0, 0};
    const int32_t* ids = counting.data();
    decoder.forward(load(), {kRows, ids, ids, ids, {}, {&span, ids, 1, 0, kRows, kRows}});
    const float* residual = resident->buffer<float>(Buffer::residual);
    return {residual, residual + kRows * blueprint.config().hidden};
  }

  AlteredCheckpoint checkpoint;
  Blueprint blueprint;
  Decoder decoder;
  std::unique_ptr<Backend> backend = open_backend("cpu", 1).backend;
  DeviceMemory memory;
  std::optional<ResidentModel> resident;
};

std::filesystem::path fixture(const std::string& name) {
  return testing::source_dir() / "tests/fixtures" / name;
}

double relative_difference(const std::vector<float>& actual, const std::vector<float>& expected) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

TEST(Decoder, DescribingReadsNoTensorAndFusesEqualFormats) {
  const TestModel model(fixture("llama-nvfp4"));
  EXPECT_EQ(model.checkpoint.reads, 0);
  EXPECT_THAT(model.operation_names(),
              IsSupersetOf({"self_attn.q_proj+k_proj+v_proj", "mlp.gate_proj+up_proj"}));
  EXPECT_THAT(model.operation_names(), Not(Contains("mlp.swiglu")));
}

TEST(Decoder, ATiedHeadHasNoMatrixOfItsOwn) {
  const TestModel model(fixture("llama-tied-fp16"));
  EXPECT_EQ(model.blueprint.matrices().size(), 1 + 4 * model.blueprint.config().layers.size());
}

TEST(Decoder, UnfusedAttentionProjectionsGiveTheSameBits) {
  TestModel split(fixture("llama-nvfp4"), {"q_proj"});
  EXPECT_THAT(split.operation_names(),
              IsSupersetOf({"self_attn.q_proj", "self_attn.k_proj+v_proj"}));
  EXPECT_EQ(split.hidden_states(), TestModel(fixture("llama-nvfp4")).hidden_states());
}

TEST(Decoder, UnfusedDeltaProjectionsGiveTheSameBits) {
  REQUIRE_TEST_DATA();
  TestModel split(testing::sample_checkpoint(), {"in_proj_z", "in_proj_b"});
  EXPECT_THAT(split.operation_names(),
              IsSupersetOf({"linear_attn.in_proj_z", "linear_attn.in_proj_b"}));
  EXPECT_EQ(split.hidden_states(), TestModel(testing::sample_checkpoint()).hidden_states());
}

// The gate and the up projection are each rounded to BF16, by up to 0.4%, before they are joined.
TEST(Decoder, AnUnfusedMlpDiffersByRoundingAlone) {
  TestModel split(fixture("llama-nvfp4"), {"up_proj"});
  EXPECT_THAT(split.operation_names(), Contains("mlp.swiglu"));
  EXPECT_LT(
      relative_difference(split.hidden_states(), TestModel(fixture("llama-nvfp4")).hidden_states()),
      0.02);
}

TEST(Decoder, AnFp8CacheTakesTheCheckpointsScalesAndCountsLayersWithout) {
  TestModel unscaled(fixture("llama-nvfp4"), {}, KvType::e4m3);
  EXPECT_EQ(unscaled.load().unscaled_caches(), unscaled.blueprint.config().layers.size());

  TestModel scaled(fixture("llama-nvfp4"), {}, KvType::e4m3);
  scaled.checkpoint.kv_scales = {0.25F, 0.5F};
  const ResidentModel& model = scaled.load();
  EXPECT_EQ(model.unscaled_caches(), 0);
  EXPECT_EQ(model.cache(CacheId{1}).key_scale, 0.25F);
  EXPECT_EQ(model.cache(CacheId{1}).value_scale, 0.5F);
}

}  // namespace
}  // namespace nybble
