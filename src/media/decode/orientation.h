// How a camera was held, from the one EXIF tag that says so.
#pragma once

#include <string_view>

#include "media/image.h"

namespace nybble {

// The stored image is mirrored first, and then transposed.
struct Orientation {
  bool mirror_columns = false;
  bool mirror_rows = false;
  bool transpose = false;

  ImageSize upright(ImageSize stored) const;
  Pixels upright(Pixels stored) const;
};

// Data that is absent or damaged turns nothing.
Orientation read_orientation(std::string_view exif);

inline constexpr std::string_view kExifPrefix{"Exif\0\0", 6};

}  // namespace nybble
