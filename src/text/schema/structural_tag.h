// Text with constrained parts, as described by xgrammar's structural tags, which vLLM takes.
#pragma once

#include "text/schema/grammar_builder.h"

namespace nybble::schema {

// Adds the whole answer to `builder`. `tag` has a `format`, or else `structures` and `triggers`.
void add_structural_tag(const JsonTree& tag, GrammarBuilder& builder);

}  // namespace nybble::schema
