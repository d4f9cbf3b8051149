// Tokenizes a prompt that is to be run. One that is far too long is refused before the work is
// done.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "server/api_error.h"
#include "server/json.h"
#include "server/served_model.h"
#include "text/marked_text.h"

namespace nybble::server {

class ContextOverflow : public ApiError {
 public:
  ContextOverflow(size_t at_least, int max_model_len);

  size_t at_least() const { return at_least_; }  // tokens in the prompt

 private:
  size_t at_least_;
};

// Both read add_special_tokens, and refuse nothing that truncate_prompt_tokens is to cut.
std::vector<Token> encode_prompt(std::string_view text, const Field& body,
                                 const ServedModel& model);
std::vector<Token> encode_chat_prompt(const MarkedText& chat, const Field& body,
                                      const ServedModel& model);

}  // namespace nybble::server
