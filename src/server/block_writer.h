// What the replies of /v1/responses and /v1/messages have in common: a list of blocks, each opened,
// extended and closed by named events.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/chat.h"
#include "server/generation.h"
#include "server/writing.h"

namespace nybble::server {

struct Block {
  ReplyPiece::Kind kind;  // reasoning, content or call
  size_t index;
  std::string id;      // without a prefix
  std::string name;    // of the tool
  std::string text;    // so far; a call's arguments
  bool whole = false;  // it has ended, and was not cut off
};

class BlockWriter : public ReplyWriter {
 public:
  BlockWriter(const Chat& chat, bool stream);

  std::string whole(const std::vector<RequestOutput>& choices) final;
  std::string events(size_t choice, const RequestOutput& update) final;
  std::string keep_alive() final;
  std::string closing() final;
  std::string failure(const ApiError& error) final;

 protected:
  // An unstreamed reply.
  virtual Json reply() const = 0;
  // The same with prompt_text, if that was asked for. A stream starts with it.
  Json reply_with_prompt() const;
  // These make a stream's events, by calling `send`.
  virtual void on_start() = 0;
  virtual void on_open(const Block& block) = 0;
  virtual void on_text(const Block& block, const std::string& text) = 0;
  virtual void on_close(const Block& block) = 0;
  virtual void on_silence() = 0;
  virtual void on_end() = 0;
  virtual void on_failure(const ApiError& error) = 0;

  // Calls on_start, unless that has been done.
  void start();
  // `event` is named by its `type`.
  void send(const Json& event);

  const std::vector<Block>& blocks() const { return blocks_; }
  const Usage& usage() const { return usage_; }
  const AnswerReader& answer() const { return answer_; }
  // Why the reply ended, once it has.
  const RequestOutput& ending() const { return ending_; }

 private:
  void add(const ReplyPiece& piece);
  void close(bool whole);

  bool stream_;
  std::optional<std::string> prompt_text_;
  AnswerReader answer_;
  std::vector<Block> blocks_;
  Usage usage_;
  RequestOutput ending_;
  bool started_ = false;
  bool open_ = false;  // the last block
  std::string unsent_;
};

}  // namespace nybble::server
