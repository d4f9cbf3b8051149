#include "checkpoint/plain_header.h"

#include <algorithm>
#include <charconv>

namespace nybble {
namespace {

constexpr int kMaxDigits = 14;

// Each method returns whether the text goes on as it expects.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : rest_(text) {}

  bool at_end() {
    while (!rest_.empty() && (rest_[0] == ' ' || rest_[0] == '\n')) rest_.remove_prefix(1);
    return rest_.empty();
  }

  bool text(std::string_view& value) {
    if (!skip('"')) return false;
    value = rest_.substr(0, rest_.find('"'));
    rest_.remove_prefix(value.size());
    const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '\\'; };
    return std::all_of(value.begin(), value.end(), is_plain) && skip('"');
  }

  bool numbers(std::vector<int64_t>& values) {
    return list('[', ']', [&] {
      if (at_end()) return false;
      uint64_t value = 0;
      const char* end = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value).ptr;
      const auto digits = end - rest_.data();
      if (digits == 0 || digits > kMaxDigits || (digits > 1 && rest_[0] == '0')) return false;
      rest_.remove_prefix(digits);
      values.push_back(static_cast<int64_t>(value));
      return true;
    });
  }

  template <class Member>
  bool object(const Member& member) {
    return list('{', '}', [&] {
      std::string_view key;
      return text(key) && skip(':') && member(key);
    });
  }

 private:
  bool skip(char mark) {
    if (at_end() || rest_[0] != mark) return false;
    rest_.remove_prefix(1);
    return true;
  }

  template <class Item>
  bool list(char open, char close, const Item& item) {
    if (!skip(open)) return false;
    if (skip(close)) return true;
    while (item()) {
      if (!skip(',')) return skip(close);
    }
    return false;
  }

  std::string_view rest_;
};

bool read_entry(Scanner& scanner, PlainEntry& entry) {
  int shapes = 0;
  const auto member = [&](std::string_view key) {
    if (key == "dtype") return scanner.text(entry.dtype);
    if (key == "shape") return ++shapes == 1 && scanner.numbers(entry.shape);
    return key == "data_offsets" && entry.offsets.empty() && scanner.numbers(entry.offsets);
  };
  return scanner.object(member) && shapes == 1 && entry.offsets.size() == 2 &&
         entry.offsets[0] <= entry.offsets[1];
}

}  // namespace

std::optional<std::vector<PlainEntry>> read_plain_header(std::string_view header) {
  Scanner scanner(header);
  std::vector<PlainEntry> entries;
  const bool plain = scanner.object([&](std::string_view name) {
    if (name != "__metadata__") return read_entry(scanner, entries.emplace_back(PlainEntry{name}));
    return scanner.object([&](std::string_view value) { return scanner.text(value); });
  });
  if (!plain || !scanner.at_end()) return std::nullopt;
  return entries;
}

}  // namespace nybble
