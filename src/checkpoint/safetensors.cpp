#include "checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/simd_json.h"

namespace nybble {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kLengthBytes = 8;
constexpr int64_t kMaxTensorBytes = int64_t{1} << 48;

struct DtypeInfo {
  std::string_view name;
  int bytes;
  Dtype dtype = Dtype::other;
};

constexpr DtypeInfo kDtypes[] = {{"BF16", 2, Dtype::bf16},
                                 {"F32", 4, Dtype::f32},
                                 {"F8_E4M3", 1, Dtype::e4m3},
                                 {"U8", 1, Dtype::u8},
                                 {"F16", 2, Dtype::f16},
                                 {"F64", 8},
                                 {"F8_E5M2", 1},
                                 {"F8_E8M0", 1},
                                 {"BOOL", 1},
                                 {"I8", 1},
                                 {"I16", 2},
                                 {"U16", 2},
                                 {"I32", 4, Dtype::i32},
                                 {"U32", 4},
                                 {"I64", 8},
                                 {"U64", 8}};

std::string_view header_of(Bytes file, const std::string& source) {
  const std::string_view text = as_text(file);
  refuse_lfs_pointer(text, source);
  if (text.starts_with("GGUF")) {
    fail("{} is a GGUF file, which is not supported; use a safetensors checkpoint", source);
  }
  if (file.size() < kLengthBytes) {
    fail("{} is truncated: it has only {} bytes; download it again", source, file.size());
  }
  uint64_t length = 0;
  std::memcpy(&length, file.data(), kLengthBytes);
  if (length > kMaxJsonBytes) {
    fail("{} is not a safetensors file: it claims a header of {} bytes, and the limit is {}",
         source, length, kMaxJsonBytes);
  }
  if (length > file.size() - kLengthBytes) {
    fail("{} is truncated: it has {} bytes, but its header alone needs {}; download it again",
         source, file.size(), length + kLengthBytes);
  }
  return text.substr(kLengthBytes, length);
}

// One tensor's part of a header. A mixture of experts has over 100,000, so the text that an error
// needs is made only for one.
struct Entry {
  using Value = simdjson::simdjson_result<simdjson::dom::element>;

  [[noreturn]] void refuse(std::string_view path, const Value& value,
                           std::string_view complaint) const {
    const bool missing = value.error() != simdjson::SUCCESS || value.is_null();
    fail("the header of {}: {}{} is {}, {}", source, name, path,
         missing ? "missing" : abridged(simdjson::minify(value), 120), complaint);
  }

  // The last of that key.
  Value operator[](std::string_view key) const {
    if (!fields.is_object()) refuse("", simdjson::dom::element(fields), "but must be an object");
    Value found = simdjson::NO_SUCH_FIELD;
    for (auto field : fields.get_object()) {
      if (field.key == key) found = simdjson::dom::element(field.value);
    }
    return found;
  }

  // With `ascending`, none is below the one before it.
  std::vector<int64_t> sizes(std::string_view key, bool ascending) const {
    const Value list = (*this)[key];
    if (!list.is_array()) refuse(format_text(".{}", key), list, "but must be a list");
    std::vector<int64_t> sizes;
    for (simdjson::dom::element item : list.get_array()) {
      const int64_t lowest = ascending && !sizes.empty() ? sizes.back() : 0;
      const double size = item.is_number() ? item.get_double().value() : -1;
      if (size != std::floor(size) || size < static_cast<double>(lowest) ||
          size > kMaxTensorBytes) {
        refuse(format_text(".{}[{}]", key, sizes.size()), simdjson::dom::element(item),
               format_text("but must be a whole number from {} to {}", lowest, kMaxTensorBytes));
      }
      sizes.push_back(static_cast<int64_t>(size));
    }
    return sizes;
  }

  const std::string& source;
  std::string_view name;
  simdjson::dom::element fields;
};

Tensor make_tensor(const Entry& entry, Bytes data) {
  const auto& [source, name, fields] = entry;
  const Entry::Value dtype = entry["dtype"];
  const std::string_view spelled = dtype.is_string() ? dtype.get_string().value() : "";
  const DtypeInfo* type = std::ranges::find(kDtypes, spelled, &DtypeInfo::name);
  if (type == std::end(kDtypes))
    entry.refuse(".dtype", dtype, "which is not a supported data type");
  Tensor tensor{std::string(name), type->dtype, type->name, entry.sizes("shape", false)};
  const std::vector<int64_t> offsets = entry.sizes("data_offsets", true);
  if (offsets.size() != 2)
    entry.refuse(".data_offsets", entry["data_offsets"], "but must be two numbers");
  int64_t size = type->bytes;
  for (const int64_t extent : tensor.shape) {
    if (!__builtin_mul_overflow(size, extent, &size)) continue;
    fail("{} is damaged: the shape of tensor {} is larger than any file", source, name);
  }
  const int64_t begin = offsets[0];
  const int64_t end = offsets[1];
  if (static_cast<size_t>(end) > data.size()) {
    fail(
        "{} is truncated or its header is damaged: the offsets [{}, {}] of tensor {} run past the "
        "end of the file, which has {} bytes of data; download it again",
        source, begin, end, name, data.size());
  }
  if (end - begin != size) {
    fail("{} is damaged: tensor {} is {} with shape {}, which needs {} bytes, but has {}", source,
         name, type->name, shape_text(tensor.shape), size, end - begin);
  }
  tensor.bytes = data.subspan(begin, size);
  return tensor;
}

// The format allows no byte that belongs to two tensors, or to none.
void check_coverage(std::vector<Tensor>& tensors, Bytes data, const std::string& source) {
  std::sort(tensors.begin(), tensors.end(), [](const Tensor& a, const Tensor& b) {
    return std::pair(a.bytes.data(), a.bytes.size()) < std::pair(b.bytes.data(), b.bytes.size());
  });
  size_t covered = 0;
  for (const Tensor& tensor : tensors) {
    const size_t begin = tensor.bytes.data() - data.data();
    if (begin != covered) {
      fail("{} is damaged: tensor {} starts at byte {}, which {} the data that ends at {}", source,
           tensor.name, begin, begin < covered ? "overlaps" : "leaves a gap after", covered);
    }
    covered += tensor.bytes.size();
  }
  if (covered != data.size()) {
    fail("{} is damaged: {} bytes follow its last tensor; download it again", source,
         data.size() - covered);
  }
}

}  // namespace

std::string shape_text(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t extent : shape) text += (text.empty() ? "" : ", ") + std::to_string(extent);
  return "[" + text + "]";
}

std::vector<Tensor> parse_safetensors(Bytes file, const std::string& source) {
  const std::string_view header = header_of(file, source);
  const Bytes data = file.subspan(kLengthBytes + header.size());
  std::vector<Tensor> tensors;
  simdjson::dom::parser parser;
  for (const auto [name, fields] : parse_large_object(parser, header, "the header of " + source)) {
    if (name != "__metadata__") tensors.push_back(make_tensor({source, name, fields}, data));
  }
  check_coverage(tensors, data, source);
  return tensors;
}

std::vector<Tensor> map_safetensors(const std::filesystem::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  std::vector<Tensor> tensors = parse_safetensors(file->bytes(), path.string());
  for (Tensor& tensor : tensors) tensor.file = file;
  return tensors;
}

}  // namespace nybble
