// nybble serve
#include <sys/resource.h>

#include <csignal>
#include <cstdlib>

#include "cli/command.h"
#include "cli/engine_flags.h"
#include "cli/flag_values.h"
#include "core/log.h"
#include "engine/engine.h"
#include "server/api.h"

namespace nybble::cli {
namespace {

// Each connection takes a file descriptor, and the usual soft limit is 1024.
void raise_file_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

class Serve : public Command {
 public:
  Serve() : Command("serve", "Serve a model over the OpenAI-compatible API") {}

  std::vector<Flag> flags() override {
    return engine_flags_.after({
        text_flag("--host", "HOST", "The address to listen on (default 127.0.0.1)", host_),
        {"--port", "N", "Default 8000; 0 picks a free one",
         [this](const std::string& value) { port_ = parse_integer(value, 0, 65535); }},
        {"--api-key", "KEY", "Require one of these bearer keys (default: $VLLM_API_KEY)",
         [this](const std::string& value) {
           if (value.empty()) fail("must not be empty");
           api_.keys.push_back(value);
         },
         Flag::Takes::list},
        {"--max-num-queued-reqs", "N", "Waiting and running, beyond which 503 (default 4096)",
         [this](const std::string& value) { api_.admission.max_unfinished = parse_count(value); }},
    });
  }

  int run() override {
    const EngineOptions& options = engine_flags_.options();
    const char* key = std::getenv("VLLM_API_KEY");
    if (api_.keys.empty() && key != nullptr && *key != '\0') api_.keys.emplace_back(key);
    raise_file_limit();
    std::signal(SIGPIPE, SIG_IGN);  // Whatever reads the log may leave.

    server::HttpServer http(host_, port_);
    Engine engine(options);
    server::Api api(
        engine, server::served_model(engine, options.model, engine_flags_.served_names()), api_);
    http.stop_on_signals();
    log_info("ready at {}", http.url());
    http.run(api);
    log_info("stopped");
    return 0;
  }

 private:
  EngineFlags engine_flags_;
  std::string host_ = "127.0.0.1";
  int port_ = 8000;
  server::ApiOptions api_;
};

}  // namespace

std::unique_ptr<Command> serve_command() { return std::make_unique<Serve>(); }

}  // namespace nybble::cli
