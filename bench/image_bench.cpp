// Usage: image_bench FILE MAX_PIXELS
//
// For each line of its input, makes Qwen3.5's view of the image as a request would, and prints the
// view's size and the seconds of CPU time that it took. bench/images.py runs it.
#include <ctime>
#include <iostream>
#include <string>

#include "base/files.h"
#include "media/decode/decode.h"
#include "media/views.h"

int main(int count, char** arguments) try {
  using namespace nybble;
  if (count != 3) fail("usage: image_bench FILE MAX_PIXELS");
  const MappedFile file(arguments[1]);
  const ImageProcessing processing =
      read_image_processing({.patch = 16, .merge = 2}, {}, {{"max_pixels", arguments[2]}});
  for (std::string line; std::getline(std::cin, line);) {
    const std::clock_t start = std::clock();
    const ViewPlan plan = plan_views(measure_image(file.text()), processing);
    const ImageHash hash = hash_of_views(file.text(), {}, plan);
    const ImageSize size =
        make_views(decode_image(file.text()), plan, processing, hash).front()->pixels.size;
    const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
    std::cout << size.width << ' ' << size.height << ' ' << seconds << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
