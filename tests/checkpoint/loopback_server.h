// A minimal HTTP server on 127.0.0.1, which answers one request at a time.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <functional>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/error.h"

namespace nybble::testing {

struct SeenRequest {
  std::string method;
  std::string path;
  std::string authorization;
  size_t first_byte = 0;
};

struct Reply {
  int status = 200;
  std::map<std::string, std::string> headers;
  std::string body;
  size_t hang_up_after = std::string::npos;  // bytes of the body
};

class LoopbackServer {
 public:
  explicit LoopbackServer(std::function<Reply(const SeenRequest&)> answer)
      : answer_(std::move(answer)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    if (bind(listener_, generic, size) != 0 || listen(listener_, 16) != 0 ||
        getsockname(listener_, generic, &size) != 0) {
      fail("cannot listen on the loopback address");
    }
    url_ = format_text("http://127.0.0.1:{}", ntohs(address.sin_port));
    thread_ = std::thread([this] {
      for (int peer; (peer = accept(listener_, nullptr, nullptr)) >= 0; close(peer)) serve(peer);
    });
  }

  ~LoopbackServer() {
    shutdown(listener_, SHUT_RDWR);
    thread_.join();
    close(listener_);
  }

  const std::string& url() const { return url_; }

  // Those since the last call.
  std::vector<SeenRequest> take_requests() {
    const std::lock_guard lock(mutex_);
    return std::exchange(seen_, {});
  }

 private:
  static SeenRequest read_request(int peer) {
    std::string text;
    for (char c = 0; !text.ends_with("\r\n\r\n") && read(peer, &c, 1) == 1;) text += c;
    const auto after = [&](const std::string& label) {
      const size_t at = text.find(label);
      return at == text.npos
                 ? ""
                 : text.substr(at + label.size(), text.find('\r', at) - at - label.size());
    };
    SeenRequest request{.authorization = after("Authorization: ")};
    std::istringstream(text) >> request.method >> request.path;
    request.first_byte = std::stoul("0" + after("Range: bytes="));
    return request;
  }

  void serve(int peer) {
    const SeenRequest request = read_request(peer);
    const std::lock_guard lock(mutex_);
    seen_.push_back(request);
    const Reply reply = answer_(request);
    if (reply.status == 0) return;  // as if the network were down
    std::string text = format_text("HTTP/1.1 {} X\r\nConnection: close\r\nContent-Length: {}\r\n",
                                   reply.status, reply.body.size());
    for (const auto& [name, value] : reply.headers) text += format_text("{}: {}\r\n", name, value);
    text += "\r\n";
    if (request.method != "HEAD") text += reply.body.substr(0, reply.hang_up_after);
    send(peer, text.data(), text.size(), MSG_NOSIGNAL);
  }

  std::function<Reply(const SeenRequest&)> answer_;
  int listener_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::string url_;
  std::mutex mutex_;
  std::vector<SeenRequest> seen_;
  std::thread thread_;
};

}  // namespace nybble::testing
