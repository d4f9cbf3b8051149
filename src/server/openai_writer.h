// What the replies of chat and text completions have in common.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/generation.h"
#include "server/json.h"
#include "server/lazy_json.h"
#include "server/served_model.h"
#include "server/writing.h"

namespace nybble::server {

// The fields of a request that shape its reply.
struct ReplyOptions {
  int n = 1;
  bool stream = false;
  bool include_usage = false;
  bool continuous_usage = false;
  bool echo = false;
  bool return_token_ids = false;
  bool tokens_as_ids = false;  // in log-probabilities
  std::optional<int> prompt_logprobs;
  std::optional<std::string> request_id;
};
ReplyOptions read_reply_options(const Field& body);

// JSON has no infinity.
float finite_logprob(float logprob);

// How a token goes by its id.
std::string id_label(Token token);

// The likeliest `count` of what the engine reported.
std::span<const ScoredToken> likeliest(const TokenLogprobs& scores, int count);

class OpenAiWriter : public ReplyWriter {
 public:
  struct Names {
    const char* id_prefix;
    const char* whole;  // the `object` of a reply
    const char* chunk;
  };

  // `model` must outlive the writer.
  OpenAiWriter(const Names& names, const ServedModel& model, const ReplyOptions& options,
               const std::vector<Request>& prompts);

  std::string whole(const std::vector<RequestOutput>& choices) final;
  std::string events(size_t choice, const RequestOutput& update) final;
  std::string closing() final;
  std::string failure(const ApiError& error) final;
  bool has_rest() const final { return !text_.empty(); }
  std::string rest() final { return text_.take(); }

 protected:
  // Adds the content of `update` to `choice`, or to the `reply` that will hold it.
  virtual void fill(Json& reply, Json& choice, size_t index, const RequestOutput& update,
                    bool first) = 0;
  // The `choice` of an event that precedes a stream's content, or null.
  virtual Json opening(size_t index) const;

  const ReplyOptions& options() const { return options_; }
  const std::vector<Token>& prompt_of(size_t choice) const { return prompts_[choice / options_.n]; }
  // Empty for an id that has no token.
  std::string_view bytes_of(Token token) const;
  // Stands for a list whose items are made as the client reads them. They may refer to the update.
  Json lazy_list(size_t count, LazyJson::Item item);
  // Null, and then for each position a map from token id to logprob, rank and text.
  Json prompt_logprobs(const RequestOutput& update);

 private:
  Json envelope() const;
  Json usage() const;
  void add_choice(Json& reply, size_t index, const RequestOutput& update);
  void add_event(Json chunk);

  Names names_;
  const ServedModel& model_;
  ReplyOptions options_;
  std::vector<std::vector<Token>> prompts_;
  std::string id_;
  int64_t created_;
  std::vector<bool> started_;  // by choice
  Usage usage_;
  LazyJson text_;  // not yet taken
};

}  // namespace nybble::server
