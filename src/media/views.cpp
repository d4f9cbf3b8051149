#include "media/views.h"

#include <boost/hash2/blake2.hpp>

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

namespace nybble {
namespace {

using Layout = ImageProcessing::Layout;

constexpr int64_t kMaxAspectRatio = 200;

int& longer_side(ImageSize& size) { return size.width >= size.height ? size.width : size.height; }

// Qwen's smart_resize. Halves round to even, as in Python.
ImageSize nearest_grid(ImageSize size, int side, int64_t min_pixels, int64_t max_pixels) {
  const auto snapped = [&](auto tokens_of) {
    return ImageSize{static_cast<int>(tokens_of(size.width)) * side,
                     static_cast<int>(tokens_of(size.height)) * side};
  };
  const auto area = static_cast<double>(size.pixels());
  ImageSize grid = snapped([&](double length) { return std::nearbyint(length / side); });
  if (grid.pixels() > max_pixels) {
    const double excess = std::sqrt(area / static_cast<double>(max_pixels));
    grid =
        snapped([&](double length) { return std::max(std::floor(length / excess / side), 1.0); });
  } else if (grid.pixels() < min_pixels) {
    const double gain = std::sqrt(static_cast<double>(std::min(min_pixels, max_pixels)) / area);
    grid = snapped([&](double length) { return std::ceil(length * gain / side); });
  }
  // Rounding up can pass max_pixels, for which alone there is memory.
  while (grid.pixels() > max_pixels && longer_side(grid) > side) longer_side(grid) -= side;
  return grid;
}

ViewPlan plan_scaled(ImageSize size, const ImageProcessing& processing) {
  const auto [shorter, longer] = std::minmax(size.width, size.height);
  if (longer > kMaxAspectRatio * shorter) {
    fail("it has {} x {} pixels, and one side may be at most {} times the other; crop it",
         size.width, size.height, kMaxAspectRatio);
  }
  const auto within = [&](int64_t max_pixels) {
    return nearest_grid(size, processing.token_side(), processing.min_pixels, max_pixels);
  };
  const ImageSize view = within(processing.max_pixels);
  return {.steps = {view},
          .capped = processing.preprocessor_max_pixels > processing.max_pixels &&
                    within(processing.preprocessor_max_pixels) != view};
}

// The largest grid of about the image's shape. A sliver gets one row or column of tokens.
ImageSize largest_grid(ImageSize size, const ImageProcessing& processing, int64_t max_pixels) {
  const int side = processing.token_side();
  const double gain =
      std::sqrt(static_cast<double>(max_pixels) / static_cast<double>(size.pixels()));
  const auto tokens = [&](int length) { return static_cast<int>(gain * length / side); };
  if (tokens(size.width) > 0 && tokens(size.height) > 0)
    return {tokens(size.width) * side, tokens(size.height) * side};
  const auto [shorter, longer] = std::minmax(size.width, size.height);
  const int length = std::min(longer / shorter, processing.tokens_within(max_pixels)) * side;
  return size.width > size.height ? ImageSize{length, side} : ImageSize{side, length};
}

ViewPlan plan_filled(ImageSize size, const ImageProcessing& processing) {
  const ImageSize view = largest_grid(size, processing, processing.max_pixels);
  return {.steps = {view},
          .capped = largest_grid(size, processing, processing.preprocessor_max_pixels) != view};
}

// The longer side becomes `length`. The other keeps the shape, and is rounded up to a `multiple`.
ImageSize with_longer_side(ImageSize size, int length, int multiple) {
  const double aspect = static_cast<double>(size.width) / size.height;
  const bool wide = size.width >= size.height;
  const auto other = static_cast<int>(wide ? length / aspect : length * aspect);
  const int rounded = std::max((other + multiple - 1) / multiple * multiple, 1);
  return wide ? ImageSize{length, rounded} : ImageSize{rounded, length};
}

ViewPlan plan_tiled(ImageSize size, const ImageProcessing& processing) {
  const int tile = processing.tile;
  ImageSize scaled = with_longer_side(size, processing.longest_edge, 2);
  ViewPlan plan{.steps = {scaled}};
  if (processing.splits && longer_side(scaled) > tile) {
    const ImageSize grid =
        with_longer_side(scaled, (longer_side(scaled) + tile - 1) / tile * tile, tile);
    plan.rows = std::max(grid.height / tile, 1);
    plan.columns = std::max(grid.width / tile, 1);
    plan.steps.push_back({plan.columns * tile, plan.rows * tile});
  }
  plan.steps.push_back({tile, tile});
  return plan;
}

Pixels tile_of(const Pixels& image, int row, int column, int side) {
  Pixels tile = blank_pixels({side, side});
  const size_t bytes = size_t{3} * side;
  for (int line = 0; line < side; ++line) {
    const size_t start = size_t{3} * (row * side + line) * image.size.width + column * bytes;
    std::copy_n(&image.rgb[start], bytes, &tile.rgb[line * bytes]);
  }
  return tile;
}

ImageHash hash_of(std::span<const int> numbers, std::string_view content) {
  boost::hash2::blake2b_512 blake;
  const size_t count = numbers.size();
  blake.update(&count, sizeof(count));
  blake.update(numbers.data(), numbers.size_bytes());
  blake.update(content.data(), content.size());
  ImageHash hash;
  std::ranges::copy_n(blake.result().begin(), hash.size(), hash.begin());
  return hash;
}

}  // namespace

ViewPlan plan_views(ImageSize size, const ImageProcessing& processing) {
  if (processing.layout == Layout::filled) return plan_filled(size, processing);
  return processing.layout == Layout::tiled ? plan_tiled(size, processing)
                                            : plan_scaled(size, processing);
}

std::string view_markup(const ViewPlan& plan, const ImageProcessing& processing,
                        std::string_view placeholder) {
  if (processing.layout != Layout::tiled) return std::string(placeholder);
  constexpr std::string_view kEdge = "<fake_token_around_image>";
  std::string text;
  for (int row = 1; row <= plan.rows; ++row) {
    for (int column = 1; column <= plan.columns; ++column) {
      text += format_text("{}<row_{}_col_{}>{}", kEdge, row, column, placeholder);
    }
    text += row < plan.rows ? "\n" : "\n\n";
  }
  return text + format_text("{0}<global-img>{1}{0}", kEdge, placeholder);
}

ImageHash hash_of_views(std::string_view content, ImageSize raw_size, const ViewPlan& plan,
                        std::string_view salt) {
  std::vector<int> numbers = {raw_size.width, raw_size.height, plan.rows, plan.columns,
                              static_cast<int>(salt.size())};
  numbers.insert(numbers.end(), salt.begin(), salt.end());
  for (const ImageSize step : plan.steps) numbers.insert(numbers.end(), {step.width, step.height});
  return hash_of(numbers, content);
}

ImageViews make_views(const Pixels& image, const ViewPlan& plan, const ImageProcessing& processing,
                      const ImageHash& hash) {
  // The library that transformers picks for each processor.
  const ResizeStyle style =
      processing.layout == Layout::tiled ? ResizeStyle::pillow : ResizeStyle::torchvision;
  ImageViews views;
  const auto add = [&](Pixels pixels) {
    const int index[] = {static_cast<int>(views.size())};
    views.push_back(std::make_shared<ImageView>(
        ImageView{std::move(pixels),
                  hash_of(index, {reinterpret_cast<const char*>(hash.data()), hash.size()})}));
  };
  Pixels latest;
  for (const ImageSize& step : plan.steps) {
    if (&step == &plan.steps.back()) {
      for (int tile = 0; tile < plan.rows * plan.columns; ++tile) {
        add(tile_of(latest, tile / plan.columns, tile % plan.columns, processing.tile));
      }
    }
    latest = resized(latest.rgb.empty() ? image : latest, step, processing.filter, style);
  }
  add(std::move(latest));
  return views;
}

}  // namespace nybble
