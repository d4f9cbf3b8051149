// Reads a message's content, whichever API it came through. What no model could be shown becomes a
// short note.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/messages.h"

namespace nybble {

class Processor;

inline constexpr size_t kMaxExpandedToolBytes = size_t{64} << 20;

// The tools that a request and its history define.
class ToolTable {
 public:
  // A new definition of a known name takes its place, and is deferred only if that was.
  void define(FunctionTool tool);
  // A withdrawn tool stays defined, and may be offered again.
  void set_offered(const std::string& name, bool offered);
  // For a request whose search for deferred tools is left out, so that nothing could find them.
  void stop_deferring() { defers_ = false; }

  // Null if there is none of that name.
  const FunctionTool* find(const std::string& name) const;
  bool is_offered(const std::string& name) const;
  // Those that the model may call now.
  std::vector<FunctionTool> offered() const;

  // A short reference can stand for a long definition, or for many tools. Whoever expands one
  // counts the bytes here, and is stopped at kMaxExpandedToolBytes.
  void count_expansion(size_t bytes);

 private:
  std::vector<FunctionTool> tools_;
  std::map<std::string, size_t> positions_;  // in tools_, by name
  std::set<std::string> withdrawn_;
  bool defers_ = true;
  size_t expanded_ = 0;
};

// For one request.
class ContentReader {
 public:
  // For `attached`, see read_image_source.
  explicit ContentReader(const Processor& processor, ImageSources attached = {});

  ToolTable tools;

  // Of a string, or of a list of parts.
  MessageContent content(const Json& content) { return joined(content, separator_); }
  MessageContent part(const Json& part);
  // A chat completion's message.
  ChatMessage message(const Json& message);

  // The definition of a deferred tool, which the model first sees here. Empty for another.
  std::string loaded_tool(const std::string& name);
  // That, or else the name.
  std::string tool_reference(const std::string& name);
  // A note with the readable fields of something that has no counterpart in a chat, such as a
  // search that a vendor's server ran.
  std::string record(const Json& item);

  // Counts something that does not reach the model as it was sent.
  void omit(std::string_view what, const Json& where);
  // One line for the whole request, or none if nothing was left out.
  void log_omissions() const;

 private:
  struct Places {
    std::string first;
    size_t count = 0;
  };

  MessageContent joined(const Json& content, std::string_view separator);
  MessageContent assistant_content(const Json& content, std::string& reasoning);
  MessageContent document(const Json& block);
  std::string file(const Json& part);

  std::string separator_;  // between the parts of a list
  bool keeps_images_;
  ImageSources attached_;
  std::map<std::string, Places, std::less<>> omitted_;  // by what they are
};

// An object without its ids, its status, and its encrypted or binary data at any depth.
Json readable_fields(const Json& item);

}  // namespace nybble
