// An image as a model's tower takes it.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace nybble {

struct ImageSize {
  int width = 0;
  int height = 0;

  int64_t pixels() const { return int64_t{width} * height; }
  bool operator==(const ImageSize&) const = default;
};

struct Pixels {
  ImageSize size;
  std::vector<uint8_t> rgb;  // [height][width][3]
};

inline Pixels blank_pixels(ImageSize size) {
  return {size, std::vector<uint8_t>(3 * size.pixels())};
}

using ImageHash = std::array<uint8_t, 32>;

// What the tower sees at once: a resized image, or one tile of it.
struct ImageView {
  Pixels pixels;
  ImageHash hash{};  // views with one hash have the same size and pixels
};

}  // namespace nybble
