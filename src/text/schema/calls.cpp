// The grammar of an answer that holds tool calls.
#include "text/reply/call_format.h"
#include "text/schema/grammar_builder.h"

namespace nybble::schema {
namespace {

using grammar::kReturn;
using grammar::kStart;
using grammar::Node;
using grammar::regex_quoted;

// Free text, up to a call. The opening tag alone begins one at the start of a line, and elsewhere
// the text before a tool's name does. After an odd number of backticks even that is likely a
// quotation, and only the whole opening of a tool with a schema ends the text.
std::string prose_pattern(const CallFormat& format, const JsonTree& tools) {
  const bool tagged = format.before_name.starts_with(format.open_tag);
  std::string names = "(?!)";
  for (const auto& [name, schema] : tools.items()) {
    if (!schema.is_null()) names += "|" + regex_quoted(name);
  }
  return format_text("(((?<=[^\n])|(?!{0}))(?!{1})[^`]|`((?!{1}({2}){3})[^`])*(`|$))*",
                     regex_quoted(tagged ? format.open_tag : format.before_name),
                     regex_quoted(format.before_name), names, regex_quoted(format.after_name));
}

// A free tool's parameters are any text, so that no name or value is refused. The answer may end
// inside them, since the reply's parser forgives a missing tag.
Node free_arguments(Node from, const CallFormat& format, GrammarBuilder& builder) {
  if (format.arguments_style == "json") {
    const Part object = builder.value(from, true, Syntax::json_object, "any object");
    return builder.literal(object.to, format.after_arguments);
  }
  const std::string closing = format_text("\n{}", format.close_tag);
  const Node inside = builder.matching(from, format_text("((?!{})[^])*", regex_quoted(closing)));
  builder.network().link(inside, kReturn);
  return builder.literal(inside, closing);
}

}  // namespace

AnswerSchemas add_calls(const JsonTree& spec, GrammarBuilder& builder) {
  const CallFormat& format = *call_format_named(spec["format"].get<std::string>());
  const JsonTree& tools = spec["tools"];
  grammar::Network& network = builder.network();
  const Node before = network.add_node();
  const Node after = network.add_node();
  const Node named = builder.literal(before, format.before_name);
  const Node free = network.add_node();
  network.link(free_arguments(free, format, builder), after);

  AnswerSchemas schemas;
  const Syntax syntax = format.arguments_style == "json" ? Syntax::json_object : Syntax::parameters;
  for (const auto& [name, schema] : tools.items()) {
    const Node opened = builder.literal(named, format_text("{}{}", name, format.after_name));
    if (spec["closed"] == true) schemas.callable.insert(name);
    if (schema.is_null()) {
      network.link(opened, free);
      continue;
    }
    const Part& part = schemas.tools[name] =
        builder.value(opened, schema, syntax, format_text("the parameters of {}", name));
    network.link(builder.literal(part.to, format.after_arguments), after);
  }

  network.link(after, kReturn);
  const bool single = spec["single"];
  if (spec["text"] == true) {
    const Node prose = builder.matching(kStart, prose_pattern(format, tools));
    network.link(prose, kReturn);
    network.link(prose, before);
    if (!single) network.link(after, kStart);
    return schemas;
  }
  network.link(kStart, before);
  if (!single) network.link(builder.literal(after, "\n"), before);
  if (const JsonTree* answer = keyword(spec, "answer")) {
    schemas.answer = builder.value(kStart, *answer, Syntax::json, "the schema");
    network.link(schemas.answer->to, kReturn);
  }
  return schemas;
}

}  // namespace nybble::schema
