// Drives an engine synchronously, and wraps the CPU back end to watch or disturb it.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "support/test_support.h"

namespace nybble::testing {

// All of a request's updates as one.
struct Pending {
  RequestId id;
  std::future<RequestOutput> result;
};
Pending start(Engine& engine, Request request);
RequestOutput run(Engine& engine, Request request);
std::vector<RequestOutput> run_together(Engine& engine, const std::vector<Request>& requests);

// Ignores end tokens and reports log-probabilities.
Request greedy(std::vector<Token> prompt, int max_tokens);
std::vector<Token> random_prompt(int length, uint64_t seed);
// The text of which a fixture has the expected log-probabilities.
std::vector<Token> fixture_tokens(const std::string& name);

struct LogprobError {
  double mean = 0;
  double worst = 0;
};
// Scores the first `tokens` of `ids`. expected[i] is the log-probability of token i + 1.
LogprobError logprob_error(Engine& engine, const std::vector<Token>& ids,
                           const std::vector<double>& expected, ptrdiff_t tokens);
// The same for a whole request.
LogprobError logprob_error(Engine& engine, Request request, const std::vector<double>& expected);
inline double mean_logprob_error(auto&&... arguments) { return logprob_error(arguments...).mean; }

// The picture that make_vision_fixtures.py gives that seed.
std::shared_ptr<const ImageView> picture(ImageSize size, int seed);
// The prompt of a fixture's images.json, for that many greedy tokens, and its log-probabilities.
Request image_request(const std::string& name, int max_tokens);
std::vector<double> image_logprobs(const std::string& name);
// Scores that prompt up to the end of its first image, and a little more.
LogprobError first_image_error(Engine& engine, const std::string& name);

// Tokens and every reported log-probability, bit for bit.
void expect_identical(const RequestOutput& actual, const RequestOutput& expected);

// For a prompt of that length and a few tokens after it, with the smallest cache of experts.
void expect_offloading_changes_nothing(EngineOptions options, int prompt_length,
                                       const std::function<std::unique_ptr<Backend>()>& open);

// A fixture of each family that has operations of its own.
inline constexpr const char* kFamilyFixtures[] = {
    "gpt-oss-mxfp4",      "gemma4-nvfp4", "gemma4-moe-nvfp4", "nemotron-nvfp4",
    "muse-glimmer-nvfp4", "qwen4-nvfp4",  "inkling2-nvfp4",   "nemotron-latent"};

// One thread, and small sizes.
EngineOptions options_for(const std::filesystem::path& folder);
std::filesystem::path fixture(const std::string& name);

// With one of the block drafters that were trained for mtp/dense.
SpeculationOptions block_drafting(const std::string& name, std::optional<int> drafts = {});
// Launches, and passes each draft that comes of it through `replace`.
void change_drafts(const OpArgs& args, const std::function<void()>& launch,
                   const std::function<Token(Token)>& replace);

// A config.json alone: two Gated DeltaNet layers and two attention layers.
class TinyHybrid {
 public:
  static constexpr int kVocab = 203;
  static constexpr Token kEndToken = 7;
  // With `experts`, 3 of 12 for each token and a shared one take the place of each MLP.
  explicit TinyHybrid(bool experts = false);
  EngineOptions options() const;

 private:
  TempDir folder_;
};

class WrappedBackend : public Backend {
 public:
  // Called for each launch, in a replay too, in place of the kernel.
  using Interceptor = std::function<void(std::string_view name, const OpArgs& args,
                                         const std::function<void()>& launch)>;

  // A graph holds copies of the launches' arguments, as a GPU's does.
  explicit WrappedBackend(bool has_graphs = false);

  // Work then only runs as far as the host waits for it, as if on a slow GPU.
  bool defers = false;
  // A copy stream runs only once the host has asked this many times whether an event has passed, or
  // when the back end's work waits for it.
  std::atomic<int> copy_lag = 2;
  std::atomic<int> side_copies = 0;
  std::atomic<size_t> mapped_bytes = 0;
  size_t max_mapped_bytes = SIZE_MAX;
  Interceptor intercept;
  DeviceInfo device_info;
  size_t free = 0;
  std::atomic<int> allocations = 0;
  // Of `allocate`, and not yet freed.
  std::shared_ptr<std::atomic<size_t>> held_bytes = std::make_shared<std::atomic<size_t>>(0);
  std::atomic<int> uploads = 0;
  std::atomic<size_t> uploaded_bytes = 0;
  std::atomic<int> waits = 0;
  std::atomic<int> eager_launches = 0;
  std::atomic<int> replays = 0;
  std::vector<int> captured_rows;

  const DeviceInfo& device() const override { return device_info; }
  size_t free_bytes() override { return free; }
  DeviceMemory allocate(size_t bytes) override;
  DeviceMemory allocate_mapped(size_t bytes) override;
  void upload(void* device, const void* host, size_t bytes) override;
  void download(void* host, const void* device, size_t bytes) override;
  void copy(void* to, const void* from, size_t bytes) override;
  void fill(void* device, int byte, size_t bytes) override;
  void synchronize() override { run_until(queued_); }
  bool is_asynchronous() const override { return defers; }
  std::unique_ptr<Event> make_event() override;
  std::unique_ptr<CopyStream> make_copy_stream() override;
  void wait_for(Event& event) override;
  const std::vector<NamedLauncher>& launchers() const override { return launchers_; }
  std::unique_ptr<CapturedGraph> capture(const std::function<void()>& work) override;
  DeviceLimits measure_limits() override { return cpu_->measure_limits(); }

 private:
  class LaggingStream;

  void write_layout(const HostWeight& weight, Layout layout, void* destination,
                    Workspace scratch) override;

  void enqueue(std::function<void()> work);
  void run_until(uint64_t position);

  std::unique_ptr<Backend> cpu_;
  std::deque<std::function<void()>> queue_;
  uint64_t queued_ = 0;  // in all
  uint64_t last_collective_ = 0;
  bool is_rank_ = false;
  bool has_graphs_;
  std::vector<NamedLauncher> launchers_;
  std::vector<std::function<void()>>* recording_ = nullptr;
};

}  // namespace nybble::testing
