#include "checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/plain_header.h"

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

const DtypeInfo* find_dtype(std::string_view name) {
  const auto* found = std::find_if(std::begin(kDtypes), std::end(kDtypes),
                                   [&](const DtypeInfo& info) { return info.name == name; });
  return found != std::end(kDtypes) ? found : nullptr;
}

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

// The result points into `name`, and to a data type's name that lasts.
PlainEntry checked_entry(std::string_view name, const Json& entry) {
  const DtypeInfo* type = find_dtype(entry["dtype"].text());
  if (type == nullptr) entry["dtype"].refuse("which is not a supported data type");
  PlainEntry checked{name, type->name};

  const Json shape = entry["shape"];
  if (!shape.present()) shape.refuse("but must be a list");
  for (const Json& extent : shape.items()) {
    checked.shape.push_back(extent.integer(0, kMaxTensorBytes));
  }
  const std::vector<Json> offsets = entry["data_offsets"].items();
  if (offsets.size() != 2) entry["data_offsets"].refuse("but must be two numbers");
  const int64_t begin = offsets[0].integer(0, kMaxTensorBytes);
  checked.offsets = {begin, offsets[1].integer(begin, kMaxTensorBytes)};
  return checked;
}

Tensor make_tensor(PlainEntry entry, Bytes data, const std::string& source) {
  const DtypeInfo& type = *find_dtype(entry.dtype);
  const std::string_view name = entry.name;
  Tensor tensor{std::string(name), type.dtype, type.name, std::move(entry.shape)};
  int64_t size = type.bytes;
  for (const int64_t extent : tensor.shape) {
    if (!__builtin_mul_overflow(size, extent, &size)) continue;
    fail("{} is damaged: the shape of tensor {} is larger than any file", source, name);
  }
  const int64_t begin = entry.offsets[0];
  const int64_t end = entry.offsets[1];
  if (static_cast<size_t>(end) > data.size()) {
    fail(
        "{} is truncated or its header is damaged: the offsets [{}, {}] of tensor {} run past the "
        "end of the file, which has {} bytes of data; download it again",
        source, begin, end, name, data.size());
  }
  if (end - begin != size) {
    fail("{} is damaged: tensor {} is {} with shape {}, which needs {} bytes, but has {}", source,
         name, type.name, shape_text(tensor.shape), size, end - begin);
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
  auto plain = read_plain_header(header);
  const auto is_known = [](const PlainEntry& entry) { return find_dtype(entry.dtype) != nullptr; };
  if (plain && std::all_of(plain->begin(), plain->end(), is_known)) {
    tensors.reserve(plain->size());
    for (PlainEntry& entry : *plain) tensors.push_back(make_tensor(std::move(entry), data, source));
  } else {
    for (const auto& [name, entry] : Json::parse(header, "the header of " + source).members()) {
      if (name == "__metadata__") continue;
      tensors.push_back(make_tensor(checked_entry(name, entry), data, source));
    }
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
