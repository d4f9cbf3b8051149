// Listening, accepting and stopping.
#include "server/http/server.h"

#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>

#include <csignal>
#include <thread>

#include "base/log.h"
#include "server/http/connection.h"

namespace nybble::server {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;
using Order = HttpConnection::Order;

// Replies are formatted on the I/O threads; with several, a long one holds up no other stream.
constexpr int kIoThreads = 4;
constexpr auto kAcceptRetry = std::chrono::milliseconds(100);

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

  void set_body_limit(size_t bytes) { shared_.limits.body_bytes = bytes; }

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
    service.stop();
    asio::post(strand_, [this] {
      error_code ignored;
      acceptor_.close(ignored);
      signals_.cancel(ignored);
      signals_.clear(ignored);  // A further signal ends the program at once.
    });
    const auto all_closed = [this] { return shared_.connections.empty(); };
    for (const auto& connection : shared_.connections) connection->post(Order::stop);
    shared_.changed.wait_for(lock, shared_.limits.stop_grace, all_closed);
    for (const auto& connection : shared_.connections) connection->post(Order::close);
    shared_.changed.wait(lock, all_closed);
    lock.unlock();
    shared_.workers.join();
    shared_.image_workers.join();
    shared_.fetch_workers.join();
    shared_.slow_workers.join();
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
        admit(make_connection(std::move(socket), shared_));
        return accept();
      }
      // Out of file descriptors, most likely. Clients wait in the listen queue meanwhile.
      retry_.expires_after(kAcceptRetry);
      retry_.async_wait([this](error_code /*error*/) { accept(); });
    });
  }

  void admit(const std::shared_ptr<HttpConnection>& connection) {
    const std::lock_guard lock(shared_.mutex);
    if (shared_.stopping) return;
    const bool full = shared_.connections.size() >= shared_.limits.connections;
    shared_.connections.insert(connection);
    connection->post(full ? Order::turn_away : Order::start);
  }

  HttpShared shared_;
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

bool HttpServer::on_loopback() const {
  const auto address = impl_->endpoint().address();
  if (!address.is_v6() || !address.to_v6().is_v4_mapped()) return address.is_loopback();
  return asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6()).is_loopback();
}

void HttpServer::set_body_limit(size_t bytes) { impl_->set_body_limit(bytes); }

void HttpServer::stop_on_signals() { impl_->stop_on_signals(); }

void HttpServer::run(HttpService& service) { impl_->run(service); }

void HttpServer::drain() { impl_->drain(); }

void HttpServer::stop() { impl_->stop(); }

}  // namespace nybble::server
