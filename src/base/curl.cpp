#include "base/curl.h"

#include "base/error.h"

namespace nybble {

SystemLibrary Curl::open_library() {
  const SystemLibrary library{"libcurl.so.4", "libcurl-gnutls.so.4"};
  if (!library.is_installed()) fail("libcurl.so.4 is not installed; install curl");
  return library;
}

Curl::Curl() {
  const decltype(&curl_global_init) global_init = library_["curl_global_init"];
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
