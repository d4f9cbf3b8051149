// The transport, over loopback sockets, with small limits.
#include "server/http/server.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <semaphore>
#include <thread>

#include "support/test_support.h"

namespace nybble::server {
namespace {

using namespace std::chrono_literals;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::StartsWith;

constexpr auto kPatience = 30s;  // Only a failing test waits this long.

// /silent never answers, /flood never ends, /pieces streams "ab", and others echo the body.
// /later is /slow, on a slow worker.
class Service : public HttpService {
 public:
  std::counting_semaphore<> begun{0};
  std::counting_semaphore<> ended{0};
  std::counting_semaphore<> slow_may_end{0};
  std::counting_semaphore<> draining{0};

  HttpHeaders common_headers(const HttpRequest& request) override {
    return request.origin.empty() ? HttpHeaders{} : HttpHeaders{{"Seen", request.origin}};
  }

  void drain() override { draining.release(); }

  std::optional<HttpResponse> screen(const HttpRequest& request) override {
    if (request.path == "/refused") return HttpResponse{.status = 401};
    return std::nullopt;
  }

  Handling handle(const HttpRequest& request, Wake /*wake*/) override {
    SlowWork slow = [this, body = request.body] {
      begun.release();
      slow_may_end.acquire();
      return reply_now({.body = body});
    };
    if (request.path == "/later") return slow;
    if (request.path == "/slow") return slow();
    if (request.path == "/") return reply_now({.body = request.body});
    begun.release();
    return std::make_unique<Scripted>(request.path, ended);
  }

 private:
  class Scripted : public Reply {
   public:
    Scripted(std::string path, std::counting_semaphore<>& ended)
        : path_(std::move(path)), ended_(ended) {}
    ~Scripted() override { ended_.release(); }

    std::optional<HttpResponse> poll() override {
      if (interrupted_) return HttpResponse{.status = 503};
      if (path_ == "/silent") return std::nullopt;
      if (path_ == "/flood") return HttpResponse{.body = std::string(1 << 16, 'x'), .more = true};
      const bool first = polls_++ == 0;
      return HttpResponse{.body = first ? "a" : "b", .more = first};
    }
    void interrupt() override { interrupted_ = true; }

   private:
    std::string path_;
    std::counting_semaphore<>& ended_;
    int polls_ = 0;
    bool interrupted_ = false;
  };
};

class Client {
 public:
  Client(int port, const std::string& bytes) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
    const timeval patience{.tv_sec = kPatience.count()};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
    write(bytes);
  }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client() { close(socket_); }

  void write(const std::string& bytes) const {
    EXPECT_EQ(send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
  }

  // Until the text ends in `end`, or else until the server closes.
  std::string read(const std::string& end = "") const {
    std::string text;
    char byte = 0;
    while (end.empty() || !text.ends_with(end)) {
      const auto count = recv(socket_, &byte, 1, 0);
      EXPECT_GE(count, 0) << "after: " << text;
      if (count <= 0) break;
      text += byte;
    }
    return text;
  }

 private:
  int socket_;
};

std::string post(const std::string& path, const std::string& body,
                 const std::string& headers = "") {
  return format_text("POST {} HTTP/1.1\r\n{}Content-Length: {}\r\n\r\n{}", path, headers,
                     body.size(), body);
}

class Http : public ::testing::Test {
 protected:
  void start(const HttpLimits& limits = {}) {
    server_ = std::make_unique<HttpServer>("127.0.0.1", 0, limits);
    thread_ = std::thread([this] { server_->run(service_); });
  }
  void TearDown() override {
    server_->stop();
    if (thread_.joinable()) thread_.join();
  }
  Client send(const std::string& bytes) const { return {server_->port(), bytes}; }

  Service service_;
  std::unique_ptr<HttpServer> server_;
  std::thread thread_;
};

TEST_F(Http, AnswersPipelinedRequestsInOrderOnOneConnection) {
  start();
  const Client client =
      send(post("/", "one") + post("/pieces?x=1", "-") + "HEAD /pieces HTTP/1.1\r\n\r\n" +
           post("/", "two", "Connection: close\r\n"));
  EXPECT_EQ(client.read(),
            "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\none"
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\n\r\n"
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
            "HTTP/1.1 200 OK\r\nContent-Length: 3\r\nConnection: close\r\n\r\ntwo");
}

TEST_F(Http, StreamsWithoutChunksToHttp10) {
  start();
  EXPECT_THAT(send("GET /pieces HTTP/1.0\r\n\r\n").read(), EndsWith("close\r\n\r\nab"));
}

TEST_F(Http, InvitesTheBodyUnlessTheRequestIsRefused) {
  start();
  const std::string head = " HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n";
  const Client client = send("POST /" + head);
  EXPECT_EQ(client.read("\r\n\r\n"), "HTTP/1.1 100 Continue\r\n\r\n");
  client.write("hi");
  EXPECT_THAT(client.read("hi"), StartsWith("HTTP/1.1 200"));
  EXPECT_THAT(send("POST /refused" + head).read(), StartsWith("HTTP/1.1 401"));
}

TEST_F(Http, RefusesWhatIsTooLargeOrNotHttp) {
  start({.header_bytes = 256, .body_bytes = 8});
  EXPECT_THAT(send(post("/", std::string(1 << 20, 'x'))).read(), HasSubstr("limit of 8 bytes"));
  EXPECT_THAT(send("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n9\r\n123456789").read(),
              StartsWith("HTTP/1.1 413"));
  EXPECT_THAT(send(post("/", "", "X: " + std::string(999, 'x') + "\r\n")).read(),
              StartsWith("HTTP/1.1 431"));
  EXPECT_THAT(send("\x16\x03\x01 hello\r\n\r\n").read(), HasSubstr("not valid HTTP"));
  EXPECT_THAT(send(post("/", "12345678")).read("12345678"), StartsWith("HTTP/1.1 200"));
}

TEST_F(Http, BoundsTheBodiesThatItHoldsAtOnce) {
  start({.total_body_bytes = 150'000});
  const std::string large = std::string(100'000, 'x') + "!";
  const Client first = send(post("/slow", large));
  ASSERT_TRUE(service_.begun.try_acquire_for(kPatience));
  EXPECT_THAT(send(post("/", large)).read(), HasSubstr("Retry-After"));
  service_.slow_may_end.release();
  EXPECT_THAT(first.read("!"), StartsWith("HTTP/1.1 200"));
  EXPECT_THAT(send(post("/", large)).read("!"), StartsWith("HTTP/1.1 200"));
}

TEST_F(Http, BoundsItsConnections) {
  start({.connections = 1});
  const Client first = send(post("/", "x"));
  first.read("x");
  EXPECT_THAT(send(post("/", "x")).read(), StartsWith("HTTP/1.1 503"));
}

TEST_F(Http, GivesUpOnClientsThatStopWriting) {
  start({.header_time = 300ms, .body_time = 50ms});
  const Client idle = send("");
  const Client in_header = send("POST / HT");
  const Client in_body = send("POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\nabc");
  EXPECT_EQ(idle.read(), "");
  EXPECT_THAT(in_header.read(), StartsWith("HTTP/1.1 408"));
  EXPECT_THAT(in_body.read(), StartsWith("HTTP/1.1 408"));
}

TEST_F(Http, DropsTheReplyOfAClientThatStopsReading) {
  start({.write_stall = 50ms});
  const Client client = send(post("/flood", "x"));
  EXPECT_TRUE(service_.ended.try_acquire_for(kPatience));
}

TEST_F(Http, DropsTheReplyOfAClientThatLeaves) {
  start();
  {
    const Client client = send(post("/silent", "x"));
    ASSERT_TRUE(service_.begun.try_acquire_for(kPatience));
    EXPECT_FALSE(service_.ended.try_acquire());
  }
  EXPECT_TRUE(service_.ended.try_acquire_for(kPatience));
}

TEST_F(Http, ASlowHandlerHoldsUpNobodyElse) {
  start();
  const Client slow = send(post("/slow", "late"));
  ASSERT_TRUE(service_.begun.try_acquire_for(kPatience));
  EXPECT_THAT(send(post("/pieces", "x")).read("0\r\n\r\n"), HasSubstr("1\r\nb"));
  service_.slow_may_end.release();
  EXPECT_THAT(slow.read("late"), EndsWith("late"));
}

TEST_F(Http, SkipsARequestWhoseClientLeftWhileItWaitedForAWorker) {
  start({.workers = 1});
  const Client slow = send(post("/slow", "late"));
  ASSERT_TRUE(service_.begun.try_acquire_for(kPatience));
  send(post("/silent", "x"));
  std::this_thread::sleep_for(1s);
  const Client patient = send(post("/", "served"));
  service_.slow_may_end.release();
  EXPECT_THAT(patient.read("served"), StartsWith("HTTP/1.1 200"));
  EXPECT_FALSE(service_.begun.try_acquire());
}

TEST_F(Http, RequestsThatWerePutOffDelayNoOthers) {
  start({.workers = 1, .slow_workers = 1});
  const Client first = send(post("/later", "first"));
  ASSERT_TRUE(service_.begun.try_acquire_for(kPatience));
  const Client second = send(post("/later", "second"));
  EXPECT_THAT(send(post("/", "served")).read("served"), StartsWith("HTTP/1.1 200"));
  EXPECT_FALSE(service_.begun.try_acquire());
  service_.slow_may_end.release(2);
  EXPECT_THAT(first.read("first"), StartsWith("HTTP/1.1 200"));
  EXPECT_THAT(second.read("second"), StartsWith("HTTP/1.1 200"));
}

TEST_F(Http, StoppingEndsRepliesAndClosesIdleConnections) {
  start();
  const Client idle = send(post("/", "x"));
  idle.read("x");
  const Client waiting = send(post("/silent", "x"));
  ASSERT_TRUE(service_.begun.try_acquire_for(kPatience));
  server_->stop();
  EXPECT_THAT(waiting.read(), StartsWith("HTTP/1.1 503"));
  EXPECT_EQ(idle.read(), "");
}

TEST_F(Http, ADrainWaitsForRequestsButNotForIdleConnections) {
  start({.drain_time = 1h});
  const Client idle = send("");
  {
    const Client slow = send(post("/slow", "late"));
    ASSERT_TRUE(service_.begun.try_acquire_for(kPatience));
    server_->drain();
    ASSERT_TRUE(service_.draining.try_acquire_for(kPatience));
    EXPECT_THAT(send("GET /refused HTTP/1.1\r\n\r\n").read(), HasSubstr("Connection: close"));
    service_.slow_may_end.release();
    EXPECT_THAT(slow.read(), EndsWith("late"));
  }
  thread_.join();
}

TEST_F(Http, ADrainThatRunsOutOfTimeEndsTheReplies) {
  start({.drain_time = 50ms});
  const Client waiting = send(post("/silent", "x"));
  ASSERT_TRUE(service_.begun.try_acquire_for(kPatience));
  server_->drain();
  EXPECT_THAT(waiting.read(), StartsWith("HTTP/1.1 503"));
}

TEST_F(Http, CommonHeadersReachOnlyTheirOwnRequestsResponse) {
  start({.body_bytes = 8});
  const Client client = send(post("/", "one", "Origin: a\r\n") + post("/", "two") +
                             post("/", "far too long", "Origin: b\r\n"));
  EXPECT_THAT(client.read("one"), HasSubstr("Seen: a"));
  EXPECT_THAT(client.read("two"), ::testing::Not(HasSubstr("Seen")));
  EXPECT_THAT(client.read(), ::testing::AllOf(StartsWith("HTTP/1.1 413"), HasSubstr("Seen: b")));
}

TEST_F(Http, ABusyPortFailsAtOnce) {
  start();
  EXPECT_THAT(testing::error_of([&] { HttpServer("127.0.0.1", server_->port()); }),
              HasSubstr("Address already in use"));
}

}  // namespace
}  // namespace nybble::server
