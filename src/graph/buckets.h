// The token counts that plans are made for, and how messages name them.
#pragma once

#include <string>
#include <vector>

namespace nybble {

// 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128 and so on, up to `limit`.
std::vector<int> token_buckets(int limit);

// "1 row", "8 rows" or "9-16 rows".
std::string rows_text(int num_tokens);
std::string rows_text(int first, int last);

}  // namespace nybble
