// What the replies of chat and text completions have in common.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "server/routes.h"

namespace nybble::server {

// The fields of a request that shape its reply.
struct ReplyOptions {
  bool stream = false;
  bool include_usage = false;
  bool continuous_usage = false;
  bool echo = false;
  bool return_token_ids = false;
  bool tokens_as_ids = false;  // in log-probabilities
  std::optional<int> prompt_logprobs;
  std::optional<std::string> request_id;
};

ReplyOptions read_reply_options(const Json& body);

// JSON has no infinity.
float finite_logprob(float logprob);
// How a token goes by its id.
std::string id_label(Token token);

class OpenAiWriter : public ReplyWriter {
 public:
  struct Names {
    const char* id_prefix;
    const char* whole;  // the `object` of a reply
    const char* chunk;
  };

  // `served` must outlive the writer.
  OpenAiWriter(const Names& names, const ServedModel& served, const ReplyOptions& options,
               const PreparedRequest& request);

  std::string add(size_t index, const RequestOutput& update, const AnswerDelta& answer) final;
  std::string closing() final;
  std::string failure(const ApiError& error) final;
  bool has_rest() const final { return !unsent_.empty(); }
  std::string rest() final;

 protected:
  // One choice's update, and where its content goes.
  struct Turn {
    size_t index;
    const RequestOutput& update;
    const AnswerDelta& answer;
    bool first;
    Json& choice;
    Json& reply;  // that will hold the choice
  };
  using Item = std::function<Json(size_t index)>;

  virtual void fill(const Turn& turn) = 0;
  // The `choice` of an event that precedes a stream's content, or nothing.
  virtual Json opening(size_t /*index*/) const { return {}; }

  const ReplyOptions& options() const { return options_; }
  const std::optional<int>& logprobs() const { return logprobs_; }
  size_t prompt_index(size_t choice) const { return choice / n_; }
  const std::vector<Token>& prompt_of(size_t choice) const { return prompts_[choice / n_]; }
  const Tokenizer* tokenizer() const { return served_.processor.model().tokenizer.get(); }
  // Empty for an id that has no token.
  std::string_view bytes_of(Token token) const;

  // Stands for a list whose items are made in order, as the client reads them: as a tree,
  // log-probabilities would take fifty times the memory. They may refer to the update.
  Json lazy_list(size_t count, Item item);
  // Null, and then for each position a map from token id to logprob, rank and text.
  Json prompt_logprobs(const RequestOutput& update);

 private:
  // Text, and then a list's items.
  struct Unsent {
    std::string text;
    size_t count = 0;
    Item item;
    size_t next = 0;
  };

  Json envelope() const;
  Json usage() const;
  void write(bool with_usage);

  Names names_;
  const ServedModel& served_;
  ReplyOptions options_;
  std::optional<int> logprobs_;
  size_t n_;
  std::vector<std::vector<Token>> prompts_;
  std::string id_;
  int64_t created_;
  std::vector<bool> started_;  // by choice
  Usage usage_;
  // The reply or the event that is being made.
  Json reply_;
  Json choices_ = Json::array();
  std::vector<Unsent> lists_;
  std::deque<Unsent> unsent_;
};

}  // namespace nybble::server
