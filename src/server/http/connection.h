// Between the HTTP server and its connections.
#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/thread_pool.hpp>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_set>

#include "server/http/server.h"

namespace nybble::server {

using Tcp = boost::asio::ip::tcp;
using Strand = boost::asio::strand<boost::asio::io_context::executor_type>;
using Socket = Tcp::socket::rebind_executor<Strand>::other;
using Timer = boost::asio::steady_timer::rebind_executor<Strand>::other;

class HttpConnection {
 public:
  enum class Order : uint8_t {
    start,
    turn_away,  // answer that the server is full
    stop,       // end the reply in progress, then close
    close,
  };

  virtual ~HttpConnection() = default;
  // Safe on any thread. It takes effect on the socket's strand.
  virtual void post(Order order) = 0;
};

// What the connections of one server share.
struct HttpShared {
  HttpLimits limits;
  HttpService* service = nullptr;
  boost::asio::io_context io;
  boost::asio::thread_pool workers{limits.workers};
  boost::asio::thread_pool slow_workers{limits.slow_workers};
  boost::asio::thread_pool image_workers{limits.image_workers};
  boost::asio::thread_pool fetch_workers{limits.fetch_workers};
  std::atomic<size_t> body_bytes = 0;
  std::atomic<bool> draining = false;
  std::atomic<bool> stopping = false;

  std::mutex mutex;
  std::condition_variable changed;  // a flag was set, or a connection or the last request ended
  std::unordered_set<std::shared_ptr<HttpConnection>> connections;
  size_t requests = 0;  // that passed the screen, and whose reply is not yet written
};

// It takes itself out of `shared.connections` when it closes.
std::shared_ptr<HttpConnection> make_connection(Socket socket, HttpShared& shared);

}  // namespace nybble::server
