// A rank's rows and columns of a matrix, in every format.
#include <algorithm>
#include <cmath>
#include <functional>
#include <random>

#include "checkpoint/checkpoint_support.h"
#include "checkpoint/slicing.h"

namespace nybble::testing {
namespace {

// Both end in a short block of FP8.
constexpr int kAllRows = 264;
constexpr int kAllColumns = 352;

// A tensor whose values are checked.
struct Checked {
  std::string tensor;
  std::string poison;                        // an element that is refused
  std::function<int(int n, int k)> serving;  // the element for that weight
  int expert_start = 0;                      // Messages count elements from here.
};

struct SlicedCase {
  RawTensors tensors;
  std::vector<Checked> checked;
  Matrix matrix{"m", kAllRows, kAllColumns};
  Fields config;
  bool quantize = false;
  bool reordered = false;  // within each 128 columns
};

size_t element_bytes(const std::string& dtype) {
  return dtype.ends_with("32") ? 4 : dtype.ends_with("16") ? 2 : 1;
}

// Each byte is from `low` to `high`.
RawTensor random_tensor(const std::string& dtype, const std::vector<int>& shape, int low = 0,
                        int high = 255) {
  RawTensor tensor{dtype};
  size_t bytes = element_bytes(dtype);
  for (const int size : shape) {
    tensor.shape += format_text("{}{}", tensor.shape.empty() ? "[" : ", ", size);
    bytes *= size;
  }
  tensor.shape += "]";
  std::mt19937 random(bytes);
  while (tensor.bytes.size() < bytes)
    tensor.bytes += static_cast<char>(low + random() % (high - low + 1));
  return tensor;
}

// Small enough for scales.
RawTensor random_floats(const std::string& dtype, const std::vector<int>& shape) {
  return random_tensor(dtype, shape, 0x30, 0x3F);
}

std::string nan_of(const std::string& dtype) { return std::string(element_bytes(dtype), '\xFF'); }

// For a tensor with an element for each `rows` by `columns` weights.
std::function<int(int, int)> by_rows(int rows, int columns) {
  return [=](int n, int k) { return n / rows * ceil_div(kAllColumns, columns) + k / columns; };
}

Matrix second_expert(int parts, StackLayout layout) {
  return {.module = "experts.1.w",
          .size_n = kAllRows,
          .size_k = kAllColumns,
          .stack = StackSlice{"w", 2, 1, parts, parts - 1, layout}};
}

SlicedCase plain_case(const std::string& dtype) {
  return {{{"m.weight", random_floats(dtype, {kAllRows, kAllColumns})}},
          {{"m.weight", nan_of(dtype), by_rows(1, 1)}}};
}

SlicedCase plain_stack_case() {
  return {{{"w", random_floats("BF16", {2, 2 * kAllRows, kAllColumns})}},
          {{"w", nan_of("BF16"), by_rows(1, 1), 3 * kAllRows * kAllColumns}},
          second_expert(2, StackLayout::consecutive)};
}

SlicedCase transposed_stack_case(const std::string& dtype) {
  return {{{"w", random_floats(dtype, {2, kAllColumns, 2 * kAllRows})}},
          {{"w", nan_of(dtype), [](int n, int k) { return 2 * (k * kAllRows + n) + 1; },
            2 * kAllRows * kAllColumns}},
          second_expert(2, StackLayout::blocks)};
}

// Its first weight is by far the largest, so most ranks' own largest is another.
SlicedCase quantized_case(SlicedCase wide) {
  const Checked& weights = wide.checked.front();
  const size_t size = weights.poison.size();
  const size_t first = weights.expert_start + weights.serving(0, 0);
  wide.tensors[weights.tensor].bytes[first * size + size - 1] = 0x43;
  wide.quantize = true;
  return wide;
}

SlicedCase fused_case() {
  SlicedCase fused = quantized_case(plain_case("BF16"));
  fused.tensors["other.weight"] = random_tensor("F32", {8, kAllColumns}, 0x40, 0x44);
  fused.matrix.fused = {"other", "m"};
  return fused;
}

// With a scale for each `rows` by `columns` weights, or with only one.
SlicedCase fp8_case(int rows = 0, int columns = 0) {
  SlicedCase fp8{{{"m.weight", random_tensor("F8_E4M3", {kAllRows, kAllColumns}, 0, 0x7E)},
                  {"m.weight_scale", scalar(0.5F)}},
                 {{"m.weight", nan_of("F8_E4M3"), by_rows(1, 1)}}};
  if (rows == 0) return fp8;
  fp8.tensors["m.weight_scale"] =
      random_floats("BF16", {ceil_div(kAllRows, rows), ceil_div(kAllColumns, columns)});
  fp8.checked.push_back({"m.weight_scale", nan_of("BF16"), by_rows(rows, columns)});
  return fp8;
}

SlicedCase nvfp4_case(const std::string& values, const std::string& global_scale) {
  return {{{values, random_tensor("U8", {kAllRows, kAllColumns / 2})},
           {"m.weight_scale", random_tensor("F8_E4M3", {kAllRows, kAllColumns / 16}, 0, 0x7E)},
           {global_scale, scalar(0.25F)}},
          {{"m.weight_scale", nan_of("F8_E4M3"), by_rows(1, 16)}}};
}

// One scale of the first row is so large that many blocks in the other rows are rounded again.
RawTensor mxfp4_scales(const std::vector<int>& shape, int of_first_row) {
  RawTensor scales = random_tensor("U8", shape, 105, 120);
  scales.bytes[of_first_row] = static_cast<char>(130);
  return scales;
}

SlicedCase mxfp4_case() {
  return {{{"m.weight_packed", random_tensor("U8", {kAllRows, kAllColumns / 2})},
           {"m.weight_scale", mxfp4_scales({kAllRows, kAllColumns / 32}, 0)}},
          {{"m.weight_scale", nan_of("U8"), by_rows(1, 32)},
           {"m.weight_scale", "\x87", by_rows(1, 32)}}};
}

SlicedCase mxfp4_stack_case(int parts) {
  constexpr int kBlocks = kAllColumns / 32;
  const auto serving = [=](int n, int k) { return (n * parts + parts - 1) * kBlocks + k / 32; };
  const int start = parts * kAllRows * kBlocks;
  return {{{"w_blocks", random_tensor("U8", {2, parts * kAllRows, kBlocks, 16})},
           {"w_scales", mxfp4_scales({2, parts * kAllRows, kBlocks}, start + serving(0, 0))}},
          {{"w_scales", nan_of("U8"), serving, start}},
          second_expert(parts, StackLayout::blocks)};
}

// The odd rows of the second expert, in a tensor with an element for each `columns` weights.
Checked odd_rows(const std::string& tensor, const std::string& dtype, int columns) {
  return {tensor, nan_of(dtype), [=](int n, int k) { return by_rows(1, columns)(2 * n + 1, k); },
          2 * kAllRows * kAllColumns / columns};
}

SlicedCase alternating_stack_case() {
  return {{{"w", random_floats("BF16", {2, 2 * kAllRows, kAllColumns})}},
          {odd_rows("w", "BF16", 1)},
          second_expert(2, StackLayout::scaled)};
}

SlicedCase nvfp4_stack_case() {
  return {{{"w", random_tensor("U8", {2, 2 * kAllRows, kAllColumns / 2})},
           {"w_scale", random_tensor("F8_E4M3", {2, 2 * kAllRows, kAllColumns / 16}, 0, 0x7E)},
           {"w_amax", random_floats("F32", {2})},
           {"w_outer_scale_denominator", scalar(4)}},
          {odd_rows("w_scale", "F8_E4M3", 16)},
          second_expert(2, StackLayout::scaled)};
}

SlicedCase mxfp8_stack_case() {
  return {{{"w", random_tensor("F8_E4M3", {2, 2 * kAllRows, kAllColumns}, 0, 0x7E)},
           {"w_scale", random_tensor("U8", {2, 2 * kAllRows, kAllColumns / 32}, 105, 120)}},
          {odd_rows("w", "F8_E4M3", 1), odd_rows("w_scale", "U8", 32)},
          second_expert(2, StackLayout::scaled)};
}

SlicedCase qweight_case(const std::string& method, int group) {
  const int groups = ceil_div(kAllColumns, group);
  return {.tensors = {{"m.qweight", method == "awq"
                                        ? random_tensor("I32", {kAllColumns, kAllRows / 8})
                                        : random_tensor("I32", {kAllColumns / 8, kAllRows})},
                      {"m.qzeros", random_tensor("I32", {groups, kAllRows / 8})},
                      {"m.scales", random_floats("F16", {groups, kAllRows})}},
          .checked = {{"m.scales", nan_of("F16"),
                       [=](int n, int k) { return k / group * kAllRows + n; }}},
          .config = quantized_by(
              format_text(R"({{"quant_method": "{}", "group_size": {}}})", method, group))};
}

SlicedCase symmetric_gptq_case() {
  SlicedCase gptq = qweight_case("gptq", 128);
  std::ranges::fill(gptq.tensors["m.qzeros"].bytes, 0x77);
  return gptq;
}

// These two have an odd number of rows, so their last word or byte is part empty.
SlicedCase packed_int4_case(int group, bool zero_points) {
  constexpr int kOdd = kAllRows - 3;
  SlicedCase int4{{{"m.weight_packed", random_tensor("I32", {kOdd, kAllColumns / 8})},
                   {"m.weight_scale", random_floats("BF16", {kOdd, kAllColumns / group})}},
                  {{"m.weight_scale", nan_of("BF16"), by_rows(1, group)}},
                  {"m", kOdd, kAllColumns}};
  if (zero_points)
    int4.tensors["m.weight_zero_point"] = random_tensor("I32", {kAllRows / 8, kAllColumns / group});
  return int4;
}

SlicedCase modelopt_int4_case() {
  constexpr int kOdd = kAllRows - 1;
  return {{{"m.weight", random_tensor("U8", {kAllRows / 2, kAllColumns})},
           {"m.weight_scale", random_floats("F32", {kOdd, kAllColumns / 32})}},
          {{"m.weight_scale", nan_of("F32"), by_rows(1, 32)}},
          {"m", kOdd, kAllColumns}};
}

// For groups of 32.
SlicedCase act_order_case(SlicedCase int4, const std::string& index) {
  std::vector<int32_t> groups(kAllColumns);
  for (int k = 0; k < kAllColumns; ++k) groups[k] = k < 256 ? k / 128 * 4 + k % 4 : 8 + k % 3;
  int4.tensors[index] = {"I32", format_text("[{}]", kAllColumns), bytes_of(groups)};
  int4.reordered = true;
  return int4;
}

const std::map<std::string, SlicedCase (*)()> kSlicedCases{
    {"bf16", [] { return plain_case("BF16"); }},
    {"f16", [] { return plain_case("F16"); }},
    {"f32", [] { return plain_case("F32"); }},
    {"plain_stack", plain_stack_case},
    {"transposed_stack", [] { return transposed_stack_case("BF16"); }},
    {"quantized_bf16", [] { return quantized_case(plain_case("BF16")); }},
    {"quantized_f16", [] { return quantized_case(plain_case("F16")); }},
    {"quantized_f32", [] { return quantized_case(plain_case("F32")); }},
    {"quantized_fused", fused_case},
    {"quantized_plain_stack", [] { return quantized_case(plain_stack_case()); }},
    {"quantized_transposed_stack", [] { return quantized_case(transposed_stack_case("F16")); }},
    {"fp8", [] { return fp8_case(); }},
    {"fp8_by_row", [] { return fp8_case(1, kAllColumns); }},
    {"fp8_by_block", [] { return fp8_case(128, 128); }},
    {"modelopt_nvfp4", [] { return nvfp4_case("m.weight", "m.weight_scale_2"); }},
    {"packed_nvfp4", [] { return nvfp4_case("m.weight_packed", "m.weight_global_scale"); }},
    {"mxfp4", mxfp4_case},
    {"mxfp4_stack", [] { return mxfp4_stack_case(1); }},
    {"mxfp4_alternating_stack", [] { return mxfp4_stack_case(2); }},
    {"alternating_stack", alternating_stack_case},
    {"quantized_alternating_stack", [] { return quantized_case(alternating_stack_case()); }},
    {"nvfp4_stack", nvfp4_stack_case},
    {"mxfp8_stack", mxfp8_stack_case},
    {"awq", [] { return qweight_case("awq", 128); }},
    {"gptq", [] { return qweight_case("gptq", 64); }},
    {"gptq_symmetric", symmetric_gptq_case},
    {"gptq_act_order", [] { return act_order_case(qweight_case("gptq", 32), "m.g_idx"); }},
    {"packed_int4", [] { return packed_int4_case(32, true); }},
    {"packed_int4_by_row", [] { return packed_int4_case(kAllColumns, false); }},
    {"packed_int4_act_order",
     [] { return act_order_case(packed_int4_case(32, true), "m.weight_g_idx"); }},
    {"modelopt_int4", modelopt_int4_case}};

Matrix share_of(Matrix matrix, std::vector<Slice> rows, std::optional<Slice> columns = {}) {
  matrix.rows = std::move(rows);
  matrix.columns = columns;
  return matrix;
}

// Calls visit(n, k) for its weights, in the order in which they are loaded.
void for_each_weight(const Matrix& share, const std::function<void(int, int)>& visit) {
  const Slice columns = share.columns.value_or(Slice{0, share.size_k});
  for (const Slice& run : share.rows.empty() ? std::vector<Slice>{{0, share.size_n}} : share.rows) {
    for (int n = run.first; n < run.end(); ++n) {
      for (int k = columns.first; k < columns.end(); ++k) visit(n, k);
    }
  }
}

std::vector<double> loaded_weights(Checkpoint& checkpoint, const Matrix& matrix) {
  const HostWeight weight{
      {checkpoint.loaded_format(matrix), matrix.loaded_k(), {matrix.loaded_n()}},
      {checkpoint.load_matrix(matrix)}};
  std::vector<double> weights;
  for (int n = 0; n < matrix.loaded_n(); ++n) {
    const std::vector<double> row = reference::weight_row(weight, n);
    weights.insert(weights.end(), row.begin(), row.end());
  }
  return weights;
}

// `open` is called for each share, so that none learns anything from another.
void expect_slices_of_whole(const std::function<std::unique_ptr<Checkpoint>()>& open,
                            const Matrix& matrix, bool reordered = false) {
  const int last = matrix.size_n;
  std::vector<Matrix> shares{share_of(matrix, {{128, 64}}),
                             share_of(matrix, {{125, 6}}),
                             share_of(matrix, {{200, 8}, {8, 16}}),
                             share_of(matrix, {{3, 10}, {127, 3}, {last - 2, 2}, {last - 4, 1}}),
                             share_of(matrix, {{1, 2}, {131, 9}}, Slice{128, 128}),
                             share_of(matrix, {}, Slice{256, 96})};
  const WeightFormat format = open()->loaded_format(matrix);
  for (const Slice columns : {Slice{0, 160}, {160, 32}, {144, 32}, {136, 8}}) {
    if (!reordered && can_slice(format, columns, matrix.size_k))
      shares.push_back(share_of(matrix, {}, columns));
  }
  const std::vector<double> whole = loaded_weights(*open(), matrix);
  for (size_t i = 0; i < shares.size(); ++i) {
    std::vector<double> expected;
    for_each_weight(shares[i],
                    [&](int n, int k) { expected.push_back(whole[n * matrix.size_k + k]); });
    EXPECT_TRUE(loaded_weights(*open(), shares[i]) == expected) << "share " << i;
  }
}

class Slices : public CheckpointFolder, public ::testing::WithParamInterface<std::string> {
 protected:
  std::unique_ptr<Checkpoint> open(const RawTensors& tensors) const {
    return open_with(tensors, case_.config, {.quantize_nvfp4 = case_.quantize});
  }

  // No block of any format has weights both inside and outside one of these.
  std::vector<Matrix> aligned_shares() const {
    const Matrix& matrix = case_.matrix;
    return {share_of(matrix, {{128, 128}}), share_of(matrix, {{0, 16}, {256, matrix.size_n - 256}}),
            share_of(matrix, {}, Slice{128, 128})};
  }

  const SlicedCase case_ = kSlicedCases.at(GetParam())();
};

TEST_P(Slices, AShareIsASliceOfTheWhole) {
  expect_slices_of_whole([&] { return open(case_.tensors); }, case_.matrix, case_.reordered);
}

TEST_P(Slices, ARankChecksNothingOutsideItsShare) {
  for (const Checked& checked : case_.checked) {
    for (const Matrix& share : aligned_shares()) {
      RawTensors tensors = case_.tensors;
      std::string& bytes = tensors[checked.tensor].bytes;
      const std::string good = bytes;
      const size_t size = checked.poison.size();
      for (size_t at = 0; at < bytes.size(); at += size) checked.poison.copy(&bytes[at], size);
      for_each_weight(share, [&](int n, int k) {
        const size_t at = (checked.expert_start + checked.serving(n, k)) * size;
        good.copy(&bytes[at], size, at);
        // Parts that alternate within a stored row are checked together.
        if (GetParam().ends_with("transposed_stack")) good.copy(&bytes[at - size], size, at - size);
      });
      EXPECT_NO_THROW(open(tensors)->load_matrix(share)) << checked.tensor;
    }
  }
}

TEST_P(Slices, ARankRefusesItsOwnBadValueByItsStoredIndex) {
  for (const Checked& checked : case_.checked) {
    for (const Matrix& share : aligned_shares()) {
      int last = 0;
      for_each_weight(share, [&](int n, int k) { last = checked.serving(n, k); });
      RawTensors tensors = case_.tensors;
      const size_t size = checked.poison.size();
      tensors[checked.tensor].bytes.replace((checked.expert_start + last) * size, size,
                                            checked.poison);
      EXPECT_THAT(error_of([&] { open(tensors)->load_matrix(share); }),
                  Mentions("tensor " + checked.tensor + " ", format_text("at element {};", last)));
    }
  }
}

std::vector<std::string> sliced_case_names() {
  std::vector<std::string> names;
  names.reserve(kSlicedCases.size());
  for (const auto& [name, make] : kSlicedCases) names.push_back(name);
  return names;
}

INSTANTIATE_TEST_SUITE_P(Formats, Slices, ::testing::ValuesIn(sliced_case_names()),
                         [](const auto& named) { return named.param; });

class Shares : public CheckpointFolder {};

TEST_F(Shares, OfDummyWeightsAreSlicesOfTheWhole) {
  const Matrix matrix{"model.layers.0.mlp.up_proj", kAllRows, kAllColumns};
  expect_slices_of_whole([&] { return open_dummy(qweight_case("awq", 128).config); }, matrix);
}

TEST_F(Shares, CannotCutGroupsOrReorderedColumnsApart) {
  const SlicedCase gptq = act_order_case(qweight_case("gptq", 32), "m.g_idx");
  const auto error_with = [&](Slice columns) {
    const auto checkpoint = open_with(gptq.tensors, gptq.config);
    return error_of([&] { checkpoint->load_matrix(share_of(gptq.matrix, {}, columns)); });
  };
  EXPECT_THAT(error_with({0, 64}), Mentions("m has reordered columns"));
  EXPECT_THAT(error_with({16, 64}), Mentions("groups of scales"));
}

}  // namespace
}  // namespace nybble::testing
