// vLLM's flags for images. --help has room for only one, and docs/images.md lists all.
#include <filesystem>

#include "options/engine_flags.h"

namespace nybble {
namespace {

constexpr int kMostImages = 10'000;

// {"image": 4}, {"image": {"count": 4}}, or the older image=4,video=0. Only the count of images
// matters: no other medium is read, and memory is planned by max_pixels.
std::optional<int> image_limit(const Json& value) {
  Json limits = Json::object();
  if (const std::string text = flag_text(value); !trimmed(text).starts_with('{')) {
    for (const std::string& pair : split(text, ',')) {
      const std::vector<std::string> sides = split(pair, '=');
      if (sides.size() != 2) fail(R"(must be such as {{"image": 4}}, not '{}')", abridged(text));
      limits.set(trimmed(sides[0]), trimmed(sides[1]));
    }
  } else {
    limits = object_in(value);
  }
  for (const auto& [medium, limit] : limits.members()) {
    if (medium != "image" && medium != "video" && medium != "audio") {
      limit.reject("is no medium; use image, video or audio");
    }
  }
  const Json image = limits["image"];
  const auto count = (image.is_object() ? image["count"] : image).optional_integer(0, kLargestInt);
  return count ? std::optional(std::min(*count, kMostImages)) : std::nullopt;
}

std::filesystem::path media_folder(const std::string& name) {
  std::error_code error;
  if (name.empty()) return {};
  if (!std::filesystem::is_directory(name, error)) fail("must be a folder, not '{}'", name);
  return std::filesystem::canonical(name);
}

std::string media_host(const std::string& given) {
  const bool has_port = std::ranges::count(given, ':') == 1;
  if (given.empty() || has_port || given.find_first_of("/*@[, ") != given.npos) {
    fail("must be hosts such as images.example.com, with no scheme, port or *, not '{}'", given);
  }
  return lower_case(given);
}

}  // namespace

std::vector<Flag> image_flags(ImageOptions& tower, ImageInputOptions& input) {
  return {
      boolean_flag("--language-model-only", "Load no vision tower; images become notes",
                   [&](bool on) { tower.enabled = !on && input.max_images > 0; }),
      object_flag("--limit-mm-per-prompt", "",
                  [&](const Json& value) {
                    if (value == "") return;
                    input.max_images = image_limit(value).value_or(input.max_images);
                    if (input.max_images == 0) tower.enabled = false;
                  }),
      object_flag("--mm-processor-kwargs", "",
                  [&](const Json& value) {
                    if (value != "") tower.processor_overrides = object_in(value).dump();
                  }),
      {"--mm-processor-cache-gb", "", "",
       [&](const std::string& value) { input.cache_bytes = parse_gibibytes(value); }},
      boolean_flag("--disable-mm-preprocessor-cache", "",
                   [&](bool on) {
                     if (on) input.cache_bytes = 0;
                   }),
      {"--allowed-local-media-path", "", "",
       [&](const std::string& value) { input.urls.local_folder = media_folder(value); }},
      {"--allowed-media-domains", "", "",
       [&](const std::string& value) { input.urls.hosts.push_back(media_host(value)); },
       Flag::Takes::list},
  };
}

}  // namespace nybble
