// Accuracy against transformers is tested through the engine, in tests/engine.
#include "models/decoder.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <numeric>

#include "kernels/open.h"
#include "ops/ops.h"
#include "support/test_support.h"

namespace nybble {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;
using ::testing::Not;

// Modules are named by their endings.
struct Alterations {
  // These get a format of another name. Their values stay, but they no longer fuse with others.
  std::vector<std::string> renamed;
  // The rows of these are halved and rotated by 16 columns, and an InputMap undoes that.
  std::vector<std::string> rotated;
};

bool is_among(const std::string& module, const std::vector<std::string>& endings) {
  return std::ranges::any_of(endings, [&](const auto& ending) { return module.ends_with(ending); });
}

// Counts reads, and alters some modules.
class AlteredCheckpoint : public Checkpoint {
 public:
  AlteredCheckpoint(std::unique_ptr<Checkpoint> inner, Alterations altered)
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
    format.from_mxfp4 = is_among(module, altered_.renamed);
    return format;
  }
  WeightPart read_matrix(const std::string& module, int rows, int cols) override {
    ++reads;
    WeightPart part = inner_->read_matrix(module, rows, cols);
    if (!is_among(module, altered_.rotated)) return part;
    const WeightFormat format = describe_matrix(module, rows, cols);
    const auto arrays = std::make_shared<std::array<std::vector<uint8_t>, 2>>();
    const auto rotate = [&](const uint8_t* from, auto bytes_of, std::vector<uint8_t>& to) {
      const size_t row_bytes = bytes_of(format, cols);
      to.resize(rows * row_bytes);
      for (size_t at = 0; at < to.size(); at += row_bytes) {
        std::rotate_copy(from + at, from + at + bytes_of(format, 16), from + at + row_bytes,
                         &to[at]);
      }
      return to.data();
    };
    return {rotate(part.values, value_bytes_per_row, (*arrays)[0]),
            rotate(part.scales, scale_bytes_per_row, (*arrays)[1]), part.global_scale / 2,
            part.input_scale, arrays};
  }
  std::optional<InputMap> read_input_map(const std::string& module, int cols) override {
    if (!is_among(module, altered_.rotated)) return inner_->read_input_map(module, cols);
    InputMap map{{}, std::vector(cols, 2.0F)};
    for (int k = 0; k < cols; ++k) map.sources.push_back((k + 16) % cols);
    return map;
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
  Alterations altered_;
};

// A model on the CPU, where device memory is host memory.
struct TestModel {
  explicit TestModel(const std::filesystem::path& folder, Alterations altered = {},
                     KvFormat kv_format = kBf16Kv, CheckpointOptions options = {})
      : checkpoint(open_checkpoint(folder, options), std::move(altered)),
        blueprint(checkpoint, kv_format),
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
                                        {backend->free_bytes()}, {kKvBlockTokens, 1});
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

  // Of the first of those tokens.
  std::vector<float> logits() {
    hidden_states();
    std::vector<float> row(logits_stride(blueprint.config().vocab));
    const int32_t first = 0;
    decoder.compute_logits(*resident, &first, 1, row.data(), static_cast<int>(row.size()));
    return row;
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
  TestModel split(fixture("llama-nvfp4"), {.renamed = {"q_proj"}});
  EXPECT_THAT(split.operation_names(),
              IsSupersetOf({"self_attn.q_proj", "self_attn.k_proj+v_proj"}));
  EXPECT_EQ(split.hidden_states(), TestModel(fixture("llama-nvfp4")).hidden_states());
}

TEST(Decoder, UnfusedDeltaProjectionsGiveTheSameBits) {
  TestModel split(testing::sample_checkpoint(), {.renamed = {"in_proj_z", "in_proj_b"}});
  EXPECT_THAT(split.operation_names(),
              IsSupersetOf({"linear_attn.in_proj_z", "linear_attn.in_proj_b"}));
  EXPECT_EQ(split.hidden_states(), TestModel(testing::sample_checkpoint()).hidden_states());
}

// The gate and the up projection are each rounded to BF16, by up to 0.4%, before they are joined.
TEST(Decoder, AnUnfusedMlpDiffersByRoundingAlone) {
  TestModel split(fixture("llama-nvfp4"), {.renamed = {"up_proj"}});
  EXPECT_THAT(split.operation_names(), Contains("mlp.swiglu"));
  EXPECT_LT(
      relative_difference(split.hidden_states(), TestModel(fixture("llama-nvfp4")).hidden_states()),
      0.02);
}

// The sums are taken in another order, which now and then rounds an activation the other way.
TEST(Decoder, InputMapsAreAppliedAndOnlyEqualOnesFuse) {
  TestModel mapped(fixture("llama-nvfp4"),
                   {.rotated = {"k_proj", "v_proj", "up_proj", "down_proj", "lm_head"}});
  EXPECT_THAT(mapped.operation_names(),
              IsSupersetOf({"self_attn.q_proj", "self_attn.k_proj+v_proj.rearrange", "mlp.swiglu",
                            "mlp.down_proj.rearrange", "lm_head.rearrange"}));
  EXPECT_LT(relative_difference(mapped.logits(), TestModel(fixture("llama-nvfp4")).logits()), 0.02);

  const TestModel paired(fixture("llama-nvfp4"), {.rotated = {"gate_proj", "up_proj"}});
  EXPECT_THAT(paired.operation_names(), Contains("mlp.gate_proj+up_proj.rearrange"));
  EXPECT_THAT(
      testing::error_of([] { TestModel(fixture("llama-nvfp4"), {.rotated = {"embed_tokens"}}); }),
      HasSubstr("embed_tokens has reordered or scaled columns"));
}

// Three layers on dummy weights, of which the second is dense.
class Experts : public ::testing::Test {
 protected:
  Experts() {
    std::ofstream(folder_.path() / "config.json") << R"({
      "architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text",
      "vocab_size": 40, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 3,
      "layer_types": ["full_attention", "full_attention", "full_attention"], "mlp_only_layers": [1],
      "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
      "shared_expert_intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1,
      "head_dim": 32, "linear_num_key_heads": 1, "linear_num_value_heads": 1,
      "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
      "rms_norm_eps": 1e-6, "max_position_embeddings": 512, "rope_theta": 1e4})";
  }
  TestModel model(Alterations altered = {}) const {
    return TestModel(folder_.path(), std::move(altered), kBf16Kv, {.dummy = true});
  }

  testing::TempDir folder_;
};

TEST_F(Experts, ASharedExpertJoinsTheStackOrGivesTheSameBitsOnItsOwn) {
  TestModel together = model();
  EXPECT_THAT(
      together.operation_names(),
      AllOf(IsSupersetOf({"mlp.gate+shared_expert_gate", "mlp.experts.down_proj", "mlp.down_proj"}),
            Not(Contains("mlp.shared_expert.route"))));
  TestModel apart = model({.renamed = {"shared_expert.down_proj", "shared_expert_gate"}});
  EXPECT_THAT(apart.operation_names(), IsSupersetOf({"mlp.gate", "mlp.shared_expert.route"}));
  EXPECT_EQ(apart.hidden_states(), together.hidden_states());
}

TEST_F(Experts, UnlikeOrMappedExpertsAreRefusedByName) {
  EXPECT_THAT(testing::error_of([&] { model({.renamed = {"2.mlp.experts.4.up_proj"}}); }),
              AllOf(HasSubstr("layers.2.mlp.experts.4.up_proj is "), HasSubstr("stored alike")));
  EXPECT_THAT(testing::error_of([&] { model({.rotated = {"experts.3.down_proj"}}); }),
              AllOf(HasSubstr("layers.0.mlp.experts.3.down_proj"), HasSubstr("act-order")));
}

TEST(Decoder, AnFp8CacheTakesTheCheckpointsScalesAndCountsLayersWithout) {
  TestModel unscaled(fixture("llama-nvfp4"), {}, kFp8Kv);
  EXPECT_EQ(unscaled.load().derived_scales(), unscaled.blueprint.config().layers.size());

  TestModel scaled(fixture("llama-nvfp4"), {}, kFp8Kv);
  scaled.checkpoint.kv_scales = {0.25F, 0.5F};
  const ResidentModel& model = scaled.load();
  EXPECT_EQ(model.derived_scales(), 0);
  EXPECT_EQ(model.cache(CacheId{1}).key_scale, 0.25F);
  EXPECT_EQ(model.cache(CacheId{1}).value_scale, 0.5F);
}

// The residual that points along (row * norm weight) gives that row's largest possible output.
TEST(Decoder, ADerivedScaleHoldsTheWorstInputAndWastesLittle) {
  const auto checkpoint = open_checkpoint(fixture("llama-nvfp4"));
  const ModelConfig& config = checkpoint->config();
  const int rows = config.kv_heads * config.head_dim;
  const int cols = config.hidden;
  const std::string module = "model.layers.1.self_attn.v_proj";
  const HostWeight weight{{checkpoint->describe_matrix(module, rows, cols), cols, {rows}},
                          {checkpoint->read_matrix(module, rows, cols)}};
  const std::vector<float> norm =
      checkpoint->read_floats("model.layers.1.input_layernorm.weight", {cols});
  double largest = 0;
  for (int row = 0; row < rows; ++row) {
    std::vector<double> x = reference::weight_row(weight, row);
    for (int col = 0; col < cols; ++col) x[col] *= norm[col];
    const double rms = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / cols);
    for (int col = 0; col < cols; ++col) x[col] *= norm[col] / rms;
    largest = std::max(largest, reference::linear(weight, x)[row].value);
  }
  for (const Alterations& altered : {Alterations{}, Alterations{.rotated = {"v_proj"}}}) {
    TestModel model(fixture("llama-nvfp4"), altered, kFp8Kv);
    const double reach = kE4m3Max * model.load().cache(CacheId{1}).value_scale;
    EXPECT_GT(reach, largest);
    EXPECT_LT(reach, 2.25 * largest);
  }
}

}  // namespace
}  // namespace nybble
