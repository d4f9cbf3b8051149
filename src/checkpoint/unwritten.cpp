// Sound shards hold long runs of zeros too: biases, the rows that pad a vocabulary or a width, a
// pruned expert, and most of a model that was made by hand for a test. Those runs start where a
// row or a tensor does, or in the same column of every row. A download stops anywhere.
#include "checkpoint/unwritten.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <bitset>
#include <cstring>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/module_names.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kSampleBytes = 64;
// Trained weights do not hold this many zero bytes in a row by chance.
constexpr size_t kLongestChanceRun = 16;
constexpr int kMaxHoles = 16;  // that are looked at

// Block scales, the least varied of trained values, take about ten values in a sample.
bool is_varied(Bytes sample) {
  std::bitset<256> seen;
  for (const uint8_t byte : sample) seen.set(byte);
  const size_t zeros = std::ranges::count(sample, 0);
  return seen.count() >= 5 && zeros <= sample.size() / 2;
}

size_t trailing_zeros(Bytes bytes) {
  static constexpr uint8_t kZeros[kPageBytes] = {};
  size_t end = bytes.size();
  while (end >= sizeof kZeros &&
         std::memcmp(&bytes[end - sizeof kZeros], kZeros, sizeof kZeros) == 0) {
    end -= sizeof kZeros;
  }
  while (end > 0 && bytes[end - 1] == 0) --end;
  return bytes.size() - end;
}

// The run of zeros that ends at `end`. A tensor that starts and ends with a page of zeros is taken
// to be all zeros, so that no more than one is read through.
Bytes zeros_before(std::span<const Tensor* const> tensors, const uint8_t* end) {
  const uint8_t* begin = end;
  for (size_t index = tensors.size(); index-- > 0;) {
    const Tensor* tensor = tensors[index];
    if (tensor->bytes.data() >= begin) continue;
    const Bytes bytes(tensor->bytes.data(), begin);
    const auto pages = lease_pages({*tensor});
    const size_t edge = std::min(bytes.size(), kPageBytes);
    const bool whole =
        trailing_zeros(bytes.last(edge)) == edge && trailing_zeros(bytes.first(edge)) == edge;
    begin -= whole ? bytes.size() : trailing_zeros(bytes);
    if (!whole) break;
  }
  return {begin, end};
}

bool holds_weights(const Tensor& tensor) {
  return tensor.name.ends_with("weight") || tensor.name.ends_with(".weight_packed");
}

// The values or the scales of a matrix that the model cannot do without.
bool is_part_of_matrix(const Tensor& tensor) {
  return tensor.shape.size() == 2 && unserved_part(tensor.name) == nullptr &&
         (holds_weights(tensor) || tensor.name.find("scale") != std::string::npos);
}

bool is_in_layer(const Tensor& tensor) { return tensor.name.find(".layers.") != std::string::npos; }

// An expert's three matrices count as one.
std::string_view matrix_of(std::string_view tensor) {
  const auto expert = expert_name(tensor);
  return tensor.substr(0, expert ? tensor.size() - expert->projection.size() : tensor.rfind('.'));
}

// How a run of zeros begins in a tensor.
enum class Start : uint8_t {
  natural,        // at its edge, or after values that no training made
  usual_padding,  // a few rows at the end of a vocabulary
  rare_padding,   // up to a quarter of its rows or columns
  cut_short       // in the middle of its values
};

Start start_in(const Tensor& tensor, Bytes zeros) {
  const Bytes bytes = tensor.bytes;
  const size_t kept = zeros.data() - bytes.data();
  const size_t lost = std::min(zeros.size(), bytes.size() - kept);
  const size_t sample = std::min(kept, kSampleBytes);
  if (lost < kLongestChanceRun || !is_varied(bytes.subspan(kept - sample, sample))) {
    return Start::natural;
  }
  size_t rows = 1;
  for (size_t axis = 0; axis + 1 < tensor.shape.size(); ++axis) rows *= tensor.shape[axis];
  const size_t row = bytes.size() / rows;
  const size_t rest_of_row = (row - kept % row) % row;
  const bool within_row =
      rest_of_row >= kLongestChanceRun &&
      (kept < row || trailing_zeros(bytes.subspan(kept - row, rest_of_row)) < kLongestChanceRun);
  if (within_row || (is_part_of_matrix(tensor) && lost > bytes.size() / 4)) return Start::cut_short;
  return is_in_layer(tensor) || lost > bytes.size() / 16 ? Start::rare_padding
                                                         : Start::usual_padding;
}

void check_run(const std::filesystem::path& path, std::span<const Tensor* const> tensors,
               Bytes zeros, bool trained) {
  const uint8_t* end = zeros.data() + zeros.size();
  const Tensor* first = nullptr;  // that the run reaches
  Start start = Start::natural;
  std::set<std::string_view> wiped;  // matrices whose values or scales are all zeros
  for (const Tensor* tensor : tensors) {
    const uint8_t* tensor_end = tensor->bytes.data() + tensor->bytes.size();
    if (tensor_end <= zeros.data() || tensor->bytes.data() >= end) continue;
    if (first == nullptr) first = tensor;
    if (tensor->bytes.data() < zeros.data()) {
      start = start_in(*tensor, zeros);
    } else if (tensor_end <= end && is_part_of_matrix(*tensor)) {
      wiped.insert(matrix_of(tensor->name));
    }
  }
  if (wiped.empty() && (start == Start::natural || start == Start::usual_padding)) return;
  const std::string finding = format_text("{} has {} bytes of zeros from tensor {} on",
                                          path.string(), zeros.size(), first->name);
  if (start == Start::cut_short || (start != Start::natural && !wiped.empty()) ||
      (trained && wiped.size() > 1)) {
    fail("{}, as an interrupted download or copy leaves; download it again", finding);
  }
  log_warning("{}; download it again if that was interrupted", finding);
}

}  // namespace

bool is_trained_matrix(const Tensor& tensor) {
  if (!is_part_of_matrix(tensor) || !holds_weights(tensor) || !is_in_layer(tensor)) return false;
  const auto pages = lease_pages({tensor});
  return is_varied(tensor.bytes.first(std::min(tensor.bytes.size(), kSampleBytes)));
}

void expect_fully_written(const std::filesystem::path& path, std::span<const Tensor* const> tensors,
                          bool trained) {
  if (tensors.empty()) return;
  const Bytes whole = tensors.front()->file->bytes();
  const auto check_zeros_before = [&](size_t end) {
    const Bytes zeros = zeros_before(tensors, whole.data() + end);
    if (zeros.size() >= kSampleBytes) check_run(path, tensors, zeros, trained);
  };
  check_zeros_before(whole.size());

  // Several connections leave gaps, which the file system knows as holes.
  const File file(path, O_RDONLY);
  off_t data = 0;
  for (int holes = 0; holes < kMaxHoles; ++holes) {
    const off_t hole = lseek(file.descriptor(), data, SEEK_HOLE);
    data = hole < 0 ? hole : lseek(file.descriptor(), hole, SEEK_DATA);
    if (data < 0 || data >= std::ssize(whole)) break;
    check_zeros_before(data);
  }
}

}  // namespace nybble
