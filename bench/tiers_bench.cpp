// Times the return of a long prefix from host memory beside its prefill, and from disk beside a
// plain read of as many bytes of its files. The weights are dummy ones. The KV cache must hold the
// prefix and 4096 tokens more, and not much else. FOLDER must be new, and is removed. It fails if a
// prefix that has returned gives another log-probability than it gave from the device.
//
//   tiers_bench MODEL TOKENS KV_CACHE_MIB FOLDER
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <future>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/elapsed.h"
#include "base/error.h"
#include "base/files.h"
#include "base/host.h"
#include "engine/engine.h"

namespace {

using namespace nybble;
using Clock = std::chrono::steady_clock;

constexpr int kStreamTokens = 150;

Request request_of(const Engine& engine, int tokens, int seed, int max_tokens) {
  Request request{std::vector<Token>(tokens),
                  {.temperature = 0, .max_tokens = max_tokens, .ignore_eos = true, .logprobs = 0}};
  for (int i = 0; i < tokens; ++i)
    request.prompt[i] = mix_bits(seed, i) % engine.info().model.vocab;
  return request;
}

struct FirstToken {
  double seconds;
  int cached;
  float logprob;
};

void check(const FirstToken& restored, const FirstToken& resident) {
  if (restored.cached == resident.cached && restored.logprob == resident.logprob) return;
  fail("{} restored tokens give {}, but {} resident ones gave {}", restored.cached,
       restored.logprob, resident.cached, resident.logprob);
}

FirstToken first_token(Engine& engine, int tokens, int seed) {
  Request request = request_of(engine, tokens, seed, 1);
  const auto promise = std::make_shared<std::promise<RequestOutput>>();
  const auto start = Clock::now();
  engine.submit(std::move(request), [promise](const auto& output) { promise->set_value(output); });
  const RequestOutput output = promise->get_future().get();
  if (!output.error.empty()) fail("{}", output.error);
  return {seconds_since(start), output.cached_tokens, output.logprobs.at(0).chosen.logprob};
}

// Prints the gaps between a stream's outputs, before and while that prefix returns.
void time_beside_stream(Engine& engine, int tokens, int seed) {
  std::vector<Clock::time_point> times;
  const auto warm = std::make_shared<std::promise<void>>();
  const auto ended = std::make_shared<std::promise<void>>();
  engine.submit(request_of(engine, 16, 0, kStreamTokens),
                [&times, warm, ended](const auto& output) {
                  times.push_back(Clock::now());
                  if (times.size() == kStreamTokens / 8) warm->set_value();
                  if (output.finish != FinishReason::none) ended->set_value();
                });
  warm->get_future().wait();
  const auto start = Clock::now();
  const FirstToken restored = first_token(engine, tokens, seed);
  const auto end = Clock::now();
  ended->get_future().wait();
  std::printf("beside a stream: %.3f s for %d tokens\n", restored.seconds, restored.cached);
  for (const bool during : {false, true}) {
    std::vector<double> gaps;
    for (size_t i = 1; i < times.size(); ++i) {
      if ((times[i] > start && times[i - 1] < end) != during) continue;
      gaps.push_back(std::chrono::duration<double, std::milli>(times[i] - times[i - 1]).count());
    }
    if (gaps.empty()) continue;
    std::ranges::sort(gaps);
    std::printf("  its %zu gaps %s: median %.1f ms, longest %.1f ms\n", gaps.size(),
                during ? "meanwhile" : "otherwise", gaps[gaps.size() / 2], gaps.back());
  }
}

void wait_for_disk(const Engine& engine) {
  for (int64_t written = -1;
       std::exchange(written, engine.stats().tiers.bytes_to_disk) != written;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
  }
}

// Returns what the first prefix gives from the device.
FirstToken time_host(const EngineOptions& options, int tokens) {
  Engine engine(options);
  std::printf("%s\n", engine.info().device.name.c_str());
  const double prefill = first_token(engine, tokens, 1).seconds;
  std::printf("prefill: %.2f s\n", prefill);
  const FirstToken resident = first_token(engine, tokens, 1);
  std::printf("from the device: %.3f s, log-probability %.9g\n", resident.seconds,
              resident.logprob);
  std::printf("prefill that evicts another: %.2f s\n", first_token(engine, tokens, 2).seconds);
  for (const int seed : {1, 2, 1}) {
    wait_for_disk(engine);
    const TierStats before = engine.stats().tiers;
    const FirstToken restored = first_token(engine, tokens, seed);
    if (seed == 1) check(restored, resident);
    const TierStats after = engine.stats().tiers;
    std::printf("from host: %.3f s for %d tokens, %.2f%% of prefill; %.2f GB in, %.2f GB out\n",
                restored.seconds, restored.cached, 100 * restored.seconds / prefill,
                static_cast<double>(after.bytes_from_host - before.bytes_from_host) / 1e9,
                static_cast<double>(after.bytes_to_host - before.bytes_to_host) / 1e9);
  }
  time_beside_stream(engine, tokens, 2);
  return resident;
}

double plain_read(const std::filesystem::path& folder, int64_t bytes) {
  std::vector<char> buffer(size_t{4} << 20);
  const auto start = Clock::now();
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const File file(entry.path(), O_RDONLY);
    for (ssize_t got = 1; got > 0 && bytes > 0; bytes -= got) {
      got = read(file.descriptor(), buffer.data(), buffer.size());
    }
    if (bytes <= 0) break;
  }
  return seconds_since(start);
}

void time_disk(const EngineOptions& options, int tokens, bool cold, const FirstToken& resident) {
  Engine engine(options);
  const std::filesystem::path& folder = engine.info().prefix_folder;
  first_token(engine, 16, 0);
  std::this_thread::sleep_for(std::chrono::seconds(1));
  if (cold) {
    syncfs(File(folder, O_RDONLY).descriptor());
    drop_from_page_cache(folder);
  } else {
    plain_read(folder, INT64_MAX);
  }
  const FirstToken restored = first_token(engine, tokens, 1);
  check(restored, resident);
  const int64_t bytes = engine.stats().tiers.bytes_from_disk;
  if (cold) drop_from_page_cache(folder);
  const double read = plain_read(folder, bytes);
  std::printf("from %s: %.3f s for %d tokens and %.2f GB, %.2f times a plain read of %.3f s\n",
              cold ? "disk" : "the page cache", restored.seconds, restored.cached,
              static_cast<double>(bytes) / 1e9, restored.seconds / read, read);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 5) {
    std::fputs("usage: tiers_bench MODEL TOKENS KV_CACHE_MIB FOLDER\n", stderr);
    return 2;
  }
  if (path_exists(argv[4])) fail("{} exists; name a new folder", argv[4]);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const int tokens = std::stoi(argv[2]);
  const EngineOptions options{.model = argv[1],
                              .dummy_weights = true,
                              .offload = {.host_bytes = size_t{12} << 30, .folder = argv[4]},
                              .max_model_len = tokens + 1,
                              .max_num_seqs = 2,
                              .kv_cache_bytes = std::stoull(argv[3]) << 20};
  const FirstToken resident = time_host(options, tokens);
  for (const bool cold : {false, true}) time_disk(options, tokens, cold, resident);
  std::filesystem::remove_all(argv[4]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
