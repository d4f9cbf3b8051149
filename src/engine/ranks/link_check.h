// Runs the collectives on connected ranks, with no model.
#pragma once

#include <string_view>

namespace nybble {

class RankGroup;

// Compares that all_reduce kernel, and all_gather, with the host's results: from plain launches,
// and with `graphs` from a replay too. Throws an Error that names a rank that is wrong or late.
void check_links(RankGroup& group, std::string_view kernel, bool graphs);

// Microseconds for each of many all-reduces in a row, in a graph where the device has them.
double time_all_reduce(RankGroup& group, std::string_view kernel, int num_tokens, int width);

}  // namespace nybble
