#include "frontend/generation.h"

#include <algorithm>
#include <utility>

#include "base/log.h"

namespace nybble {
namespace {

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

}  // namespace

Generation::~Generation() {
  for (const auto& [id, request, index] : choices_) {
    if (!is_finished(results_[request].choices[index])) engine_.cancel(id);
  }
}

void Generation::submit(PreparedRequest request) {
  // No parser will take out the special tokens that are kept for one.
  const bool hides = std::exchange(request.answer.hides_special_tokens, nullptr) != nullptr;
  std::vector<Request> choices = request.choices();
  results_.push_back({std::move(request), std::vector<RequestOutput>(choices.size())});
  for (size_t index = 0; index < choices.size(); ++index) {
    if (hides) choices[index].params.skip_special_tokens = true;
    const RequestId id = blaming_the_engine(
        [&] { return engine_.submit(std::move(choices[index]), queue_.handler(choices_.size())); });
    choices_.push_back({id, results_.size() - 1, index});
  }
}

std::optional<Generation::Update> Generation::next() {
  auto arrival = blaming_the_engine([&] { return queue_.next(); });
  if (!arrival) return std::nullopt;
  const Choice& choice = choices_[arrival->sequence];
  GenerationResult& result = results_[choice.request];
  RequestOutput& total = result.choices[choice.index];
  Update update{choice.index, arrival->time, std::move(arrival->output)};
  join(total, update.output);
  if (!is_finished(total)) return update;
  check_answer(result.request.answer, total);
  update.output.finish = total.finish;
  update.output.error = total.error;
  if (std::ranges::all_of(result.choices, is_finished)) ++answered_;
  return update;
}

std::vector<GenerationResult> Generation::take_results() {
  choices_.clear();
  answered_ = 0;
  return std::exchange(results_, {});
}

}  // namespace nybble
