// A token's bits must not depend on its batch, on the chunking of its sequence or on the threads.
#include <algorithm>
#include <cstring>

#include "kernels/catalog/catalog.h"
#include "kernels/catalog/layouts.h"
#include "kernels/open.h"
#include "kernels/selftest/weights.h"
#include "support/test_support.h"

namespace nybble {
namespace {

using conformance::Random;

constexpr int kTokens = 203;

std::vector<float> random_floats(size_t count, Random& random) {
  std::vector<float> values(count);
  for (float& value : values) value = random.normal();
  return values;
}

std::vector<Bf16> random_bf16(size_t count, Random& random) {
  std::vector<Bf16> values(count);
  for (Bf16& value : values) value = to_bf16(random.normal());
  return values;
}

// `step(backend, first, num_tokens)` computes those tokens into `out`. All in one step on one
// thread must give what other divisions give on other numbers of threads.
template <class T, class Step>
void expect_same_bits(std::vector<T>& out, const Step& step) {
  std::vector<T> whole;
  int threads = 0;
  for (const std::vector<int>& sizes :
       {std::vector{kTokens}, {1}, {2, 61, 1, 5, 97, 13}, {64}, {kTokens}}) {
    const auto backend = open_backend("cpu", ++threads).backend;
    std::memset(out.data(), 0xFF, out.size() * sizeof(T));
    for (int first = 0, i = 0; first < kTokens; first += sizes[i++ % sizes.size()]) {
      step(*backend, first, std::min(sizes[i % sizes.size()], kTokens - first));
    }
    if (whole.empty()) whole = out;
    EXPECT_EQ(std::memcmp(out.data(), whole.data(), out.size() * sizeof(T)), 0) << threads;
  }
}

void launch(Backend& backend, std::string_view kernel, const OpArgs& args,
            Workspace workspace = {}) {
  (*backend.find_launcher(kernel))(args, workspace);
}

std::vector<WeightFormat> all_formats() {
  std::vector formats(std::begin(conformance::kEveryFormat), std::end(conformance::kEveryFormat));
  for (const WeightFormat& format : conformance::kScaledFormats) formats.push_back(format);
  return formats;
}

TEST(Invariance, Linear) {
  Random random("linear");
  constexpr int kWidth = 416;
  constexpr int kOutputs = 72;
  const std::vector<Bf16> x = random_bf16(kTokens * kWidth, random);
  const auto cpu = open_backend("cpu", 1).backend;
  for (const KernelInfo& kernel : cpu_kernels()) {
    for (const WeightFormat& format : all_formats()) {
      const Problem problem = LinearProblem{{format, kWidth, {kOutputs - 5, 5}}, kF32Output};
      if (kernel.op != LinearArgs::kOp || kernel.cost == nullptr || refusal(kernel, problem, {}))
        continue;
      SCOPED_TRACE(format_text("{} on {}", kernel.name, format_name(format)));
      const DeviceMemory memory = cpu->allocate(cpu_panels_bytes(problem.weight()));
      const PackedWeight weight = cpu->pack(conformance::random_weight(problem.weight(), random),
                                            Layout::cpu_panels, memory.get(), {});
      const size_t bytes = workspace_bytes(kernel, problem, {kTokens}, {});
      const DeviceMemory workspace = cpu->allocate(bytes);
      std::vector<float> out(kTokens * kOutputs);
      expect_same_bits(out, [&](Backend& backend, int first, int num_tokens) {
        launch(backend, kernel.name,
               LinearArgs{&weight, &x[first * kWidth], kWidth, num_tokens, kF32Output,
                          &out[first * kOutputs], kOutputs},
               {workspace.get(), bytes});
      });
    }
  }
}

// All tokens together have more assignments than expert_f32 takes at once.
TEST(Invariance, Experts) {
  Random random("experts");
  constexpr int kWidth = 160;
  const RouteShape shape{12, 5, true};
  const std::vector<Bf16> x = random_bf16(kTokens * kWidth, random);
  const std::vector<float> logits = random_floats(kTokens * shape.experts(), random);
  const auto cpu = open_backend("cpu", 1).backend;
  std::vector<float> topk_weights(kTokens * shape.slots());
  std::vector<int32_t> inverse_permutation(topk_weights.size());
  std::vector<int32_t> sorted_token_ids(topk_weights.size());
  std::vector<ExpertTile> tiles(shape.max_tiles(kTokens));
  std::vector<Bf16> outputs(topk_weights.size() * kWidth);
  const KernelInfo& kernel = *std::ranges::find(cpu_kernels(), "expert_f32", &KernelInfo::name);
  for (const WeightFormat& format : all_formats()) {
    SCOPED_TRACE(format_name(format));
    const Problem problem = ExpertLinearProblem{
        {format, kWidth, {kWidth, kWidth}, true, shape.experts()}, shape, Activation::swiglu};
    const DeviceMemory memory = cpu->allocate(cpu_panels_bytes(problem.weight()));
    const PackedWeight weight = cpu->pack(conformance::random_weight(problem.weight(), random),
                                          Layout::cpu_panels, memory.get(), {});
    const size_t bytes = workspace_bytes(kernel, problem, {kTokens}, {});
    const DeviceMemory workspace = cpu->allocate(bytes);
    std::vector<float> out(kTokens * kWidth);
    expect_same_bits(out, [&](Backend& backend, int first, int num_tokens) {
      std::fill_n(&out[first * kWidth], num_tokens * kWidth, 1.0F);
      launch(backend, "route",
             RouteArgs{shape, &logits[first * shape.experts()], shape.experts(), num_tokens,
                       topk_weights.data(), inverse_permutation.data(), sorted_token_ids.data(),
                       tiles.data()});
      launch(backend, kernel.name,
             ExpertLinearArgs{shape, &weight, tiles.data(), sorted_token_ids.data(),
                              &x[first * kWidth], kWidth, num_tokens, Activation::swiglu,
                              outputs.data(), kWidth},
             {workspace.get(), bytes});
      launch(backend, "combine",
             CombineArgs{shape, topk_weights.data(), inverse_permutation.data(), outputs.data(),
                         &out[first * kWidth], num_tokens, kWidth, kWidth});
    });
    EXPECT_TRUE(std::ranges::all_of(out, [](float value) { return std::isfinite(value); }));
  }
}

TEST(Invariance, NormAndSwiglu) {
  Random random("rowwise");
  constexpr int kWidth = 200;
  const std::vector<float> x = random_floats(kTokens * kWidth, random);
  std::vector<Bf16> out(x.size());
  expect_same_bits(out, [&](Backend& backend, int first, int num_tokens) {
    Bf16* y = &out[first * kWidth];
    launch(backend, "norm",
           NormArgs{&x[first * kWidth], nullptr, x.data(), 1e-6F, num_tokens, kWidth, y, kWidth});
    launch(backend, "swiglu", SwigluArgs{y, y, y, num_tokens, kWidth, kWidth});
  });
}

TEST(Invariance, RopeAndAttention) {
  for (const AttentionShape shape :
       {AttentionShape{10, 2, 80, 20, true}, AttentionShape{3, 1, 64, 64, false, kFp8Kv},
        AttentionShape{2, 1, 64, 64, false, kBf16Kv, 70},
        AttentionShape{1, 1, 32, 32, false, kFp8Kv, 5},
        AttentionShape{4, 2, 48, 16, true, kNvfp4Kv}}) {
    Random random("attention");
    const std::vector<Bf16> input = random_bf16(kTokens * shape.width(), random);
    const std::vector<float> weights = random_floats(shape.head_dim, random);
    const std::vector<int32_t> block_table = {0, 1, 2, 3};
    std::vector<int32_t> positions(kTokens);
    std::iota(positions.begin(), positions.end(), 0);
    std::vector<Bf16> keys(block_table.size() * shape.block_elements());
    std::vector<Bf16> values(keys.size());
    const KvCache cache{keys.data(), values.data()};
    const int outputs = shape.query_heads * shape.head_dim;
    std::vector<Bf16> out(kTokens * outputs);
    expect_same_bits(out, [&](Backend& backend, int first, int num_tokens) {
      std::vector<Bf16> qkv(&input[first * shape.width()],
                            input.data() + (first + num_tokens) * shape.width());
      const SequenceSpan span{0, num_tokens, first, 0, 0};
      launch(backend, "rope_cache",
             RopeCacheArgs{shape, qkv.data(), shape.width(), num_tokens, &positions[first],
                           &positions[first], weights.data(), weights.data(), weights.data(), 1e-6F,
                           cache});
      launch(backend, "attention",
             AttentionArgs{shape,
                           {&span, block_table.data(), 1, 0, num_tokens, num_tokens},
                           qkv.data(),
                           shape.width(),
                           cache,
                           &out[first * outputs],
                           outputs});
    });
  }
}

TEST(Invariance, GatedDelta) {
  Random random("delta");
  const DeltaShape shape{2, 4};
  const std::vector<Bf16> qkvz = random_bf16(kTokens * shape.width(), random);
  const std::vector<float> noise = random_floats(shape.conv_slot_elements(), random);
  const std::vector<float> rates = {-1e-3F, -0.1F, -1, -10};
  std::vector<Bf16> ring(shape.conv_slot_elements());
  std::vector<float> state(shape.state_slot_elements());
  std::vector<DeferredUpdates> deferred(shape.value_heads);
  constexpr int kOutputs = 4 * kDeltaHeadDim;
  std::vector<Bf16> out(kTokens * kOutputs);
  expect_same_bits(out, [&](Backend& backend, int first, int num_tokens) {
    const SequenceSpan span{first, num_tokens, first, 0, 0};
    launch(backend, "gated_delta",
           GatedDeltaArgs{shape,
                          {&span, nullptr, 1, first, num_tokens, num_tokens},
                          qkvz.data(),
                          shape.width(),
                          noise.data(),
                          8,
                          noise.data(),
                          rates.data(),
                          noise.data(),
                          noise.data(),
                          1e-6F,
                          ring.data(),
                          state.data(),
                          deferred.data(),
                          out.data(),
                          kOutputs});
  });
}

}  // namespace
}  // namespace nybble
