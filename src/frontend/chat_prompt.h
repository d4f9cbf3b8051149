// From a conversation to the text of its prompt.
#pragma once

#include <functional>
#include <string_view>

#include "frontend/request.h"
#include "frontend/template_traits.h"

namespace nybble {

// One of none, minimal, low, medium, high, xhigh and max.
bool is_effort(std::string_view name);

// Checks variables for a chat template, and turns the switches that a string spells into booleans.
Json read_template_variables(const Json& given);

struct PromptStyle {
  const ChatTemplate& chat_template;
  const TemplateTraits& traits;
  const Json& default_variables;  // from the operator, and so free to spell control tokens
  std::string image_placeholder;  // empty if the model sees no images
};

struct RenderedChat {
  MarkedText prompt;
  ImageSources images;  // one for each placeholder that the template wrote
};

// Makes notes of the images that the template has no place for.
void keep_showable_images(ChatMessages& messages, const PromptStyle& style);

// The oldest turns are dropped until the prompt `fits`, or until only the system message
// and the last exchange are left.
RenderedChat render_conversation(Conversation conversation, const PromptStyle& style,
                                 const std::function<bool(const RenderedChat&)>& fits);

}  // namespace nybble
