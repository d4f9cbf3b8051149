#include "server/chat.h"

#include <utility>
#include <vector>

#include "server/constraints.h"
#include "server/messages.h"
#include "server/prompt_tokens.h"
#include "server/sampling_fields.h"

namespace nybble::server {

Chat read_chat(const Field& body, const ServedModel& model, std::optional<size_t> room) {
  Request request = read_request(body, model);
  const MarkedText prompt = render_prompt(body, model, room);

  const ToolChoice choice = read_tool_choice(body, model);
  AnswerFormat answer = read_answer_format(body, model, prompt.text(), choice, request);
  request.grammar = read_output_grammar(body, model, choice);
  // Last, since a new grammar makes the request start again.
  std::vector<Token>& tokens = request.prompt;
  tokens = room ? model.required_tokenizer().encode_chat(prompt,
                                                         body["add_special_tokens"].boolean(false))
                : encode_chat_prompt(prompt, body, model);
  if (room && tokens.size() > *room)
    tokens.erase(tokens.begin(), tokens.end() - static_cast<ptrdiff_t>(*room));
  Chat chat{std::move(request), std::move(answer)};
  if (body["return_prompt_text"].boolean(false)) {
    chat.prompt_text = model.required_tokenizer().decode(chat.request.prompt, false);
  }
  return chat;
}

}  // namespace nybble::server
