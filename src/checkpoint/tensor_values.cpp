#include "checkpoint/tensor_values.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/error.h"
#include "base/host.h"
#include "base/parallel.h"
#include "base/weight.h"

namespace nybble {
namespace {

constexpr size_t kScanChunkBytes = size_t{4} << 20;
constexpr int kScanThreads = 8;  // More only queue for memory and page tables.

// Finds bad elements many at a time. An element is bad when adding `carry` to its bits in `field`
// reaches the sign bit.
struct BadElementTest {
  size_t element_bytes;
  uint64_t field;
  uint64_t carry;
  uint64_t sign;
  uint64_t forbidden = 0;  // sign bits, where negative elements are bad too

  template <class Words>
  Words flags(Words words) const {
    return (((words & field) + carry) & sign) | (words & forbidden);
  }
};

BadElementTest not_finite(Dtype dtype) {
  constexpr uint64_t k8 = 0x0101010101010101;
  constexpr uint64_t k16 = 0x0001000100010001;
  constexpr uint64_t k32 = 0x0000000100000001;
  if (dtype == Dtype::e4m3) return {1, 0x7F * k8, k8, 0x80 * k8};
  if (dtype == Dtype::bf16) return {2, 0x7F80 * k16, 0x80 * k16, 0x8000 * k16};
  if (dtype == Dtype::f16) return {2, 0x7C00 * k16, 0x400 * k16, 0x8000 * k16};
  return {4, 0x7F800000 * k32, 0x800000 * k32, 0x80000000 * k32};
}

bool has_bad_element(Bytes bytes, const BadElementTest& test) {
  using Words = uint64_t __attribute__((vector_size(16)));
  const size_t whole = bytes.size() / sizeof(Words) * sizeof(Words);
  Words tail{};
  std::memcpy(&tail, bytes.data() + whole, bytes.size() - whole);
  Words flags = test.flags(tail);
#pragma GCC unroll 4
  for (size_t offset = 0; offset < whole; offset += sizeof(Words)) {
    Words words;
    std::memcpy(&words, bytes.data() + offset, sizeof words);
    flags |= test.flags(words);
  }
  return (flags[0] | flags[1]) != 0;
}

[[noreturn]] void refuse_value(const Tensor& tensor, float value, const std::string& place) {
  fail("tensor {} holds {}{}; the checkpoint is damaged or was exported badly", tensor.name,
       std::isnan(value)   ? "NaN"
       : std::isinf(value) ? "infinity"
                           : format_text("the invalid scale {}", value),
       place);
}

int scan_threads(size_t chunks) { return chunks > 1 ? std::min(usable_cores(), kScanThreads) : 1; }

void scan(const Tensor& tensor, const BadElementTest& test) {
  const size_t chunks = ceil_div(tensor.bytes.size(), kScanChunkBytes);
  run_in_parallel(chunks, scan_threads(chunks), [&](size_t chunk) {
    size_t offset = chunk * kScanChunkBytes;
    const size_t size = std::min(kScanChunkBytes, tensor.bytes.size() - offset);
    if (!has_bad_element(tensor.bytes.subspan(offset, size), test)) return;
    while (!has_bad_element(tensor.bytes.subspan(offset, test.element_bytes), test)) {
      offset += test.element_bytes;
    }
    const size_t index = offset / test.element_bytes;
    float value = e4m3_to_float(tensor.bytes[offset]);
    if (tensor.is_float()) widen(tensor, index, {&value, 1});
    refuse_element(tensor, value, index);
  });
}

// Without their signs, floats are in the order of their bits.
template <class Bits>
Bits largest_bits_below(Bits infinity, Bytes bytes, size_t first, size_t step) {
  constexpr size_t kChunk = kScanChunkBytes / sizeof(Bits);
  const size_t count = ceil_div(bytes.size() / sizeof(Bits) - first, step);
  std::vector<Bits> of_chunks(ceil_div(count, kChunk));
  run_in_parallel(of_chunks.size(), scan_threads(of_chunks.size()), [&](size_t chunk) {
    const size_t end = std::min(count, (chunk + 1) * kChunk);
    Bits largest = 0;
    for (size_t i = chunk * kChunk; i < end; ++i) {
      Bits bits = 0;
      std::memcpy(&bits, bytes.data() + (first + i * step) * sizeof bits, sizeof bits);
      bits &= std::numeric_limits<Bits>::max();
      largest = std::max(largest, bits < infinity ? bits : Bits{0});
    }
    of_chunks[chunk] = largest;
  });
  return of_chunks.empty() ? 0 : std::ranges::max(of_chunks);
}

}  // namespace

void refuse_element(const Tensor& tensor, float value, size_t index) {
  if (tensor.stored_index) index = tensor.stored_index(index);
  refuse_value(tensor, value, tensor.shape.empty() ? "" : format_text(" at element {}", index));
}

void expect_shape(const Tensor& tensor, const std::vector<int64_t>& shape) {
  if (tensor.shape != shape) {
    fail("tensor {} has shape {}, but config.json implies {}", tensor.name,
         shape_text(tensor.shape), shape_text(shape));
  }
}

void expect_float(const Tensor& tensor) {
  if (!tensor.is_float()) {
    fail("tensor {} is {}, but must be BF16, F16 or F32", tensor.name, tensor.dtype_name);
  }
}

void expect_scalar(const Tensor& tensor) {
  expect_float(tensor);
  if (!tensor.shape.empty() && tensor.shape != std::vector<int64_t>{1}) {
    fail("tensor {} has shape {}, but must be one number", tensor.name, shape_text(tensor.shape));
  }
}

void expect_finite(const Tensor& tensor) { scan(tensor, not_finite(tensor.dtype)); }

void expect_valid_block_scales(const Tensor& tensor) {
  BadElementTest test = not_finite(Dtype::e4m3);
  test.forbidden = test.sign;
  scan(tensor, test);
}

void expect_small_scales(const Tensor& tensor) {
  static_assert(kScaleLimit == 256);
  const uint64_t limits = tensor.dtype == Dtype::f32   ? 0x4380000043800000
                          : tensor.dtype == Dtype::f16 ? 0x5C005C005C005C00
                                                       : 0x4380438043804380;
  BadElementTest test = not_finite(tensor.dtype);
  test.field = ~test.sign;
  test.carry = test.sign - limits;
  scan(tensor, test);
}

void widen(const Tensor& tensor, size_t first, std::span<float> out) {
  if (tensor.dtype == Dtype::f32) {
    std::memcpy(out.data(), tensor.bytes.data() + first * sizeof(float), out.size_bytes());
    return;
  }
  for (size_t i = 0; i < out.size(); ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, tensor.bytes.data() + (first + i) * sizeof bits, sizeof bits);
    out[i] = tensor.dtype == Dtype::bf16 ? to_float(Bf16{bits}) : f16_to_float(bits);
  }
}

std::vector<int64_t> integers(const Tensor& tensor) {
  if (tensor.dtype_name != "I64")
    fail("tensor {} is {}, but must be I64", tensor.name, tensor.dtype_name);
  std::vector<int64_t> values(tensor.bytes.size() / sizeof(int64_t));
  std::memcpy(values.data(), tensor.bytes.data(), tensor.bytes.size());
  return values;
}

std::vector<float> finite_floats(const Tensor& tensor) {
  expect_float(tensor);
  expect_finite(tensor);
  std::vector<float> values(tensor.bytes.size() / (tensor.dtype == Dtype::f32 ? 4 : 2));
  widen(tensor, 0, values);
  return values;
}

float largest_finite(const Tensor& tensor, size_t first, size_t step) {
  if (tensor.dtype == Dtype::f32)
    return bits_float(largest_bits_below<int32_t>(0x7F800000, tensor.bytes, first, step));
  const bool is_bf16 = tensor.dtype == Dtype::bf16;
  const uint16_t bits =
      largest_bits_below<int16_t>(is_bf16 ? 0x7F80 : 0x7C00, tensor.bytes, first, step);
  return is_bf16 ? to_float(Bf16{bits}) : f16_to_float(bits);
}

float weight_scale_of(const Tensor& tensor) {
  expect_scalar(tensor);
  const float scale = finite_floats(tensor)[0];
  if (scale < 0) refuse_value(tensor, scale, "");
  return scale;
}

float divisor_of(const Tensor& tensor) {
  const float scale = weight_scale_of(tensor);
  if (!std::isnormal(scale)) refuse_value(tensor, scale, "");
  return scale;
}

std::optional<float> calibrated_scale(const Tensor& tensor) {
  constexpr float kLargest = 1e9F;  // Real scales lie within about 1e5 of 1.
  expect_scalar(tensor);
  float scale = 0;
  widen(tensor, 0, {&scale, 1});
  return scale >= 1 / kLargest && scale <= kLargest ? std::optional(scale) : std::nullopt;
}

std::shared_ptr<const void> lease_pages(std::vector<Tensor> tensors) {
  const auto release = [](const std::vector<Tensor>* leased) {
    for (const Tensor& tensor : *leased) {
      if (tensor.file != nullptr) tensor.file->drop_pages(tensor.bytes);
    }
    delete leased;
  };
  return {new std::vector<Tensor>(std::move(tensors)), release};
}

}  // namespace nybble
