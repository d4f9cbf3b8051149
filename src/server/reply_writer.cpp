#include "server/reply_writer.h"

#include <random>
#include <utility>

namespace nybble::server {

using Kind = ReplyPiece::Kind;

std::string random_id(std::string_view prefix) {
  thread_local std::random_device random;
  return format_text("{}{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

void Usage::add(const RequestOutput& update, bool first_choice) {
  if (first_choice) cached += update.cached_tokens;
  output += update.tokens.size();
  reasoning += update.reasoning_tokens;
}

BlockWriter::BlockWriter(const PreparedRequest& request, bool stream)
    : stream_(stream),
      prompt_text_(request.prompt_text),
      usage_{.prompt = request.prompts.front().prompt.size()} {}

std::string BlockWriter::add(size_t /*choice*/, const RequestOutput& update,
                             const AnswerDelta& answer) {
  usage_.add(update, true);
  start();
  for (const ReplyPiece& piece : answer.pieces) add_piece(piece);
  if (update.finish != FinishReason::none) {
    ending_ = {update.finish, update.stop_string, answer.awaits_results};
    if (open_) close(update.finish == FinishReason::stop && blocks_.back().kind != Kind::call);
  }
  return std::exchange(unsent_, {});
}

std::string BlockWriter::keep_alive() {
  on_silence();
  return std::exchange(unsent_, {});
}

std::string BlockWriter::closing() {
  if (!stream_) return reply_with_prompt().dump();
  on_end();
  return std::exchange(unsent_, {});
}

std::string BlockWriter::failure(const ApiError& error) {
  start();
  on_failure(error);
  return std::exchange(unsent_, {});
}

Json BlockWriter::reply_with_prompt() const {
  Json whole = reply();
  if (prompt_text_) whole.add("prompt_text", prompt_text_);
  return whole;
}

void BlockWriter::send(const Json& event) {
  unsent_ += format_text("event: {}\ndata: {}\n\n", event["type"].text(), event.dump());
}

void BlockWriter::start() {
  if (!std::exchange(started_, true) && stream_) on_start();
}

void BlockWriter::add_piece(const ReplyPiece& piece) {
  if (piece.kind == Kind::call_end) return close(true);
  const bool continues = piece.kind == Kind::arguments ||
                         (open_ && piece.kind != Kind::call && piece.kind == blocks_.back().kind);
  if (!continues) {
    if (open_) close(blocks_.back().kind != Kind::call);
    blocks_.push_back({.kind = piece.kind, .index = blocks_.size(), .id = random_id("")});
    if (piece.kind == Kind::call) blocks_.back().name = piece.text;
    open_ = true;
    if (stream_) on_open(blocks_.back());
  }
  if (piece.kind == Kind::call) return;
  blocks_.back().text += piece.text;
  if (stream_) on_text(blocks_.back(), piece.text);
}

void BlockWriter::close(bool whole) {
  open_ = false;
  blocks_.back().whole = whole;
  if (stream_) on_close(blocks_.back());
}

}  // namespace nybble::server
