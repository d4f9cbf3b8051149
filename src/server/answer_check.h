// Checks what a client is about to be given against the request's JSON Schemas.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "engine/request.h"
#include "server/answer.h"

namespace nybble::server {

// For one choice.
class AnswerCheck {
 public:
  // Null if the request has no schema.
  static std::unique_ptr<AnswerCheck> of(const Request& request, const AnswerFormat& format);

  AnswerCheck(std::shared_ptr<const Grammar> grammar, const AnswerFormat& format);

  // An error's message, if `update` finishes a call or an answer that breaks its schema. The client
  // must then not get that update, since some run a call as soon as it ends.
  std::optional<std::string> read(const RequestOutput& update);

 private:
  std::optional<std::string> end_call();

  std::shared_ptr<const Grammar> grammar_;
  AnswerReader reader_;
  std::string content_;
  std::optional<std::string> tool_;  // whose call is open
  std::string arguments_;
};

}  // namespace nybble::server
