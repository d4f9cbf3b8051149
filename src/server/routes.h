// Each route's request and reply. They throw Error for a bad request.
#pragma once

#include <cstdint>
#include <string>

#include "server/generation.h"
#include "server/json.h"
#include "server/served_model.h"

namespace nybble::server {

GenerationJob read_chat_completion(const Field& body, const ServedModel& model);
GenerationJob read_completion(const Field& body, const ServedModel& model);
GenerationJob read_response(const Field& body, const ServedModel& model);
GenerationJob read_anthropic_message(const Field& body, const ServedModel& model);

// These return the reply's JSON.
std::string tokenize(const Field& body, const ServedModel& model);
std::string detokenize(const Field& body, const ServedModel& model);
std::string count_anthropic_tokens(const Field& body, const ServedModel& model);
std::string tokenizer_info(const Field& body, const ServedModel& model);
std::string list_models(const ServedModel& model, int64_t created);

}  // namespace nybble::server
