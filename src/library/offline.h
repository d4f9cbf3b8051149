// A model in the caller's own process, with the flags and the requests of the server.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "server/admission.h"
#include "server/answer.h"
#include "server/served_model.h"

namespace nybble::library {

struct Answer {
  std::optional<std::string> prompt;  // its text, after any chat template
  Request request;
  server::AnswerFormat format;
  // Each with its updates joined. One that breaks its schema has ended with an error.
  std::vector<RequestOutput> choices;
};

// Both run on the caller's thread. If one throws, the requests are cancelled.
struct Watcher {
  // About ten times a second and at the end, with the number of prompts that are answered.
  std::function<void(size_t answered)> tick;
  std::function<void(std::string_view text)> text;
};

// Throws for what is wrong with a request's sampling fields, whatever the model.
void check_sampling(std::string_view body);

// Several threads may generate at once, and share the engine's batches.
class OfflineModel {
 public:
  // `arguments` are those of `nybble serve` that concern the model, the device and requests.
  explicit OfflineModel(const std::vector<std::string>& arguments);

  // Each body is a JSON object with the fields of a text completion of one prompt, or with
  // `messages` those of a chat. Throws an Error, and starts none, if one cannot be served. Throws a
  // std::runtime_error if the device fails.
  std::vector<Answer> generate(std::span<const std::string> bodies, const Watcher& watcher);

  const server::ServedModel& model() const { return model_; }

 private:
  struct Settings;
  explicit OfflineModel(const Settings& settings);
  Answer read(std::string_view text, std::vector<Request>& choices) const;

  TextModel text_;
  std::unique_ptr<Engine> started_;
  Engine& engine_ = *started_;
  server::ServedModel model_;
  server::AdmissionOptions admission_;
};

}  // namespace nybble::library
