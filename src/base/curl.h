// The system's libcurl, with the system's certificates and fixes. It is loaded at its first use.
#pragma once

#include <curl/curl.h>

#include <memory>

namespace nybble {

class Curl {
  struct Symbol {
    void* address;

    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  static void* open_library();
  Symbol symbol(const char* name) const;

  void* library_ = open_library();

 public:
  Curl();

  decltype(&curl_easy_init) easy_init = symbol("curl_easy_init");
  decltype(&curl_easy_cleanup) easy_cleanup = symbol("curl_easy_cleanup");
  decltype(&curl_easy_setopt) easy_setopt = symbol("curl_easy_setopt");
  decltype(&curl_easy_perform) easy_perform = symbol("curl_easy_perform");
  decltype(&curl_easy_getinfo) easy_getinfo = symbol("curl_easy_getinfo");
  decltype(&curl_easy_strerror) easy_strerror = symbol("curl_easy_strerror");
  decltype(&curl_slist_append) slist_append = symbol("curl_slist_append");
  decltype(&curl_slist_free_all) slist_free_all = symbol("curl_slist_free_all");
  decltype(&curl_url) url = symbol("curl_url");
  decltype(&curl_url_cleanup) url_cleanup = symbol("curl_url_cleanup");
  decltype(&curl_url_set) url_set = symbol("curl_url_set");
  decltype(&curl_url_get) url_get = symbol("curl_url_get");
  decltype(&curl_free) free = symbol("curl_free");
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
