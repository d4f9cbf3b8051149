// Reads typed requests from the fields of vLLM's chat and text completions. The server's other APIs
// and Python's dicts have many of the same. Whatever is wrong is a FieldError.
#pragma once

#include "frontend/processor.h"

namespace nybble {

// Leaves max_tokens and logprobs, which each API spells in its own way. Throws for a field that
// asks for something which Nybble does not do.
GenerationSettings read_settings(const Json& body, const TextModel& model);
// The same, for a text completion.
GenerationSettings read_completion_settings(const Json& body, const TextModel& model);

// With the conversation's settings, but not its messages, its tools or tool_choice.
ChatRequest read_chat_settings(const Json& body, const TextModel& model);
// The whole conversation of a chat completion. For `attached`, see read_image_source.
Conversation read_conversation(const Json& body, const Processor& processor,
                               ImageSources attached = {});

// "none", "auto" or "required".
ToolChoice::Mode read_tool_mode(const Json& mode);

// For the APIs in which a format has its schema at the top. Does nothing if it is absent.
void read_flat_format(const Json& format, OutputFormat& output);
// Likewise, from a tool that has its description and strict at the top.
FunctionTool read_flat_tool(std::string name, const Json& tool, const Json& parameters);

}  // namespace nybble
