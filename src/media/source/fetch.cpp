#include "media/source/fetch.h"

#include <algorithm>
#include <exception>

#include "base/blanks.h"
#include "media/decode/decode.h"
#include "media/source/parsed_url.h"

namespace nybble {
namespace {

using std::chrono::milliseconds;
using std::chrono::steady_clock;

constexpr int kMaxImageRedirects = 5;

// One request and its answer.
class Download {
 public:
  Download(const std::string& url, const UrlRules& rules, const std::stop_token& stop)
      : url_(url), host_(lower_case(url_.part(CURLUPART_HOST))), rules_(rules), stop_(stop) {
    if (host_.starts_with('[')) host_ = host_.substr(1, host_.size() - 2);
    if (rules.hosts.empty()) {
      transfer_.set(CURLOPT_PROXY, "");  // Behind a proxy, the host's address would be unknown.
      transfer_.set(CURLOPT_OPENSOCKETFUNCTION, &open_socket);
      transfer_.set(CURLOPT_OPENSOCKETDATA, this);
    } else if (std::ranges::count(rules.hosts, host_) == 0) {
      fail("its host {} is not among those of --allowed-media-domains", abridged(host_));
    }
    transfer_.set(CURLOPT_CURLU, url_.handle());
    transfer_.set(CURLOPT_WRITEFUNCTION, &on_body);
    transfer_.set(CURLOPT_WRITEDATA, this);
    transfer_.set(CURLOPT_XFERINFOFUNCTION, &on_progress);
    transfer_.set(CURLOPT_XFERINFODATA, this);
    transfer_.set(CURLOPT_NOPROGRESS, 0L);
  }

  void perform(steady_clock::time_point deadline) {
    const auto left = std::chrono::ceil<milliseconds>(deadline - steady_clock::now());
    transfer_.set(CURLOPT_TIMEOUT_MS, std::max<long>(left.count(), 1));
    const CURLcode result = transfer_.perform();
    if (failure_) std::rethrow_exception(failure_);
    if (result == CURLE_OK) return;
    if (refused_ && !opened_) {
      fail(
          "its host {} has no public address; send a data URL, or name the host in "
          "--allowed-media-domains",
          abridged(host_));
    }
    if (result == CURLE_OPERATION_TIMEDOUT) {
      fail("its host {} did not send it within {:g} s; send a data URL", abridged(host_),
           std::chrono::duration<double>(rules_.fetch_time).count());
    }
    fail("it cannot be fetched from {} ({}); send a data URL", abridged(host_),
         curl().easy_strerror(result));
  }

  // Absolute. Null if the answer was no redirect.
  const char* redirect() const { return transfer_.info<char*>(CURLINFO_REDIRECT_URL); }

  std::string take_body() {
    const auto status = transfer_.info<long>(CURLINFO_RESPONSE_CODE);
    if (status != 200) fail("its host {} answered with status {}", abridged(host_), status);
    return std::move(body_);
  }

 private:
  // The name has been resolved by now, so no later answer of its DNS can lead elsewhere.
  static curl_socket_t open_socket(void* pointer, curlsocktype /*purpose*/, curl_sockaddr* to) {
    auto& self = *static_cast<Download*>(pointer);
    const bool allowed = self.rules_.may_connect(to->addr);
    (allowed ? self.opened_ : self.refused_) = true;
    return allowed ? socket(to->family, to->socktype | SOCK_CLOEXEC, to->protocol)
                   : CURL_SOCKET_BAD;
  }

  static size_t on_body(char* data, size_t /*one*/, size_t size, void* pointer) {
    auto& self = *static_cast<Download*>(pointer);
    try {
      const auto promised = self.transfer_.info<curl_off_t>(CURLINFO_CONTENT_LENGTH_DOWNLOAD_T);
      check_image_file_bytes(
          std::max<size_t>(self.body_.size() + size, std::max<curl_off_t>(promised, 0)));
      self.body_.append(data, size);
      return size;
    } catch (...) {  // It must not pass through libcurl's frames.
      self.failure_ = std::current_exception();
      return size + 1;
    }
  }

  static int on_progress(void* pointer, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return static_cast<Download*>(pointer)->stop_.stop_requested() ? 1 : 0;
  }

  ParsedUrl url_;
  std::string host_;
  const UrlRules& rules_;
  const std::stop_token& stop_;
  std::string body_;
  std::exception_ptr failure_;
  bool opened_ = false;
  bool refused_ = false;
  CurlTransfer transfer_;
};

}  // namespace

std::string fetch_url(std::string url, const UrlRules& rules, const std::stop_token& stop) {
  const auto deadline = steady_clock::now() + rules.fetch_time;
  for (int redirects = 0; redirects <= kMaxImageRedirects; ++redirects) {
    if (!is_remote_url(url)) fail("its URL redirects to one that is not http or https");
    Download download(url, rules, stop);
    download.perform(deadline);
    if (download.redirect() == nullptr) return download.take_body();
    url = download.redirect();
  }
  fail("its URL redirects more than {} times", kMaxImageRedirects);
}

}  // namespace nybble
