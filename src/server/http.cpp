// The only file that includes Beast and Asio, which are slow to compile.
#include "server/http.h"

#include <poll.h>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>
#include <unordered_set>

#include "core/log.h"
#include "server/api_error.h"

namespace nybble::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;
using Tcp = asio::ip::tcp;
using Strand = asio::strand<asio::io_context::executor_type>;
using Socket = Tcp::socket::rebind_executor<Strand>::other;
using Timer = asio::steady_timer::rebind_executor<Strand>::other;

// Replies are formatted on the I/O threads; with several, a long one holds up no other stream.
constexpr int kIoThreads = 4;
constexpr size_t kReadBytes = size_t{16} << 10;
constexpr auto kLinger = std::chrono::seconds(5);
constexpr auto kLongWait = std::chrono::milliseconds(200);
constexpr auto kAcceptRetry = std::chrono::milliseconds(100);

// Whether the client left while its request waited for a worker. A short wait does not count: some
// clients close their sending half at once, and still read a reply that is ready.
bool gave_up(int socket, const HttpRequest& request) {
  pollfd watched{.fd = socket, .events = POLLRDHUP};
  return Clock::now() - request.arrival > kLongWait && poll(&watched, 1, 0) > 0;
}

class Connection;

// What the connections of one server share.
struct Shared {
  HttpLimits limits;
  HttpService* service = nullptr;
  asio::io_context io;
  asio::thread_pool workers{limits.workers};
  std::atomic<size_t> body_bytes = 0;
  std::atomic<bool> draining = false;
  std::atomic<bool> stopping = false;

  std::mutex mutex;
  std::condition_variable changed;  // a flag was set, or a connection or the last request ended
  std::unordered_set<std::shared_ptr<Connection>> connections;
  size_t requests = 0;  // that passed the screen, and whose reply is not yet written
};

// Reads a request, writes its reply, and repeats. Every method runs on the socket's strand.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Socket socket, Shared& shared)
      : shared_(shared), socket_(std::move(socket)), timer_(socket_.get_executor()) {}

  void post(void (Connection::*method)()) {
    asio::post(socket_.get_executor(), [self = shared_from_this(), method] { (*self.*method)(); });
  }

  void start() {
    error_code ignored;
    socket_.set_option(Tcp::no_delay(true), ignored);
    socket_.set_option(Tcp::socket::keep_alive(true), ignored);
    socket_.non_blocking(true, ignored);
    read_header();
  }

  void turn_away() {
    refuse(503, format_text("the server has its limit of {} connections open; try again shortly",
                            shared_.limits.connections));
  }

  void stop() {
    if (phase_ != Phase::replying) return close();
    if (reply_) reply_->interrupt();
    pump();
  }

  void close() {
    if (phase_ == Phase::closed) return;
    phase_ = Phase::closed;
    reply_.reset();
    hold_body_bytes(0);
    timer_.cancel();
    error_code ignored;
    socket_.close(ignored);
    set_in_progress(false);
    const std::lock_guard lock(shared_.mutex);
    shared_.connections.erase(shared_from_this());
    shared_.changed.notify_all();
  }

 private:
  enum class Phase { reading, replying, lingering, closed };

  // The completion handler that goes on with `method`, unless the connection has closed.
  auto then(void (Connection::*method)(error_code, size_t)) {
    return [self = shared_from_this(), method](error_code error, size_t bytes = 0) {
      if (self->phase_ != Phase::closed) (*self.*method)(error, bytes);
    };
  }

  void set_in_progress(bool value) {
    if (std::exchange(in_progress_, value) == value) return;
    const std::lock_guard lock(shared_.mutex);
    shared_.requests += value ? 1 : -1;
    if (shared_.draining && shared_.requests == 0) shared_.changed.notify_all();
  }

  // Deadlines.

  void allow(Clock::duration time) {
    timer_.expires_after(time);
    timer_.async_wait(then(&Connection::on_deadline));
  }

  void allow_any_time() { timer_.expires_at(Clock::time_point::max()); }

  void on_deadline(error_code error, size_t /*bytes*/) {
    if (error || timer_.expiry() > Clock::now()) return;
    if (phase_ != Phase::reading || writing_ || !parser_->got_some()) return close();
    socket_.cancel(error);
    refuse(408, "the request took too long to arrive");
  }

  // Reading.

  void read_header() {
    phase_ = Phase::reading;
    head_sent_ = head_only_ = false;
    common_headers_.clear();
    parser_.emplace();
    parser_->header_limit(shared_.limits.header_bytes);
    parser_->body_limit(shared_.limits.body_bytes);
    allow(shared_.limits.header_time);
    http::async_read_header(socket_, input_, *parser_, then(&Connection::on_header));
  }

  void on_header(error_code error, size_t /*bytes*/) {
    if (phase_ != Phase::reading) return;
    if (error && error != http::error::body_limit) return on_read_error(error);
    const auto& head = parser_->get();
    const std::string_view target = head.target();
    head_only_ = head.method() == http::verb::head;
    chunked_ = head.version() >= 11;
    request_ = {.method = head_only_ ? "GET" : std::string(head.method_string()),
                .path = std::string(target.substr(0, target.find('?'))),
                .authorization = std::string(head[http::field::authorization]),
                .api_key = std::string(head["x-api-key"]),
                .origin = std::string(head[http::field::origin]),
                .preflight_method = std::string(head["access-control-request-method"]),
                .preflight_headers = std::string(head["access-control-request-headers"])};
    common_headers_ = shared_.service->common_headers(request_);
    if (error) return on_read_error(error);
    keep_alive_ = chunked_ && parser_->keep_alive();
    set_in_progress(true);  // Before the screen, or a drain could end between the two.
    if (auto refusal = shared_.service->screen(request_)) {
      set_in_progress(false);
      keep_alive_ = keep_alive_ && parser_->is_done();
      return begin_reply(reply_now(std::move(*refusal)));
    }
    if (!parser_->is_done() && boost::beast::iequals(head[http::field::expect], "100-continue")) {
      return write("HTTP/1.1 100 Continue\r\n\r\n", &Connection::begin_body);
    }
    begin_body();
  }

  void begin_body() {
    allow(shared_.limits.body_time);
    if (!parser_->is_done()) input_.reserve(kReadBytes);  // Beast reads what the buffer can hold.
    on_body({}, 0);
  }

  void on_body(error_code error, size_t /*bytes*/) {
    if (phase_ != Phase::reading) return;
    if (error) return on_read_error(error);
    hold_body_bytes(parser_->get().body().size());
    if (held_bytes_ > kReadBytes && shared_.body_bytes > shared_.limits.total_body_bytes) {
      return refuse(503, "too many large requests are arriving at once; try again shortly");
    }
    if (parser_->is_done()) return dispatch();
    http::async_read_some(socket_, input_, *parser_, then(&Connection::on_body));
  }

  void on_read_error(error_code error) {
    if (error == http::error::body_limit) {
      return refuse(413, format_text("the request's body is larger than the limit of {} bytes",
                                     shared_.limits.body_bytes));
    }
    if (error == http::error::header_limit) {
      return refuse(431, format_text("the request's header is larger than the limit of {} bytes",
                                     shared_.limits.header_bytes));
    }
    const bool malformed = error.category() == error_code(http::error::bad_method).category() &&
                           error != http::error::end_of_stream;
    if (!malformed) return close();
    refuse(400, format_text("the request is not valid HTTP: {}", error.message()));
  }

  void hold_body_bytes(size_t bytes) {
    shared_.body_bytes += bytes - held_bytes_;  // Wraps round to subtract.
    held_bytes_ = bytes;
  }

  // Replying.

  void dispatch() {
    phase_ = Phase::replying;
    allow_any_time();
    request_.body = std::move(parser_->get().body());
    request_.arrival = Clock::now();
    Wake wake = [strand = socket_.get_executor(), weak = weak_from_this()] {
      asio::post(strand, [weak] {
        if (const auto self = weak.lock()) self->pump();
      });
    };
    if (request_.body.empty()) {
      return begin_reply(shared_.service->handle(request_, std::move(wake)));
    }
    asio::post(shared_.workers, [self = shared_from_this(), strand = socket_.get_executor(),
                                 socket = socket_.native_handle(), request = std::move(request_),
                                 wake = std::move(wake)] {
      if (!self->shared_.stopping && gave_up(socket, request))
        return self->post(&Connection::close);
      auto reply = self->shared_.stopping ? reply_now(error_response(stopping_error()))
                                          : self->shared_.service->handle(request, wake);
      asio::post(strand, [self, reply = std::move(reply)]() mutable {
        if (self->phase_ != Phase::closed) self->begin_reply(std::move(reply));
      });
    });
  }

  // Ends the connection with an error, since the rest of the request cannot be told from the next.
  void refuse(int status, const std::string& message) {
    keep_alive_ = false;
    if (parser_) std::string().swap(parser_->get().body());
    begin_reply(reply_now(error_response(ApiError(status, message))));
  }

  void begin_reply(std::unique_ptr<Reply> reply) {
    phase_ = Phase::replying;
    hold_body_bytes(0);
    reply_ = std::move(reply);
    if (shared_.stopping) reply_->interrupt();
    pump();
    watch_client();
  }

  // Only a read can tell that the client has left while there is nothing to write.
  void watch_client() {
    if (!reply_ || watching_) return;
    watching_ = true;
    socket_.async_wait(Tcp::socket::wait_read, then(&Connection::on_readable));
  }

  void on_readable(error_code error, size_t /*bytes*/) {
    watching_ = false;
    if (!reply_) return;
    // A client may send its next requests early, within reason.
    if (!error) input_.commit(socket_.read_some(input_.prepare(kReadBytes), error));
    if (error && error != asio::error::would_block) return close();
    if (input_.size() > shared_.limits.header_bytes) {
      input_.clear();
      keep_alive_ = false;
    }
    watch_client();
  }

  void pump() {
    if (!reply_ || writing_) return;
    std::optional<HttpResponse> piece;
    try {
      piece = reply_->poll();
    } catch (const std::exception& error) {
      log_line(LogLevel::error, format_text("cannot write a reply: {}", error.what()));
      return close();
    }
    if (!piece) return;
    if (!piece->more) reply_.reset();
    write(frame(*piece), piece->more ? &Connection::pump : &Connection::end_reply);
  }

  std::string frame(const HttpResponse& piece) {
    const bool streamed = head_sent_ || piece.more;
    std::string bytes;
    if (!std::exchange(head_sent_, true)) {
      const std::string_view reason = http::obsolete_reason(http::int_to_status(piece.status));
      bytes = format_text("HTTP/1.1 {} {}\r\n", piece.status, reason);
      common_headers_.insert(common_headers_.end(), piece.headers.begin(), piece.headers.end());
      for (const auto& [name, value] : common_headers_) {
        bytes += format_text("{}: {}\r\n", name, value);
      }
      if (!streamed) bytes += format_text("Content-Length: {}\r\n", piece.body.size());
      if (streamed && chunked_) bytes += "Transfer-Encoding: chunked\r\n";
      keep_alive_ = keep_alive_ && !shared_.draining && !shared_.stopping;
      if (!keep_alive_) bytes += "Connection: close\r\n";
      bytes += "\r\n";
    }
    if (head_only_) return bytes;
    if (!streamed || !chunked_) return std::move(bytes) + piece.body;
    if (!piece.body.empty()) bytes += format_text("{:x}\r\n{}\r\n", piece.body.size(), piece.body);
    if (!piece.more) bytes += "0\r\n\r\n";
    return bytes;
  }

  void write(std::string bytes, void (Connection::*next)()) {
    output_ = std::move(bytes);
    written_ = 0;
    after_write_ = next;
    writing_ = true;
    on_written({}, 0);
  }

  void on_written(error_code error, size_t bytes) {
    if (error) return close();
    written_ += bytes;
    if (written_ < output_.size()) {
      allow(shared_.limits.write_stall);
      socket_.async_write_some(asio::buffer(output_) + written_, then(&Connection::on_written));
      return;
    }
    allow_any_time();
    writing_ = false;
    std::string().swap(output_);
    (this->*after_write_)();
  }

  void end_reply() {
    set_in_progress(false);
    if (shared_.stopping) return close();
    if (keep_alive_) return read_header();
    // Closing with unread input would reset the connection, and could cost the client the reply.
    phase_ = Phase::lingering;
    error_code error;
    socket_.shutdown(Tcp::socket::shutdown_send, error);
    allow(kLinger);
    discard_input(error, 0);
  }

  void discard_input(error_code error, size_t /*bytes*/) {
    if (error) return close();
    input_.clear();
    socket_.async_read_some(input_.prepare(kReadBytes), then(&Connection::discard_input));
  }

  Shared& shared_;
  Socket socket_;
  Timer timer_;
  Phase phase_ = Phase::reading;

  boost::beast::flat_buffer input_;
  std::optional<http::request_parser<http::string_body>> parser_;
  HttpRequest request_;
  size_t held_bytes_ = 0;  // this connection's part of Shared::body_bytes
  HttpHeaders common_headers_;
  bool in_progress_ = false;  // counted in Shared::requests
  bool keep_alive_ = false;
  bool chunked_ = false;
  bool head_only_ = false;

  std::unique_ptr<Reply> reply_;
  bool head_sent_ = false;
  bool watching_ = false;
  bool writing_ = false;
  std::string output_;
  size_t written_ = 0;
  void (Connection::*after_write_)() = nullptr;
};

class ReadyReply : public Reply {
 public:
  explicit ReadyReply(HttpResponse response) : response_(std::move(response)) {}
  std::optional<HttpResponse> poll() override { return std::move(response_); }

 private:
  HttpResponse response_;
};

}  // namespace

std::unique_ptr<Reply> reply_now(HttpResponse response) {
  return std::make_unique<ReadyReply>(std::move(response));
}

class HttpServer::Impl {
 public:
  Impl(const std::string& host, int port, const HttpLimits& limits) : shared_{limits} {
    try {
      const Tcp::endpoint wanted = *Tcp::resolver(shared_.io)
                                        .resolve(host, std::to_string(port), Tcp::resolver::passive)
                                        .begin();
      acceptor_.open(wanted.protocol());
      acceptor_.set_option(Tcp::acceptor::reuse_address(true));
      acceptor_.bind(wanted);
      acceptor_.listen();
      endpoint_ = acceptor_.local_endpoint();
    } catch (const boost::system::system_error& error) {
      fail("cannot listen on {} port {}: {}; choose another --host or --port", host, port,
           error.code().message());
    }
  }

  const Tcp::endpoint& endpoint() const { return endpoint_; }

  void stop_on_signals() {
    signals_.add(SIGINT);
    signals_.add(SIGTERM);
    await_signal();
  }

  void run(HttpService& service) {
    shared_.service = &service;
    auto work = asio::make_work_guard(shared_.io);
    accept();
    std::vector<std::jthread> threads(kIoThreads);
    for (auto& thread : threads) thread = std::jthread([this] { shared_.io.run(); });

    std::unique_lock lock(shared_.mutex);
    shared_.changed.wait(lock, [this] { return shared_.draining || shared_.stopping; });
    if (!shared_.stopping) finish_requests(lock);
    shared_.stopping = true;
    asio::post(strand_, [this] {
      error_code ignored;
      acceptor_.close(ignored);
      signals_.cancel(ignored);
      signals_.clear(ignored);  // A further signal ends the program at once.
    });
    const auto all_closed = [this] { return shared_.connections.empty(); };
    for (const auto& connection : shared_.connections) connection->post(&Connection::stop);
    shared_.changed.wait_for(lock, shared_.limits.stop_grace, all_closed);
    for (const auto& connection : shared_.connections) connection->post(&Connection::close);
    shared_.changed.wait(lock, all_closed);
    lock.unlock();
    shared_.workers.join();
    work.reset();
  }

  void drain() { raise(shared_.draining); }
  void stop() { raise(shared_.stopping); }

 private:
  void raise(std::atomic<bool>& flag) {
    const std::lock_guard lock(shared_.mutex);
    flag = true;
    shared_.changed.notify_all();
  }

  void await_signal() {
    signals_.async_wait([this](error_code error, int signal) {
      if (error) return;
      if (signal != SIGTERM || shared_.draining) return stop();
      await_signal();
      drain();
    });
  }

  void finish_requests(std::unique_lock<std::mutex>& lock) {
    shared_.service->drain();
    log_info("draining: {} in progress may take {:g} s more; another signal stops at once",
             shared_.requests == 1 ? "1 request" : format_text("{} requests", shared_.requests),
             std::chrono::duration<double>(shared_.limits.drain_time).count());
    shared_.changed.wait_for(lock, shared_.limits.drain_time,
                             [this] { return shared_.stopping || shared_.requests == 0; });
  }

  void accept() {
    if (shared_.stopping) return;
    acceptor_.async_accept(asio::make_strand(shared_.io), [this](error_code error, Socket socket) {
      if (!error) {
        admit(std::make_shared<Connection>(std::move(socket), shared_));
        return accept();
      }
      // Out of file descriptors, most likely. Clients wait in the listen queue meanwhile.
      retry_.expires_after(kAcceptRetry);
      retry_.async_wait([this](error_code /*error*/) { accept(); });
    });
  }

  void admit(const std::shared_ptr<Connection>& connection) {
    const std::lock_guard lock(shared_.mutex);
    if (shared_.stopping) return;
    const bool full = shared_.connections.size() >= shared_.limits.connections;
    shared_.connections.insert(connection);
    connection->post(full ? &Connection::turn_away : &Connection::start);
  }

  Shared shared_;
  Strand strand_ = asio::make_strand(shared_.io);
  Tcp::acceptor::rebind_executor<Strand>::other acceptor_{strand_};
  asio::basic_signal_set<Strand> signals_{strand_};
  Timer retry_{strand_};
  Tcp::endpoint endpoint_;
};

HttpServer::HttpServer(const std::string& host, int port, const HttpLimits& limits)
    : impl_(std::make_unique<Impl>(host, port, limits)) {}

HttpServer::~HttpServer() = default;

int HttpServer::port() const { return impl_->endpoint().port(); }

std::string HttpServer::url() const {
  const auto address = impl_->endpoint().address();
  const std::string host = address.to_string();
  return format_text("http://{}:{}", address.is_v6() ? "[" + host + "]" : host, port());
}

void HttpServer::stop_on_signals() { impl_->stop_on_signals(); }

void HttpServer::run(HttpService& service) { impl_->run(service); }

void HttpServer::drain() { impl_->drain(); }

void HttpServer::stop() { impl_->stop(); }

}  // namespace nybble::server
