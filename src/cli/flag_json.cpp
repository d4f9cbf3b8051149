#include "cli/flag_json.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/error.h"
#include "cli/flag_values.h"

namespace nybble::cli {

using server::abridged;
using server::Json;

Json parse_object(std::string_view text) {
  try {
    return server::parse_json_object(text, "it");
  } catch (const Error& error) {
    fail("must be a JSON object, not '{}': {}", abridged(text), error.what());
  }
}

std::vector<std::string> parse_texts(std::string_view text) {
  const Json list = guess_value(std::string(text));
  const auto is_text = [](const Json& item) { return item.is_string(); };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_text)) {
    fail(R"(must be a JSON list of strings, such as '["a", "b"]', not '{}')", abridged(text));
  }
  return list.get<std::vector<std::string>>();
}

Json guess_value(const std::string& text) {
  if (text == "True" || text == "False") return text == "True";
  if (!Json::accept(text)) return text;
  return parse_object("{\"value\":" + text + "}")["value"];  // for its limit on nesting
}

std::string with_member(const std::string& object, std::string_view path,
                        const std::string& value) {
  const bool appends = path.ends_with('+');
  const std::vector<std::string> keys = split(path.substr(0, path.size() - appends), '.');
  if (keys.size() > server::kMaxJsonDepth || std::count(keys.begin(), keys.end(), "") > 0) {
    fail("must be followed by 1 to {} keys, joined by dots, not '.{}'", server::kMaxJsonDepth,
         abridged(path));
  }
  Json root = object.empty() ? Json::object() : parse_object(object);
  Json* member = &root;
  for (const std::string& key : keys) {
    if (!member->is_object()) *member = Json::object();
    member = &(*member)[key];
  }
  if (appends) {
    if (!member->is_array()) *member = Json::array();
    for (std::string& part : split(value, ',')) member->push_back(std::move(part));
  } else {
    *member = guess_value(value);
  }
  return server::json_text(root);
}

}  // namespace nybble::cli
