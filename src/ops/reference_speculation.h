// ops/reference.h for the operations of speculative decoding.
#pragma once

#include <vector>

#include "ops/reference.h"

namespace nybble::reference {

// [rows, 2 * cols]
std::vector<double> draft_input(const DraftInputArgs& args);

// These two only move integers, and write their outputs as a kernel does.
void accept_drafts(const AcceptArgs& args);
void advance_drafts(const AdvanceArgs& args);

// The state of a sequence's slot once it holds the kept tokens, as [state_slot_elements()]. Given
// that state, and the ring likewise, gated_delta is the reference for the sequence's rows.
std::vector<Sum> state_with_kept(const GatedDeltaVerifyArgs& args, const VerifiedSpan& sequence);

}  // namespace nybble::reference
