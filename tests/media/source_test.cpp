#include <arpa/inet.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <map>
#include <thread>

#include "base/files.h"
#include "media/source/url.h"
#include "support/test_support.h"

namespace nybble {
namespace {

// Nothing connects to it.
bool is_public(const char* text) {
  sockaddr_in v4{.sin_family = AF_INET};
  sockaddr_in6 v6{.sin6_family = AF_INET6};
  if (inet_pton(AF_INET, text, &v4.sin_addr) == 1) {
    return is_public_address(reinterpret_cast<sockaddr&>(v4));
  }
  EXPECT_EQ(inet_pton(AF_INET6, text, &v6.sin6_addr), 1) << text;
  return is_public_address(reinterpret_cast<sockaddr&>(v6));
}

TEST(Addresses, OnlyThoseOfTheInternetArePublic) {
  for (const char* text :
       {"0.0.0.0", "10.0.0.1", "100.64.0.0", "100.127.255.255", "127.0.0.1", "127.255.0.3",
        "169.254.0.1", "169.254.255.255", "172.16.0.0", "172.31.255.255", "192.0.0.1",
        "192.168.1.1", "198.19.0.1", "224.0.0.1", "255.255.255.255"}) {
    EXPECT_FALSE(is_public(text)) << text;
    for (const std::string prefix : {"::ffff:", "64:ff9b::", "::"}) {
      EXPECT_FALSE(is_public((prefix + text).c_str())) << prefix << text;
    }
  }
  for (const char* text : {"::", "::1", "fe80::1", "fc00::1", "fd12::1", "fec0::1", "ff02::1",
                           "2001::1", "2001:db8::1", "2002:7f00:1::", "64:ff9b:1::1"}) {
    EXPECT_FALSE(is_public(text)) << text;
  }
  for (const char* text :
       {"9.255.255.255", "11.0.0.0", "100.63.255.255", "100.128.0.0", "172.15.255.255",
        "172.32.0.0", "192.169.0.0", "223.255.255.255", "2600::1", "2001:200::1", "::ffff:11.0.0.0",
        "64:ff9b::11.0.0.0", "2002:b00:1::"}) {
    EXPECT_TRUE(is_public(text)) << text;
  }
  EXPECT_FALSE(is_public_address({.sa_family = AF_UNIX}));
}

std::string read_error(const std::string& url, const UrlRules& rules = {}) {
  return error_of([&] { read_url(url, rules); });
}

TEST(DataUrls, AreReadHoweverTheyWereEncoded) {
  for (const char* url : {"data:image/png;base64,Pz8/fn5+YQ==", "DATA:;BASE64,Pz8/fn5+YQ",
                          "data:text/plain;charset=x;base64,Pz8/\r\nfn5+\nYQ==\n",
                          "data:image/png;base64,Pz8_fn5-YQ=="}) {
    EXPECT_EQ(read_url(url, {}), "???~~~a") << url;
  }
  EXPECT_THAT(read_error("data:image/png;base64,b'Pz8/'"), HasSubstr("not base64"));
  EXPECT_THAT(read_error("data:image/png,abc"), HasSubstr("data:TYPE;base64,DATA"));
  EXPECT_THAT(read_error("Pz8/fn5+"), HasSubstr("must begin with data:"));
}

TEST(LocalFiles, AreReadOnlyUnderTheirFolder) {
  const testing::TempDir temporary;
  const auto root = std::filesystem::canonical(temporary.path());
  const UrlRules rules{.local_folder = root / "open"};
  std::filesystem::create_directories(root / "open/inner");
  std::filesystem::create_directories(root / "opener");
  std::ofstream(root / "open/a b.png") << "inside";
  std::ofstream(root / "opener/c.png") << "outside";
  std::filesystem::create_symlink(root / "opener/c.png", root / "open/out.png");
  std::filesystem::create_symlink(root / "opener", root / "open/door");
  std::filesystem::create_symlink("../a b.png", root / "open/inner/in.png");
  ASSERT_EQ(mkfifo((root / "open/pipe").c_str(), 0600), 0);
  const auto url = [&](const char* name) { return "file://" + (root / name).string(); };

  for (const char* name :
       {"open/a b.png", "open/a%20b.png", "open/inner/../a b.png", "open/inner/in.png"}) {
    EXPECT_EQ(read_url(url(name), rules), "inside") << name;
  }
  for (const char* name :
       {"opener/c.png", "opener/absent.png", "open/../opener/c.png", "open/%2e%2e/opener/c.png",
        "open/out.png", "open/door/c.png", "open/absent/%2e%2e/door/absent.png"}) {
    EXPECT_THAT(read_error(url(name), rules), HasSubstr("is not under")) << name;
  }
  EXPECT_THAT(read_error(url("open/absent.png"), rules), HasSubstr("No such file"));
  EXPECT_THAT(read_error(url("open/pipe"), rules), HasSubstr("not a regular file"));
  EXPECT_THAT(read_error(url("open/a b.png")), HasSubstr("only under --allowed-local-media-path"));
  std::filesystem::resize_file(root / "open/a b.png", 65 << 20);
  EXPECT_THAT(read_error(url("open/a b.png"), rules), HasSubstr("larger than the limit"));
}

// Answers each path with a fixed text, on a loopback address. Any other path gets silence.
class MockHost {
 public:
  explicit MockHost(const char* address, std::map<std::string, std::string> answers = {})
      : address_(address), answers_(std::move(answers)) {
    answers_["/image"] = "HTTP/1.1 200 OK\r\n\r\npixels";
    sockaddr_in place{.sin_family = AF_INET, .sin_addr = {inet_addr(address)}};
    socklen_t size = sizeof(place);
    EXPECT_EQ(bind(socket_.descriptor(), reinterpret_cast<sockaddr*>(&place), size), 0);
    listen(socket_.descriptor(), 8);
    getsockname(socket_.descriptor(), reinterpret_cast<sockaddr*>(&place), &size);
    port_ = ntohs(place.sin_port);
    thread_ = std::jthread([this] { serve(); });
  }
  ~MockHost() { shutdown(socket_.descriptor(), SHUT_RDWR); }

  std::string url(const char* path, const char* host = nullptr) const {
    return format_text("http://{}:{}{}", host != nullptr ? host : address_, port_, path);
  }

  std::atomic<int> connections = 0;

 private:
  void serve() {
    for (int client = 0; (client = accept(socket_.descriptor(), nullptr, nullptr)) >= 0;) {
      ++connections;
      char request[4096] = {};
      recv(client, request, sizeof(request) - 1, 0);
      const std::string rest = request + 4;
      if (const auto found = answers_.find(rest.substr(0, rest.find(' ')));
          found != answers_.end()) {
        send(client, found->second.data(), found->second.size(), MSG_NOSIGNAL);
      } else {
        recv(client, request, 1, 0);
      }
      close(client);
    }
  }

  const char* address_;
  std::map<std::string, std::string> answers_;
  File socket_{socket(AF_INET, SOCK_STREAM, 0), "a socket"};
  int port_ = 0;
  std::jthread thread_;
};

std::string redirect_to(const std::string& url) {
  return "HTTP/1.1 302 Found\r\nLocation: " + url + "\r\n\r\n";
}

class Fetching : public ::testing::Test {
 protected:
  Fetching() { use_proxy(""); }
  ~Fetching() override { use_proxy(""); }

  static void use_proxy(const std::string& url) {
    for (const char* name : {"no_proxy", "NO_PROXY", "all_proxy", "ALL_PROXY"}) unsetenv(name);
    setenv("http_proxy", url.c_str(), 1);
  }

  // 127.0.0.1 plays a public address, and 127.0.0.2 a private one.
  const UrlRules first_is_public{.may_connect = [](const sockaddr& address) {
    return address.sa_family == AF_INET &&
           reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr == htonl(INADDR_LOOPBACK);
  }};
};

TEST_F(Fetching, NeverConnectsToLoopbackByDefault) {
  const MockHost host("127.0.0.1");
  for (const char* name : {"127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"}) {
    EXPECT_THAT(read_error(host.url("/image", name)), HasSubstr("has no public address")) << name;
  }
  EXPECT_EQ(host.connections, 0);
}

TEST_F(Fetching, ChecksEachRedirect) {
  const MockHost inner("127.0.0.2");
  const MockHost outer("127.0.0.1", {{"/near", redirect_to("/image")},
                                     {"/inward", redirect_to(inner.url("/image"))},
                                     {"/file", redirect_to("file:///absent.png")},
                                     {"/loop", redirect_to("/loop")}});
  EXPECT_EQ(read_url(outer.url("/near"), first_is_public), "pixels");
  EXPECT_THAT(read_error(outer.url("/inward"), first_is_public),
              HasSubstr("127.0.0.2 has no public address"));
  EXPECT_THAT(read_error(outer.url("/inward"), {.hosts = {"127.0.0.1"}}),
              HasSubstr("127.0.0.2 is not among"));
  EXPECT_EQ(inner.connections, 0);
  EXPECT_EQ(read_url(outer.url("/inward"), {.hosts = {"127.0.0.1", "127.0.0.2"}}), "pixels");
  EXPECT_THAT(read_error(outer.url("/file"), first_is_public), HasSubstr("not http or https"));
  EXPECT_THAT(read_error(outer.url("/loop"), first_is_public), HasSubstr("more than 5 times"));
}

TEST_F(Fetching, TakesOnlyTheNamedHosts) {
  const MockHost host("127.0.0.1");
  const UrlRules rules{.hosts = {"localhost"}};
  for (const char* name : {"127.0.0.1", "localhost@127.0.0.1", "a.localhost"}) {
    EXPECT_THAT(read_error(host.url("/image", name), rules), HasSubstr("is not among")) << name;
  }
  EXPECT_EQ(host.connections, 0);
  EXPECT_EQ(read_url(host.url("/image", "LocalHost"), rules), "pixels");
}

TEST_F(Fetching, UsesAProxyOnlyForNamedHosts) {
  const MockHost inner("127.0.0.2");
  const MockHost proxy("127.0.0.1", {{inner.url("/image"), "HTTP/1.1 200 OK\r\n\r\nrelayed"}});
  use_proxy(proxy.url(""));
  EXPECT_THAT(read_error(inner.url("/image"), first_is_public), HasSubstr("no public address"));
  EXPECT_EQ(read_url(inner.url("/image"), {.hosts = {"127.0.0.2"}}), "relayed");
}

TEST_F(Fetching, HasLimitsOnSizeAndTime) {
  const MockHost host("127.0.0.1",
                      {{"/promise", "HTTP/1.1 200 OK\r\nContent-Length: 99999999\r\n\r\nab"},
                       {"/flood", "HTTP/1.1 200 OK\r\n\r\n" + std::string(65 << 20, 'a')},
                       {"/gone", "HTTP/1.1 404 Not Found\r\n\r\nsorry"}});
  UrlRules rules = first_is_public;
  EXPECT_THAT(read_error(host.url("/promise"), rules), HasSubstr("larger than the limit"));
  EXPECT_THAT(read_error(host.url("/flood"), rules), HasSubstr("larger than the limit"));
  EXPECT_THAT(read_error(host.url("/gone"), rules), HasSubstr("status 404"));
  std::stop_source stop;
  stop.request_stop();
  EXPECT_THAT(error_of([&] { read_url(host.url("/silence"), rules, stop.get_token()); }),
              HasSubstr("aborted"));
  rules.fetch_time = std::chrono::milliseconds(100);
  EXPECT_THAT(read_error(host.url("/silence"), rules), HasSubstr("within 0.1 s"));
}

}  // namespace
}  // namespace nybble
