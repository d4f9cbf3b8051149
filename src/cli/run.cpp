// nybble run
#include <unistd.h>
#include <csignal>
#include <cstdlib>
#include <iostream>

#include "base/files.h"
#include "base/log.h"
#include "base/text_file.h"
#include "cli/command.h"
#include "cli/line_editor.h"
#include "cli/output.h"
#include "frontend/tally.h"
#include "media/decode/decode.h"
#include "options/engine_flags.h"

namespace nybble::cli {
namespace {

constexpr int kInterrupted = 128 + SIGINT;
// For a checkpoint that gives no temperature: at the API's neutral 1, small models ramble.
constexpr float kChatTemperature = 0.6F;

constexpr std::string_view kChatHelp = R"(/clear      Start a new conversation
/exit       Leave, as Ctrl-D does
/help       Show this
/image FILE Send a PNG, JPEG or WebP file with the next message
Enter       Send. A paste is one message, however many lines it has
Alt+Enter   Start a new line
Up, Down    Recall earlier messages, which Ctrl-R searches
Ctrl-C      Stop an answer, or drop what you have typed
)";

volatile std::sig_atomic_t interrupted = 0;

// While it lives, Ctrl-C sets `interrupted` and does not end the program.
class InterruptGuard {
 public:
  InterruptGuard() {
    interrupted = 0;
    previous_ = std::signal(SIGINT, [](int /*signal*/) { interrupted = 1; });
  }
  InterruptGuard(const InterruptGuard&) = delete;
  InterruptGuard& operator=(const InterruptGuard&) = delete;
  ~InterruptGuard() { std::signal(SIGINT, previous_); }

 private:
  void (*previous_)(int);
};

MessageContent read_image_file(const std::string& path) {
  exists_unless_broken(path);
  const MappedFile file(path);
  try {
    measure_image(file.text());
  } catch (const Error& error) {
    fail("{} cannot be used as an image: {}", path, error.what());
  }
  return MessageContent::image_file(std::string(file.text()), path);
}

// No shell reads this line, and a terminal puts quotes around a file that is dropped on it.
std::string typed_path(std::string_view text) {
  text = trimmed(text);
  if (text.empty()) fail("/image needs a file, as in /image photo.png");
  if (text.size() > 2 && (text[0] == '\'' || text[0] == '"') && text.back() == text[0]) {
    return std::string(text.substr(1, text.size() - 2));
  }
  const char* home = std::getenv("HOME");
  if (home == nullptr || !text.starts_with("~/")) return std::string(text);
  return home + std::string(text.substr(1));
}

// Prints the answer as it comes, and returns it. If it is interrupted, the answer so far stands.
std::string stream_answer(Pipeline& pipeline, PreparedRequest request) {
  const InterruptGuard guard;
  const bool terminal = isatty(STDOUT_FILENO) != 0;
  Tally tally{.start = std::chrono::steady_clock::now(),
              .prompt_tokens = request.prompts[0].prompt.size()};
  Generation generation(pipeline.engine());
  generation.submit(std::move(request));
  while (!generation.finished() && interrupted == 0) {
    const auto update = generation.next();
    if (!update) continue;
    const RequestOutput& output = update->output;
    tally.cached_tokens += output.cached_tokens;
    tally.add_output(output.tokens.size(), update->time);
    print_text(terminal ? safe_for_terminal(output.text) : output.text);
  }
  print_text("\n");
  if (isatty(STDERR_FILENO) != 0) print_note(format_text("[{}]\n", tally.text()));
  const RequestOutput& answer = generation.results()[0].choices[0];
  if (answer.finish == FinishReason::length &&
      std::cmp_equal(tally.prompt_tokens + tally.output_tokens,
                     pipeline.processor().model().max_model_len)) {
    log_warning("the answer ends because the context is full");
  }
  return answer.text;
}

class Run : public Command {
 public:
  Run() : Command("run", "Stream an answer, or chat in the terminal") {}

  std::vector<Flag> flags() override {
    using Value = const std::string&;
    return engine_flags_.after({
        {"-p,--prompt", "TEXT", "Answer this and exit",
         [this](Value value) { prompt_ = checked_text(value, "the text"); }},
        {"--system", "TEXT", "The system message",
         [this](Value value) { say(ChatRole::system, checked_text(value, "the text")); }},
        {"--image", "FILE", "Send it with the first message. May be repeated",
         [this](Value value) { image_paths_.push_back(value); }, Flag::Takes::repeated},
        switch_flag("--raw", "Continue the text, without the chat template", raw_),
        count_flag("--max-tokens", "The longest answer (default: to the end of the context)",
                   sampling_.max_new_tokens),
        number_flag("--temperature", sampling_.temperature, "0 is greedy", 0, 100),
        number_flag("--top-p", sampling_.top_p, "Keep the likeliest tokens up to this share", 1e-6,
                    1),
        {"--top-k", "N", "Keep this many of the likeliest tokens",
         [this](Value value) { sampling_.top_k = parse_integer(value, -1); }},
        number_flag("--min-p", sampling_.min_p, "Drop tokens below this share of the likeliest", 0,
                    1),
        number_flag("--repetition-penalty", sampling_.repetition_penalty, "1 is none", 0.01, 100),
    });
  }

  int run() override {
    PipelineOptions options = engine_flags_.pipeline();
    options.engine.max_num_seqs = options.engine.max_num_seqs.value_or(1);
    for (const std::string& path : image_paths_) images_ += read_image_file(path);
    Pipeline pipeline(options);
    const TextModel& model = pipeline.processor().model();
    if (model.tokenizer == nullptr) fail("the model has no tokenizer; name one with --tokenizer");
    if (!raw_ && model.chat_template == nullptr) {
      log_warning(
          "{} has no chat template to use, so your text is continued and not answered; name one "
          "with --chat-template, or pass --raw for a base model",
          options.engine.model);
      raw_ = true;
    }
    if (raw_ && !messages_.empty()) {
      fail("--system needs a chat template, and there is none in use; see --chat-template");
    }
    if (!images_.empty()) require_sight(model, "--image");
    if (!prompt_) return chat(pipeline);
    answer(pipeline, *prompt_);
    return interrupted != 0 ? kInterrupted : 0;
  }

 private:
  static Flag number_flag(const char* name, std::optional<float>& target, const char* help,
                          double lowest, double highest) {
    return {name, "X", help, [=, &target](const std::string& value) {
              target = static_cast<float>(parse_number(value, lowest, highest));
            }};
  }

  void say(ChatRole role, std::string_view content) {
    messages_.push_back({.role = role, .content = std::string(content)});
  }

  void require_sight(const TextModel& model, const char* asker) const {
    if (!model.images) {
      fail("{} needs a model with a vision tower, and without --language-model-only", asker);
    }
    if (raw_)
      fail("{} needs a chat template, and there is none in use; see --chat-template", asker);
  }

  void attach(const TextModel& model, std::string_view typed) {
    const MessageContent image = read_image_file(typed_path(typed));
    require_sight(model, "/image");
    images_ += image;
    print_note("The image goes with your next message.\n");
  }

  void answer(Pipeline& pipeline, const std::string& question) {
    const Processor& processor = pipeline.processor();
    const GenerationDefaults& own = processor.model().defaults;
    const SamplingParams base = default_sampling(own, {.temperature = kChatTemperature});
    const GenerationSettings settings{.sampling = default_sampling(sampling_, base),
                                      .default_max_tokens = sampling_.max_new_tokens
                                                                ? sampling_.max_new_tokens
                                                                : own.max_new_tokens,
                                      .fit_max_tokens = true};
    MessageContent content = std::exchange(images_, {});
    content += question;
    messages_.push_back({.role = ChatRole::user, .content = std::move(content)});
    try {
      say(ChatRole::assistant,
          stream_answer(pipeline, raw_ ? processor.prepare(CompletionRequest{{question}, settings})
                                       : processor.prepare(ChatRequest{{messages_}, settings})));
    } catch (const ContextOverflow& overflow) {
      fail("the prompt has {} tokens and the context holds {}; {}", overflow.at_least(),
           processor.model().max_model_len,
           prompt_ ? "shorten it or raise --max-model-len" : "/clear starts a new conversation");
    }
  }

  int chat(Pipeline& pipeline) {
    const bool terminal = isatty(STDIN_FILENO) != 0;
    if (terminal) start_editor();
    const ChatMessages opening = messages_;
    size_t number = 0;
    for (std::string bytes; read_line(bytes, terminal);) {
      const size_t turns = messages_.size();
      try {
        const std::string line(checked_text(bytes, "standard input", ++number));
        if (line == "/exit") break;
        if (line == "/clear") {
          messages_ = opening;
          images_ = {};
        } else if (line == "/image" || line.starts_with("/image ")) {
          attach(pipeline.processor().model(), line.substr(std::string_view("/image").size()));
        } else if (line == "/help") {
          print_note(kChatHelp);
        } else if (!line.empty()) {
          answer(pipeline, line);
        }
      } catch (const std::runtime_error& error) {
        if (!terminal || !pipeline.engine().healthy()) throw;
        log_line(LogLevel::error, error.what());
        messages_.resize(turns);
      }
      if (!terminal && interrupted != 0) return kInterrupted;
    }
    return editor_ != nullptr && editor_->interrupted() ? kInterrupted : 0;
  }

  void start_editor() {
    editor_ = LineEditor::open();
    if (editor_ == nullptr) {
      log_warning(
          "libedit is not installed, so there is no line editing, each pasted line is a message, "
          "and the terminal cuts one at 4095 bytes; on Debian, install libedit2");
    }
    print_note("Type a message, or /help.\n");
  }

  bool read_line(std::string& line, bool terminal) {
    if (editor_ != nullptr) {
      print_note("\n");
      const std::optional<std::string> typed = editor_->read();
      line = typed.value_or("");
      return typed.has_value();
    }
    if (terminal) print_note("\n> ");
    if (!std::getline(std::cin, line)) {
      if (terminal) print_note("\n");
      return false;
    }
    if (line.ends_with('\r')) line.pop_back();
    return true;
  }

  EngineFlags engine_flags_;
  std::optional<std::string> prompt_;
  GenerationDefaults sampling_;  // what the flags give
  bool raw_ = false;
  ChatMessages messages_;
  std::vector<std::string> image_paths_;
  MessageContent images_;  // for the next message
  std::unique_ptr<LineEditor> editor_;
};

}  // namespace

std::unique_ptr<Command> run_command() { return std::make_unique<Run>(); }

}  // namespace nybble::cli
