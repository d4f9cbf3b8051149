// From an image to the views that a tower takes, as transformers' image processors make them.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "media/image_processing.h"

namespace nybble {

using ImageViews = std::vector<std::shared_ptr<const ImageView>>;

// All that follows from an image's size, and so from its header.
struct ViewPlan {
  std::vector<ImageSize> steps;  // the image is resized to each in turn
  // Of the tiles that are cut before the last step. The whole image is the view after them.
  int rows = 0;
  int columns = 0;
  bool capped = false;  // the memory plan makes it smaller than the preprocessor would

  ImageSize view_size() const { return steps.back(); }
  int views() const { return rows * columns + 1; }
  size_t bytes() const { return size_t{3} * view_size().pixels() * views(); }
};

// Throws an Error for a shape that the processor refuses.
ViewPlan plan_views(ImageSize size, const ImageProcessing& processing);

// What takes the place of an image's placeholder in a prompt. It has one `placeholder` for each
// view.
std::string view_markup(const ViewPlan& plan, const ImageProcessing& processing,
                        std::string_view placeholder);

// Names what `plan` makes of an image that is held as `content`: a file, or else pixels of
// `raw_size`. Images with different salts share nothing in any cache.
ImageHash hash_of_views(std::string_view content, ImageSize raw_size, const ViewPlan& plan,
                        std::string_view salt = {});

ImageViews make_views(const Pixels& image, const ViewPlan& plan, const ImageProcessing& processing,
                      const ImageHash& hash);

}  // namespace nybble
