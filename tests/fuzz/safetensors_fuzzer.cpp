// The input is a config.json, the header of a safetensors file, and its data. Its module "m" is
// read as a matrix, so that the reader of each format is reached too.
#include <algorithm>
#include <cmath>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/safetensors.h"
#include "fuzz_target.h"

namespace nybble::fuzzing {
namespace {

constexpr int kRows = 8;
constexpr int kCols = 64;

// What base/weight.h promises. Copying the bytes lets ASan see that they exist.
void check(const WeightPart& part, const WeightFormat& format) {
  const auto copy = [](const uint8_t* bytes, size_t row_bytes) {
    return std::vector<uint8_t>(bytes, bytes + kRows * row_bytes);
  };
  const auto values = copy(part.values, value_bytes_per_row(format, kCols));
  if (format.element == Element::e4m3) {
    require(std::none_of(values.begin(), values.end(), e4m3_is_nan));
  }
  for (const uint8_t zero : copy(part.zeros, zero_bytes_per_row(format, kCols))) require(zero < 16);
  const float limit = format.scale_type == ScaleType::e4m3 ? INFINITY : kScaleLimit;
  for (int i = 0; i < kRows * groups_per_row(format, kCols); ++i) {
    require(std::abs(scale_at(format.scale_type, part.scales, i)) < limit);
  }
  require(std::isfinite(part.global_scale) && std::isfinite(part.input_scale));
}

void read_module(Checkpoint& checkpoint, const std::string& module) {
  const Matrix matrix{module, kRows, kCols};
  const WeightFormat format = checkpoint.describe_matrix(matrix);
  if (auto map = checkpoint.read_input_map(matrix)) {
    require(map->sources.size() == kCols && map->factors.size() == kCols);
    std::sort(map->sources.begin(), map->sources.end());
    for (int k = 0; k < kCols; ++k) require(map->sources[k] == k && std::isfinite(map->factors[k]));
  }
  check(checkpoint.read_matrix(matrix), format);
}

}  // namespace

void fuzz(std::string_view input) {
  const auto folder = write_files({"config.json"}, input);
  const std::string_view header = take_part(input);
  // The fuzzer could hardly keep a length right by itself. With no header, the data is the file.
  const uint64_t length = header.size();
  std::string file(reinterpret_cast<const char*>(&length), header.empty() ? 0 : sizeof length);
  file.append(header).append(input);

  const std::vector<uint8_t> bytes(file.begin(), file.end());
  for (const Tensor& tensor : parse_safetensors(bytes, "input")) {
    require(tensor.bytes.data() >= bytes.data() &&
            tensor.bytes.data() + tensor.bytes.size() <= bytes.data() + bytes.size());
  }
  std::ofstream(folder / "model.safetensors", std::ios::binary) << file;
  const auto checkpoint = open_checkpoint(folder);
  for (const char* module : {"m", "m.mlp.experts.1.up_proj"}) {
    allow_refusal([&] { read_module(*checkpoint, module); });
  }
  checkpoint->read_kv_scales("m");
  checkpoint->account_for_tensors("M");
}

}  // namespace nybble::fuzzing
