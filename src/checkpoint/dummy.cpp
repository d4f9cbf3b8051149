#include "checkpoint/dummy.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>

#include "base/numbers.h"
#include "checkpoint/quantize.h"
#include "checkpoint/random_pool.h"
#include "checkpoint/slicing.h"

namespace nybble {
namespace {

// Weights are normal, as trained ones nearly are: a device's power draw, and so its clock, depends
// on how its operands' bits vary.
constexpr float kWeightDeviation = 0.02F;
// The spread of the stored elements, as an exporter's scales would leave it.
constexpr float kE4m3Deviation = 64;
constexpr float kE2m1Deviation = 2.9F;
constexpr float kU4Deviation = 2.6F;
constexpr float kTypicalBlockScale = 96;
constexpr float kTypicalGroupScale = kWeightDeviation / kU4Deviation;
constexpr float kLargeDeviation = 32;  // see Matrix::large_dummy
// What the input scales are calibrated for. Activations here have a deviation of 1 to 3.
constexpr float kLargestActivation = 96;

float uniform(uint64_t seed, uint64_t index) {
  return (static_cast<float>(mix_bits(seed, index) >> 41) + 0.5F) * 0x1p-23F;
}

float normal(uint64_t index) {
  return std::sqrt(-2 * std::log(uniform(1, index))) *
         std::cos(2 * std::numbers::pi_v<float> * uniform(2, index));
}

// Nothing here overflows.
uint16_t f16_bits(float value) {
  const uint32_t magnitude = (float_bits(std::abs(value) * 0x1p-112F) + 0x1000) >> 13;
  return magnitude | (value < 0 ? 0x8000 : 0);
}

// 16-bit words of `bits`-wide encodings of normal values. Each word has its negation beside it, so
// that the mean is exactly zero and long rows add up no offset.
std::vector<uint16_t> normal_samples(int bits, uint16_t (*encode)(float)) {
  std::vector<uint16_t> words(RandomPool::kSamples);
  for (size_t i = 0; i < words.size(); ++i) {
    for (int shift = 0; shift < 16; shift += bits) {
      const float value = normal(i / 2 * 16 + shift);
      words[i] |= encode(i % 2 == 0 ? value : -value) << shift;
    }
  }
  return words;
}

uint16_t encode_bf16(float value) { return to_bf16(value * kWeightDeviation).bits; }
uint16_t encode_f16(float value) { return f16_bits(value * kWeightDeviation); }
uint16_t encode_e4m3(float value) { return to_e4m3(value * kE4m3Deviation); }
uint16_t encode_e2m1(float value) { return to_e2m1(value * kE2m1Deviation); }
uint16_t encode_scale(float value) { return to_e4m3(kTypicalBlockScale * std::exp(value / 4)); }
uint16_t encode_large_bf16(float value) { return to_bf16(value * kLargeDeviation).bits; }
uint16_t encode_large_f16(float value) { return f16_bits(value * kLargeDeviation); }
uint16_t encode_u4(float value) {
  return kSymmetricZero + std::clamp<long>(std::lround(value * kU4Deviation), -7, 7);
}
uint16_t encode_zero(float value) { return encode_u4(value / 4); }
float group_scale(float value) { return kTypicalGroupScale * std::exp(value / 8); }
uint16_t encode_bf16_scale(float value) { return to_bf16(group_scale(value)).bits; }
uint16_t encode_f16_scale(float value) { return f16_bits(group_scale(value)); }

uint64_t seed_of(const std::string& name) {
  return std::accumulate(name.begin(), name.end(), uint64_t{0}, mix_bits);
}

// Exporters leave a layer of another width unquantized.
int width_multiple(const WeightFormat& format) {
  if (format.element == Element::u4) return kInt4GroupMultiple;
  return format.element == Element::e2m1 ? kNvfp4Group * (format.from_mxfp4 ? 2 : 1) : 1;
}

class DummyCheckpoint final : public Checkpoint {
 public:
  DummyCheckpoint(ConfigFiles files, bool quantize)
      : files_(std::move(files)), quantize_(quantize) {}

  const ConfigFiles& files() const override { return files_; }
  bool has_tensors(const std::string& /*prefix*/, bool declared) const override { return declared; }
  bool ties(const std::string& head, const std::string& /*embedding*/) override {
    const QuantConfig& quant = files_.quantization;
    return !quant.per_module.contains(head) || !quant.declared_format(head, Role::head);
  }

  WeightFormat describe_matrix(const Matrix& matrix) override {
    WeightFormat format = declared_format(matrix).value_or(files_.unquantized_format);
    if (matrix.size_k % width_multiple(format) != 0 || matrix.large_dummy)
      format = files_.unquantized_format;
    return quantize_ && suits_nvfp4(matrix, format) ? kNvfp4A16Weights : format;
  }

  WeightPart read_matrix(const Matrix& matrix) override {
    const WeightFormat format = describe_matrix(matrix);
    const uint64_t seed = seed_of(matrix.module);
    const int cols = matrix.size_k;
    const auto held = std::make_shared<std::vector<std::shared_ptr<const uint8_t>>>();
    const auto take = [&](RandomPool& pool, size_t row_bytes) {
      return row_bytes == 0 ? nullptr
                            : held->emplace_back(pool.take(matrix.size_n * row_bytes, seed)).get();
    };
    RandomPool& values = matrix.large_dummy ? large_ : pool_of(format.element);
    WeightPart part{.values = take(values, value_bytes_per_row(format, cols)),
                    .scales = take(pool_of(format.scale_type), scale_bytes_per_row(format, cols)),
                    .owner = held,
                    .zeros = take(zeros_, zero_bytes_per_row(format, cols))};
    if (format.element == Element::e4m3) {
      part.global_scale =
          (part.scales != nullptr ? kU4Deviation : kWeightDeviation) / kE4m3Deviation;
      part.input_scale = kLargestActivation / kE4m3Max;
    } else if (format.element == Element::e2m1) {
      part.global_scale = kWeightDeviation / (kE2m1Deviation * kTypicalBlockScale);
      part.input_scale = kLargestActivation / (kE4m3Max * kE2m1Max);
    }
    return slice_matrix(std::move(part), format, matrix);
  }

  std::optional<InputMap> read_input_map(const Matrix& matrix) override {
    if (!files_.quantization.maps_inputs || !declared_format(matrix)) return std::nullopt;
    const int cols = matrix.size_k;
    InputMap map{std::vector<int32_t>(cols), std::vector<float>(cols, 1)};
    std::iota(map.sources.begin(), map.sources.end(), 0);
    for (int k = 1; k < cols; ++k) std::swap(map.sources[k], map.sources[mix_bits(cols, k) % k]);
    return map;
  }

  std::vector<float> read_floats(const SmallTensor& tensor) override {
    std::vector<float> values(
        std::accumulate(tensor.shape.begin(), tensor.shape.end(), size_t{1}, std::multiplies<>()));
    const uint64_t seed = seed_of(tensor.name);
    for (size_t i = 0; i < values.size(); ++i) values[i] = tensor.dummy(uniform(seed, i));
    return values;
  }

  std::vector<int64_t> read_integers(const std::string& /*name*/,
                                     const std::vector<int64_t>& dummy) override {
    return dummy;
  }

  // All its shards are the same memory.
  HostTable map_table(const ShardedTable& wanted) override {
    constexpr int64_t kShardBytes = 16 << 20;
    const int64_t row_bytes = wanted.width * int64_t{sizeof(Bf16)};
    const int64_t shard_rows = std::min(ceil_div(kShardBytes, row_bytes), wanted.dummy_rows);
    const auto rows = bf16_.take(shard_rows * row_bytes, seed_of(wanted.module));
    HostTable table{.width = wanted.width, .owner = rows};
    for (int64_t first = 0; first < wanted.dummy_rows; first += shard_rows)
      table.shards.push_back({std::min(first + shard_rows, wanted.dummy_rows), rows.get()});
    return table;
  }

  std::optional<KvScales> read_kv_scales(const std::string& /*module*/) override { return {}; }
  std::vector<SkippedTensors> account_for_tensors(
      const std::string& /*architecture*/) const override {
    return {};
  }

 private:
  std::optional<WeightFormat> declared_format(const Matrix& matrix) const {
    if (matrix.role == Role::tower) return std::nullopt;
    return files_.quantization.declared_format(matrix.module, matrix.role);
  }

  // Two BF16 scales make an FP32 one of the same size.
  RandomPool& pool_of(ScaleType type) {
    if (type == ScaleType::e4m3) return scales_;
    return type == ScaleType::f16 ? f16_scales_ : bf16_scales_;
  }

  RandomPool& pool_of(Element element) {
    if (element == Element::u4) return u4_;
    if (element == Element::e2m1) return e2m1_;
    if (element == Element::e4m3) return e4m3_;
    return element == Element::f16 ? f16_ : bf16_;
  }

  ConfigFiles files_;
  bool quantize_;
  RandomPool e2m1_{normal_samples(4, encode_e2m1), 251};
  RandomPool e4m3_{normal_samples(8, encode_e4m3), 257};
  RandomPool bf16_{normal_samples(16, encode_bf16), 263};
  RandomPool f16_{normal_samples(16, encode_f16), 269};
  RandomPool scales_{normal_samples(8, encode_scale), 67};
  RandomPool u4_{normal_samples(4, encode_u4), 241};
  RandomPool bf16_scales_{normal_samples(16, encode_bf16_scale), 31};
  RandomPool f16_scales_{normal_samples(16, encode_f16_scale), 37};
  RandomPool zeros_{normal_samples(8, encode_zero), 17};
  RandomPool large_{
      normal_samples(
          16, files_.unquantized_format == kF16Weights ? encode_large_f16 : encode_large_bf16),
      509};
};

}  // namespace

std::unique_ptr<Checkpoint> make_dummy_checkpoint(ConfigFiles files, bool quantize_nvfp4) {
  return std::make_unique<DummyCheckpoint>(std::move(files), quantize_nvfp4);
}

}  // namespace nybble
