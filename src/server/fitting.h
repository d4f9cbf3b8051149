// Rewrites a history, as read_history and pair_results leave it, so that a template shows all of
// it.
#pragma once

#include "server/json.h"
#include "server/template_traits.h"

namespace nybble::server {

// Changes only what the template is known to refuse or to drop.
Json fit_messages(Json messages, const TemplateTraits& traits, bool has_tools);

// The next two are for a template that still refuses.
// Adds an empty message of the user's after the system message.
Json with_opening_user(Json messages);
// The user and the assistant take turns, with calls, results and later system messages as text.
Json as_plain_turns(Json messages, const TemplateTraits& traits);

}  // namespace nybble::server
