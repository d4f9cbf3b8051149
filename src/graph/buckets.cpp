#include "graph/buckets.h"

#include <cstdint>

#include "base/error.h"

namespace nybble {

std::vector<int> token_buckets(int limit) {
  std::vector<int> ladder;
  for (int64_t num_tokens = 1; num_tokens <= limit; num_tokens *= 2) {
    ladder.push_back(static_cast<int>(num_tokens));
    if (num_tokens >= 16 && num_tokens * 3 / 2 <= limit)
      ladder.push_back(static_cast<int>(num_tokens * 3 / 2));
  }
  return ladder;
}

std::string rows_text(int num_tokens) {
  return format_text("{} row{}", num_tokens, num_tokens == 1 ? "" : "s");
}

std::string rows_text(int first, int last) {
  return first == last ? rows_text(first) : format_text("{}-{} rows", first, last);
}

}  // namespace nybble
