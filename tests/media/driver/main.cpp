// Usage: media_driver [SETTINGS] < FILE
//
// Decodes an image for the Python tests, and with SETTINGS makes its views. Writes a line of JSON
// that describes the result, and then the pixels.
#include <iostream>
#include <sstream>

#include "base/files.h"
#include "media/decode/decode.h"
#include "media/views.h"

namespace nybble {
namespace {

void write_image(std::string_view file) {
  const ImageSize measured = measure_image(file);
  const Pixels image = decode_image(file);
  if (image.size != measured) fail("the header gave another size");
  const Json head = {{"width", image.size.width}, {"height", image.size.height}};
  std::cout << head.dump() << '\n' << as_text(image.rgb);
}

void write_views(std::string_view file, const Json& settings) {
  const int tile = settings["tile"].integer_or(0, 0, kLargestInt);
  auto layout = tile > 0 ? ImageProcessing::Layout::tiled : ImageProcessing::Layout::scaled;
  if (settings["filled"].boolean_or(false)) layout = ImageProcessing::Layout::filled;
  const ImageProcessing processing =
      read_image_processing({.layout = layout,
                             .patch = settings["patch"].integer_or(16, 1, 64),
                             .merge = settings["merge"].integer_or(2, 1, 8),
                             .tile = tile},
                            settings["preprocessor"], settings["overrides"]);
  const ViewPlan plan = plan_views(measure_image(file), processing);
  const Json head = {
      {"width", plan.view_size().width},
      {"height", plan.view_size().height},
      {"tokens", processing.tokens(plan.view_size())},
      {"markup", view_markup(plan, processing, "<image>")},
      {"gain", std::vector<double>(processing.gain.begin(), processing.gain.end())},
      {"offset", std::vector<double>(processing.offset.begin(), processing.offset.end())}};
  const ImageViews views = make_views(decode_image(file), plan, processing, {});
  std::cout << head.dump() << '\n';
  for (const auto& view : views) std::cout << as_text(view->pixels.rgb);
}

}  // namespace
}  // namespace nybble

int main(int count, char** arguments) try {
  std::ios::sync_with_stdio(false);
  std::ostringstream file;
  file << std::cin.rdbuf();
  if (count > 1) {
    nybble::write_views(file.view(), nybble::Json::parse(arguments[1], "the settings"));
  } else {
    nybble::write_image(file.view());
  }
} catch (const std::exception& error) {
  std::cerr << error.what();
  return 1;
}
