#include "checkpoint/hub/settings.h"

#include <algorithm>
#include <cstdlib>

#include "base/blanks.h"
#include "base/error.h"
#include "base/files.h"
#include "base/text_file.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

// The first of these variables that is not empty.
std::string variable(std::initializer_list<const char*> names, const std::string& fallback = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

fs::path path_variable(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string path = variable(names, fallback);
  return path.starts_with("~/") ? variable({"HOME"}, ".") + path.substr(1) : path;
}

bool is_true(const std::string& value) {
  const std::string word = lower_case(value);
  return word == "1" || word == "on" || word == "yes" || word == "true";
}

long seconds_variable(const char* name, long fallback) {
  constexpr long kDay = 24L * 60 * 60;  // libcurl refuses much more.
  const std::string text = variable({name}, "0");
  char* end = nullptr;
  const long seconds = std::strtol(text.c_str(), &end, 10);
  if (*end != '\0' || seconds < 0) fail("{} is \"{}\", but must be whole seconds", name, text);
  return seconds == 0 ? fallback : std::min(seconds, kDay);
}

std::string read_token(const fs::path& file) {
  std::string token(
      trimmed(checked_text(variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}), "HF_TOKEN")));
  const bool from_file = token.empty() && path_exists(file);
  if (from_file) token = trimmed(read_text_file(file));
  if (std::any_of(token.begin(), token.end(),
                  [](unsigned char c) { return c <= ' ' || c > '~'; })) {
    fail("{} holds more than a token: it has spaces, several lines or other than ASCII",
         from_file ? file.string() : "HF_TOKEN");
  }
  return token;
}

}  // namespace

HubSettings read_hub_settings() {
  const fs::path caches = path_variable({"XDG_CACHE_HOME"}, "~/.cache");
  const fs::path home = path_variable({"HF_HOME"}, caches / "huggingface");
  HubSettings settings;
  settings.endpoint = variable({"HF_ENDPOINT"}, "https://huggingface.co");
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  if (!settings.endpoint.starts_with("https://") && !settings.endpoint.starts_with("http://")) {
    fail("HF_ENDPOINT is \"{}\", but must start with https:// or http://", settings.endpoint);
  }
  settings.withholds_token = is_true(variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"}));
  if (!settings.withholds_token)
    settings.token = read_token(path_variable({"HF_TOKEN_PATH"}, home / "token"));
  settings.cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub");
  settings.certificates = variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
  settings.offline = is_true(variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  settings.head_seconds = seconds_variable("HF_HUB_ETAG_TIMEOUT", settings.head_seconds);
  settings.stall_seconds = seconds_variable("HF_HUB_DOWNLOAD_TIMEOUT", settings.stall_seconds);
  return settings;
}

}  // namespace nybble
