#include "base/curl.h"

#include <dlfcn.h>

#include "base/error.h"

namespace nybble {

void* Curl::open_library() {
  for (const char* name : {"libcurl.so.4", "libcurl-gnutls.so.4"}) {
    if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return library;
  }
  fail("libcurl.so.4 is not installed; install curl");
}

Curl::Symbol Curl::symbol(const char* name) const {
  void* address = dlsym(library_, name);
  if (address == nullptr) fail("libcurl has no {}; update it", name);
  return {address};
}

Curl::Curl() {
  const decltype(&curl_global_init) global_init = symbol("curl_global_init");
  global_init(CURL_GLOBAL_DEFAULT);
}

const Curl& curl() {
  static const Curl kCurl;
  return kCurl;
}

CurlTransfer::CurlTransfer() : handle_(curl().easy_init(), curl().easy_cleanup) {
  if (!handle_) fail("libcurl could not start a transfer");
  set(CURLOPT_USERAGENT, "nybble");
  set(CURLOPT_NOSIGNAL, 1L);
}

}  // namespace nybble
