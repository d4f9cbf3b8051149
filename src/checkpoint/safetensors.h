// One safetensors file: an 8-byte length, a JSON header, then the tensors back to back.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/files.h"

namespace nybble {

enum class Dtype : uint8_t { f32, bf16, f16, e4m3, u8, i32, other };

struct Tensor {
  std::string name;
  Dtype dtype = Dtype::other;
  std::string_view dtype_name;  // as the header spells it
  std::vector<int64_t> shape;
  Bytes bytes;                             // possibly unaligned
  std::shared_ptr<const MappedFile> file;  // holds `bytes`
  // Of cells that were cut out of a stored tensor: what holds `bytes` if `file` does not, and where
  // each element came from.
  std::shared_ptr<const void> copy;
  std::function<size_t(size_t)> stored_index;

  bool is_float() const {
    return dtype == Dtype::f32 || dtype == Dtype::bf16 || dtype == Dtype::f16;
  }
};

// Such as "[5120, 17408]".
std::string shape_text(std::span<const int64_t> shape);

// Checks the whole header against `file`, and reads no tensor. `source` names the file in errors.
std::vector<Tensor> parse_safetensors(Bytes file, const std::string& source);

std::vector<Tensor> map_safetensors(const std::filesystem::path& path);

}  // namespace nybble
