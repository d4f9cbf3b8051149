// The model and the suite find the mistakes that an author without a card would make.
#include "backends/gpu/kernels.h"
#include "backends/hip/cdna/operands.h"
#include "backends/hip/cdna/weights/codec.h"
#include "backends/hip/cdna_model.h"
#include "conformance/conformance.h"
#include "support/test_support.h"

namespace nybble::gpu::cdna {
namespace {

enum class Mistake { none, operand_lane, sum_lane, subnormal_weights };
Mistake mistake;

// A linear layer at its simplest: a wave per strip and token, on NVFP4 weights.
struct SimpleKernel {
  static constexpr int kThreads = kWaveLanes;
  using Shared = NoShared;

  Slices weight;
  LinearArgs args;

  void operator()(Shared& /*shared*/) const {
    // Moving a code's bits into BF16's places, the usual way to decode it, leaves it about as
    // small.
    const float shrink = mistake == Mistake::subnormal_weights ? 0x1p-116F : 1;
    const float grow = mistake == Mistake::subnormal_weights ? 0x1p58F : 1;
    const int quarter = lane_quarter();
    const int first_row = block_x() * kStripRows;
    Floats4 sums{};
    for (int step = 0; step < args.weight->desc.cols / 16; ++step) {
      Words4 halves[2];
      weight.read_row<TileCode::e2m1>(first_row + lane_row(), step, halves);
      Words2 a = load<Words2>(&halves[quarter / 2][quarter % 2 * 2]);
      const int k = 16 * step + 4 * (mistake == Mistake::operand_lane ? quarter ^ 1 : quarter);
      Words2 b = load<Words2>(row_of(args.x, block_y(), args.x_stride) + k);
      for (int i = 0; i < 2; ++i) {
        a[i] = multiply_bf16x2(a[i], pack_bf16x2(shrink, shrink));
        b[i] = multiply_bf16x2(b[i], pack_bf16x2(grow, grow));
      }
      mfma_bf16(sums, a, b);
    }
    for (int r = 0; r < 4 && lane_row() == 0; ++r) {
      const int row =
          first_row + (mistake == Mistake::sum_lane ? 4 * r + quarter : 4 * quarter + r);
      row_of(static_cast<float*>(args.out), block_y(), args.out_stride)[row] =
          sums[r] / shrink / grow * weight.multiplier(row);
    }
  }
};

void simple_linear(const Queue& queue, const LinearArgs& args, Workspace /*workspace*/) {
  launch(queue, {args.weight->desc.rows() / kStripRows, args.rows},
         SimpleKernel{Slices(*args.weight), args});
}

bool passes(Mistake made, std::string_view card) {
  mistake = made;
  const auto backend = open_model(
      card, [](const Queue& queue) { return std::vector{bind("simple", queue, simple_linear)}; });
  const CheckResult result =
      check_kernel(*backend,
                   {.name = "simple",
                    .device = DeviceKind::hip,
                    .layout = Layout::cdna_tiles,
                    .matrix_unit = MatrixUnit::bf16,
                    .max_rows = 2},
                   {.weight = {.format = kNvfp4A16Weights, .cols = 256, .part_rows = {32}},
                    .output = LinearOutput::f32});
  if (!result.passed) {
    EXPECT_THAT(result.detail, ::testing::HasSubstr("wrong"));
  }
  return result.passed;
}

TEST(Suite, FailsAWrongLaneIndex) {
  EXPECT_TRUE(passes(Mistake::none, "mi250"));
  EXPECT_FALSE(passes(Mistake::operand_lane, "mi250"));
  EXPECT_FALSE(passes(Mistake::sum_lane, "mi250"));
}

// It would fail too if the model flushed on the wrong card, on both or on neither.
TEST(Suite, FailsSubnormalWeightsOnlyWhereTheyAreFlushed) {
  EXPECT_TRUE(passes(Mistake::subnormal_weights, "mi300x"));
  EXPECT_FALSE(passes(Mistake::subnormal_weights, "mi250"));
}

// The suite's caches hold too few subnormals for their loss to show.
TEST(Fp8Cache, EveryCodeSurvivesAProductThatFlushes) {
  arithmetic = {.flushes_products = true};
  run_grid({}, {256}, kWaveLanes, 1, [](void* /*shared*/) {
    const auto code = static_cast<uint8_t>(block_x());
    const int byte = lane_row() % 4;
    const uint32_t word = (0xA5C3E19FU & ~(0xFFU << 8 * byte)) | uint32_t{code} << 8 * byte;
    Floats4 sums{};
    mfma_bf16(sums, cut_to_operand({{lane_quarter() == 0 ? kE4m3Restore : 0}}),
              cut_to_operand({{reduced_e4m3(word, byte)}}));
    if (!e4m3_is_nan(code)) {
      EXPECT_EQ(sums[0], e4m3_to_float(code)) << int{code};
    }
  });
}

TEST(Model, ReportsAProductThatSomeLanesSkip) {
  const auto half_multiplies = [](void* /*shared*/) {
    Floats4 sums{};
    if (lane_index() < 32) mfma_bf16(sums, {}, {});
  };
  EXPECT_THAT(testing::error_of([&] { run_grid({}, {}, kWaveLanes, 1, half_multiplies); }),
              ::testing::HasSubstr("not at the same instruction"));
}

}  // namespace
}  // namespace nybble::gpu::cdna
