#include "frontend/content.h"

#include <utility>

#include "base/log.h"
#include "frontend/processor.h"
#include "media/source/data_url.h"
#include "text/utf8.h"

namespace nybble {
namespace {

using Kind = ContentPart::Kind;

constexpr size_t kMaxKindsLogged = 16;
constexpr std::string_view kBookkeeping[] = {"type",   "id",     "call_id",       "tool_use_id",
                                             "status", "caller", "cache_control", "execution"};

bool is_opaque(const std::string& key, const Json& value, const Json& parent) {
  if (key.starts_with("encrypted_") || key == "signature" || key == "fingerprint") return true;
  if (!value.is_text()) return !value.present();
  return value.text().starts_with("data:") || (key == "data" && parent["type"] == "base64") ||
         (key == "result" && parent["type"] == "image_generation_call") ||
         (key == "content" && parent["file_type"].otherwise("text") != "text");
}

Json without_opaque_data(const Json& value) {
  if (value.is_array()) {
    Json kept = Json::array();
    for (size_t index = 0; index < value.size(); ++index) {
      kept.push(without_opaque_data(value.at(index).named("")));
    }
    return kept;
  }
  if (!value.is_object()) return value;
  Json kept = Json::object();
  for (const auto& [key, member] : value.members()) {
    if (!is_opaque(key, member, value)) kept.add(key, without_opaque_data(member.named("")));
  }
  return kept;
}

// The text in a URL such as data:text/plain;base64,SGk=.
std::optional<std::string> text_in_data_url(std::string_view url) {
  if (!url.starts_with("data:text/") && !url.starts_with("data:application/json")) return {};
  try {
    return to_valid_utf8(bytes_of_data_url(url));
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::optional<Kind> medium_of(std::string_view type) {
  if (is_image_type(type)) return Kind::image;
  for (const Kind kind : {Kind::audio, Kind::video}) {
    if (type.find(medium_name(kind)) != std::string_view::npos) return kind;
  }
  return std::nullopt;
}

// vLLM lets a part such as {"image_url": ...} go without its type.
std::string type_of(const Json& part) {
  for (const char* key : {"text", "image_url", "audio_url", "input_audio", "video_url"}) {
    if (!part["type"].present() && part[key].present()) return key;
  }
  return part["type"].text();
}

ToolCall read_call(std::optional<std::string> id, const Json& function) {
  ToolCall call{.id = std::move(id), .name = function["name"].text()};
  const Json given = function["arguments"];
  if (given.unused()) return call;
  if (!given.is_text() && !given.is_object()) {
    given.must_be("a JSON object, or a string that holds one");
  }
  call.arguments = given.is_text() ? arguments_object(given.text()) : given;
  return call;
}

}  // namespace

void ToolTable::define(FunctionTool tool) {
  const auto [place, is_new] = positions_.try_emplace(tool.name, tools_.size());
  withdrawn_.erase(tool.name);
  if (is_new) return tools_.push_back(std::move(tool));
  tool.deferred = tools_[place->second].deferred;
  tools_[place->second] = std::move(tool);
}

void ToolTable::set_offered(const std::string& name, bool offered) {
  if (offered) {
    withdrawn_.erase(name);
  } else {
    withdrawn_.insert(name);
  }
}

const FunctionTool* ToolTable::find(const std::string& name) const {
  const auto place = positions_.find(name);
  return place != positions_.end() ? &tools_[place->second] : nullptr;
}

bool ToolTable::is_offered(const std::string& name) const {
  return positions_.contains(name) && !withdrawn_.contains(name);
}

std::vector<FunctionTool> ToolTable::offered() const {
  std::vector<FunctionTool> offered;
  for (const FunctionTool& tool : tools_) {
    if (is_offered(tool.name)) offered.emplace_back(tool).deferred = tool.deferred && defers_;
  }
  return offered;
}

void ToolTable::count_expansion(size_t bytes) {
  expanded_ += bytes;
  if (expanded_ <= kMaxExpandedToolBytes) return;
  fail("the request's namespaces and references to tools expand to more than {} bytes; send fewer",
       kMaxExpandedToolBytes);
}

ContentReader::ContentReader(const Processor& processor, ImageSources attached)
    : separator_(processor.part_separator()),
      keeps_images_(processor.model().images.has_value()),
      attached_(std::move(attached)) {}

void ContentReader::omit(std::string_view what, const Json& where) {
  const bool full = omitted_.size() >= kMaxKindsLogged && !omitted_.contains(what);
  Places& places = omitted_[full ? "others" : abridged(what)];
  if (places.count++ == 0) places.first = where.path();
}

void ContentReader::log_omissions() const {
  std::string list;
  for (const auto& [what, places] : omitted_) {
    list += format_text("{}{} at {}", list.empty() ? "" : "; ", what, places.first);
    if (places.count > 1) list += format_text(" and {} more", places.count - 1);
  }
  if (!list.empty()) log_warning("left out of the prompt, or reduced to a note: {}", list);
}

MessageContent ContentReader::joined(const Json& content, std::string_view separator) {
  if (!content.present() || content.is_text()) return content.text_or("");
  if (!content.is_array()) content.must_be("a string or a list of parts");
  MessageContent all;
  for (size_t index = 0; index < content.size(); ++index) {
    if (index > 0) all.add_gap(separator);
    all += part(content.at(index));
  }
  return all;
}

MessageContent ContentReader::part(const Json& part) {
  if (part.is_text()) return part.text();
  const std::string type = type_of(part);
  if (type == "text" || type.ends_with("_text")) return part["text"].text();
  if (type == "refusal" || type == "thinking") return part[type].text();
  if (type == "tool_reference") {
    return tool_reference(part["name"].otherwise(part["tool_name"]).text());
  }
  if (type == "document" || type == "search_result") return document(part);
  if (type == "file" || type == "input_file") return file(type == "file" ? part["file"] : part);
  const std::optional<Kind> medium = medium_of(type);
  if (!medium) return record(part);
  if (medium == Kind::image && keeps_images_) {
    return MessageContent(read_image_source(part, attached_));
  }
  omit(medium_name(*medium), part);
  return MessageContent(*medium);
}

// Moves the parts that are reasoning to `reasoning`, and returns the others.
MessageContent ContentReader::assistant_content(const Json& content, std::string& reasoning) {
  if (!content.is_array()) return this->content(content);
  MessageContent said;
  std::string gap;
  for (const Json& each : content.items()) {
    const std::string type = each.is_text() ? "" : each["type"].text_or("");
    if (type == "thinking") {
      add_paragraph(reasoning, this->content(each["thinking"]).text());
    } else if (type == "redacted_thinking") {
      omit(type, each);
    } else {
      said.add_gap(std::exchange(gap, separator_));
      said += part(each);
    }
  }
  return said;
}

ChatMessage ContentReader::message(const Json& message) {
  ChatMessage read{.role = read_role(message["role"]),
                   .name = message["name"].optional_text(),
                   .call_id = message["tool_call_id"].optional_text()};
  std::string thinking;
  read.content = read.role == ChatRole::assistant ? assistant_content(message["content"], thinking)
                                                  : content(message["content"]);
  read.content.add_paragraph(message["refusal"].text_or(""));
  if (const Json audio = message["audio"]; !audio.unused()) {
    omit("audio", audio);
    read.content.add_paragraph(MessageContent(Kind::audio));
  }
  for (const char* key : {"reasoning_content", "reasoning"}) {
    if (!read.reasoning || !message[key].unused()) read.reasoning = message[key].optional_text();
  }
  if (!thinking.empty() && read.reasoning.value_or("").empty()) read.reasoning = thinking;
  for (const Json& call : message["tool_calls"].items()) {
    const auto id = call.required()["id"].optional_text();
    const Json custom = call["custom"];
    read.calls.push_back(
        custom.present() ? ToolCall{id, custom["name"].text(), {{"input", custom["input"].text()}}}
                         : read_call(id, call["function"]));
  }
  if (const Json function = message["function_call"]; !function.unused()) {
    read.calls.push_back(read_call({}, function));
  }
  return read;
}

std::string ContentReader::loaded_tool(const std::string& name) {
  if (!tools.is_offered(name) || !tools.find(name)->deferred) return {};
  const std::string definition = template_tool(*tools.find(name)).dump();
  tools.count_expansion(definition.size());
  return "This tool can now be called:\n" + definition;
}

std::string ContentReader::tool_reference(const std::string& name) {
  const std::string definition = loaded_tool(name);
  return definition.empty() ? name : definition;
}

std::string ContentReader::record(const Json& item) {
  const std::string type = abridged(item["type"].text());
  omit(type, item);
  const Json fields = readable_fields(item);
  return fields.unused() ? omission_note(type, "this model cannot read it")
                         : format_text("[{}: {}]", type, fields.dump());
}

MessageContent ContentReader::document(const Json& block) {
  MessageContent result = block["title"].text_or("");
  result.add_paragraph(block["context"].text_or(""));
  const Json source = block["source"];
  if (source.is_text()) {  // a search result's address
    result.add_paragraph(source.text());
    result.add_paragraph(joined(block["content"], "\n\n"));
  } else if (const std::string type = source["type"].text(); type == "text") {
    result.add_paragraph(source["data"].text());
  } else if (type == "content") {
    result.add_paragraph(joined(source["content"], "\n\n"));
  } else {
    omit("document", block);
    result.add_paragraph(omission_note("document"));
  }
  return result;
}

std::string ContentReader::file(const Json& part) {
  std::string result = part["filename"].text_or("");
  const auto text = text_in_data_url(part["file_data"].text_or(""));
  if (!text) omit("file", part);
  add_paragraph(result, text.value_or(omission_note("file")));
  return result;
}

Json readable_fields(const Json& item) {
  Json fields = without_opaque_data(item);
  for (const std::string_view key : kBookkeeping) fields.erase(key);
  return fields;
}

}  // namespace nybble
