#include "media/source/data_url.h"

#include <boost/beast/core/detail/base64.hpp>

#include <algorithm>
#include <optional>

#include "base/blanks.h"
#include "base/error.h"

namespace nybble {
namespace {

std::optional<std::string> from_plain_base64(std::string_view text) {
  std::string bytes(text.size() / 4 * 3 + 3, '\0');
  const auto [written, read] =
      boost::beast::detail::base64::decode(bytes.data(), text.data(), text.size());
  if (text.find_first_not_of('=', read) != text.npos) return std::nullopt;
  bytes.resize(written);
  return bytes;
}

}  // namespace

bool is_data_url(std::string_view url) { return lower_case(url.substr(0, 5)) == "data:"; }

std::string bytes_of_data_url(std::string_view url) {
  const size_t comma = url.find(',');
  if (comma == url.npos || !lower_case(url.substr(0, comma)).ends_with("base64")) {
    fail("its data URL must have the form data:TYPE;base64,DATA");
  }
  return bytes_of_base64(url.substr(comma + 1));
}

std::string bytes_of_base64(std::string_view text) {
  if (auto bytes = from_plain_base64(text)) return *std::move(bytes);
  std::string plain(text);
  std::erase_if(plain, [](char letter) { return is_blank(letter); });
  std::ranges::replace(plain, '-', '+');
  std::ranges::replace(plain, '_', '/');
  if (auto bytes = from_plain_base64(plain)) return *std::move(bytes);
  fail("its data is not base64; encode the file's bytes");
}

}  // namespace nybble
