// nybble run
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <csignal>
#include <iostream>

#include "base/log.h"
#include "base/text_file.h"
#include "cli/command.h"
#include "cli/engine_flags.h"
#include "cli/flag_values.h"
#include "cli/output.h"
#include "cli/update_queue.h"
#include "server/messages.h"
#include "server/sampling_fields.h"

namespace nybble::cli {
namespace {

using server::Field;
using server::Json;
using server::ServedModel;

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
std::string stream_answer(Engine& engine, const Request& request) {
  const InterruptGuard guard;
  const bool terminal = isatty(STDOUT_FILENO) != 0;
  UpdateQueue queue;
  const RequestId id = engine.submit(request, queue.handler());
  std::string answer;
  FinishReason finish = FinishReason::none;
  while (finish == FinishReason::none && interrupted == 0) {
    const auto arrival = queue.next();
    if (!arrival) continue;
    const std::string& text = arrival->update.text;
    print_text(terminal ? safe_for_terminal(text) : text);
    answer += text;
    finish = arrival->update.finish;
  }
  if (finish == FinishReason::none) engine.cancel(id);
  print_text("\n");
  if (finish == FinishReason::length && !request.params.max_tokens) {
    log_warning("the answer ends because the context is full");
  }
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
         [this](Value value) { say("system", checked_text(value, "the text")); }},
        switch_flag("--raw", "Continue the text, without the chat template", raw_),
        {"--max-tokens", "N", "The longest answer (default: to the end of the context)",
         [this](Value value) { max_tokens_ = parse_count(value); }},
        number_flag("--temperature", "temperature", "0 is greedy", 0, 100),
        number_flag("--top-p", "top_p", "Keep the likeliest tokens up to this share", 1e-6, 1),
        {"--top-k", "N", "Keep this many of the likeliest tokens",
         [this](Value value) { body_["top_k"] = parse_integer(value, -1); }},
        number_flag("--min-p", "min_p", "Drop tokens below this share of the likeliest", 0, 1),
        number_flag("--repetition-penalty", "repetition_penalty", "1 is none", 0.01, 100),
    });
  }

  int run() override {
    EngineOptions options = engine_flags_.options();
    options.max_num_seqs = options.max_num_seqs.value_or(1);
    TextModel text;
    const auto started = start_engine(options, engine_flags_.text(), text);
    Engine& engine = *started;
    ServedModel model = server::served_model(text, options.model, {});
    model.defaults.temperature = model.defaults.temperature.value_or(kChatTemperature);
    if (!max_tokens_) max_tokens_ = model.defaults.max_new_tokens;
    if (model.tokenizer == nullptr) fail("the model has no tokenizer; name one with --tokenizer");
    if (!raw_ && model.chat_template == nullptr) {
      log_warning(
          "{} has no chat template to use, so your text is continued and not answered; name one "
          "with --chat-template, or pass --raw for a base model",
          options.model);
      raw_ = true;
    }
    if (raw_ && !body_["messages"].empty()) {
      fail("--system needs a chat template, and there is none in use; see --chat-template");
    }
    if (!prompt_) return chat(engine, model);
    answer(engine, model, *prompt_);
    return interrupted != 0 ? kInterrupted : 0;
  }

 private:
  Flag number_flag(const char* name, const char* field, const char* help, double lowest,
                   double highest) {
    return {name, "X", help, [=, this](const std::string& value) {
              body_[field] = parse_number(value, lowest, highest);
            }};
  }

  void say(const char* role, std::string_view content) {
    body_["messages"].push_back({{"role", role}, {"content", content}});
  }

  void answer(Engine& engine, const ServedModel& model, const std::string& question) {
    say("user", question);
    const Field body(body_);
    Request request{raw_ ? model.tokenizer->encode(question, true) : tokenize_chat(body, model),
                    read_sampling(body, model)};
    const int room = model.max_model_len - static_cast<int>(request.prompt.size());
    if (room < 1) {
      fail("the prompt has {} tokens and the context holds {}; {}", request.prompt.size(),
           model.max_model_len,
           prompt_ ? "shorten it or raise --max-model-len" : "/clear starts a new conversation");
    }
    if (max_tokens_ && *max_tokens_ <= room) request.params.max_tokens = max_tokens_;
    say("assistant", stream_answer(engine, request));
  }

  int chat(Engine& engine, const ServedModel& model) {
    const bool terminal = isatty(STDIN_FILENO) != 0;
    if (terminal) print_note("Ctrl-C stops an answer, /clear starts afresh, Ctrl-D exits.\n");
    const Json opening = body_["messages"];
    size_t number = 0;
    for (std::string bytes; read_line(bytes, terminal);) {
      const size_t turns = body_["messages"].size();
      try {
        const std::string line(checked_text(bytes, "standard input", ++number));
        if (line == "/exit") break;
        if (line == "/clear") {
          body_["messages"] = opening;
        } else if (!line.empty()) {
          answer(engine, model, line);
        }
      } catch (const Error& error) {
        if (!terminal || !engine.healthy()) throw;
        log_line(LogLevel::error, error.what());
        if (body_["messages"].size() > turns) body_["messages"].erase(turns);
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
  std::optional<int> max_tokens_;
  bool raw_ = false;
  Json body_ = {{"messages", Json::array()}};  // the conversation, as a chat request would hold it
};

}  // namespace

std::unique_ptr<Command> run_command() { return std::make_unique<Run>(); }

}  // namespace nybble::cli
