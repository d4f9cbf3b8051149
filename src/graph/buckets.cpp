#include "graph/buckets.h"

#include <cstdint>

#include "base/error.h"

namespace nybble {

std::vector<int> token_buckets(int limit) {
  std::vector<int> ladder;
  for (int64_t rows = 1; rows <= limit; rows *= 2) {
    ladder.push_back(static_cast<int>(rows));
    if (rows >= 16 && rows * 3 / 2 <= limit) ladder.push_back(static_cast<int>(rows * 3 / 2));
  }
  return ladder;
}

std::string rows_text(int rows) { return format_text("{} row{}", rows, rows == 1 ? "" : "s"); }

std::string rows_text(int first, int last) {
  return first == last ? rows_text(first) : format_text("{}-{} rows", first, last);
}

}  // namespace nybble
