// Checks and conversions of one tensor. Each throws an Error that names it.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/safetensors.h"

namespace nybble {

void expect_shape(const Tensor& tensor, const std::vector<int64_t>& shape);
void expect_float(const Tensor& tensor);
void expect_scalar(const Tensor& tensor);  // a float of shape [] or [1]

// These three read the whole tensor, at the speed of memory.
void expect_finite(const Tensor& tensor);
void expect_valid_block_scales(const Tensor& tensor);  // E4M3: neither NaN nor negative
void expect_small_scales(const Tensor& tensor);        // floats, smaller in size than kScaleLimit

// The message gives the index that the element has in the stored tensor.
[[noreturn]] void refuse_element(const Tensor& tensor, float value, size_t index);

// Widens elements `first` to `first + out.size()` of a float tensor.
void widen(const Tensor& tensor, size_t first, std::span<float> out);
std::vector<float> finite_floats(const Tensor& tensor);
// The largest size among every `step`th float from `first` on, passing over those that are not
// finite.
float largest_finite(const Tensor& tensor, size_t first = 0, size_t step = 1);
std::vector<int64_t> integers(const Tensor& tensor);  // of I64

// A weight's scale is zero if the weight is. A scale that divides cannot be.
float weight_scale_of(const Tensor& tensor);
float divisor_of(const Tensor& tensor);

// A scale for activations or the KV cache, or its reciprocal. Nothing if calibration never saw
// those values and left zero, infinity, NaN or a number close to one of them.
std::optional<float> calibrated_scale(const Tensor& tensor);

// Keeps the tensors mapped, and drops their pages from the process when the last copy goes.
std::shared_ptr<const void> lease_pages(std::vector<Tensor> tensors);

}  // namespace nybble
