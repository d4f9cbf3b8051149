// A message's content as text, whichever API it came through. What the model cannot be shown
// becomes a short note.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>

#include "server/json.h"
#include "server/prompt_tools.h"

namespace nybble::server {

// What a request holds that does not reach the model as it was sent.
class Omissions {
 public:
  void add(std::string_view what, const Field& where);
  // Adds it, and returns the note that stands for it in the prompt.
  std::string note(std::string_view what, const Field& where, std::string_view reason);
  // One line for the whole request, or none if nothing was left out.
  void log() const;

 private:
  struct Places {
    std::string first;
    size_t count = 0;
  };
  std::map<std::string, Places, std::less<>> kinds_;
};

class ContentReader {
 public:
  // Both must outlive the reader.
  ContentReader(const ToolTable& tools, Omissions& omissions)
      : tools_(tools), omissions_(omissions) {}

  // Of a string, or of a list of parts.
  std::string text(const Field& content, std::string_view separator) const;
  std::string part(const Field& part) const;
  // The definition of a deferred tool, which the model first sees here. Empty for another.
  std::string loaded_tool(const std::string& name) const;
  // That, or else the name.
  std::string tool_reference(const std::string& name) const;
  // A note with the readable fields of something that has no counterpart in a chat, such as a
  // search that a vendor's server ran.
  std::string record(const Field& item) const;

  Omissions& omissions() const { return omissions_; }

 private:
  std::string document(const Field& block) const;
  std::string file(const Field& part) const;

  const ToolTable& tools_;
  Omissions& omissions_;
};

// An object without its ids, its status, and its encrypted or binary data at any depth.
Json readable_fields(const Json& item);

// Adds a blank line between texts.
void add_paragraph(std::string& text, const std::string& paragraph);

}  // namespace nybble::server
