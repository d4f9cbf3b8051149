// The emulated instructions, and the library's scale layout, against CUTLASS's description of the
// same.
#include <nlohmann/json.hpp>

#include <fstream>

#include "engine/harness.h"
#include "kernels/gpu/emulated_library.h"
#include "kernels/selftest/random.h"

namespace nybble::gpu {
namespace {

using nlohmann::json;
using Table = std::vector<std::vector<int>>;  // [lane][element]: row + rows * column

json layouts() { return json::parse(std::ifstream(testing::fixture("cutlass_layouts.json"))); }

// Deals out a matrix of codes of `bits` each.
template <class Words>
Words deal(const std::vector<uint8_t>& matrix, const std::vector<int>& places, int bits) {
  Words words = {};
  for (size_t i = 0; i < places.size(); ++i) {
    words[i * bits / 32] |= uint32_t{matrix[places[i]]} << i * bits % 32;
  }
  return words;
}

void check_mma(decltype(emulated::mma) mma, bool fp4) {
  const json layout = layouts()[fp4 ? "nvfp4" : "e4m3"];
  const int depth = fp4 ? 64 : 32;
  conformance::Random random("twins");
  const auto codes = [&](int count, int first, int end) {
    std::vector<uint8_t> values(count);
    for (uint8_t& value : values) value = first + random.below(end - first);
    return values;
  };
  // Few enough bits for every sum to be exact.
  const auto a = fp4 ? codes(16 * depth, 0, 16) : codes(16 * depth, 0x30, 0x48);
  const auto b = fp4 ? codes(8 * depth, 0, 16) : codes(8 * depth, 0xB0, 0xC8);
  const auto a_scales = codes(16 * 4, 0x38, 0x40);
  const auto b_scales = codes(8 * 4, 0x38, 0x40);
  const Table a_places = layout["a"];
  const Table b_places = layout["b"];
  const Table sum_places = layout["sums"];
  const Table a_scale_places = layout.value("a_scales", Table(32));
  const Table b_scale_places = layout.value("b_scales", Table(32));

  std::vector<float> actual(16 * 8);
  run_grid({}, {}, 32, 0, [&](void* /*shared*/) {
    const int lane = thread_index();
    const int bits = fp4 ? 4 : 8;
    const Floats4 acc = mma({{1, 1, 1, 1}}, deal<Words4>(a, a_places[lane], bits),
                            deal<Words2>(b, b_places[lane], bits),
                            deal<Words2>(a_scales, a_scale_places[lane], 8)[0],
                            deal<Words2>(b_scales, b_scale_places[lane], 8)[0], fp4);
    for (int i = 0; i < 4; ++i) actual[sum_places[lane][i]] = acc[i];
  });

  for (int index = 0; index < 16 * 8; ++index) {
    const int m = index % 16;
    const int n = index / 16;
    double expected = 1;
    for (int k = 0; k < depth; ++k) {
      expected += fp4 ? e2m1_to_float(a[m + 16 * k]) * e4m3_to_float(a_scales[m + k / 16 * 16]) *
                            e2m1_to_float(b[n + 8 * k]) * e4m3_to_float(b_scales[n + k / 16 * 8])
                      : e4m3_to_float(a[m + 16 * k]) * e4m3_to_float(b[n + 8 * k]);
    }
    EXPECT_EQ(actual[index], expected) << "row " << m << ", column " << n;
  }
}

TEST(EmulatedSm120, Nvfp4HasCutlassLayouts) {
  check_mma(emulated::mma, true);
  check_mma(emulated::mma_at_once, true);
}
TEST(EmulatedSm120, E4m3HasCutlassLayouts) {
  check_mma(emulated::mma, false);
  check_mma(emulated::mma_at_once, false);
}

TEST(EmulatedSm120, LibraryScalesHaveCutlassLayout) {
  const Table offsets = layouts()["library_scales"];  // [row][group]
  ASSERT_GT(offsets.size(), 128);
  const auto groups = static_cast<int>(offsets[0].size());
  for (int row = 0; row < std::ssize(offsets); ++row) {
    for (int group = 0; group < groups; ++group) {
      ASSERT_EQ(library_scale_offset(row, group, 16 * groups), offsets[row][group]);
    }
  }
}

}  // namespace
}  // namespace nybble::gpu
