// A row's bits must not depend on its batch, on the chunking of its sequence or on the threads.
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

constexpr int kRows = 203;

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

// `step(backend, first, rows)` computes those rows into `out`. All in one step on one thread must
// give what other divisions give on other numbers of threads.
template <class T, class Step>
void expect_same_bits(std::vector<T>& out, const Step& step) {
  std::vector<T> whole;
  int threads = 0;
  for (const std::vector<int>& sizes :
       {std::vector{kRows}, {1}, {2, 61, 1, 5, 97, 13}, {64}, {kRows}}) {
    const auto backend = open_backend("cpu", ++threads).backend;
    std::memset(out.data(), 0xFF, out.size() * sizeof(T));
    for (int first = 0, i = 0; first < kRows; first += sizes[i++ % sizes.size()]) {
      step(*backend, first, std::min(sizes[i % sizes.size()], kRows - first));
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
  constexpr int kCols = 416;
  constexpr int kOutputs = 72;
  const std::vector<Bf16> x = random_bf16(kRows * kCols, random);
  const auto cpu = open_backend("cpu", 1).backend;
  for (const KernelInfo& kernel : cpu_kernels()) {
    for (const WeightFormat& format : all_formats()) {
      const Problem problem{Op::linear, {format, kCols, {kOutputs - 5, 5}}, LinearOutput::f32};
      if (kernel.op != Op::linear || kernel.cost == nullptr || refusal(kernel, problem, {}))
        continue;
      SCOPED_TRACE(format_text("{} on {}", kernel.name, format_name(format)));
      const DeviceMemory memory = cpu->allocate(cpu_panels_bytes(problem.weight));
      const PackedWeight weight = cpu->pack(conformance::random_weight(problem.weight, random),
                                            Layout::cpu_panels, memory.get(), {});
      const size_t bytes = workspace_bytes(kernel, problem, {kRows}, {});
      const DeviceMemory workspace = cpu->allocate(bytes);
      std::vector<float> out(kRows * kOutputs);
      expect_same_bits(out, [&](Backend& backend, int first, int rows) {
        launch(backend, kernel.name,
               LinearArgs{&weight, &x[first * kCols], kCols, rows, problem.output,
                          &out[first * kOutputs], kOutputs},
               {workspace.get(), bytes});
      });
    }
  }
}

// All rows together have more assignments than expert_f32 takes at once.
TEST(Invariance, Experts) {
  Random random("experts");
  constexpr int kCols = 160;
  const RouteShape shape{12, 5, true};
  const std::vector<Bf16> x = random_bf16(kRows * kCols, random);
  const std::vector<float> logits = random_floats(kRows * shape.experts(), random);
  const auto cpu = open_backend("cpu", 1).backend;
  std::vector<float> shares(kRows * shape.slots());
  std::vector<int32_t> places(shares.size());
  std::vector<int32_t> sources(shares.size());
  std::vector<ExpertRun> runs(shape.runs(kRows));
  std::vector<Bf16> outputs(shares.size() * kCols);
  const KernelInfo& kernel = *std::ranges::find(cpu_kernels(), "expert_f32", &KernelInfo::name);
  for (const WeightFormat& format : all_formats()) {
    SCOPED_TRACE(format_name(format));
    const Problem problem{.op = Op::expert_linear,
                          .weight = {format, kCols, {kCols, kCols}, true, shape.experts()},
                          .route = shape};
    const DeviceMemory memory = cpu->allocate(cpu_panels_bytes(problem.weight));
    const PackedWeight weight = cpu->pack(conformance::random_weight(problem.weight, random),
                                          Layout::cpu_panels, memory.get(), {});
    const size_t bytes = workspace_bytes(kernel, problem, {kRows}, {});
    const DeviceMemory workspace = cpu->allocate(bytes);
    std::vector<float> out(kRows * kCols);
    expect_same_bits(out, [&](Backend& backend, int first, int rows) {
      std::fill_n(&out[first * kCols], rows * kCols, 1.0F);
      launch(backend, "route",
             RouteArgs{shape, &logits[first * shape.experts()], shape.experts(), rows,
                       shares.data(), places.data(), sources.data(), runs.data()});
      launch(backend, kernel.name,
             ExpertLinearArgs{shape, &weight, runs.data(), sources.data(), &x[first * kCols], kCols,
                              rows, outputs.data(), kCols},
             {workspace.get(), bytes});
      launch(backend, "combine",
             CombineArgs{shape, shares.data(), places.data(), outputs.data(), &out[first * kCols],
                         rows, kCols, kCols});
    });
    EXPECT_TRUE(std::ranges::all_of(out, [](float value) { return std::isfinite(value); }));
  }
}

TEST(Invariance, NormAndSwiglu) {
  Random random("rowwise");
  constexpr int kCols = 200;
  const std::vector<float> x = random_floats(kRows * kCols, random);
  std::vector<Bf16> out(x.size());
  expect_same_bits(out, [&](Backend& backend, int first, int rows) {
    Bf16* y = &out[first * kCols];
    launch(backend, "norm",
           NormArgs{&x[first * kCols], nullptr, x.data(), 1e-6F, rows, kCols, y, kCols});
    launch(backend, "swiglu", SwigluArgs{y, y, y, rows, kCols, kCols});
  });
}

TEST(Invariance, RopeAndAttention) {
  for (const AttentionShape shape :
       {AttentionShape{10, 2, 80, 20, true}, AttentionShape{3, 1, 64, 64, false, KvType::e4m3}}) {
    Random random("attention");
    const std::vector<Bf16> input = random_bf16(kRows * shape.width(), random);
    const std::vector<float> weights = random_floats(shape.head_dim, random);
    const std::vector<int32_t> pages = {0, 1, 2, 3};
    std::vector<int32_t> positions(kRows);
    std::iota(positions.begin(), positions.end(), 0);
    std::vector<Bf16> keys(pages.size() * shape.page_elements());
    std::vector<Bf16> values(keys.size());
    const KvCache cache{keys.data(), values.data()};
    const int outputs = shape.query_heads * shape.head_dim;
    std::vector<Bf16> out(kRows * outputs);
    expect_same_bits(out, [&](Backend& backend, int first, int rows) {
      std::vector<Bf16> qkv(&input[first * shape.width()],
                            input.data() + (first + rows) * shape.width());
      const SequenceSpan span{0, rows, first, 0, 0};
      launch(backend, "rope_cache",
             RopeCacheArgs{shape, qkv.data(), shape.width(), rows, &positions[first],
                           &positions[first], weights.data(), weights.data(), weights.data(), 1e-6F,
                           cache});
      launch(backend, "attention",
             AttentionArgs{shape,
                           {&span, pages.data(), 1, 0, rows, rows},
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
  const std::vector<Bf16> qkvz = random_bf16(kRows * shape.width(), random);
  const std::vector<float> noise = random_floats(shape.conv_slot_elements(), random);
  const std::vector<float> rates = {-1e-3F, -0.1F, -1, -10};
  std::vector<Bf16> ring(shape.conv_slot_elements());
  std::vector<float> state(shape.state_slot_elements());
  constexpr int kOutputs = 4 * kDeltaHeadDim;
  std::vector<Bf16> out(kRows * kOutputs);
  expect_same_bits(out, [&](Backend& backend, int first, int rows) {
    const SequenceSpan span{first, rows, first, 0, 0};
    launch(backend, "gated_delta",
           GatedDeltaArgs{shape,
                          {&span, nullptr, 1, first, rows, rows},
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
                          out.data(),
                          kOutputs});
  });
}

}  // namespace
}  // namespace nybble
