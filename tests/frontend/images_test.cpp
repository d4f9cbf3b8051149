// Images from a request to the engine's spans. The sample's <|endoftext|> plays the placeholder.
#include <fstream>
#include <thread>

#include "frontend/fields.h"
#include "support/test_support.h"
#include "text/isolated.h"

namespace nybble {
namespace {

// 2 x 1 pixels: red and blue.
constexpr const char* kPngUrl =
    "data:image/jpeg;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAIAAAABCAIAAAB7QOjdAAAAD0lEQVR4nGP4"
    "z8DAwPAfAAcAAf9+CLHQAAAAAElFTkSuQmCC";
constexpr const char* kGifUrl = "data:image/png;base64,R0lGODlh";
constexpr const char* kPartsTemplate =
    "{% for m in messages %}<|im_start|>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif m.role == 'system' %}{{ raise_exception('no') }}{% else %}(<|endoftext|>){% endif %}"
    "{% endfor %}{% endif %}{% endfor %}";

// A token is one pixel, and no image is resized.
Processor seeing(const ImageInputOptions& options = {},
                 const std::string& source = kPartsTemplate) {
  static const auto tokenizer =
      std::make_shared<const Tokenizer>(testing::sample_checkpoint() / "tokenizer.json");
  const ImageProcessing images{.placeholder = tokenizer->find("<|endoftext|>").value(),
                               .patch = 1,
                               .merge = 1,
                               .min_pixels = 1,
                               .max_pixels = 1000};
  return Processor({.tokenizer = tokenizer,
                    .chat_template = load_chat_template(source, {}),
                    .vocab = tokenizer->size(),
                    .max_model_len = 400,
                    .images = images},
                   {.images = options});
}

std::shared_ptr<const ImageSource> grey(int width, char level) {
  return std::make_shared<ImageSource>(ImageSource{
      ImageSource::Form::rgb, std::string(size_t{3} * width, level), "grey", {width, 1}});
}

ChatMessage showing(int width, char level, ChatRole role = ChatRole::user) {
  return {.role = role, .content = MessageContent(grey(width, level))};
}

Json url_message(const char* role, const char* url) {
  const Json image = {{"type", "image_url"}, {"image_url", {{"url", url}}}};
  return {{"role", role}, {"content", std::vector<Json>{"a", image, "b"}}};
}

Request request_of(const Processor& processor, const std::vector<Json>& messages) {
  const Json body = Json::parse_request(Json{{"messages", messages}}.dump(), "it");
  return processor.prepare(ChatRequest{read_conversation(body, processor)}).prompts.at(0);
}

// With # for a placeholder, and | for the start of a message.
std::string sketch(const Processor& processor, const std::vector<Token>& tokens) {
  std::string text;
  for (const Token token : tokens) {
    const std::string_view bytes = processor.model().tokenizer->bytes_of(token);
    text += bytes == "<|endoftext|>" ? "#" : bytes == "<|im_start|>" ? "|" : bytes;
  }
  return text;
}

// Each span's first level, having checked that the spans cover exactly the placeholders.
std::vector<int> levels_shown(const Processor& processor, const Request& request) {
  std::vector<bool> covered(request.prompt.size());
  std::vector<int> levels;
  for (const ImageSpan& span : request.images) {
    EXPECT_EQ(span.length, span.view->pixels.size.pixels());
    for (int at = span.offset; at < span.end(); ++at) covered.at(at) = true;
    levels.push_back(span.view->pixels.rgb[0]);
  }
  for (size_t at = 0; at < covered.size(); ++at) {
    EXPECT_EQ(covered[at], request.prompt[at] == processor.model().images->placeholder) << at;
  }
  return levels;
}

TEST(Images, GoFromADataUrlToASpanAndAreDecodedOnce) {
  const Processor processor = seeing();
  const Request request = request_of(processor, {url_message("user", kPngUrl)});
  EXPECT_EQ(sketch(processor, request.prompt), "|a(##)b");
  ASSERT_THAT(levels_shown(processor, request), ElementsAre(255));
  EXPECT_THAT(request.images[0].view->pixels.rgb, ElementsAre(255, 0, 0, 0, 0, 255));
  const auto again = [&](const Processor& other) {
    return request_of(other, {url_message("user", kPngUrl)}).images.at(0).view;
  };
  EXPECT_EQ(again(processor), request.images[0].view);
  EXPECT_EQ(again(processor.with_template(kPartsTemplate)), request.images[0].view);
  const Processor forgetful = seeing({.cache_bytes = 0});
  EXPECT_NE(again(forgetful), again(forgetful));
}

TEST(Images, AFilledViewStandsBetweenItsTwoMarks) {
  auto model = seeing().model();
  model.images->layout = ImageProcessing::Layout::filled;
  model.images->opening = model.tokenizer->find("<|im_start|>").value();
  model.images->closing = model.tokenizer->encode("!", false).at(0);
  model.images->max_pixels = 8;
  const Processor processor(model, {});
  const Request request = request_of(processor, {url_message("user", kPngUrl)});
  EXPECT_EQ(sketch(processor, request.prompt), "|a(|########!)b");
  EXPECT_THAT(levels_shown(processor, request), ElementsAre(255));
}

TEST(Images, TextThatSpellsThePlaceholderStaysText) {
  const Processor processor = seeing();
  ChatRequest chat{{{{.content = MessageContent("<|endoftext|>") += MessageContent(grey(3, 7))}}}};
  const Request request = processor.prepare(chat).prompts.at(0);
  EXPECT_EQ(sketch(processor, request.prompt), "|<|endoftext|>(###)");
  EXPECT_THAT(levels_shown(processor, request), ElementsAre(7));
}

TEST(Images, FollowTheirResultsIntoTheOrderOfTheCalls) {
  const Processor processor = seeing();
  const ChatRequest chat{{{showing(1, 1),
                           {.role = ChatRole::assistant, .calls = {{"x", "f"}, {"y", "f"}}},
                           tool_result("y", MessageContent(grey(2, 3))),
                           tool_result("x", MessageContent(grey(3, 2)))}}};
  EXPECT_THAT(levels_shown(processor, processor.prepare(chat).prompts.at(0)), ElementsAre(1, 2, 3));
}

TEST(Images, ABadOneIsRefusedOnlyInTheMessageThatIsAnswered) {
  const Processor processor = seeing();
  const Json bad = url_message("user", kGifUrl);
  const Json good = url_message("user", kPngUrl);
  const Json answer = {{"role", "assistant"}, {"content", "c"}};
  EXPECT_THAT(error_of([&] {
                request_of(processor, {good, answer, bad});
              }),
              HasSubstr("messages[2].content[1] cannot be used as an image: it is a GIF file"));
  const std::string note = "|a[image left out: it is a GIF file; send PNG, JPEG or WebP]b";
  const auto prompt = [&](const std::vector<Json>& messages) {
    return sketch(processor, request_of(processor, messages).prompt);
  };
  EXPECT_EQ(prompt({bad, answer, good}), note + "|c|a(##)b");
  EXPECT_EQ(prompt({bad, good}), note + "|a(##)b");
  EXPECT_EQ(prompt({good, answer, url_message("tool", kGifUrl)}), "|a(##)b|c" + note);
}

TEST(Images, BecomeNotesWhereTheTemplateHasNoPlace) {
  const Processor processor = seeing();
  const Conversation conversation{{showing(1, 1, ChatRole::system), showing(2, 2)}};
  EXPECT_EQ(sketch(processor, processor.tokenize(conversation, false)),
            "|[image left out: the chat template has no place for it]|(##)");
}

TEST(Images, ATemplateThatTakesOnlyListsGetsThem) {
  const Processor processor =
      seeing({},
             "{% for m in messages %}{% for part in m.content %}{{ part.text if part.type == "
             "'text' }}{{ '<|endoftext|>' if part.type == 'image' }}{% endfor %}{% endfor %}");
  const Conversation conversation{{{.content = "a"}, showing(2, 2)}};
  EXPECT_EQ(sketch(processor, processor.tokenize(conversation, false)), "a##");
}

TEST(Images, TheOldestBecomeNotesInSteps) {
  const Processor processor = seeing({.max_images = 4});
  ChatRequest chat;
  std::vector<int> oldest;
  for (char turn = 0; turn < 9; ++turn) {
    chat.conversation.messages.push_back(showing(1, turn));
    const auto levels = levels_shown(processor, processor.prepare(chat).prompts.at(0));
    EXPECT_EQ(levels.back(), turn);
    oldest.push_back(levels.front());
    chat.conversation.messages.push_back({.role = ChatRole::assistant});
  }
  EXPECT_THAT(oldest, ElementsAre(0, 0, 0, 0, 2, 2, 4, 4, 6));
  EXPECT_EQ(images_to_drop(5, 4, 4), 1) << "those that the model has not seen yet all stay";

  ChatMessage crowded;
  for (char level = 0; level < 5; ++level) crowded.content += MessageContent(grey(1, level));
  EXPECT_THAT(error_of([&] { processor.tokenize({{crowded}}, false); }),
              HasSubstr("has 5 images, and --limit-mm-per-prompt allows 4"));
}

TEST(Images, AreNeverCutThrough) {
  const Processor processor = seeing();
  ChatRequest chat{{{showing(5, 1), showing(5, 2)}}};
  const auto cut = [&](int kept, bool right) {
    chat.settings.truncate_prompt_tokens = kept;
    chat.settings.truncate_right = right;
    const Request request = processor.prepare(chat).prompts.at(0);
    const std::vector<int> levels = levels_shown(processor, request);
    return sketch(processor, request.prompt) + Json(levels).dump();
  };
  EXPECT_EQ(cut(14, false), "#####)|(#####)[1,2]");
  EXPECT_EQ(cut(13, false), ")|(#####)[2]");
  EXPECT_EQ(cut(14, true), "|(#####)|([1]");
  // The newer ones use up the room for decoding, and then are cut off.
  chat.conversation.messages.insert(chat.conversation.messages.end(), 2, showing(200, 3));
  EXPECT_EQ(cut(16, true), "|(#####)|(#####)[1,2]");
}

TEST(Images, CountTowardsTheContext) {
  const Processor processor = seeing();
  ChatRequest chat{{{showing(150, 1), showing(150, 2), showing(150, 3)}}};
  EXPECT_EQ(processor.tokenize(chat.conversation, false).size(), 459);
  EXPECT_THAT(error_of([&] { processor.prepare(chat); }), HasSubstr("at least 459 input tokens"));
  chat.max_prompt_tokens = 350;
  const Request request = processor.prepare(chat).prompts.at(0);
  EXPECT_THAT(levels_shown(processor, request), ElementsAre(2, 3));
  EXPECT_EQ(request.prompt.size(), 306);
}

TEST(Images, ACompletionNeedsAPlaceholderForEach) {
  const Processor processor = seeing();
  CompletionRequest completion{.prompts = {"a<|endoftext|><|endoftext|>b"},
                               .images = {grey(2, 1), grey(3, 2)}};
  EXPECT_THAT(levels_shown(processor, processor.prepare(completion).prompts.at(0)),
              ElementsAre(1, 2));
  completion.images.pop_back();
  EXPECT_THAT(error_of([&] { processor.prepare(completion); }),
              HasSubstr("has <|endoftext|> 2 times, for 1 images"));
}

LoadedImage load(ImageLoader& loader, const ImageSource& source, ImageBudget budget = {}) {
  static const ImageProcessing processing = *seeing().model().images;
  return loader.load(source, processing, budget);
}

TEST(ImageLoader, RefusesMoreViewsThanRequestsMayHold) {
  ImageLoader loader({.cache_bytes = 0, .max_held_bytes = 500});
  std::optional<LoadedImage> held = load(loader, *grey(100, 1));
  EXPECT_THROW(load(loader, *grey(100, 2)), Unavailable);
  held.reset();
  EXPECT_EQ(load(loader, *grey(100, 2)).views.size(), 1);
  loader.interrupt();
  EXPECT_THROW(load(loader, *grey(1, 2)), Unavailable);
}

TEST(ImageLoader, KeepsToARequestsBudget) {
  ImageLoader loader({});
  const ImageProcessing processing = *seeing().model().images;
  ImageBudget budget{.tokens = 150, .pixels = 250};
  const auto views = [&] { return loader.load(*grey(100, 1), processing, budget).views.size(); };
  EXPECT_EQ(views(), 1);
  EXPECT_EQ(views(), 0);
  EXPECT_THAT(error_of(views), HasSubstr("pixels in all"));
}

int64_t peak_memory() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") continue;
  int64_t kib = 0;
  status >> kib;
  return kib << 10;
}

TEST(ImageLoader, DecodesNoMoreAtOnceThanItsMemoryAllows) {
  constexpr int kSide = 4000;
  const ImageSource large{
      ImageSource::Form::rgb, std::string(size_t{3} * kSide * kSide, 1), "large", {kSide, kSide}};
  ImageLoader loader({.cache_bytes = 0, .decoding_bytes = 1});
  const int64_t before = peak_memory();
  {
    std::vector<std::jthread> threads(6);
    for (auto& thread : threads) {
      thread = std::jthread([&] { EXPECT_EQ(load(loader, large).views.size(), 1); });
    }
  }
  EXPECT_GT(before, std::ssize(large.data));
  EXPECT_LT(peak_memory() - before, 2 * std::ssize(large.data));
}

TEST(ImageWork, IsTheSlowestThatABodyNeeds) {
  const auto work = [](const char* body) { return image_work(Json::parse_request(body, "it")); };
  EXPECT_EQ(work(R"({"messages": [{"content": "image"}, 1], "tools": [{"type": "image"}]})"),
            ImageWork::none);
  EXPECT_EQ(work(R"({"input": [{"output": [{"type": "input_image", "image_url": "data:"}]}]})"),
            ImageWork::decoding);
  EXPECT_EQ(work(R"({"messages": [{"content": [{"image_url": "data:"}, {"content": [
              {"type": "image", "source": {"type": "url", "url": "https://a.invalid"}}]}]}]})"),
            ImageWork::fetching);
}

}  // namespace
}  // namespace nybble
