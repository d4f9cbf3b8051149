#include "media/image_processing.h"

namespace nybble {

ImageProcessing read_image_processing(ImageProcessing processing, const Json& preprocessor,
                                      const Json& overrides) {
  processing.gain.fill(2.0F / 255);
  processing.offset.fill(-1);
  if (processing.layout == ImageProcessing::Layout::tiled) {
    processing.min_pixels = processing.max_pixels = int64_t{processing.tile} * processing.tile;
    return processing;
  }
  const Json size = preprocessor["size"];
  processing.min_pixels = size["shortest_edge"].integer_or(65536, 1, 1 << 30);
  processing.max_pixels =
      overrides["max_pixels"].otherwise(size["longest_edge"]).integer_or(1 << 24, 1, 1 << 30);
  processing.max_pixels_chosen = overrides["max_pixels"].present();
  return processing;
}

}  // namespace nybble
