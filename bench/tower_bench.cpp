// Prints the milliseconds that a model's vision tower takes for one image, with dummy weights: from
// pixels on the host to embeddings in the encoder cache. bench/tower.py compares that with a peer.
//
//   tower_bench MODEL WIDTH HEIGHT [GPU_MEMORY_UTILIZATION] [OP=KERNEL...]
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <numeric>
#include <string>

#include "engine/startup/loaded_model.h"
#include "engine/validation.h"

namespace {

using namespace nybble;

double median_milliseconds(const LoadedModel& model, ImageSize size) {
  auto view =
      std::make_shared<ImageView>(ImageView{{size, std::vector<uint8_t>(kColors * size.pixels())}});
  for (size_t i = 0; i < view->pixels.rgb.size(); ++i) view->pixels.rgb[i] = mix_bits(1, i);
  const std::optional<ImageProcessing>& processing = model.info.model.images;
  const int tokens = processing ? processing->tokens(size) : 0;
  validate_images({.prompt = std::vector<Token>(tokens + 1), .images = {{0, tokens, view}}},
                  processing);

  StepImage image{view, std::vector<int32_t>(ceil_div(tokens, kKvBlockTokens))};
  std::iota(image.blocks.begin(), image.blocks.end(), 0);
  std::vector<double> times(19);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    model.ranks.front().encoder->encode({&image, 1});
    model.backend().synchronize();
    time =
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) {
    std::fputs("usage: tower_bench MODEL WIDTH HEIGHT [GPU_MEMORY_UTILIZATION] [OP=KERNEL...]\n",
               stderr);
    return 2;
  }
  EngineOptions options{.model = argv[1], .dummy_weights = true};
  if (argc > 4) options.gpu_memory_utilization = std::stod(argv[4]);
  if (argc > 5) options.forced_kernels.assign(argv + 5, argv + argc);
  const LoadedModel model = load_model(options);
  std::printf("%.2f\n", median_milliseconds(model, {std::stoi(argv[2]), std::stoi(argv[3])}));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
