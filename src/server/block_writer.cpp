#include "server/block_writer.h"

#include <nlohmann/json.hpp>

#include <utility>

namespace nybble::server {

using Kind = ReplyPiece::Kind;

BlockWriter::BlockWriter(const Chat& chat, bool stream)
    : stream_(stream),
      prompt_text_(chat.prompt_text),
      answer_(chat.answer),
      usage_{.prompt = chat.request.prompt.size()} {}

std::string BlockWriter::whole(const std::vector<RequestOutput>& choices) {
  events(0, choices.front());
  return json_text(reply_with_prompt());
}

std::string BlockWriter::events(size_t /*choice*/, const RequestOutput& update) {
  usage_.add(update, true);
  start();
  for (const ReplyPiece& piece : answer_.read(update)) add(piece);
  if (update.finish != FinishReason::none) {
    ending_ = {.finish = update.finish, .stop_string = update.stop_string};
    if (open_) close(update.finish == FinishReason::stop && blocks_.back().kind != Kind::call);
  }
  return std::exchange(unsent_, {});
}

std::string BlockWriter::keep_alive() {
  on_silence();
  return std::exchange(unsent_, {});
}

std::string BlockWriter::closing() {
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
  if (prompt_text_) whole["prompt_text"] = *prompt_text_;
  return whole;
}

void BlockWriter::send(const Json& event) {
  unsent_ +=
      format_text("event: {}\ndata: {}\n\n", event["type"].get<std::string>(), json_text(event));
}

void BlockWriter::start() {
  if (!std::exchange(started_, true) && stream_) on_start();
}

void BlockWriter::add(const ReplyPiece& piece) {
  if (piece.kind == Kind::call_end) return close(true);
  const bool continues = piece.kind == Kind::arguments ||
                         (open_ && piece.kind != Kind::call && piece.kind == blocks_.back().kind);
  if (!continues) {
    if (open_) close(blocks_.back().kind != Kind::call);
    blocks_.push_back({piece.kind, blocks_.size(), random_id("")});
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
