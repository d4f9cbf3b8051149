// A model's reply, taken apart.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace nybble {

struct ReplyPiece {
  enum class Kind : uint8_t {
    reasoning,
    content,
    call,       // starts a tool call; the text is the tool's name
    arguments,  // more of that call's JSON object
    call_end,   // missing when the call was cut off
  };
  Kind kind;
  std::string text;

  bool operator==(const ReplyPiece&) const = default;
};

using ReplyPieces = std::vector<ReplyPiece>;

// Extends the last piece where it can.
inline void add_piece(ReplyPieces& pieces, ReplyPiece::Kind kind, std::string_view text = {}) {
  const bool marker = kind == ReplyPiece::Kind::call || kind == ReplyPiece::Kind::call_end;
  if (!marker && !pieces.empty() && pieces.back().kind == kind) {
    pieces.back().text += text;
  } else if (marker || !text.empty()) {
    pieces.push_back({kind, std::string(text)});
  }
}

}  // namespace nybble
