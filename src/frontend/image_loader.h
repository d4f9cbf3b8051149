// Reads, decodes and resizes the images of all requests to one model, within limits on memory.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <stop_token>

#include "frontend/image_source.h"
#include "media/source/url.h"
#include "media/view_cache.h"

namespace nybble {

struct ImageInputOptions {
  int max_images = 999;                  // in one prompt
  size_t cache_bytes = size_t{1} << 30;  // at 3 KiB a token, a context of 262,144 and a third more
  // For images that are being decoded. One that needs more than is left waits.
  size_t decoding_bytes = size_t{2} << 30;
  size_t max_held_bytes = SIZE_MAX;  // of the views that requests keep alive, beyond the cache's
  UrlRules urls;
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

  // An image of more than `max_tokens` is only measured. Throws an Error whose message can follow
  // "the image cannot be used:", or Unavailable.
  LoadedImage load(const ImageSource& source, const ImageProcessing& processing,
                   int64_t max_tokens = INT64_MAX);
  // From now on, load() gives up as soon as it can.
  void interrupt() { stop_.request_stop(); }

  int max_images() const { return options_.max_images; }

 private:
  class DecodingRoom;
  struct HeldViews;

  void check_running() const;

  const ImageInputOptions options_;
  ViewCache cache_;
  std::stop_source stop_;
  const std::shared_ptr<std::atomic<size_t>> held_bytes_ = std::make_shared<std::atomic<size_t>>();
  std::mutex mutex_;
  std::condition_variable_any room_freed_;
  size_t decoding_bytes_ = 0;
};

// Of all of its views.
inline int64_t image_tokens(const ViewPlan& plan, const ImageProcessing& processing) {
  return int64_t{plan.views()} * processing.tokens(plan.view_size());
}

}  // namespace nybble
