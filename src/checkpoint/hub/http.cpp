#include "checkpoint/hub/http.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <exception>
#include <memory>
#include <thread>

#include "base/blanks.h"
#include "base/curl.h"
#include "base/files.h"
#include "base/log.h"

namespace nybble {
namespace {

constexpr int kMaxRedirects = 10;
constexpr int kMaxRetries = 5;
constexpr int kMaxDoublings = 3;
constexpr std::chrono::minutes kLongestWait{10};  // The Hub counts requests over 5 minutes.
constexpr long kConnectSeconds = 10;
constexpr long kBufferBytes = 512 << 10;

void require_curl() {
  try {
    curl();
  } catch (const Error& error) {
    throw HubError(format_text("{}, or give a model's folder", error.what()));
  }
}

// "https://host:port"
std::string origin_of(const std::string& url) {
  return url.substr(0, url.find_first_of("/?#", url.find("://") + 3));
}

// No retry mends a certificate or an address.
bool is_lasting(CURLcode failure) {
  return failure == CURLE_PEER_FAILED_VERIFICATION || failure == CURLE_SSL_CACERT_BADFILE ||
         failure == CURLE_URL_MALFORMAT || failure == CURLE_UNSUPPORTED_PROTOCOL;
}

// One request and its answer.
class Exchange {
 public:
  Exchange(const HubSettings& settings, const HttpRequest& request, const std::string& url)
      : request_(request) {
    if (!settings.token.empty() && origin_of(url) == origin_of(settings.endpoint)) {
      headers_.reset(
          curl().slist_append(nullptr, ("Authorization: Bearer " + settings.token).c_str()));
    }
    transfer_.set(CURLOPT_URL, url.c_str());
    transfer_.set(CURLOPT_HTTPHEADER, headers_.get());
    transfer_.set(CURLOPT_NOBODY, request.receive ? 0L : 1L);
    if (request.first_byte > 0)
      transfer_.set(CURLOPT_RANGE, format_text("{}-", request.first_byte).c_str());
    if (!settings.certificates.empty())
      transfer_.set(CURLOPT_CAINFO, settings.certificates.c_str());
    transfer_.set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
    if (request.hurried) transfer_.set(CURLOPT_TIMEOUT, settings.head_seconds);
    transfer_.set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    transfer_.set(CURLOPT_LOW_SPEED_TIME,
                  request.receive ? settings.stall_seconds
                                  : std::max(settings.stall_seconds, settings.head_seconds));
    transfer_.set(CURLOPT_BUFFERSIZE, kBufferBytes);
    transfer_.set(CURLOPT_ERRORBUFFER, error_);
    transfer_.set(CURLOPT_HEADERFUNCTION, &callback<&Exchange::on_header>);
    transfer_.set(CURLOPT_HEADERDATA, this);
    transfer_.set(CURLOPT_WRITEFUNCTION, &callback<&Exchange::on_body>);
    transfer_.set(CURLOPT_WRITEDATA, this);
  }

  HttpResponse perform() {
    const CURLcode result = transfer_.perform();
    if (failure_) std::rethrow_exception(failure_);
    if (result != CURLE_OK) {
      const std::string cause = *error_ != '\0' ? error_ : curl().easy_strerror(result);
      if (is_lasting(result)) throw HubError(cause);
      throw TransientError(cause);
    }
    const long status = response_.status = transfer_.info<long>(CURLINFO_RESPONSE_CODE);
    if (status == 408 || status == 429 || status >= 500) {
      const std::chrono::seconds wait = asked_wait();
      throw TransientError(
          format_text(
              "the server answered with status {}{}", status,
              wait.count() > 0 ? format_text(" and asks for a wait of {} s", wait.count()) : ""),
          wait);
    }
    return response_;
  }

  // Absolute; empty if the answer was no redirect.
  std::string redirect() const {
    const char* url = transfer_.info<char*>(CURLINFO_REDIRECT_URL);
    return url != nullptr ? url : "";
  }

 private:
  // The Hub sends `RateLimit: "resolvers";r=0;t=55`: no requests remain for 55 s, rounded down.
  std::chrono::seconds asked_wait() const {
    std::string limit = response_.header("ratelimit");
    std::erase(limit, ' ');
    constexpr std::string_view kExhausted = ";r=0;t=";
    uint32_t reset = 0;
    const size_t at = limit.find(kExhausted);
    if (response_.status == 429 && at != limit.npos) {
      std::from_chars(limit.data() + at + kExhausted.size(), limit.data() + limit.size(), reset);
      return std::chrono::seconds(int64_t{reset} + 1);
    }
    return std::chrono::seconds(transfer_.info<curl_off_t>(CURLINFO_RETRY_AFTER));
  }

  // An exception must not pass through libcurl's frames.
  template <void (Exchange::*Handler)(std::string_view)>
  static size_t callback(char* data, size_t /*one*/, size_t size, void* pointer) {
    auto* self = static_cast<Exchange*>(pointer);
    try {
      (self->*Handler)({data, size});
      return size;
    } catch (...) {
      self->failure_ = std::current_exception();
      return size + 1;
    }
  }

  void on_header(std::string_view line) {
    if (line.starts_with("HTTP/")) response_.headers.clear();  // Those were a proxy's.
    const size_t colon = line.find(':');
    if (colon == line.npos) return;
    response_.headers[lower_case(line.substr(0, colon))] = trimmed(line.substr(colon + 1));
  }

  void on_body(std::string_view bytes) {
    const long status = transfer_.info<long>(CURLINFO_RESPONSE_CODE);
    if (status == 200 || status == 206) request_.receive(status, bytes);
  }

  const HttpRequest& request_;
  HttpResponse response_;
  std::exception_ptr failure_;
  char error_[CURL_ERROR_SIZE] = {};
  std::unique_ptr<curl_slist, decltype(Curl::slist_free_all)> headers_{nullptr,
                                                                       curl().slist_free_all};
  CurlTransfer transfer_;
};

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found != headers.end() ? found->second : "";
}

HttpResponse send(const HubSettings& settings, const HttpRequest& request) {
  require_curl();
  std::string url = settings.endpoint + request.path;
  std::map<std::string, std::string> kept;
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    Exchange exchange(settings, request, url);
    HttpResponse response = exchange.perform();
    for (const auto& [name, value] : response.headers) {
      if (name.starts_with("x-")) kept.emplace(name, value);
    }
    const std::string next = exchange.redirect();
    if (next.empty() || (!request.receive && kept.contains("x-linked-size"))) {
      for (const auto& [name, value] : kept) response.headers[name] = value;
      return response;
    }
    const bool stays_plain = url.starts_with("http://") && next.starts_with("http://");
    if (!stays_plain && !next.starts_with("https://")) {
      fail("{} redirects to {}, which is refused: it is not HTTPS", origin_of(url),
           origin_of(next));
    }
    url = next;
  }
  fail("{} redirects more than {} times", settings.endpoint + request.path, kMaxRedirects);
}

bool Retries::wait_after(const TransientError& error) {
  if (failures_ == kMaxRetries || error.asked_wait() > kLongestWait) return false;
  const auto pause = std::max<std::chrono::milliseconds>(
      error.asked_wait(), first_pause_ * (1 << std::min(failures_, kMaxDoublings)));
  log_warning("{}: {}; retry {} of {} in {:g} s", subject_, error.what(), ++failures_, kMaxRetries,
              std::chrono::duration<double>(pause).count());
  std::this_thread::sleep_for(pause);
  return true;
}

std::string url_escape(std::string_view segment) {
  std::string escaped;
  for (const unsigned char c : segment) {
    const bool plain = c < 0x80 && (std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.');
    escaped += plain ? std::string(1, static_cast<char>(c)) : format_text("%{:02X}", c);
  }
  return escaped;
}

}  // namespace nybble
