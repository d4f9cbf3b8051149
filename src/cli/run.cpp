// nybble run
#include <unistd.h>
#include <csignal>
#include <iostream>

#include "base/log.h"
#include "base/text_file.h"
#include "cli/command.h"
#include "cli/output.h"
#include "options/engine_flags.h"

namespace nybble::cli {
namespace {

constexpr int kInterrupted = 128 + SIGINT;
// For a checkpoint that gives no temperature: at the API's neutral 1, small models ramble.
constexpr float kChatTemperature = 0.6F;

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

// Prints the answer as it comes, and returns it.
std::string stream_answer(Pipeline& pipeline, const PreparedRequest& request) {
  struct Interruption : std::exception {};
  const InterruptGuard guard;
  const bool terminal = isatty(STDOUT_FILENO) != 0;
  std::string answer;
  const auto tick = [](size_t /*answered*/) {
    if (interrupted != 0) throw Interruption();
  };
  const auto print = [&](std::string_view text) {
    print_text(terminal ? safe_for_terminal(text) : text);
    answer += text;
  };
  const auto prepare = [&](size_t /*index*/) { return request; };
  bool full = false;
  try {
    const RequestOutput output = pipeline.generate(1, prepare, {tick, print})[0].choices[0];
    full = output.finish == FinishReason::length &&
           std::cmp_equal(request.prompts[0].prompt.size() + output.tokens.size(),
                          pipeline.processor().model().max_model_len);
  } catch (const Interruption&) {  // NOLINT(bugprone-empty-catch): the answer so far stands.
  }
  print_text("\n");
  if (full) log_warning("the answer ends because the context is full");
  return answer;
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

  void answer(Pipeline& pipeline, const std::string& question) {
    const Processor& processor = pipeline.processor();
    const GenerationDefaults& own = processor.model().defaults;
    const SamplingParams base = default_sampling(own, {.temperature = kChatTemperature});
    const GenerationSettings settings{.sampling = default_sampling(sampling_, base),
                                      .default_max_tokens = sampling_.max_new_tokens
                                                                ? sampling_.max_new_tokens
                                                                : own.max_new_tokens,
                                      .fit_max_tokens = true};
    say(ChatRole::user, question);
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
    if (terminal) print_note("Ctrl-C stops an answer, /clear starts afresh, Ctrl-D exits.\n");
    const ChatMessages opening = messages_;
    size_t number = 0;
    for (std::string bytes; read_line(bytes, terminal);) {
      const size_t turns = messages_.size();
      try {
        const std::string line(checked_text(bytes, "standard input", ++number));
        if (line == "/exit") break;
        if (line == "/clear") {
          messages_ = opening;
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
    return 0;
  }

  static bool read_line(std::string& line, bool terminal) {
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
};

}  // namespace

std::unique_ptr<Command> run_command() { return std::make_unique<Run>(); }

}  // namespace nybble::cli
