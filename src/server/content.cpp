#include "server/content.h"

#include <boost/beast/core/detail/base64.hpp>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <optional>
#include <utility>

#include "base/log.h"
#include "text/utf8.h"

namespace nybble::server {
namespace {

constexpr std::string_view kOnlyText = "this model reads only text";
constexpr size_t kMaxKindsLogged = 16;

constexpr std::string_view kBookkeeping[] = {"type",   "id",     "call_id",       "tool_use_id",
                                             "status", "caller", "cache_control", "execution"};

bool is_opaque(const std::string& key, const Json& value, const Json& parent) {
  if (key.starts_with("encrypted_") || key == "signature" || key == "fingerprint") return true;
  if (!value.is_string()) return value.is_null();
  const Json type = parent.value("type", Json());
  return value.get_ref<const std::string&>().starts_with("data:") ||
         (key == "data" && type == "base64") ||
         (key == "result" && type == "image_generation_call") ||
         (key == "content" && parent.value("file_type", Json("text")) != "text");
}

Json without_opaque_data(const Json& value) {
  if (!value.is_structured()) return value;
  Json kept = value.is_object() ? Json::object() : Json::array();
  for (const auto& member : value.items()) {
    if (value.is_array()) {
      kept.push_back(without_opaque_data(member.value()));
    } else if (!is_opaque(member.key(), member.value(), value)) {
      kept[member.key()] = without_opaque_data(member.value());
    }
  }
  return kept;
}

// The text in a URL such as data:text/plain;base64,SGk=.
std::optional<std::string> text_in_data_url(std::string_view url) {
  namespace base64 = boost::beast::detail::base64;
  const std::string_view head = url.substr(0, url.find(',') + 1);
  const bool is_text = head.starts_with("data:text/") || head.starts_with("data:application/json");
  if (!is_text || !head.ends_with(";base64,")) return std::nullopt;
  url.remove_prefix(head.size());
  std::string bytes(url.size(), '\0');
  bytes.resize(base64::decode(bytes.data(), url.data(), url.size()).first);
  return to_valid_utf8(bytes);
}

std::string_view medium_of(std::string_view type) {
  if (type == "computer_screenshot") return "image";
  for (const std::string_view medium : {"image", "audio", "video"}) {
    if (type.find(medium) != std::string_view::npos) return medium;
  }
  return {};
}

// vLLM lets a part such as {"image_url": ...} go without its type.
std::string type_of(const Field& part) {
  for (const char* key : {"text", "image_url", "audio_url", "input_audio", "video_url"}) {
    if (!part["type"].present() && part[key].present()) return key;
  }
  return part["type"].required_text();
}

}  // namespace

void Omissions::add(std::string_view what, const Field& where) {
  const bool full = kinds_.size() >= kMaxKindsLogged && !kinds_.contains(what);
  Places& places = kinds_[full ? "others" : abridged(what)];
  if (places.count++ == 0) places.first = where.path();
}

std::string Omissions::note(std::string_view what, const Field& where, std::string_view reason) {
  add(what, where);
  return format_text("[{} left out: {}]", what, reason);
}

void Omissions::log() const {
  std::string list;
  for (const auto& [what, places] : kinds_) {
    list += format_text("{}{} at {}", list.empty() ? "" : "; ", what, places.first);
    if (places.count > 1) list += format_text(" and {} more", places.count - 1);
  }
  if (!list.empty()) log_warning("left out of the prompt, or reduced to a note: {}", list);
}

std::string ContentReader::text(const Field& content, std::string_view separator) const {
  if (!content.present()) return {};
  if (content.is_text()) return content.required_text();
  if (!content.is_list()) content.must_be("a string or a list of parts");
  std::string text;
  for (size_t index = 0; index < content.size(); ++index) {
    if (index > 0) text += separator;
    text += part(content.at(index));
  }
  return text;
}

std::string ContentReader::part(const Field& part) const {
  if (part.is_text()) return part.required_text();
  const std::string type = type_of(part);
  if (type == "text" || type.ends_with("_text")) return part["text"].required_text();
  if (type == "refusal" || type == "thinking") return part[type].required_text();
  if (type == "tool_reference") {
    return tool_reference(part[part["name"].present() ? "name" : "tool_name"].required_text());
  }
  if (type == "document" || type == "search_result") return document(part);
  if (type == "file" || type == "input_file") return file(type == "file" ? part["file"] : part);
  const std::string_view medium = medium_of(type);
  return medium.empty() ? record(part) : omissions_.note(medium, part, kOnlyText);
}

std::string ContentReader::loaded_tool(const std::string& name) const {
  if (!tools_.is_offered(name) || !is_deferred(Field(*tools_.find(name)))) return {};
  const std::string definition = json_text(tool_definition(Field(*tools_.find(name))));
  tools_.count_expansion(definition.size());
  return "This tool can now be called:\n" + definition;
}

std::string ContentReader::tool_reference(const std::string& name) const {
  const std::string definition = loaded_tool(name);
  return definition.empty() ? name : definition;
}

std::string ContentReader::record(const Field& item) const {
  const std::string type = abridged(item["type"].required_text());
  omissions_.add(type, item);
  const Json fields = readable_fields(item.json());
  return fields.empty() ? format_text("[{} left out: this model cannot read it]", type)
                        : format_text("[{}: {}]", type, json_text(fields));
}

std::string ContentReader::document(const Field& block) const {
  std::string result;
  add_paragraph(result, block["title"].text().value_or(""));
  add_paragraph(result, block["context"].text().value_or(""));
  const Field source = block["source"];
  if (source.is_text()) {  // a search result's address
    add_paragraph(result, source.required_text());
    add_paragraph(result, text(block["content"], "\n\n"));
  } else if (const std::string type = source["type"].required_text(); type == "text") {
    add_paragraph(result, source["data"].required_text());
  } else if (type == "content") {
    add_paragraph(result, text(source["content"], "\n\n"));
  } else {
    add_paragraph(result, omissions_.note("document", block, kOnlyText));
  }
  return result;
}

std::string ContentReader::file(const Field& part) const {
  std::string result = part["filename"].text().value_or("");
  const auto text = text_in_data_url(part["file_data"].text().value_or(""));
  add_paragraph(result, text ? *text : omissions_.note("file", part, kOnlyText));
  return result;
}

Json readable_fields(const Json& item) {
  Json fields = without_opaque_data(item);
  for (const std::string_view key : kBookkeeping) fields.erase(std::string(key));
  return fields;
}

void add_paragraph(std::string& text, const std::string& paragraph) {
  if (!text.empty() && !paragraph.empty()) text += "\n\n";
  text += paragraph;
}

}  // namespace nybble::server
