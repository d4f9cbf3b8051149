// All text that Nybble reads from a file or a pipe is UTF-8, and comes through here. Another
// encoding is refused and never guessed, since a wrong guess changes a prompt without a sign.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace nybble {

inline constexpr size_t kMaxTextFileBytes = size_t{512} << 20;

// `bytes` without a byte-order mark. Throws unless they are UTF-8 with no NUL, and names `source`
// and the line, counting from `first_line`.
std::string_view checked_text(std::string_view bytes, const std::string& source,
                              size_t first_line = 1);

// The checked_text of a file or a pipe.
std::string read_text_file(const std::filesystem::path& path, size_t max_bytes = kMaxTextFileBytes);

}  // namespace nybble
