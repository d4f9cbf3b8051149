// Accuracy against transformers is tested through the engine, in tests/engine.
#include <algorithm>
#include <cmath>
#include <fstream>
#include <numeric>

#include "engine/harness.h"
#include "engine/startup/model_spec.h"
#include "engine/startup/planning.h"
#include "engine/startup/resident_model.h"
#include "graph/loader.h"
#include "kernels/open.h"
#include "ops/ops.h"

namespace nybble {
namespace {

using ::testing::Contains;
using testing::fixture;
using ::testing::IsSupersetOf;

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

  const ConfigFiles& files() const override { return inner_->files(); }
  bool has_tensors(const std::string& /*prefix*/, bool /*declared*/) const override {
    return false;
  }
  bool ties(const std::string& head, const std::string& embedding) override {
    return inner_->ties(head, embedding);
  }
  std::vector<int64_t> read_integers(const std::string& name,
                                     const std::vector<int64_t>& dummy) override {
    return inner_->read_integers(name, dummy);
  }
  HostTable map_table(const ShardedTable& table) override { return inner_->map_table(table); }
  WeightFormat describe_matrix(const Matrix& matrix) override {
    WeightFormat format = inner_->describe_matrix(matrix);
    format.from_mxfp4 = is_among(matrix.module, altered_.renamed);
    return format;
  }
  WeightPart read_matrix(const Matrix& matrix) override {
    ++reads;
    WeightPart part = inner_->read_matrix(matrix);
    if (!is_among(matrix.module, altered_.rotated)) return part;
    const WeightFormat format = describe_matrix(matrix);
    const auto arrays = std::make_shared<std::array<std::vector<uint8_t>, 2>>();
    const auto rotate = [&](const uint8_t* from, auto bytes_of, std::vector<uint8_t>& to) {
      const size_t row_bytes = bytes_of(format, matrix.size_k);
      to.resize(matrix.size_n * row_bytes);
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
  std::optional<InputMap> read_input_map(const Matrix& matrix) override {
    const int cols = matrix.size_k;
    if (!is_among(matrix.module, altered_.rotated)) return inner_->read_input_map(matrix);
    InputMap map{{}, std::vector(cols, 2.0F)};
    for (int k = 0; k < cols; ++k) map.sources.push_back((k + 16) % cols);
    return map;
  }
  std::vector<float> read_floats(const SmallTensor& tensor) override {
    ++reads;
    std::vector<float> values = inner_->read_floats(tensor);
    if (tensor.name.ends_with(".bias")) values.back() += bias_outlier;
    return values;
  }
  std::optional<KvScales> read_kv_scales(const std::string& module) override {
    inner_->read_kv_scales(module);
    return kv_scales;
  }
  std::vector<SkippedTensors> account_for_tensors(const std::string& name) const override {
    return inner_->account_for_tensors(name);
  }

  std::optional<KvScales> kv_scales;
  float bias_outlier = 0;

 private:
  std::unique_ptr<Checkpoint> inner_;
  Alterations altered_;
};

// A model on the CPU, where device memory is host memory.
struct TestModel {
  explicit TestModel(const std::filesystem::path& folder, Alterations altered = {},
                     KvFormat kv_format = kBf16Kv, const CheckpointOptions& stored = {})
      : options{.activation_bits = 16,
                .kv_format = kv_format,
                .max_model_len = kKvBlockTokens,
                .max_num_seqs = 1},
        spec(std::make_unique<AlteredCheckpoint>(open_checkpoint(folder, stored),
                                                 std::move(altered)),
             options) {}

  AlteredCheckpoint& checkpoint() const {
    return dynamic_cast<AlteredCheckpoint&>(spec.checkpoint());
  }

  std::vector<std::string> operation_names() const {
    std::vector<std::string> names;
    for (const Operation& operation : spec.needs().operations) names.push_back(operation.name);
    return names;
  }

  // After each of the tokens 0, 1, 2 and so on.
  std::vector<float> logits() const {
    const auto backend = open_backend("cpu", 1).backend;
    const Plan plan = make_plan(spec.needs(), selection_rules(options, *backend),
                                {backend->free_bytes()}, options);
    ResidentModel model(*backend, spec, plan.selections, plan.memory, nullptr);
    constexpr int kTokens = 20;
    std::vector<int32_t> counting(kTokens);
    std::iota(counting.begin(), counting.end(), 0);
    const int32_t* ids = counting.data();
    const SequenceSpan span{.query_len = kTokens};
    std::vector<float> all(size_t{kTokens} * round_up(spec.info().vocab, kStrideMultiple));
    const Step step{.num_tokens = kTokens,
                    .tokens = ids,
                    .positions = ids,
                    .groups = {{{ids, ids}}},
                    .prefills = {&span, nullptr, 1, 0, kTokens, kTokens},
                    .gather = ids,
                    .logits = all.data()};
    model.executable().run(Stage::decoder, step);
    model.executable().run(Stage::head, step);
    return all;
  }

  // Of each layer, and the number that were derived.
  std::pair<std::vector<CacheAddress>, int> kv_scales() const {
    std::vector<CacheAddress> caches(spec.graph().caches().size());
    const int derived = load_kv_scales(spec.graph(), caches);
    return {caches, derived};
  }

  EngineOptions options;
  ModelSpec spec;
};

double relative_difference(const std::vector<float>& actual, const std::vector<float>& expected) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

TEST(Layers, DescribingReadsNoTensorAndFusesEqualFormats) {
  const TestModel model(fixture("llama-nvfp4"));
  EXPECT_EQ(model.checkpoint().reads, 0);
  EXPECT_THAT(model.operation_names(),
              IsSupersetOf({"self_attn.q_proj+k_proj+v_proj", "mlp.gate_proj+up_proj"}));
  EXPECT_THAT(model.operation_names(), Not(Contains("mlp.swiglu")));
}

TEST(Layers, ATiedHeadHasNoMatrixOfItsOwn) {
  const TestModel model(fixture("llama-tied-fp16"));
  EXPECT_EQ(model.spec.graph().weights().size(), 1 + 4 * model.spec.graph().caches().size());
}

TEST(Layers, UnfusedAttentionProjectionsGiveTheSameBits) {
  TestModel split(fixture("llama-nvfp4"), {.renamed = {"q_proj"}});
  EXPECT_THAT(split.operation_names(),
              IsSupersetOf({"self_attn.q_proj", "self_attn.k_proj+v_proj"}));
  EXPECT_EQ(split.logits(), TestModel(fixture("llama-nvfp4")).logits());
}

TEST(Layers, UnfusedDeltaProjectionsGiveTheSameBits) {
  TestModel split(testing::sample_checkpoint(), {.renamed = {"in_proj_z", "in_proj_b"}});
  EXPECT_THAT(split.operation_names(),
              IsSupersetOf({"linear_attn.in_proj_z", "linear_attn.in_proj_b"}));
  EXPECT_EQ(split.logits(), TestModel(testing::sample_checkpoint()).logits());
}

// The gate and the up projection are each rounded to BF16, by up to 0.4%, before they are joined.
TEST(Layers, AnUnfusedMlpDiffersByRoundingAlone) {
  TestModel split(fixture("llama-nvfp4"), {.renamed = {"up_proj"}});
  EXPECT_THAT(split.operation_names(), Contains("mlp.swiglu"));
  EXPECT_LT(relative_difference(split.logits(), TestModel(fixture("llama-nvfp4")).logits()), 0.02);
}

// The sums are taken in another order, which now and then rounds an activation the other way.
TEST(Layers, InputMapsAreAppliedAndOnlyEqualOnesFuse) {
  TestModel mapped(fixture("llama-nvfp4"),
                   {.rotated = {"k_proj", "v_proj", "up_proj", "down_proj", "lm_head"}});
  EXPECT_THAT(mapped.operation_names(),
              IsSupersetOf({"self_attn.q_proj", "self_attn.k_proj+v_proj.rearrange", "mlp.swiglu",
                            "mlp.down_proj.rearrange", "lm_head.rearrange"}));
  EXPECT_LT(relative_difference(mapped.logits(), TestModel(fixture("llama-nvfp4")).logits()), 0.02);

  const TestModel paired(fixture("llama-nvfp4"), {.rotated = {"gate_proj", "up_proj"}});
  EXPECT_THAT(paired.operation_names(), Contains("mlp.gate_proj+up_proj.rearrange"));
  EXPECT_THAT(error_of([] { TestModel(fixture("llama-nvfp4"), {.rotated = {"embed_tokens"}}); }),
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
  EXPECT_EQ(apart.logits(), together.logits());
}

TEST_F(Experts, UnlikeOrMappedExpertsAreRefusedByName) {
  EXPECT_THAT(error_of([&] { model({.renamed = {"2.mlp.experts.4.up_proj"}}); }),
              AllOf(HasSubstr("layers.2.mlp.experts.4.up_proj is "), HasSubstr("stored alike")));
  EXPECT_THAT(error_of([&] { model({.rotated = {"experts.3.down_proj"}}); }),
              AllOf(HasSubstr("layers.0.mlp.experts.3.down_proj"), HasSubstr("act-order")));
}

TEST(Layers, AnFp8CacheTakesTheCheckpointsScalesAndCountsLayersWithout) {
  TestModel unscaled(fixture("llama-nvfp4"), {}, kFp8Kv);
  EXPECT_EQ(unscaled.kv_scales().second, unscaled.spec.graph().caches().size());

  TestModel scaled(fixture("llama-nvfp4"), {}, kFp8Kv);
  scaled.checkpoint().kv_scales = {0.25F, 0.5F};
  const auto [caches, derived] = scaled.kv_scales();
  EXPECT_EQ(derived, 0);
  EXPECT_EQ(caches[1].scales.key, 0.25F);
  EXPECT_EQ(caches[1].scales.value, 0.5F);
}

TEST(Layers, ASecondRankDerivesItsScalesWithNoRead) {
  const TestModel model(fixture("llama-nvfp4"), {}, kFp8Kv, {.dummy = true});
  const KvScales first = model.kv_scales().first[0].scales;
  EXPECT_GT(model.checkpoint().reads.exchange(0), 0);
  const KvScales second = model.kv_scales().first[0].scales;
  EXPECT_EQ(model.checkpoint().reads, 0);
  EXPECT_EQ(std::pair(second.key, second.value), std::pair(first.key, first.value));
}

TEST(Layers, DerivedScalesHoldABiasAndYarnsMagnitude) {
  TestModel model(fixture("qwen2-yarn"), {}, kFp8Kv);
  model.checkpoint().bias_outlier = 4.5e6F;  // Without the magnitude, 2^14 would do for the keys.
  const KvScales scales = model.kv_scales().first[0].scales;
  EXPECT_EQ(scales.value, 1 << 14);
  EXPECT_EQ(scales.key, 1 << 15);
}

// The residual that points along (row * norm weight) gives that row's largest possible output.
TEST(Layers, ADerivedScaleHoldsTheWorstInputAndWastesLittle) {
  const auto checkpoint = open_checkpoint(fixture("llama-nvfp4"));
  const std::vector<Matrix> matrices = TestModel(fixture("llama-nvfp4")).spec.graph().matrices();
  const Matrix& matrix =
      *std::ranges::find(matrices, "model.layers.1.self_attn.v_proj", &Matrix::module);
  const int rows = matrix.size_n;
  const int cols = matrix.size_k;
  const HostWeight weight{{checkpoint->describe_matrix(matrix), cols, {rows}},
                          {checkpoint->read_matrix(matrix)}};
  const std::vector<float> norm =
      checkpoint->read_floats({"model.layers.1.input_layernorm.weight", {cols}});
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
    const double reach = kE4m3Max * model.kv_scales().first[1].scales.value;
    EXPECT_GT(reach, largest);
    EXPECT_LT(reach, 2.25 * largest);
  }
}

}  // namespace
}  // namespace nybble
