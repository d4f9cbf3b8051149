#include "server/http/page_access.h"

#include <arpa/inet.h>
#include <fnmatch.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <utility>

#include "base/blanks.h"

namespace nybble::server {
namespace {

// Those of editors and desktop apps, as Ollama lists them. No page on the web can have one.
constexpr std::array<std::string_view, 5> kAppSchemes = {"app", "file", "tauri", "vscode-file",
                                                         "vscode-webview"};

bool has_only(std::string_view text, std::string_view allowed) {
  return text.find_first_not_of(allowed) == std::string_view::npos;
}

// In lower case. A name has no final dot, and an IPv6 address keeps its brackets.
struct Authority {
  std::string name;
  std::string port;  // may be empty
};

std::optional<in6_addr> ipv6_of(const std::string& name) {
  in6_addr address{};
  if (!name.starts_with('[') || !name.ends_with(']')) return std::nullopt;
  const std::string inner = name.substr(1, name.size() - 2);
  return inet_pton(AF_INET6, inner.c_str(), &address) == 1 ? std::optional(address) : std::nullopt;
}

std::optional<uint32_t> ipv4_of(const std::string& name) {
  in_addr address{};
  if (inet_pton(AF_INET, name.c_str(), &address) != 1) return std::nullopt;
  return ntohl(address.s_addr);
}

// NAME or NAME:PORT, and nothing else. Only a pattern may hold a *.
std::optional<Authority> parse_authority(std::string_view text, bool pattern = false) {
  const std::string star = pattern ? "*" : "";
  const size_t colon = text.find(':', text.starts_with('[') ? text.find(']') : 0);
  Authority parsed{lower_case(text.substr(0, colon))};
  if (colon != std::string_view::npos) parsed.port = text.substr(colon + 1);
  if (!has_only(parsed.port, "0123456789" + star)) return std::nullopt;
  if (ipv6_of(parsed.name)) return parsed;
  if (parsed.name.ends_with('.')) parsed.name.pop_back();
  const bool valid = has_only(parsed.name, "abcdefghijklmnopqrstuvwxyz0123456789-._" + star);
  return valid && !parsed.name.empty() ? std::optional(parsed) : std::nullopt;
}

struct Origin {
  std::string scheme;
  Authority authority;  // without the scheme's default port
};

bool is_app(const Origin& origin) { return std::ranges::count(kAppSchemes, origin.scheme) > 0; }

std::optional<Origin> parse_origin(std::string_view text, bool pattern = false) {
  const size_t mark = text.find("://");
  if (mark == std::string_view::npos) return std::nullopt;
  const std::string_view rest = text.substr(mark + 3);
  Origin origin{lower_case(text.substr(0, mark))};
  // An app names its pages as it likes, as in app://. or file://
  if (is_app(origin) && rest.find_first_of(", ") == std::string_view::npos) return origin;
  const auto authority = parse_authority(rest, pattern);
  if (!authority) return std::nullopt;
  origin.authority = *authority;
  std::string& port = origin.authority.port;
  if ((origin.scheme == "http" && port == "80") || (origin.scheme == "https" && port == "443")) {
    port.clear();
  }
  return origin;
}

bool matches(const std::string& pattern, const std::string& text) {
  return pattern == text ||
         (!pattern.starts_with('[') && fnmatch(pattern.c_str(), text.c_str(), 0) == 0);
}

bool matches(const Origin& pattern, const Origin& origin) {
  return pattern.scheme == origin.scheme &&
         matches(pattern.authority.name, origin.authority.name) &&
         matches(pattern.authority.port, origin.authority.port);
}

// Browsers resolve the names under localhost themselves. Tauri's pages on Windows have one.
bool is_localhost(const std::string& name) {
  return name == "localhost" || name.ends_with(".localhost");
}

bool is_this_machine(const std::string& name) {
  if (const auto address = ipv4_of(name)) return *address >> 24 == 127 || *address == 0;
  if (const auto address = ipv6_of(name)) return IN6_IS_ADDR_LOOPBACK(&*address);
  return is_localhost(name);
}

std::vector<std::string> machine_names() {
  std::array<char, HOST_NAME_MAX + 1> buffer{};
  if (gethostname(buffer.data(), buffer.size() - 1) != 0) return {};
  const std::string name = buffer.data();
  return {name, name.substr(0, name.find('.'))};
}

// Browsers ask about these only for unusual values, such as a JSON content type.
const std::vector<std::string> kOrdinaryHeaders = {"accept", "accept-language", "content-language",
                                                   "content-type"};

bool allows(const std::vector<std::string>& list, const std::string& item) {
  return std::any_of(list.begin(), list.end(), [&](const std::string& allowed) {
    return allowed == "*" || strcasecmp(allowed.c_str(), item.c_str()) == 0;
  });
}

HttpResponse not_listed(const char* flag, const std::string& item) {
  return error_response({400, format_text("{} does not list {}", flag, abridged(item))});
}

}  // namespace

void check_host_pattern(const std::string& pattern) {
  if (parse_authority(pattern, true)) return;
  fail("must list names such as llm.example.com or *.example.com, not '{}'", abridged(pattern));
}

void check_origin_pattern(const std::string& pattern) {
  if (pattern == "*" || pattern == "null" || parse_origin(pattern, true)) return;
  fail("must list origins such as https://chat.example.com, with no path or final slash, not '{}'",
       abridged(pattern));
}

PageAccess::PageAccess(PageAccessOptions options) : options_(std::move(options)) {
  for (std::string& name : machine_names()) options_.hosts.push_back(std::move(name));
}

std::optional<ApiError> PageAccess::refusal(const HttpRequest& request) const {
  if (options_.checks_host && !request.host.empty() && !knows_host(request.host)) {
    return ApiError(403, format_text("the host {} is not a name of this machine; if it is a "
                                     "proxy's, add it to --allowed-hosts",
                                     json_string(abridged(request.host))));
  }
  if (allows_any_origin()) return std::nullopt;
  if (!request.origin.empty()) {
    if (allows_origin(request)) return std::nullopt;
    return ApiError(403, format_text("pages of the origin {} may not use this server; to let "
                                     "them, add it to --allowed-origins",
                                     json_string(abridged(request.origin))));
  }
  // What a page loads as an image or a script comes with no Origin.
  if (request.fetch_site == "cross-site" && request.fetch_mode == "no-cors") {
    return ApiError(403, "a page of another site may not embed this server's replies");
  }
  return std::nullopt;
}

HttpHeaders PageAccess::cors_headers(const HttpRequest& request) const {
  if (refusal(request)) return {{"Vary", "Origin"}};
  if (request.origin.empty()) return {};
  HttpHeaders headers = {{"Vary", "Origin"}};
  // With credentials, a browser takes no wildcard.
  const bool wildcard = allows_any_origin() && !options_.credentials;
  headers.emplace_back("Access-Control-Allow-Origin", wildcard ? "*" : request.origin);
  headers.emplace_back("Access-Control-Expose-Headers", "Retry-After");
  if (options_.credentials) headers.emplace_back("Access-Control-Allow-Credentials", "true");
  return headers;
}

std::optional<HttpResponse> PageAccess::answer_preflight(const HttpRequest& request) const {
  const std::string& method = request.preflight_method;
  if (request.method != "OPTIONS" || request.origin.empty() || method.empty()) return std::nullopt;
  if (!allows(options_.methods, method)) return not_listed("--allowed-methods", method);
  for (const std::string& listed : split(request.preflight_headers, ',')) {
    const std::string name(trimmed(listed));
    if (!name.empty() && !allows(kOrdinaryHeaders, name) && !allows(options_.headers, name)) {
      return not_listed("--allowed-headers", name);
    }
  }
  HttpResponse response{
      .headers = {{"Access-Control-Allow-Methods", method}, {"Access-Control-Max-Age", "600"}}};
  // They are named, because a wildcard would not cover Authorization.
  if (!request.preflight_headers.empty()) {
    response.headers.emplace_back("Access-Control-Allow-Headers", request.preflight_headers);
  }
  return response;
}

bool PageAccess::allows_any_origin() const { return std::ranges::count(options_.origins, "*") > 0; }

// A page's owner can point any public name at this machine, and is then of the same origin.
bool PageAccess::knows_host(std::string_view host) const {
  const auto authority = parse_authority(host);
  if (!authority) return false;
  const std::string& name = authority->name;
  if (is_localhost(name) || name.ends_with(".internal") || ipv4_of(name) || ipv6_of(name)) {
    return true;
  }
  return std::ranges::any_of(options_.hosts, [&](const std::string& text) {
    const auto pattern = parse_authority(text, true);
    return pattern && matches(pattern->name, name);
  });
}

bool PageAccess::allows_origin(const HttpRequest& request) const {
  // Any page can get this origin, with a sandboxed frame.
  if (request.origin == "null") return std::ranges::count(options_.origins, "null") > 0;
  const auto origin = parse_origin(request.origin);
  if (!origin) return false;
  if (is_app(*origin)) return true;
  if (origin->scheme == "http" || origin->scheme == "https") {
    if (is_this_machine(origin->authority.name)) return true;
    const auto own = parse_origin(origin->scheme + "://" + request.host);
    if (own && matches(*own, *origin) && knows_host(request.host)) return true;
  }
  return std::ranges::any_of(options_.origins, [&](const std::string& text) {
    const auto pattern = parse_origin(text, true);
    return pattern && matches(*pattern, *origin);
  });
}

}  // namespace nybble::server
