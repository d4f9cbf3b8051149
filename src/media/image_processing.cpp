#include "media/image_processing.h"

#include <algorithm>
#include <span>
#include <string_view>

namespace nybble {
namespace {

constexpr int kLargestPixelCount = 1 << 30;
constexpr int kLargestEdge = 4096;  // transformers scales anything longer down to this

// These keys of mm_processor_kwargs are honoured.
constexpr std::string_view kScaledKeys[] = {"min_pixels", "max_pixels", "size"};
constexpr std::string_view kTiledKeys[] = {"do_image_splitting", "size"};
constexpr std::string_view kFilledKeys[] = {"max_soft_tokens"};
constexpr int kTokenBudgets[] = {70, 140, 280, 560, 1120};  // that it may have
// These do not concern still images, or not their pixels.
constexpr std::string_view kIdleKeys[] = {
    "images_kwargs", "videos_kwargs", "fps",      "do_sample_frames", "num_frames", "min_frames",
    "max_frames",    "truncation",    "use_fast", "backend",          "device"};

bool is_tiled(const ImageProcessing& processing) {
  return processing.layout == ImageProcessing::Layout::tiled;
}

bool is_filled(const ImageProcessing& processing) {
  return processing.layout == ImageProcessing::Layout::filled;
}

// One number for all channels, or one for each.
std::array<double, 3> channels_of(const Json& value, std::array<double, 3> fallback,
                                  double lowest) {
  if (!value.present()) return fallback;
  if (value.is_array() && value.size() != 3) value.must_be("three numbers");
  for (size_t channel = 0; channel < 3; ++channel) {
    fallback[channel] = (value.is_array() ? value.at(channel) : value).number(lowest, 1e6);
  }
  return fallback;
}

void read_normalization(const Json& config, ImageProcessing& processing) {
  // Qwen2VLImageProcessor falls back on CLIP's values. Without a file, Qwen3.5's own serve.
  const bool clip = config.present() && !is_tiled(processing);
  constexpr std::array kHalves = {0.5, 0.5, 0.5};
  const bool normalizes = config["do_normalize"].boolean_or(!is_filled(processing));
  auto mean = clip ? std::array{0.48145466, 0.4578275, 0.40821073} : kHalves;
  auto deviation = clip ? std::array{0.26862954, 0.26130258, 0.27577711} : kHalves;
  if (is_filled(processing)) {
    mean.fill(0);
    deviation.fill(1);
  }
  mean = channels_of(config["image_mean"], mean, -1e6);
  deviation = channels_of(config["image_std"], deviation, 1e-6);
  const double scale = config["do_rescale"].boolean_or(true)
                           ? config["rescale_factor"].number_or(1.0 / 255, 1e-9, 1e6)
                           : 1;
  for (size_t channel = 0; channel < 3; ++channel) {
    processing.gain[channel] = static_cast<float>(normalizes ? scale / deviation[channel] : scale);
    processing.offset[channel] =
        static_cast<float>(normalizes ? -mean[channel] / deviation[channel] : 0);
  }
}

ResizeFilter read_filter(const Json& resample, bool tiled) {
  switch (resample.integer_or(tiled ? 1 : 3, 0, 5)) {
    case 1:
      return ResizeFilter::lanczos;
    case 2:
      return ResizeFilter::bilinear;
    case 3:
      return ResizeFilter::bicubic;
    default:
      resample.must_be("1 for Lanczos, 2 for bilinear or 3 for bicubic");
  }
}

void check_matches_tower(const Json& value, int expected) {
  if (value.integer_or(expected, 1, kLargestPixelCount) == expected) return;
  value.must_be(format_text("{}, as in config.json", expected));
}

// Returns whether `config` gives max_pixels.
bool read_sizes(const Json& config, ImageProcessing& processing) {
  if (is_filled(processing)) {
    const std::optional<int> tokens =
        config["max_soft_tokens"].optional_integer(1, kLargestPixelCount);
    if (!tokens) return false;
    if (std::ranges::count(kTokenBudgets, *tokens) == 0)
      config["max_soft_tokens"].must_be("70, 140, 280, 560 or 1120");
    processing.max_pixels = int64_t{*tokens} * processing.token_side() * processing.token_side();
    return true;
  }
  const Json size = config["size"];
  if (is_tiled(processing)) {
    processing.longest_edge =
        size["longest_edge"].integer_or(processing.longest_edge, 1, kLargestEdge);
    processing.splits = config["do_image_splitting"].boolean_or(processing.splits);
    return false;
  }
  const auto given = [&](const char* name, const char* edge) {
    return config[name]
        .otherwise(size[edge])
        .otherwise(size[name])
        .optional_integer(1, kLargestPixelCount);
  };
  const std::optional<int> most = given("max_pixels", "longest_edge");
  const int one_token = processing.token_side() * processing.token_side();
  if (most && *most < one_token) {
    fail("max_pixels is {}, and one token stands for {} pixels; give at least that", *most,
         one_token);
  }
  processing.min_pixels = given("min_pixels", "shortest_edge").value_or(processing.min_pixels);
  processing.max_pixels = most.value_or(processing.max_pixels);
  return most.has_value();
}

// Returns whether they give max_pixels.
bool apply_overrides(const Json& overrides, ImageProcessing& processing) {
  std::span<const std::string_view> honoured = kScaledKeys;
  const char* in_words = "min_pixels, max_pixels and size";
  if (is_tiled(processing)) {
    honoured = kTiledKeys;
    in_words = "do_image_splitting and size";
  } else if (is_filled(processing)) {
    honoured = kFilledKeys;
    in_words = "max_soft_tokens";
  }
  bool chosen = false;
  for (const Json& level : {overrides, overrides["images_kwargs"]}) {
    for (const auto& [key, value] : level.members()) {
      if (std::ranges::count(honoured, key) + std::ranges::count(kIdleKeys, key) > 0) continue;
      if (!value.present()) continue;
      value.reject(format_text("is not supported; this model's images take {}", in_words));
    }
    chosen = read_sizes(level, processing) || chosen;
  }
  return chosen;
}

}  // namespace

ImageProcessing read_image_processing(ImageProcessing processing, const Json& preprocessor,
                                      const Json& overrides) {
  if (!preprocessor["do_resize"].boolean_or(true)) preprocessor["do_resize"].must_be("true");
  read_normalization(preprocessor, processing);
  processing.filter = read_filter(preprocessor["resample"], is_tiled(processing));
  if (is_tiled(processing)) {
    check_matches_tower(preprocessor["max_image_size"]["longest_edge"], processing.tile);
    processing.min_pixels = processing.max_pixels = int64_t{processing.tile} * processing.tile;
    processing.longest_edge = std::min(4 * processing.tile, kLargestEdge);
  } else if (is_filled(processing)) {
    check_matches_tower(preprocessor["patch_size"], processing.patch);
    check_matches_tower(preprocessor["pooling_kernel_size"], processing.merge);
    processing.min_pixels =
        int64_t{kTokenBudgets[0]} * processing.token_side() * processing.token_side();
    processing.max_pixels = 4 * processing.min_pixels;
  } else {
    check_matches_tower(preprocessor["patch_size"], processing.patch);
    check_matches_tower(preprocessor["merge_size"], processing.merge);
    processing.min_pixels = 1 << 16;
    processing.max_pixels = 1 << 24;
  }
  read_sizes(preprocessor, processing);
  processing.max_pixels_chosen = apply_overrides(overrides, processing);
  processing.preprocessor_max_pixels = processing.max_pixels;
  return processing;
}

ImageProcessing with_request_overrides(ImageProcessing processing, const Json& overrides) {
  const int64_t planned = processing.max_pixels;
  if (apply_overrides(overrides, processing)) {
    processing.preprocessor_max_pixels = processing.max_pixels;
    processing.max_pixels = std::min(processing.max_pixels, planned);
  }
  return processing;
}

}  // namespace nybble
