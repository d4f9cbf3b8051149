// The system's libcurl, with the system's certificates and fixes. It is loaded at its first use.
#pragma once

#include <curl/curl.h>

#include <memory>

#include "base/system_library.h"

namespace nybble {

class Curl {
  static SystemLibrary open_library();

  SystemLibrary library_ = open_library();

 public:
  Curl();

  decltype(&curl_easy_init) easy_init = library_["curl_easy_init"];
  decltype(&curl_easy_cleanup) easy_cleanup = library_["curl_easy_cleanup"];
  decltype(&curl_easy_setopt) easy_setopt = library_["curl_easy_setopt"];
  decltype(&curl_easy_perform) easy_perform = library_["curl_easy_perform"];
  decltype(&curl_easy_getinfo) easy_getinfo = library_["curl_easy_getinfo"];
  decltype(&curl_easy_strerror) easy_strerror = library_["curl_easy_strerror"];
  decltype(&curl_slist_append) slist_append = library_["curl_slist_append"];
  decltype(&curl_slist_free_all) slist_free_all = library_["curl_slist_free_all"];
  decltype(&curl_url) url = library_["curl_url"];
  decltype(&curl_url_cleanup) url_cleanup = library_["curl_url_cleanup"];
  decltype(&curl_url_set) url_set = library_["curl_url_set"];
  decltype(&curl_url_get) url_get = library_["curl_url_get"];
  decltype(&curl_free) free = library_["curl_free"];
};

// Throws an Error if it is not installed.
const Curl& curl();

// An easy handle.
class CurlTransfer {
 public:
  CurlTransfer();

  template <class Value>
  void set(CURLoption option, Value value) {
    (curl().easy_setopt)(handle_.get(), option, value);
  }

  template <class Value>
  Value info(CURLINFO which) const {
    Value value{};
    (curl().easy_getinfo)(handle_.get(), which, &value);
    return value;
  }

  CURLcode perform() { return curl().easy_perform(handle_.get()); }

 private:
  std::unique_ptr<CURL, decltype(Curl::easy_cleanup)> handle_;
};

}  // namespace nybble
