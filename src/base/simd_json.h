// simdjson, for JSON that runs to megabytes: safetensors headers, tokenizers and requests.
#pragma once

#include <simdjson.h>

#include <string_view>

#include "base/json.h"

namespace nybble {

// The result lives in `parser`. `source` names the text in errors.
inline simdjson::dom::object parse_large_object(simdjson::dom::parser& parser,
                                                std::string_view text, const std::string& source) {
  simdjson::dom::object root;
  simdjson::error_code error = parser.allocate(text.size(), kMaxJsonDepth + 1);
  if (error == simdjson::SUCCESS) error = parser.parse(text.data(), text.size()).get(root);
  if (error == simdjson::SUCCESS) return root;
  Json::parse(text, source);  // Its errors say what is wrong, and where.
  fail("{} is not valid JSON ({}); download it again", source, simdjson::error_message(error));
}

}  // namespace nybble
