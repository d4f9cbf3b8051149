#include "server/lazy_json.h"

#include <nlohmann/json.hpp>

#include <utility>

namespace nybble::server {

// Parsed JSON never holds a binary value, so nothing from a request can pass for a list.
Json LazyJson::list(size_t count, Item item) {
  lists_.push_back({.count = count, .item = std::move(item)});
  return Json::binary({}, lists_.size() - 1);
}

void LazyJson::add(const Json& value) {
  if (lists_.empty()) return add_text(json_text(value));
  add_tree(value);
  lists_.clear();
}

void LazyJson::add_text(std::string_view text) {
  if (parts_.empty() || parts_.back().item) parts_.emplace_back();
  parts_.back().text += text;
}

void LazyJson::add_tree(const Json& value) {
  if (value.is_binary()) {
    add_text("[");
    parts_.push_back(std::move(lists_.at(value.get_binary().subtype())));
    return add_text("]");
  }
  if (!value.is_structured()) return add_text(json_text(value));
  add_text(value.is_object() ? "{" : "[");
  for (auto member = value.begin(); member != value.end(); ++member) {
    if (member != value.begin()) add_text(",");
    if (value.is_object()) add_text(json_string(member.key()) + ":");
    add_tree(*member);
  }
  add_text(value.is_object() ? "}" : "]");
}

std::string LazyJson::take() {
  std::string piece;
  while (!parts_.empty() && piece.size() < kPieceBytes) {
    Part& part = parts_.front();
    piece += std::exchange(part.text, {});
    if (part.next == part.count) {
      parts_.pop_front();
      continue;
    }
    if (part.next > 0) piece += ',';
    piece += json_text(part.item(part.next++));
  }
  return piece;
}

}  // namespace nybble::server
