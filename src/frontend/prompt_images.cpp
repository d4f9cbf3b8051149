#include "frontend/prompt_images.h"

#include <algorithm>
#include <ranges>

#include "base/log.h"

namespace nybble {
namespace {

constexpr std::chrono::seconds kRequestFetchTime{60};

[[noreturn]] void reject_image(const ImageSource& source, const Error& cause) {
  reject_field(source.name, format_text("cannot be used as an image: {}", cause.what()));
}

void check_image_count(size_t count, size_t limit, const ImageSource& last, const char* holder) {
  if (count <= limit) return;
  throw FieldError(last.name, format_text("{} has {} images, and --limit-mm-per-prompt allows {}; "
                                          "send fewer",
                                          holder, count, limit));
}

}  // namespace

size_t images_to_drop(size_t count, size_t fresh, size_t limit) {
  if (count <= limit) return 0;
  const size_t step = std::max<size_t>(limit / 2, 1);
  return std::min((count - limit + step - 1) / step * step, count - std::min(fresh, limit));
}

void PromptImages::begin() {
  if (!model_.images) fail("the model reads only text, or was started with --language-model-only");
  processing_ = with_request_overrides(*model_.images, overrides_);
  budget_ = {.tokens = model_.max_model_len};
  last_fetch_ = std::chrono::steady_clock::now() + kRequestFetchTime;
}

void PromptImages::add(const std::shared_ptr<const ImageSource>& source) {
  if (source->form == ImageSource::Form::url && is_remote_url(source->data) &&
      std::chrono::steady_clock::now() > last_fetch_) {
    fail("the request's images took over {} s to fetch; send data URLs", kRequestFetchTime.count());
  }
  LoadedImage image = loader_.load(*source, processing_, budget_, salt_);
  loaded_[source.get()] = std::move(image);
}

void PromptImages::load(Conversation& conversation) {
  std::vector<ContentPart*> parts;
  size_t answered = 0;  // of the parts, those before the assistant last spoke
  size_t question_begin = 0;
  size_t question_end = 0;
  for (ChatMessage& message : conversation.messages) {
    const size_t before = parts.size();
    std::ranges::copy(message.content.images(), std::back_inserter(parts));
    const bool continued =
        conversation.continue_final_message && &message == &conversation.messages.back();
    if (message.role == ChatRole::user) {
      question_begin = before;
      question_end = parts.size();
    } else if (message.role == ChatRole::assistant && !continued) {
      answered = question_begin = question_end = parts.size();
    }
  }
  if (parts.empty()) return;
  begin();
  const size_t limit = loader_.max_images();
  if (question_end > question_begin) {
    check_image_count(question_end - question_begin, limit, *parts[question_end - 1]->image,
                      "the last message");
  }

  const size_t dropped = images_to_drop(parts.size(), parts.size() - answered, limit);
  size_t failures = 0;
  std::string first_failure;
  // The newest come first, in case the budget or the time runs out.
  for (size_t index = parts.size(); index-- > dropped;) {
    const std::shared_ptr<const ImageSource> source = parts[index]->image;
    try {
      add(source);
    } catch (const Error& error) {
      if (index >= question_begin && index < question_end) reject_image(*source, error);
      parts[index]->leave_out(error.what());
      first_failure = format_text("{}: {}", source->name, error.what());
      ++failures;
    }
  }
  for (ContentPart* part : parts | std::views::take(dropped)) {
    part->leave_out("only the latest images are shown");
  }
  if (dropped > 0) {
    log_warning("the oldest {} of {} images are reduced to notes, as --limit-mm-per-prompt is {}",
                dropped, parts.size(), limit);
  }
  if (failures > 0) {
    log_warning("images that cannot be used are reduced to notes: {} in all, the first at {}",
                failures, first_failure);
  }
}

void PromptImages::load(const ImageSources& sources) {
  if (sources.empty()) return;
  begin();
  check_image_count(sources.size(), loader_.max_images(), *sources.back(), "the prompt");
  for (const auto& source : sources) {
    try {
      add(source);
    } catch (const Error& error) {
      reject_image(*source, error);
    }
  }
}

PromptTokens PromptImages::expand(std::vector<Token> tokens, const ImageSources& shown) const {
  if (shown.empty()) return {std::move(tokens)};
  const Token placeholder = processing_.placeholder;
  const std::string spelling = model_.image_placeholder();
  if (const auto found = std::ranges::count(tokens, placeholder); found != std::ssize(shown)) {
    fail("the prompt has {} {} times, for {} images; it needs one for each",
         spelling.empty() ? format_text("the token {}", placeholder) : spelling, found,
         shown.size());
  }
  PromptTokens prompt;
  std::vector<Token>& all = prompt.tokens;
  for (const Token token : tokens) {
    if (token != placeholder) {
      all.push_back(token);
      continue;
    }
    const ImageSource* source = shown[prompt.images.size()].get();
    const ViewPlan& plan = loaded_.at(source).plan;
    // The markup begins and ends with control tokens, so it can be tokenized alone.
    const std::string markup = view_markup(plan, processing_, spelling);
    const int64_t begin = std::ssize(all);
    std::vector<Token> marks = {placeholder};
    if (markup != spelling) marks = model_.required_tokenizer().encode(markup, false);
    if (processing_.layout == ImageProcessing::Layout::filled)
      marks = {processing_.opening, placeholder, processing_.closing};
    for (const Token each : marks) {
      all.insert(all.end(), each == placeholder ? processing_.tokens(plan.view_size()) : 1, each);
    }
    prompt.images.push_back({begin, std::ssize(all), source});
  }
  return prompt;
}

std::vector<ImageSpan> PromptImages::spans(const PromptTokens& prompt) {
  std::vector<ImageSpan> spans;
  for (const auto& [begin, end, source] : prompt.images) {
    LoadedImage& image = loaded_.at(source);
    try {
      // Truncation has kept it in the place of newer ones.
      if (image.views.empty()) {
        ImageBudget fresh;
        LoadedImage whole = loader_.load(*source, processing_, fresh, salt_);
        if (whole.plan.steps != image.plan.steps) fail("it changed while it was read; try again");
        image = std::move(whole);
      }
    } catch (const Error& error) {
      reject_image(*source, error);
    }
    const int length = processing_.tokens(image.plan.view_size());
    auto next = prompt.tokens.begin() + begin;
    for (const auto& view : image.views) {
      next = std::find(next, prompt.tokens.begin() + end, processing_.placeholder);
      if (next == prompt.tokens.begin() + end) {
        fail("the tokenizer lacks the model's token for images, {}", processing_.placeholder);
      }
      spans.push_back({static_cast<int>(next - prompt.tokens.begin()), length, view});
      next += length;
    }
  }
  return spans;
}

}  // namespace nybble
