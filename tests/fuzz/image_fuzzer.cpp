// The input is an image's file, or a data URL of one.
#include "fuzz_target.h"
#include "media/decode/decode.h"
#include "media/source/data_url.h"
#include "media/views.h"

namespace nybble::fuzzing {

void fuzz(std::string_view input) {
  using Layout = ImageProcessing::Layout;
  const std::string file = is_data_url(input) ? bytes_of_data_url(input) : std::string(input);
  const ImageSize size = measure_image(file);
  const Pixels image = decode_image(file);
  require(image.size == size && std::ssize(image.rgb) == 3 * size.pixels());
  for (const Layout layout : {Layout::tiled, Layout::scaled}) {
    const ImageProcessing processing =
        read_image_processing({.layout = layout, .patch = 2, .merge = 2, .tile = 8},
                              {{"min_pixels", 64}, {"max_pixels", 1000}}, {});
    const ViewPlan plan = plan_views(size, processing);
    const ImageViews views = make_views(image, plan, processing, {});
    require(std::ssize(views) == plan.views());
    for (const auto& view : views) {
      const ImageSize each = view->pixels.size;
      require(each == plan.view_size() && each.pixels() <= processing.max_pixels);
      require(processing.tokens(each) > 0 && processing.tokens(each) * 16 == each.pixels());
    }
  }
}

}  // namespace nybble::fuzzing
