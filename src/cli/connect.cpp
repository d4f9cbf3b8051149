// nybble connect
#include <algorithm>
#include <cstdlib>

#include "base/log.h"
#include "checkpoint/hub/http.h"
#include "cli/client_setups.h"
#include "cli/command.h"
#include "cli/output.h"

namespace nybble::cli {
namespace {

// The first request of Claude Code or Codex takes up to 13,000 tokens.
constexpr int kLeastAgentContext = 32768;
constexpr size_t kMaxModelListBytes = 1 << 20;

bool is_one_plain_line(const std::string& text) {
  return safe_for_terminal(text) == text && text.find_first_of("\t\n") == std::string::npos;
}

// People give it with /v1 and without.
std::string server_url(const std::string& text) {
  std::string url = text.find("://") == std::string::npos ? "http://" + text : text;
  if (!(url.starts_with("http://") || url.starts_with("https://")) || url.ends_with("//") ||
      url.find_first_of(" ?#@") != std::string::npos || !is_one_plain_line(url)) {
    fail("must be an address such as http://127.0.0.1:8000, not '{}'", abridged(text));
  }
  for (const std::string_view tail : {"/", "/v1"}) {
    if (url.ends_with(tail)) url.resize(url.size() - tail.size());
  }
  return url;
}

std::string key_of_environment() {
  const char* value = std::getenv(kKeyVariable);
  std::string key(trimmed(value != nullptr ? value : ""));
  if (!is_one_plain_line(key)) fail("{} has a control character; set it again", kKeyVariable);
  return key;
}

// A proxy would get the key, and look for the server on its own machine.
void bypass_proxies_for_loopback() {
  const char* listed = std::getenv("no_proxy");
  if (listed == nullptr) listed = std::getenv("NO_PROXY");
  const std::string hosts = listed != nullptr ? listed : "";
  if (hosts != "*") setenv("no_proxy", ("localhost,127.0.0.1,::1," + hosts).c_str(), 1);
}

std::vector<Json> fetch_model_list(const std::string& url, const std::string& key) {
  std::string body;
  const auto receive = [&](long /*status*/, std::string_view bytes) {
    if (body.size() < kMaxModelListBytes) body += bytes;
  };
  long status = 0;
  try {
    bypass_proxies_for_loopback();
    status = send({.endpoint = url, .token = key},
                  {.path = "/v1/models", .receive = receive, .hurried = true})
                 .status;
  } catch (const TransientError& error) {
    fail("no server is ready at {} ({}); start `nybble serve MODEL`, or give its --url", url,
         error.what());
  }
  if (status == 401) {
    fail("the server at {} {}; export {}=KEY", url,
         key.empty() ? "needs an API key" : "refuses the key", kKeyVariable);
  }
  if (status == 403) fail("the server refuses the name in {}; see its --allowed-hosts", url);
  const Json reply = Json::try_parse(body).value_or(Json());
  if (!reply.is_object() || !reply["data"].is_array() || reply["data"].size() == 0) {
    fail("{}/v1/models lists no models (status {}); check --url", url, status);
  }
  return reply["data"].items();
}

class Connect : public Command {
 public:
  Connect() : Command("connect", "Print a coding agent's set-up for a running server") {}

  std::vector<Flag> flags() override {
    using Value = const std::string&;
    return {{"CLIENT", "", "claude, codex or aider",
             [this](Value value) { client_ = &client_named(value); }},
            {"--url", "URL", "The server (default http://127.0.0.1:8000)",
             [this](Value value) { url_ = server_url(value); }},
            text_flag("--model", "NAME", "One of the served names (default: the first)", model_)};
  }

  int run() override {
    if (client_ == nullptr) fail("name a client: nybble connect claude, codex or aider");
    const std::string key = key_of_environment();
    const Json model = chosen(fetch_model_list(url_, key));
    const ServerFacts server{
        .url = url_,
        .model = model["id"].text(),
        .context = static_cast<int>(model["max_model_len"].integer(1, kLargestInt)),
        .has_key = !key.empty()};
    if (!is_one_plain_line(server.model)) {
      fail("the served name {} has a control character; change --served-model-name",
           json_string(abridged(server.model)));
    }
    if (server.context < kLeastAgentContext) {
      log_warning(
          "a context of {} tokens is little for an agent; serve with --max-model-len {} or more",
          server.context, kLeastAgentContext);
    }
    print_text(client_->setup(server));
    return 0;
  }

 private:
  Json chosen(const std::vector<Json>& models) const {
    std::vector<std::string> names;
    for (const Json& model : models) {
      names.push_back(model["id"].text());
      if (model_.empty() || names.back() == model_) return model;
    }
    fail("the server has no model {}; choose from {}", json_string(abridged(model_)),
         Json(names).dump());
  }

  const AgentClient* client_ = nullptr;
  std::string url_ = "http://127.0.0.1:8000";
  std::string model_;
};

}  // namespace

std::unique_ptr<Command> connect_command() { return std::make_unique<Connect>(); }

}  // namespace nybble::cli
