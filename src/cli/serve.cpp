// nybble serve
#include <sys/resource.h>

#include <csignal>
#include <cstdlib>

#include "cli/command.h"
#include "cli/engine_flags.h"
#include "cli/flag_json.h"
#include "cli/flag_values.h"
#include "cli/request_flags.h"
#include "cli/vllm_flags.h"
#include "core/log.h"
#include "engine/engine.h"
#include "server/api.h"

namespace nybble::cli {
namespace {

using Value = const std::string&;

constexpr double kLongestDrainSeconds = 86'400;

// Each connection takes a file descriptor, and the usual soft limit is 1024.
void raise_file_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

Flag list_flag(const char* name, const char* help, std::vector<std::string>& target) {
  return {name, "JSON", help, [&target](Value value) { target = parse_texts(value); },
          Flag::Takes::json_list};
}

class Serve : public Command {
 public:
  Serve() : Command("serve", "Serve a model over HTTP, with the flags of `vllm serve`") {}

  std::vector<Flag> flags() override {
    std::vector<Flag> flags = server_flags();
    add_group(flags, "REQUESTS", request_flags(chat_, generation_flags_, api_.admission));
    add_group(flags, "", vllm_server_flags());
    return engine_flags_.after(std::move(flags));
  }

  int run() override {
    const EngineOptions& options = engine_flags_.options();
    server::check_chat_options(chat_);
    const char* key = std::getenv("VLLM_API_KEY");
    if (api_.keys.empty() && key != nullptr && *key != '\0') api_.keys.emplace_back(key);
    api_.prefix_caching = options.prefix_caching;
    raise_file_limit();
    std::signal(SIGPIPE, SIG_IGN);  // Whatever reads the log may leave.

    server::HttpServer http(host_, port_, limits_);
    Engine engine(options);
    server::ServedModel model =
        server::served_model(engine, options.model, engine_flags_.served_names(), chat_);
    generation_flags_.apply(model.defaults, api_.admission);
    server::Api api(engine, std::move(model), api_);
    http.stop_on_signals();
    log_info("ready at {}", http.url());
    http.run(api);
    log_info("stopped");
    return 0;
  }

 private:
  std::vector<Flag> server_flags() {
    return {
        text_flag("--host", "HOST", "The address to listen on (default 127.0.0.1)", host_),
        {"--port", "N", "Default 8000; 0 picks a free one",
         [this](Value value) { port_ = parse_integer(value, 0, 65535); }},
        {"--api-key", "KEY", "Require one of these keys (default: $VLLM_API_KEY)",
         [this](Value value) {
           if (value.empty()) fail("must not be empty");
           api_.keys.push_back(value);
         },
         Flag::Takes::list},
        list_flag("--allowed-origins", R"(For web pages (default ["*"]))", api_.cors.origins),
        hidden(list_flag("--allowed-methods", "", api_.cors.methods)),
        hidden(list_flag("--allowed-headers", "", api_.cors.headers)),
        hidden(boolean_flag("--allow-credentials", "",
                            [this](bool on) { api_.cors.credentials = on; })),
        {"--max-num-queued-reqs", "N", "Waiting and running, beyond which 503 (default 4096)",
         [this](Value value) { api_.admission.max_unfinished = parse_count(value); }},
        {"--max-num-queued-tokens", "N", "Prompt tokens not yet read, beyond which 503",
         [this](Value value) { api_.admission.max_queued_tokens = parse_count(value); }},
        {"--shutdown-timeout", "SECONDS", "For running requests, after SIGTERM (default 25)",
         [this](Value value) {
           const std::chrono::duration<double> time(parse_number(value, 0, kLongestDrainSeconds));
           limits_.drain_time = std::chrono::ceil<std::chrono::milliseconds>(time);
         }},
    };
  }

  EngineFlags engine_flags_;
  GenerationFlags generation_flags_;
  std::string host_ = "127.0.0.1";
  int port_ = 8000;
  server::HttpLimits limits_;
  server::ChatOptions chat_;
  server::ApiOptions api_;
};

}  // namespace

std::unique_ptr<Command> serve_command() { return std::make_unique<Serve>(); }

}  // namespace nybble::cli
