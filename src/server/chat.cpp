#include "server/chat.h"

#include <utility>

#include "server/constraints.h"
#include "server/messages.h"
#include "server/sampling_fields.h"

namespace nybble::server {

Chat read_chat(const Field& body, const ServedModel& model) {
  Request request = read_request(body, model);
  const std::string prompt = render_chat(body, model);
  const Tokenizer& tokenizer = model.required_tokenizer();
  const bool add_special_tokens = body["add_special_tokens"].boolean(false);

  const ToolChoice choice = read_tool_choice(body, model);
  AnswerFormat answer = read_answer_format(body, model, prompt, choice, request);
  request.grammar = read_output_grammar(body, model, choice);
  // Last, since a new grammar makes the request start again.
  request.prompt = tokenizer.encode(prompt, add_special_tokens);
  return {std::move(request), std::move(answer)};
}

}  // namespace nybble::server
