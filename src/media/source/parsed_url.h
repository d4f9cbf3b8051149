// A URL as libcurl reads it, so that the host that is checked is the one that is asked.
#pragma once

#include <memory>
#include <string>

#include "base/curl.h"
#include "base/error.h"

namespace nybble {

class ParsedUrl {
 public:
  explicit ParsedUrl(const std::string& text) : handle_(curl().url(), curl().url_cleanup) {
    std::string escaped;  // People leave spaces in.
    for (const char letter : text) escaped += letter == ' ' ? "%20" : std::string(1, letter);
    if (text.find('\0') != text.npos ||
        curl().url_set(handle(), CURLUPART_URL, escaped.c_str(), 0) != CURLUE_OK) {
      fail("its URL is malformed");
    }
  }

  CURLU* handle() const { return handle_.get(); }

  // Empty if the URL has none.
  std::string part(CURLUPart which, unsigned flags = 0) const {
    char* text = nullptr;
    curl().url_get(handle(), which, &text, flags);
    const std::unique_ptr<char, decltype(Curl::free)> owned(text, curl().free);
    return text != nullptr ? text : "";
  }

 private:
  std::unique_ptr<CURLU, decltype(Curl::url_cleanup)> handle_;
};

}  // namespace nybble
