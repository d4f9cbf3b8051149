// The input is a chat template, then perhaps the JSON of its variables.
#include <nlohmann/json.hpp>

#include "fuzz_target.h"
#include "text/chat_template.h"
#include "text/utf8.h"

namespace nybble::fuzzing {

void fuzz(std::string_view input) {
  using Json = nlohmann::ordered_json;
  static const Json conversation = Json::parse(R"({"add_generation_prompt": true, "n": 7,
      "tools": [{"type": "function", "function": {"name": "f", "parameters": {"a": 1.5}}}],
      "messages": [{"role": "system", "content": " Be bref, é. "}, {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "<think>a</think>b",
         "tool_calls": [{"function": {"name": "f", "arguments": {"a": [1, null]}}}]},
        {"role": "tool", "content": "3"}]})");
  const ChatTemplate chat(take_part(input), {.bos = "<s>", .eos = "</s>"});
  const Json given = Json::parse(input, nullptr, /*allow_exceptions=*/false);
  const std::string text = chat.render(given.is_object() ? given : conversation);
  require(to_valid_utf8(text) == text);
}

}  // namespace nybble::fuzzing
