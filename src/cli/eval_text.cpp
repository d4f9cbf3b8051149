#include "cli/eval_text.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "checkpoint/files.h"
#include "core/error.h"
#include "text/utf8.h"

namespace nybble::cli {
namespace {

std::string read_bytes(const std::string& path) {
  const File file(path, O_RDONLY);
  std::string bytes;
  std::array<char, 1 << 16> buffer;
  while (const ssize_t count = read(file.descriptor(), buffer.data(), buffer.size())) {
    if (count < 0 && errno != EINTR) fail_with_errno("read", path);
    if (count > 0) bytes.append(buffer.data(), count);
    if (bytes.size() > kMaxTextBytes) {
      fail("{} is over the limit of {} MiB; give a part of it", path, kMaxTextBytes >> 20);
    }
  }
  return bytes;
}

// Half a surrogate pair, or half a unit, becomes bytes that are not valid UTF-8.
std::string from_utf16(std::string_view bytes, bool big_endian) {
  const auto unit = [&](size_t at) -> char32_t {
    if (at + 2 > bytes.size()) return 0;
    const auto first = static_cast<unsigned char>(bytes[at]);
    const auto second = static_cast<unsigned char>(bytes[at + 1]);
    return big_endian ? first << 8 | second : second << 8 | first;
  };
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 2) {
    const char32_t code = unit(at);
    if ((code & 0xFC00) == 0xD800 && (unit(at + 2) & 0xFC00) == 0xDC00) {
      at += 2;
      append_utf8(text, 0x10000 + ((code & 0x3FF) << 10 | (unit(at) & 0x3FF)));
    } else if ((code & 0xF800) == 0xD800 || at + 1 == bytes.size()) {
      text += '\xFF';
    } else {
      append_utf8(text, code);
    }
  }
  return text;
}

// What the tokenizer puts before a text.
std::vector<Token> opening_tokens(const Tokenizer& tokenizer) {
  const std::vector<Token> bare = tokenizer.encode("a", false);
  std::vector<Token> framed = tokenizer.encode("a", true);
  framed.erase(std::search(framed.begin(), framed.end(), bare.begin(), bare.end()), framed.end());
  return framed;
}

}  // namespace

std::string read_plain_text(const std::string& path) {
  std::string bytes = read_bytes(path);
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    bytes = from_utf16(bytes, /*big_endian=*/bytes[0] == '\xFE');
  }
  std::string text;
  for (std::string_view rest = without_bom(bytes); !rest.empty();) {
    const Utf8Char next = first_char(rest);
    if (next.state != Utf8Char::State::kValid || next.code == 0) {
      fail(
          "{} is not UTF-8 text: line {} has the byte 0x{:02X}; save it as UTF-8, or convert it "
          "with iconv",
          path, 1 + std::count(text.begin(), text.end(), '\n'), static_cast<uint8_t>(rest[0]));
    }
    if (!rest.starts_with("\r\n")) text += next.code == '\r' ? "\n" : rest.substr(0, next.size);
    rest.remove_prefix(next.size);
  }
  return text;
}

Windows cut_windows(const Tokenizer& tokenizer, std::string_view text, int window,
                    size_t max_tokens) {
  const std::vector<Token> opening = opening_tokens(tokenizer);
  if (std::ssize(opening) >= window) {
    fail("a window of {} tokens has no room for text; raise --window", window);
  }
  std::vector<Token> tokens = tokenizer.encode(text, false);
  tokens.resize(std::min(tokens.size(), max_tokens));
  const size_t step = window - opening.size();
  Windows windows;
  for (size_t first = 0; first < tokens.size(); first += step) {
    std::vector<Token> prompt = opening;
    prompt.insert(prompt.end(), tokens.begin() + first,
                  tokens.begin() + std::min(first + step, tokens.size()));
    if (prompt.size() > 1) windows.push_back(std::move(prompt));
  }
  return windows;
}

}  // namespace nybble::cli
