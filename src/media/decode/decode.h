// Reads PNG, JPEG and WebP files, which are told apart by their content. Every Error has a message
// that can follow "the image cannot be used:".
#pragma once

#include <cstdint>
#include <string_view>

#include "media/image.h"

namespace nybble {

inline constexpr size_t kMaxImageFileBytes = size_t{64} << 20;
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
inline constexpr int64_t kMaxImagePixels = int64_t{1} << 17;
#else
inline constexpr int64_t kMaxImagePixels = int64_t{1} << 27;  // 134 megapixels
#endif
inline constexpr int kMaxImageSide = 65'535;
// The most that a decoder takes: a progressive CMYK JPEG has 8 for its coefficients.
inline constexpr int64_t kDecodingBytesPerPixel = 12;

// Throws if a side is 0, or the image is beyond the limits.
void check_image_size(ImageSize size);
void check_image_file_bytes(size_t bytes);

// From the header alone, and as EXIF turns it. Checks the limits.
ImageSize measure_image(std::string_view file);

// Upright, over white, and with the high byte of 16. Of an animation, the first frame.
Pixels decode_image(std::string_view file);

}  // namespace nybble
