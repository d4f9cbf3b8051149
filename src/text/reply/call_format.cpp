#include "text/reply/call_format.h"

namespace nybble {
namespace {

// The first whose mark is in the template is taken.
constexpr CallFormat kFormats[] = {
    {.name = "qwen3_coder",
     .alias = "qwen3_xml",
     .template_mark = "<parameter=",
     .parser = qwen_xml_parser,
     .open_tag = kCallOpen,
     .close_tag = kCallClose,
     .before_name = "<tool_call>\n<function=",
     .after_name = ">\n",
     .arguments_style = "qwen_xml",
     .after_arguments = "</function>\n</tool_call>",
     .parallel = true},
    {.name = "hermes",
     .template_mark = kCallOpen,
     .parser = hermes_parser,
     .open_tag = kCallOpen,
     .close_tag = kCallClose,
     .before_name = "<tool_call>\n{\"name\": \"",
     .after_name = R"(", "arguments": )",
     .arguments_style = "json",
     .after_arguments = "}\n</tool_call>",
     .parallel = true},
    {.name = "llama3_json",
     .template_mark = R"("parameters": )",
     .parser = llama_json_parser,
     .open_tag = kPythonTag,
     .before_name = R"({"name": ")",
     .after_name = R"(", "parameters": )",
     .arguments_style = "json",
     .after_arguments = "}",
     .parallel = false},
};

}  // namespace

std::span<const CallFormat> call_formats() { return kFormats; }

const CallFormat* call_format_named(std::string_view name) {
  for (const CallFormat& format : kFormats) {
    if (!name.empty() && (format.name == name || format.alias == name)) return &format;
  }
  return nullptr;
}

const CallFormat* call_format_of(std::string_view template_source) {
  for (const CallFormat& format : kFormats) {
    if (template_source.find(format.template_mark) != std::string_view::npos) return &format;
  }
  return nullptr;
}

}  // namespace nybble
