#include "server/answer_check.h"

#include <utility>

#include "base/blanks.h"
#include "base/error.h"
#include "text/grammar.h"

namespace nybble::server {
namespace {

using Kind = ReplyPiece::Kind;

std::string with_remedy(const std::string& fault, const RequestOutput& update) {
  return format_text("{}; {}", fault,
                     update.stop_string || update.stop_token
                         ? "`stop` or `stop_token_ids` ended it early, so leave that out"
                         : "try again, and describe that rule in the prompt");
}

}  // namespace

std::unique_ptr<AnswerCheck> AnswerCheck::of(const Request& request, const AnswerFormat& format) {
  if (request.grammar == nullptr || !has_schemas(*request.grammar)) return nullptr;
  return std::make_unique<AnswerCheck>(request.grammar, format);
}

AnswerCheck::AnswerCheck(std::shared_ptr<const Grammar> grammar, const AnswerFormat& format)
    : grammar_(std::move(grammar)), reader_(format) {}

std::optional<std::string> AnswerCheck::read(const RequestOutput& update) {
  for (const auto& [kind, text] : reader_.read(update)) {
    if (kind == Kind::content) content_ += text;
    if (kind == Kind::arguments) arguments_ += text;
    if (kind != Kind::call && kind != Kind::call_end) continue;
    if (const auto fault = end_call()) return with_remedy(*fault, {});
    if (kind == Kind::call) tool_ = text;
  }
  if (update.finish != FinishReason::stop) return std::nullopt;
  if (const auto fault = end_call()) return with_remedy(*fault, update);
  if (reader_.calls() > 0 && trimmed(content_).empty()) return std::nullopt;
  const auto fault = fault_in_answer(*grammar_, content_);
  return fault ? std::optional(with_remedy("the model's answer " + *fault, update)) : std::nullopt;
}

std::optional<std::string> AnswerCheck::end_call() {
  const std::optional<std::string> tool = std::exchange(tool_, std::nullopt);
  if (!tool) return std::nullopt;
  const auto fault = fault_in_call(*grammar_, *tool, std::exchange(arguments_, {}));
  if (!fault) return std::nullopt;
  return format_text("the model's call to {} {}", json_string(*tool), *fault);
}

}  // namespace nybble::server
