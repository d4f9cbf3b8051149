// Reads, decodes and resizes the images of all requests to one model, within limits on memory.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <stop_token>

#include "base/lru_cache.h"
#include "frontend/image_source.h"
#include "media/source/url.h"
#include "media/views.h"

namespace nybble {

struct ImageInputOptions {
  int max_images = 999;                  // in one prompt
  size_t cache_bytes = size_t{1} << 30;  // at 3 KiB a token, a context of 262,144 and a third more
  // For images that are being decoded. One that needs more than is left waits.
  size_t decoding_bytes = size_t{2} << 30;
  size_t max_held_bytes = SIZE_MAX;  // of the views that requests keep alive, beyond the cache's
  UrlRules urls;
};

// A small file can take a second to decode. This is 2,000 screenshots, or 350 photographs.
inline constexpr int64_t kMaxRequestPixels = int64_t{1} << 32;

// What is left for the images of one request.
struct ImageBudget {
  int64_t tokens = INT64_MAX;          // an image that has more is only measured
  int64_t pixels = kMaxRequestPixels;  // and one that has more of these is refused
};

struct LoadedImage {
  ViewPlan plan;
  ImageViews views;  // empty if only the header was read
};

// Every method may be called from any thread.
class ImageLoader {
 public:
  explicit ImageLoader(ImageInputOptions options)
      : options_(std::move(options)), cache_(options_.cache_bytes) {}

  // Throws an Error whose message can follow "the image cannot be used:", or Unavailable.
  LoadedImage load(const ImageSource& source, const ImageProcessing& processing,
                   ImageBudget& budget, std::string_view salt = {});
  // From now on, load() gives up as soon as it can.
  void interrupt() { stop_.request_stop(); }

  int max_images() const { return options_.max_images; }

 private:
  class DecodingRoom;
  struct HeldViews;

  void check_running() const;
  // `content` is a file, or `raw` pixels.
  ImageViews make(std::string_view content, bool raw, ImageSize size, const ViewPlan& plan,
                  const ImageProcessing& processing, const ImageHash& hash);

  const ImageInputOptions options_;
  LruCache<ImageHash, ImageViews> cache_;  // so that a history is not decoded again at every turn
  std::stop_source stop_;
  const std::shared_ptr<std::atomic<size_t>> held_bytes_ = std::make_shared<std::atomic<size_t>>();
  std::mutex mutex_;
  std::condition_variable_any room_freed_;
  size_t decoding_bytes_ = 0;
};

}  // namespace nybble
