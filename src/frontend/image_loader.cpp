#include "frontend/image_loader.h"

#include <algorithm>

#include "base/log.h"
#include "media/decode/decode.h"
#include "media/source/data_url.h"
#include "text/isolated.h"

namespace nybble {

// A share of ImageInputOptions::decoding_bytes. An image that needs more than all of it runs alone.
class ImageLoader::DecodingRoom {
 public:
  DecodingRoom(ImageLoader& loader, size_t bytes) : loader_(loader), bytes_(bytes) {
    std::unique_lock lock(loader.mutex_);
    size_t& used = loader.decoding_bytes_;
    loader.room_freed_.wait(lock, loader.stop_.get_token(), [&] {
      return used == 0 || used + bytes <= loader.options_.decoding_bytes;
    });
    loader.check_running();
    used += bytes;
  }
  DecodingRoom(const DecodingRoom&) = delete;
  DecodingRoom& operator=(const DecodingRoom&) = delete;
  ~DecodingRoom() {
    const std::lock_guard lock(loader_.mutex_);
    loader_.decoding_bytes_ -= bytes_;
    loader_.room_freed_.notify_all();
  }

 private:
  ImageLoader& loader_;
  size_t bytes_;
};

// Counts an image's views for as long as the cache or a request has one of them.
struct ImageLoader::HeldViews {
  HeldViews(std::shared_ptr<std::atomic<size_t>> counter, size_t size)
      : total(std::move(counter)), bytes(size) {
    *total += bytes;
  }
  HeldViews(const HeldViews&) = delete;
  HeldViews& operator=(const HeldViews&) = delete;
  ~HeldViews() { *total -= bytes; }

  std::shared_ptr<std::atomic<size_t>> total;
  size_t bytes;
  ImageViews views;
};

void ImageLoader::check_running() const {
  if (stop_.stop_requested()) throw Unavailable("the server is stopping");
}

LoadedImage ImageLoader::load(const ImageSource& source, const ImageProcessing& processing,
                              ImageBudget& budget, std::string_view salt) {
  using Form = ImageSource::Form;
  check_running();
  if (source.form == Form::missing) throw Error(source.data);
  std::string read;
  if (source.form == Form::url) read = read_url(source.data, options_.urls, stop_.get_token());
  if (source.form == Form::base64) read = bytes_of_base64(source.data);
  const bool raw = source.form == Form::rgb;
  const std::string_view content = raw || source.form == Form::file ? source.data : read;
  const ImageSize size = raw ? source.size : measure_image(content);
  check_image_size(size);
  if (raw && std::ssize(content) != 3 * size.pixels()) {
    fail("it has {} bytes for {} x {} pixels of RGB", content.size(), size.width, size.height);
  }

  LoadedImage image{plan_views(size, processing)};
  const ViewPlan& plan = image.plan;
  if (size.pixels() > budget.pixels) {
    fail("the request's images have more than {} pixels in all; scale them down",
         kMaxRequestPixels);
  }
  budget.pixels -= size.pixels();
  const int64_t tokens = int64_t{plan.views()} * processing.tokens(plan.view_size());
  if (tokens > budget.tokens) return image;
  const ImageHash hash = hash_of_views(content, raw ? size : ImageSize(), plan, salt);
  image.views = cache_.find(hash).value_or(ImageViews());
  if (image.views.empty()) {
    image.views = make(content, raw, size, plan, processing, hash);
    cache_.add(hash, image.views, plan.bytes());
  }
  budget.tokens -= tokens;
  return image;
}

ImageViews ImageLoader::make(std::string_view content, bool raw, ImageSize size,
                             const ViewPlan& plan, const ImageProcessing& processing,
                             const ImageHash& hash) {
  const auto held = std::make_shared<HeldViews>(held_bytes_, plan.bytes());
  if (const size_t all = *held_bytes_;
      all - std::min(all, options_.cache_bytes) > options_.max_held_bytes) {
    throw Unavailable(
        "the images of the requests in progress fill their memory; try again shortly");
  }
  int64_t largest = size.pixels();
  for (const ImageSize step : plan.steps) largest = std::max(largest, step.pixels());
  const DecodingRoom room(*this, largest * kDecodingBytesPerPixel);
  const Pixels pixels =
      raw ? Pixels{size, {content.begin(), content.end()}} : decode_image(content);
  held->views = make_views(pixels, plan, processing, hash);
  ImageViews views;
  for (const auto& view : held->views) views.emplace_back(held, view.get());
  if (plan.capped) {
    log_info(
        "an image of {} x {} pixels is scaled down to {} x {}, as memory is planned for {} pixels; "
        "max_pixels in --mm-processor-kwargs changes that",
        size.width, size.height, plan.view_size().width, plan.view_size().height,
        processing.max_pixels);
  }
  return views;
}

}  // namespace nybble
