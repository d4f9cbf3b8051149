#include "frontend/pipeline.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "frontend/output_queue.h"

namespace nybble {
namespace {

using Clock = OutputQueue::Clock;

constexpr std::chrono::milliseconds kTickTime{100};

bool is_finished(const RequestOutput& total) { return total.finish != FinishReason::none; }

// Nothing is thrown, since that would lose the batch's other answers.
void check_answer(const AnswerFormat& format, RequestOutput& total) {
  if (format.grammar == nullptr) return;
  try {
    AnswerReader(format).read(total);
  } catch (const Error& error) {
    log_warning("{}", error.what());
    total.finish = FinishReason::error;
    total.error = error.what();
  }
}

// The requests have been validated, so an Error is not the caller's fault.
template <class Work>
auto blaming_the_engine(const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw std::runtime_error(error.what());
  }
}

// The engine's part of one call. Its end cancels what is unfinished.
struct Submitted {
  struct Choice {
    RequestId id;
    GenerationResult* result;
    size_t index;
  };

  ~Submitted() {
    for (const Choice& choice : choices) {
      if (!is_finished(choice.result->choices[choice.index])) engine.cancel(choice.id);
    }
  }

  Engine& engine;
  std::vector<Choice> choices;
};

}  // namespace

Pipeline::Pipeline(const PipelineOptions& options)
    : engine_(start_engine(options.engine, options.text, text_)),
      processor_(text_, options.processor) {}

std::vector<GenerationResult> Pipeline::generate(
    size_t count, const std::function<PreparedRequest(size_t)>& prepare, const Watcher& watcher) {
  size_t answered = 0;
  auto tick = [&, last = Clock::now()]() mutable {
    if (!watcher.tick || Clock::now() - last < kTickTime) return;
    watcher.tick(answered);
    last = Clock::now();
  };
  std::vector<GenerationResult> results(count);
  for (size_t index = 0; index < count; ++index, tick()) {
    try {
      processor_.await_grammar(results[index].request = prepare(index));
    } catch (const Error& error) {
      if (count == 1) throw;
      fail("at index {}: {}", index, error.what());
    }
  }

  OutputQueue queue;
  Submitted submitted{*engine_};
  for (GenerationResult& result : results) {
    // No parser will take out the special tokens that are kept for one.
    const bool hides =
        std::exchange(result.request.answer.hides_special_tokens, nullptr) != nullptr;
    for (Request& request : result.request.choices()) {
      if (hides) request.params.skip_special_tokens = true;
      const RequestId id = blaming_the_engine([&] {
        return engine_->submit(std::move(request), queue.handler(submitted.choices.size()));
      });
      submitted.choices.push_back({id, &result, result.choices.size()});
      result.choices.emplace_back();
    }
    tick();
  }
  for (; answered < count; tick()) {
    auto arrival = blaming_the_engine([&] { return queue.next(); });
    if (!arrival) continue;
    if (watcher.text && !arrival->output.text.empty()) watcher.text(arrival->output.text);
    const auto& [id, result, index] = submitted.choices[arrival->sequence];
    RequestOutput& total = result->choices[index];
    join(total, std::move(arrival->output));
    if (is_finished(total)) check_answer(result->request.answer, total);
    if (std::ranges::all_of(result->choices, is_finished)) ++answered;
  }
  if (watcher.tick) watcher.tick(count);
  return results;
}

}  // namespace nybble
