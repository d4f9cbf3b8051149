// The images of one request: which of them the model is shown, and their tokens in its prompt.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <vector>

#include "frontend/image_loader.h"
#include "frontend/prompt_tokens.h"
#include "frontend/request.h"
#include "frontend/text_model.h"

namespace nybble {

// How many of the oldest of `count` images become notes. Half of `limit` goes at a time, since each
// change costs the cached prefix. The last `fresh` stay, as far as the limit allows.
size_t images_to_drop(size_t count, size_t fresh, size_t limit);

class PromptImages {
 public:
  // `overrides` is the request's mm_processor_kwargs. `salt` keeps its cached images from others'.
  PromptImages(const TextModel& model, ImageLoader& loader, Json overrides, std::string salt)
      : model_(model), loader_(loader), overrides_(std::move(overrides)), salt_(std::move(salt)) {}

  // Turns the images that cannot be used into notes. Throws if one is in the message that the
  // model is to answer, which alone its client can still change.
  void load(Conversation& conversation);
  // Throws for any that cannot be used.
  void load(const ImageSources& sources);

  // `tokens` has one placeholder for each of `shown`, which have been loaded.
  PromptTokens expand(std::vector<Token> tokens, const ImageSources& shown) const;
  std::vector<ImageSpan> spans(const PromptTokens& prompt);

 private:
  void begin();
  void add(const std::shared_ptr<const ImageSource>& source);

  const TextModel& model_;
  ImageLoader& loader_;
  Json overrides_;
  std::string salt_;
  ImageProcessing processing_;
  std::map<const ImageSource*, LoadedImage> loaded_;
  ImageBudget budget_;
  std::chrono::steady_clock::time_point last_fetch_;
};

}  // namespace nybble
