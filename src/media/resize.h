// Antialiased resizing, with the arithmetic of the libraries that transformers calls.
#pragma once

#include <cstdint>

#include "media/image.h"

namespace nybble {

enum class ResizeFilter : uint8_t { bilinear, bicubic, lanczos };

// Both make two passes and round to 8 bits after each. They differ in the precision of the weights
// and in the order of the passes, which can change a pixel at a sharp edge by ten levels.
enum class ResizeStyle : uint8_t { torchvision, pillow };

Pixels resized(const Pixels& image, ImageSize size, ResizeFilter filter, ResizeStyle style);

}  // namespace nybble
