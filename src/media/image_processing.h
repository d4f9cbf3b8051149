// How a model wants its images: what its preprocessor_config.json says, and what its tower needs.
#pragma once

#include <array>
#include <cstdint>

#include "base/json.h"
#include "base/numbers.h"
#include "media/image.h"
#include "media/resize.h"

namespace nybble {

struct ImageProcessing {
  enum class Layout : uint8_t {
    scaled,  // one view of about the image's shape, as Qwen2VLImageProcessor makes
    tiled,   // square tiles and then the whole image, as Idefics3ImageProcessor makes
    filled,  // one view, as large as max_pixels allows, as Gemma4ImageProcessor makes
  };

  // A family sets these from config.json.
  Layout layout = Layout::scaled;
  Token placeholder = 0;  // stands in the prompt for each of a view's tokens
  int patch = 0;          // pixels on a side
  int merge = 0;          // patches on the side of a token
  int tile = 0;           // tiled: pixels on the side of every view
  Token opening = 0;      // filled: these two stand around the view's tokens
  Token closing = 0;

  // The tower's input is level * gain + offset, for levels from 0 to 255.
  std::array<float, 3> gain{};
  std::array<float, 3> offset{};

  // Of one view. Unless it is a tile, the memory plan may lower max_pixels.
  int64_t min_pixels = 0;
  int64_t max_pixels = 0;
  bool max_pixels_chosen = false;  // by --mm-processor-kwargs

  int64_t preprocessor_max_pixels = 0;  // before the plan lowered it

  ResizeFilter filter = ResizeFilter::bicubic;
  int longest_edge = 0;  // tiled: an image is first scaled to this
  bool splits = true;    // tiled: or else the whole image is the only view

  int token_side() const { return patch * merge; }
  int tokens_within(int64_t pixels) const {
    return static_cast<int>(pixels / token_side() / token_side());
  }
  int tokens(ImageSize view) const {
    return view.width / token_side() * (view.height / token_side());
  }
};

// Completes `processing` from a preprocessor_config.json, which may be absent, and the object of
// --mm-processor-kwargs. Throws an Error for a value that is bad or not supported.
ImageProcessing read_image_processing(ImageProcessing processing, const Json& preprocessor,
                                      const Json& overrides);

// With a request's mm_processor_kwargs, which cannot raise max_pixels.
ImageProcessing with_request_overrides(ImageProcessing processing, const Json& overrides);

}  // namespace nybble
