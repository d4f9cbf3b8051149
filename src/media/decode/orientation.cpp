#include "media/decode/orientation.h"

#include <algorithm>

namespace nybble {

ImageSize Orientation::upright(ImageSize stored) const {
  return transpose ? ImageSize{stored.height, stored.width} : stored;
}

Pixels Orientation::upright(Pixels stored) const {
  if (!mirror_columns && !mirror_rows && !transpose) return stored;
  constexpr int kBandRows = 32;  // Written down a column together, they share cache lines.
  const auto [width, height] = stored.size;
  Pixels turned = blank_pixels(upright(stored.size));
  for (int top = 0; top < height; top += kBandRows) {
    for (int column = 0; column < width; ++column) {
      const size_t x = mirror_columns ? width - 1 - column : column;
      for (int row = top; row < std::min(top + kBandRows, height); ++row) {
        const size_t y = mirror_rows ? height - 1 - row : row;
        std::copy_n(&stored.rgb[3 * (static_cast<size_t>(row) * width + column)], 3,
                    &turned.rgb[3 * (transpose ? x * height + y : y * width + x)]);
      }
    }
  }
  return turned;
}

// EXIF data is a TIFF file: a byte order, the offset of a directory, and there entries of 12 bytes.
Orientation read_orientation(std::string_view exif) {
  constexpr size_t kTag = 0x0112;
  constexpr size_t kLongType = 4;
  if (exif.starts_with(kExifPrefix)) exif.remove_prefix(kExifPrefix.size());
  const bool big_endian = exif.starts_with("MM");
  if (!big_endian && !exif.starts_with("II")) return {};
  const auto number = [&](size_t at, size_t bytes) {
    size_t value = 0;
    for (size_t index = 0; index < bytes && at + bytes <= exif.size(); ++index) {
      value =
          value << 8 | static_cast<uint8_t>(exif[at + (big_endian ? index : bytes - 1 - index)]);
    }
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t left = number(directory, 2), entry = directory + 2; left > 0; --left, entry += 12) {
    if (number(entry, 2) != kTag) continue;
    const size_t code = number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
    return {.mirror_columns = code == 2 || code == 3 || code == 7 || code == 8,
            .mirror_rows = code == 3 || code == 4 || code == 6 || code == 7,
            .transpose = code >= 5 && code <= 8};
  }
  return {};
}

}  // namespace nybble
