// The ways in which models write tool calls.
#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "text/reply/call_parser.h"

namespace nybble {

struct CallFormat {
  std::string_view name;  // for --tool-call-parser
  std::string_view alias;
  std::string_view template_mark;  // a chat template that holds this writes the format
  std::unique_ptr<CallParser> (*parser)(const CallStart& start);
  std::string_view open_tag;
  std::string_view close_tag;

  // A call as the template writes it, for grammars.
  std::string_view before_name;
  std::string_view after_name;
  std::string_view arguments_style;  // in xgrammar's terms
  std::string_view after_arguments;
  bool parallel;  // a turn may hold several calls, each on a new line
};

std::span<const CallFormat> call_formats();

// These return null when there is none.
const CallFormat* call_format_named(std::string_view name);
const CallFormat* call_format_of(std::string_view template_source);

}  // namespace nybble
