#include "engine/prompt_images.h"

#include <algorithm>
#include <utility>

namespace nybble {

PromptImages::PromptImages(std::vector<ImageSpan> images, const RequestContext& context)
    : images_(std::move(images)),
      token_side_(context.image_token_side),
      whole_(context.whole_images) {
  if (!context.has_mrope || images_.empty()) return;
  shifts_ = {0};
  for (const ImageSpan& image : images_) {
    const auto [width, height] = image.view->pixels.size;
    shifts_.push_back(shifts_.back() + std::max(width, height) / token_side_ - image.length);
  }
}

std::vector<HashedImage> PromptImages::hashed() const {
  std::vector<HashedImage> hashed;
  hashed.reserve(images_.size());
  for (const ImageSpan& image : images_)
    hashed.push_back({image.offset, image.length, image.view->hash, whole_});
  return hashed;
}

void PromptImages::add(const ScheduledSpan& scheduled, StepPlan& plan) const {
  StepSpan& span = plan.spans.back();
  const int begin = scheduled.context_len;
  const int end = begin + span.query_len;
  for (const auto& [index, encodes, blocks] : scheduled.images) {
    const ImageSpan& image = images_[index];
    const int first = std::max(begin, image.offset);
    plan.images.push_back({.view = encodes ? image.view : nullptr,
                           .blocks = blocks,
                           .first_row = first - image.offset,
                           .num_rows = std::min(end, image.end()) - first,
                           .first_token = span.first_token + first - begin});
    const StepImage& added = plan.images.back();
    if (whole_ && added.num_rows > 1)
      plan.whole_images.push_back({added.first_token, added.num_rows, first, span.slot});
  }

  if (shifts_.empty()) return;
  span.rotary_shift = shifts_.back();
  if (begin >= images_.back().end()) return;
  span.rotary_at = static_cast<int32_t>(plan.data.size());
  for (int index = begin; index < end; ++index) plan.append(rotary_position(index).axes);
}

RotaryPosition PromptImages::rotary_position(int index) const {
  const auto image = std::ranges::upper_bound(images_, index, {}, &ImageSpan::end);
  const int shift = shifts_[image - images_.begin()];
  if (image == images_.end() || index < image->offset) {
    return {{index + shift, index + shift, index + shift}};
  }
  const int start = image->offset + shift;
  const int columns = image->view->pixels.size.width / token_side_;
  const int within = index - image->offset;
  return {{start, start + within / columns, start + within % columns}};
}

}  // namespace nybble
