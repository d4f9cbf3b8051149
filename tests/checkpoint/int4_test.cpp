// The int4 layouts at sizes that span several tiles, and their faults. The fixtures show that the
// layouts are those of the exporters.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "checkpoint_support.h"

namespace nybble::testing {
namespace {

// Words [outer, inner] whose nibble i is nibble(outer, inner, i).
template <class Nibble>
RawTensor pack(int outer, int inner, const Nibble& nibble) {
  std::vector<uint32_t> words(outer * inner);
  for (int at = 0; at < outer * inner; ++at) {
    for (int i = 0; i < 8; ++i) words[at] |= nibble(at / inner, at % inner, i) << 4 * i;
  }
  return {"I32", format_text("[{}, {}]", outer, inner), bytes_of(words)};
}

class Int4 : public CheckpointFolder {
 protected:
  static constexpr int kRows = 256 + 40;
  static constexpr int kCols = 288;
  static constexpr int kGroup = 64;
  static constexpr int kGroups = 5;  // The last is short.

  Int4() {
    for (uint32_t& value : values_) value = random_() % 16;
    for (uint32_t& zero : zeros_) zero = random_() % 16;
    for (Bf16& scale : scales_) scale = to_bf16(std::normal_distribution<float>()(random_));
    for (int k = 0; k < kCols; ++k) group_of_[k] = k / kGroup;
  }

  uint32_t value(int n, int k) const { return values_[n * kCols + k]; }
  uint32_t zero(int n, int group) const { return zeros_[n * kGroups + group]; }
  void shuffle_groups() { std::shuffle(group_of_.begin(), group_of_.end(), random_); }
  RawTensor group_index() const { return {"I32", "[288]", bytes_of(group_of_)}; }

  RawTensor scales_by_group() const {
    std::vector<Bf16> scales(scales_.size());
    for (size_t i = 0; i < scales.size(); ++i) scales[i] = scales_[i % kRows * kGroups + i / kRows];
    return {"BF16", "[5, 296]", bytes_of(scales)};
  }

  RawTensors awq() const {
    const auto row = [](int word, int i) { return 8 * word + i % 4 * 2 + i / 4; };
    return {{"m.qweight",
             pack(kCols, kRows / 8, [&](int k, int j, int i) { return value(row(j, i), k); })},
            {"m.qzeros",
             pack(kGroups, kRows / 8, [&](int g, int j, int i) { return zero(row(j, i), g); })},
            {"m.scales", scales_by_group()}};
  }

  RawTensors gptq(int version) const {
    RawTensor zeros =
        pack(kGroups, kRows / 8, [&](int g, int j, int i) { return zero(8 * j + i, g); });
    for (size_t at = 0; version == 1 && at < zeros.bytes.size(); at += 4) {
      uint32_t word = 0;
      std::memcpy(&word, &zeros.bytes[at], 4);
      zeros.bytes.replace(at, 4, bytes_of<uint32_t>({word - 0x11111111}));
    }
    return {{"m.qweight",
             pack(kCols / 8, kRows, [&](int j, int n, int i) { return value(n, 8 * j + i); })},
            {"m.qzeros", zeros},
            {"m.scales", scales_by_group()},
            {"m.g_idx", group_index()},
            {"m.bias", {"F16", "[296]", std::string(2 * kRows, 0)}}};
  }

  RawTensors compressed(int rows) const {
    const std::string scales = bytes_of(scales_).substr(0, sizeof(Bf16) * rows * kGroups);
    return {{"m.weight_packed",
             pack(rows, kCols / 8, [&](int n, int j, int i) { return value(n, 8 * j + i); })},
            {"m.weight_zero_point", pack(ceil_div(rows, 8), kGroups,
                                         [&](int j, int g, int i) { return zero(8 * j + i, g); })},
            {"m.weight_scale", {"BF16", format_text("[{}, 5]", rows), scales}},
            {"m.weight_g_idx", group_index()}};
  }

  static Fields declaring(const std::string& method, Fields keys = {}) {
    keys.insert({{"quant_method", '"' + method + '"'}, {"group_size", "64"}});
    return quantized_by(json_object(keys));
  }

  // Returns the format's name.
  std::string expect_read(const RawTensors& tensors, const Fields& config, int rows = kRows) const {
    std::vector<float> expected;
    for (int n = 0; n < rows; ++n) {
      for (int k = 0; k < kCols; ++k) {
        const int code = static_cast<int>(value(n, k) - zero(n, group_of_[k]));
        expected.push_back(static_cast<float>(code) *
                           to_float(scales_[n * kGroups + group_of_[k]]));
      }
    }
    const auto checkpoint = open_with(tensors, config);
    EXPECT_TRUE(read_weights(*checkpoint, {"m", rows, kCols}) == expected);
    EXPECT_TRUE(checkpoint->account_for_tensors("M").empty());
    return format_name(checkpoint->describe_matrix({"m", rows, kCols}));
  }

  std::string error(const RawTensors& tensors, const Fields& config) const {
    return error_of([&] { open_with(tensors, config)->read_matrix({"m", kRows, kCols}); });
  }

  std::mt19937 random_{7};
  std::vector<uint32_t> values_ = std::vector<uint32_t>(kRows * kCols);
  std::vector<uint32_t> zeros_ = std::vector<uint32_t>(kRows * kGroups);
  std::vector<Bf16> scales_ = std::vector<Bf16>(kRows * kGroups);
  std::vector<int32_t> group_of_ = std::vector<int32_t>(kCols);
};

TEST_F(Int4, TheTensorsDecideTheLayoutWhateverTheConfigNames) {
  for (const RawTensors& tensors : {awq(), gptq(1), compressed(kRows)}) {
    EXPECT_EQ(expect_read(tensors, declaring("awq")), "INT4 W4A16 by 64 with zero points");
  }
}

TEST_F(Int4, ColumnsOutOfOrderAreSortedByGroup) {
  shuffle_groups();
  expect_read(gptq(1), declaring("gptq"));
  expect_read(gptq(2), declaring("gptq", {{"checkpoint_format", R"("gptq_v2")"}}));
  expect_read(compressed(kRows - 5), declaring("gptq"), kRows - 5);

  const auto overlooked = open_with(gptq(1), declaring("gptq"));
  overlooked->read_matrix({"m", kRows, kCols});
  EXPECT_THAT(error_of([&] { overlooked->account_for_tensors("M"); }), Mentions("m.g_idx"));
}

TEST_F(Int4, GptqsOwnConfigMayBeAloneInGivingTheVersionOrEverything) {
  write("quantize_config.json", R"({"group_size": 64, "checkpoint_format": "gptq_v2"})");
  expect_read(gptq(2), declaring("gptq"));
  expect_read(gptq(2), {});
}

TEST_F(Int4, GptqIsSymmetricWhereTheConfigAndTheValuesAgree) {
  std::fill(zeros_.begin(), zeros_.end(), kSymmetricZero);
  EXPECT_EQ(expect_read(gptq(1), declaring("gptq")), "INT4 W4A16 by 64");
  EXPECT_EQ(expect_read(gptq(2), declaring("gptq")), "INT4 W4A16 by 64");
  EXPECT_THAT(expect_read(gptq(1), declaring("gptq", {{"sym", "false"}})), Mentions("zero points"));
  zeros_.back() = 9;
  EXPECT_THAT(expect_read(gptq(1), declaring("gptq")), Mentions("zero points"));
}

TEST_F(Int4, TheScalesGiveTheGroupSizeWhereTheConfigIsWrong) {
  const auto format_with = [&](int groups) {
    const RawTensor scales{"F16", format_text("[1, {}]", groups), std::string(2 * groups, 0)};
    const RawTensor values{"I32", "[1, 16]", std::string(64, 0)};
    const auto checkpoint =
        open_with({{"m.weight_packed", values}, {"m.weight_scale", scales}}, declaring("gptq"));
    return format_name(checkpoint->describe_matrix({"m", 1, 128}));
  };
  EXPECT_EQ(format_with(4), "INT4 W4A16 by 32");
  EXPECT_EQ(format_with(1), "INT4 W4A16 by row");
  for (const int groups : {0, 3, 8}) {
    EXPECT_THAT(error_of([&] { format_with(groups); }),
                Mentions("m.weight_scale", "multiple of 32"));
  }
}

TEST_F(Int4, FaultsAreNamed) {
  const Fields config = declaring("awq");
  RawTensors tensors = compressed(kRows);
  tensors.erase("m.weight_zero_point");
  EXPECT_THAT(error(tensors, config), Mentions("m.weight_zero_point is missing"));
  tensors = gptq(1);
  tensors["m.qweight"] = pack(kCols / 4, kRows, [](int, int, int) { return 0U; });  // 8 bits
  EXPECT_THAT(error(tensors, config), Mentions("m.qweight", "[72, 296]", "[36, 296]"));

  const std::pair<float, const char*> bad[] = {{NAN, "NaN"}, {-INFINITY, "infinity"}, {256, "256"}};
  for (const auto& [scale, text] : bad) {
    scales_.back() = to_bf16(scale);
    EXPECT_THAT(error(awq(), config), Mentions("m.scales", text, "element 1479"));
    EXPECT_THAT(error(compressed(kRows), config), Mentions("m.weight_scale", text));
  }
  for (const int group : {-2, 1, 4, 5}) {
    group_of_[0] = group;
    EXPECT_THAT(error(gptq(1), config), Mentions("m.g_idx", format_text("in group {},", group)));
  }
}

}  // namespace
}  // namespace nybble::testing
