#include "library/offline.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "base/log.h"
#include "cli/arguments.h"
#include "cli/engine_flags.h"
#include "cli/flag_values.h"
#include "cli/request_flags.h"
#include "cli/update_queue.h"
#include "server/answer_check.h"
#include "server/chat.h"
#include "server/constraints.h"
#include "server/messages.h"
#include "server/prompt_tokens.h"
#include "server/sampling_fields.h"

namespace nybble::library {
namespace {

using server::Field;
using server::ServedModel;

constexpr std::chrono::milliseconds kTickTime{100};

// Sets the fields that each of the server's routes spells in its own way. Returns n.
int read_amounts(const Field& body, SamplingParams& params) {
  params.max_tokens = body["max_tokens"].integer(0, kLargestInt);
  params.logprobs = body["logprobs"].integer(0, kMaxTopLogprobs);
  return body["n"].integer(1, server::kMaxChoicesPerPrompt).value_or(1);
}

Answer read_conversation(const Field& body, const ServedModel& model) {
  server::Chat chat = server::read_chat(body, model);
  if (std::exchange(chat.answer.hides_special_tokens, nullptr) != nullptr) {
    chat.request.params.skip_special_tokens = true;
  }
  return {model.tokenizer->decode(chat.request.prompt, false), std::move(chat.request),
          chat.answer};
}

Answer read_prompt(const Field& body, const ServedModel& model) {
  if (const Field budget = body["thinking_token_budget"]; budget.present()) {
    budget.reject("applies only to a chat");
  }
  Answer answer{body["prompt"].text(), server::read_request(body, model)};
  answer.request.grammar = server::read_output_grammar(body, model);
  const Field ids = body["prompt_token_ids"];
  answer.request.prompt = ids.present()
                              ? ids.tokens(model.vocab)
                              : server::encode_prompt(body["prompt"].required_text(), body, model);
  return answer;
}

// The engine's part of one call. Its end cancels what is unfinished.
class Batch {
 public:
  Batch(Engine& engine, std::vector<Answer>& answers) : engine_(engine), answers_(answers) {}
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch() {
    for (const Choice& choice : choices_) {
      if (!is_finished(total_of(choice))) engine_.cancel(choice.id);
    }
  }

  void submit(size_t prompt, Request request) {
    const RequestId id = blaming_the_engine(
        [&] { return engine_.submit(std::move(request), queue_.handler(choices_.size())); });
    choices_.push_back({id, prompt, answers_[prompt].choices.size()});
    answers_[prompt].choices.emplace_back();
  }

  // Takes in one update, or returns after a moment without.
  void receive(const Watcher& watcher) {
    auto arrival = blaming_the_engine([&] { return queue_.next(); });
    if (!arrival) return;
    if (watcher.text && !arrival->update.text.empty()) watcher.text(arrival->update.text);
    const Choice& choice = choices_[arrival->sequence];
    join(total_of(choice), std::move(arrival->update));
    if (is_finished(total_of(choice))) check(answers_[choice.prompt], total_of(choice));
    if (std::ranges::all_of(answers_[choice.prompt].choices, is_finished)) ++answered_;
  }

  size_t answered() const { return answered_; }

 private:
  struct Choice {
    RequestId id;
    size_t prompt;
    size_t index;
  };

  static bool is_finished(const RequestOutput& total) { return total.finish != FinishReason::none; }

  // Nothing is thrown, since that would lose the batch's other answers.
  static void check(const Answer& answer, RequestOutput& total) {
    const auto check = server::AnswerCheck::of(answer.request, answer.format);
    const auto fault = check ? check->read(total) : std::nullopt;
    if (!fault) return;
    log_warning("{}", *fault);
    total.finish = FinishReason::error;
    total.error = *fault;
  }

  // The requests have been validated, so an Error is not the caller's fault.
  template <class Work>
  static std::invoke_result_t<Work> blaming_the_engine(const Work& work) {
    try {
      return work();
    } catch (const Error& error) {
      throw std::runtime_error(error.what());
    }
  }

  RequestOutput& total_of(const Choice& choice) {
    return answers_[choice.prompt].choices[choice.index];
  }

  Engine& engine_;
  std::vector<Answer>& answers_;
  cli::UpdateQueue queue_;
  std::vector<Choice> choices_;
  size_t answered_ = 0;
};

}  // namespace

void check_sampling(std::string_view body) {
  const server::Json json = server::parse_json_object(body, "the sampling fields");
  const Field fields(json);
  const ServedModel any_model{.vocab = kLargestInt, .max_model_len = kLargestInt};
  Request request = server::read_request(fields, any_model);
  read_amounts(fields, request.params);
}

struct OfflineModel::Settings {
  explicit Settings(const std::vector<std::string>& arguments) {
    cli::parse_flags(engine.after(cli::request_flags(chat, generation, admission)), arguments);
    server::check_chat_options(chat);
    chat.tool_call_parser = "none";  // Answers are returned as the model wrote them.
  }

  cli::EngineFlags engine;
  cli::GenerationFlags generation;
  server::ChatOptions chat{.reasoning_parser = "none"};
  server::AdmissionOptions admission;
};

OfflineModel::OfflineModel(const std::vector<std::string>& arguments)
    : OfflineModel(Settings(arguments)) {}

OfflineModel::OfflineModel(const Settings& settings)
    : started_(start_engine(settings.engine.options(), settings.engine.text(), text_)),
      model_(server::served_model(text_, settings.engine.options().model, {}, settings.chat)),
      admission_(settings.admission) {
  settings.generation.apply(model_.defaults, admission_);
}

Answer OfflineModel::read(std::string_view text, std::vector<Request>& choices) const {
  const server::Json json = server::parse_json_object(text, "the request");
  const Field body(json);
  Answer answer =
      body["messages"].present() ? read_conversation(body, model_) : read_prompt(body, model_);
  Request& request = answer.request;
  const int n = read_amounts(body, request.params);
  std::optional<int>& max_tokens = request.params.max_tokens;
  const bool adds = !body["prompt_token_ids"].present() &&
                    body["add_special_tokens"].boolean(!body["messages"].present());
  server::truncate_prompt(request.prompt, body, max_tokens, model_.max_model_len,
                          server::added_tokens(adds, model_));
  // Where the server refuses an answer that might not fit, this one ends with the context.
  if (max_tokens > std::max<int64_t>(model_.max_model_len - std::ssize(request.prompt), 0)) {
    max_tokens.reset();
  }
  server::check_logprobs(request.params, admission_);
  engine_.validate(request);
  choices = server::expand_choices({request}, n);
  return answer;
}

std::vector<Answer> OfflineModel::generate(std::span<const std::string> bodies,
                                           const Watcher& watcher) {
  std::vector<Answer> answers;
  Batch batch(engine_, answers);
  auto tick = [&, last = cli::Clock::now()]() mutable {
    if (!watcher.tick || cli::Clock::now() - last < kTickTime) return;
    watcher.tick(batch.answered());
    last = cli::Clock::now();
  };

  std::vector<std::vector<Request>> choices(bodies.size());
  for (size_t prompt = 0; prompt < bodies.size(); ++prompt, tick()) {
    try {
      answers.push_back(read(bodies[prompt], choices[prompt]));
    } catch (const Error& error) {
      if (bodies.size() == 1) throw;
      fail("at index {}: {}", prompt, error.what());
    }
  }
  for (size_t prompt = 0; prompt < bodies.size(); ++prompt, tick()) {
    for (Request& request : choices[prompt]) batch.submit(prompt, std::move(request));
  }
  for (; batch.answered() < bodies.size(); tick()) batch.receive(watcher);
  if (watcher.tick) watcher.tick(bodies.size());
  return answers;
}

}  // namespace nybble::library
