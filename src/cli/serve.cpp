// nybble serve
#include <sys/resource.h>

#include <csignal>
#include <cstdlib>
#include <thread>

#include "base/log.h"
#include "cli/command.h"
#include "options/engine_flags.h"
#include "server/api.h"
#include "server/http/api_keys.h"

namespace nybble::cli {
namespace {

using Value = const std::string&;

constexpr double kLongestSeconds = 86'400;
constexpr int64_t kMaxLogprobBytes = int64_t{1} << 50;
// A context of 262,144 tokens holds 128 screenshots of 1920 x 1080, which leaves 2 MiB for each.
constexpr size_t kBodyBytesWithImages = size_t{256} << 20;
constexpr size_t kMaxHeldImageBytes = size_t{8} << 30;  // ten such contexts

// Each connection takes a file descriptor, and the usual soft limit is 1024.
void raise_file_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

Flag hidden_list_flag(const char* name, std::vector<std::string>& target) {
  return {.names = name, .takes = Flag::Takes::json_list, .set_json = [&target](const Json& value) {
            target = texts_in(value);
          }};
}

// A JSON list, as vLLM's --allowed-origins takes, or names joined by commas.
Flag patterns_flag(const char* name, const char* help, std::vector<std::string>& target,
                   void (*check)(const std::string&)) {
  const auto set = [&target, check](const Json& value) {
    const std::string text = flag_text(value);
    target = text.starts_with('[') ? texts_in(value) : split(text, ',');
    for (const std::string& pattern : target) check(pattern);
  };
  return {.names = name,
          .value_name = "LIST",
          .help = help,
          .takes = Flag::Takes::json_list,
          .set_json = set};
}

Flag seconds_flag(const char* name, const char* help, std::chrono::milliseconds& target) {
  return {name, "SECONDS", help, [&target](Value value) {
            const std::chrono::duration<double> time(parse_number(value, 0, kLongestSeconds));
            target = std::chrono::ceil<std::chrono::milliseconds>(time);
          }};
}

std::vector<std::string> keys_from_environment() {
  const char* key = std::getenv("VLLM_API_KEY");
  if (key == nullptr) return {};
  try {
    return {server::checked_key(key)};
  } catch (const Error& error) {
    fail("VLLM_API_KEY {}", error.what());
  }
}

// The other ranks' kernels may hold their GPUs until the process ends.
std::jthread end_on_failure(const Engine& engine, server::HttpServer& http) {
  return std::jthread([&](const std::stop_token& stop) {
    while (!stop.stop_requested() && engine.healthy())
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    if (!stop.stop_requested()) http.drain();
  });
}

class Serve : public Command {
 public:
  Serve() : Command("serve", "Serve a model over HTTP, with the flags of `vllm serve`") {}

  std::vector<Flag> flags() override {
    std::vector<Flag> flags = server_flags();
    add_group(flags, "REQUESTS", engine_flags_.request_flags());
    add_group(flags, "", vllm_server_flags());
    return engine_flags_.after(std::move(flags));
  }

  int run() override {
    PipelineOptions options = engine_flags_.pipeline();
    options.processor.images.max_held_bytes = kMaxHeldImageBytes;
    if (api_.keys.empty()) api_.keys = keys_from_environment();
    api_.prefix_caching = options.engine.prefix_caching;
    raise_file_limit();
    std::signal(SIGPIPE, SIG_IGN);  // Whatever reads the log may leave.

    server::HttpServer http(host_, port_, limits_);
    api_.pages.checks_host = http.on_loopback() || !api_.pages.hosts.empty();
    api_.pages.hosts.push_back(host_);
    Pipeline pipeline(options);
    const Processor& processor = pipeline.processor();
    if (processor.model().images) http.set_body_limit(kBodyBytesWithImages);
    log_info("parsers: {} for reasoning, {} for tool calls",
             processor.parses_reasoning() ? processor.reasoning_format()->name : "none",
             processor.call_format() != nullptr ? processor.call_format()->name : "none");
    if (options.processor.generation_overrides["max_new_tokens"].present()) {
      api_.admission.max_new_tokens = processor.model().defaults.max_new_tokens;
    }
    std::vector<std::string> names = engine_flags_.served_names();
    if (names.empty()) names.push_back(options.engine.model);
    server::Api api(pipeline.engine(), {names, options.engine.model, processor}, api_);
    http.stop_on_signals();
    log_keys(http.on_loopback());
    log_info("ready at {}", http.url());
    const Engine& engine = pipeline.engine();
    std::jthread watch;
    if (engine.info().ranks > 1) watch = end_on_failure(engine, http);
    http.run(api);
    if (watch.joinable() && !engine.healthy()) throw Error(engine.failure());
    log_info("stopped");
    return 0;
  }

 private:
  void log_keys(bool on_loopback) const {
    if (!api_.keys.empty()) {
      log_info("requests need an API key ({} accepted)", api_.keys.size());
    } else if (on_loopback) {
      log_info("requests need no API key, and only this machine can reach the server");
    } else {
      log_warning(
          "requests need no API key, so whoever can reach {} may use the server; see --api-key",
          host_);
    }
  }

  std::vector<Flag> server_flags() {
    return {
        text_flag("--host", "HOST", "The address to listen on (default 127.0.0.1)", host_),
        {"--port", "N", "Default 8000; 0 picks a free one",
         [this](Value value) { port_ = parse_integer(value, 0, 65535); }},
        {"--api-key", "KEY", "Require one of these keys (default: $VLLM_API_KEY)",
         [this](Value value) { api_.keys.push_back(server::checked_key(value)); },
         Flag::Takes::secrets},
        patterns_flag("--allowed-origins", "Web pages that may call, besides this machine's",
                      api_.pages.origins, server::check_origin_pattern),
        patterns_flag("--allowed-hosts", "Further names of the server, such as a proxy's",
                      api_.pages.hosts, server::check_host_pattern),
        hidden_list_flag("--allowed-methods", api_.pages.methods),
        hidden_list_flag("--allowed-headers", api_.pages.headers),
        boolean_flag("--allow-credentials", "", [this](bool on) { api_.pages.credentials = on; }),
        count_flag("--max-num-queued-reqs", "Waiting and running, beyond which 503 (default 4096)",
                   api_.admission.max_unfinished),
        count_flag("--max-num-queued-tokens", "", api_.admission.max_queued_tokens),
        count_flag("--max-logprobs-bytes", "", api_.admission.max_logprob_bytes, kMaxLogprobBytes),
        seconds_flag("--sse-keep-alive-interval", "", limits_.silence),
        seconds_flag("--shutdown-timeout", "", limits_.drain_time),
        boolean_flag("--enable-log-requests", "Log each prompt as the model sees it",
                     [this](bool on) { api_.log.user_text = on; }),
        boolean_flag("--disable-log-requests", "", [this](bool on) { api_.log.user_text &= !on; }),
        {"--max-log-len", "", "",
         [this](Value value) { api_.log.max_prompt_chars = parse_integer(value, 0); }},
        boolean_flag("--disable-uvicorn-access-log", "",
                     [this](bool on) { api_.log.outcomes = !on; }),
        {"--disable-access-log-for-endpoints", "", "",
         [this](Value value) {
           for (const std::string& path : split(value, ',')) {
             api_.log.silent_paths.emplace_back(trimmed(path));
           }
         }},
    };
  }

  EngineFlags engine_flags_;
  std::string host_ = "127.0.0.1";
  int port_ = 8000;
  server::HttpLimits limits_;
  server::ApiOptions api_;
};

}  // namespace

std::unique_ptr<Command> serve_command() { return std::make_unique<Serve>(); }

}  // namespace nybble::cli
