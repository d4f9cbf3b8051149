#include "engine/harness.h"

#include <nlohmann/json.hpp>

#include <bit>
#include <cstring>
#include <fstream>
#include <limits>
#include <utility>

#include "base/log.h"
#include "kernels/open.h"
#include "text/tokenizer.h"

// An engine leaves a hung rank's memory to that rank's thread, on purpose.
// NOLINTNEXTLINE(*-reserved-identifier,*-identifier-naming)
extern "C" const char* __lsan_default_suppressions() { return "leak:nybble::free_device"; }

namespace nybble::testing {
namespace {

template <class T>
void extend(std::vector<T>& all, const std::vector<T>& more) {
  all.insert(all.end(), more.begin(), more.end());
}

std::vector<int64_t> flattened(const std::vector<TokenLogprobs>& logprobs) {
  std::vector<int64_t> bits;
  for (const TokenLogprobs& entry : logprobs) {
    extend(bits, {entry.chosen.token, float_bits(entry.chosen.logprob), entry.rank});
    for (const ScoredToken& top : entry.top) extend(bits, {top.token, float_bits(top.logprob)});
  }
  return bits;
}

struct RecordedGraph : CapturedGraph {
  std::vector<std::function<void()>> launches;
  std::function<void()> on_replay;

  void replay() override { on_replay(); }
};

struct QueueEvent : Event {
  std::function<uint64_t()> end;
  std::function<void(uint64_t)> run_until;
  std::function<int()> lag;
  std::atomic<int>* waits = nullptr;
  uint64_t position = 0;
  int polls = 0;

  void record() override {
    position = end();
    polls = 0;
  }
  void wait() override {
    ++*waits;
    run_until(position);
  }
  bool has_passed() override {
    if (polls++ < lag()) return false;
    run_until(position);
    return true;
  }
};

}  // namespace

// Its copies run late, and do not make the back end's own work run unless they wait for it.
class WrappedBackend::LaggingStream final : public CopyStream {
 public:
  explicit LaggingStream(WrappedBackend& backend) : backend_(backend) {}
  ~LaggingStream() override { queue_->run_until(queue_->end()); }

  void copy(void* to, const void* from, size_t bytes) override {
    ++backend_.side_copies;
    queue_->work.emplace_back([=] { std::memcpy(to, from, bytes); });
  }
  std::unique_ptr<Event> make_event() override {
    auto event = std::make_unique<QueueEvent>();
    event->end = [queue = queue_] { return queue->end(); };
    event->run_until = [queue = queue_](uint64_t position) { queue->run_until(position); };
    event->lag = [this] { return backend_.copy_lag.load(); };
    event->waits = &backend_.waits;
    return event;
  }
  void wait_for(Event& event) override {
    const auto& point = dynamic_cast<QueueEvent&>(event);
    queue_->work.emplace_back(
        [run = point.run_until, position = point.position] { run(position); });
  }

 private:
  struct Queue {
    std::deque<std::function<void()>> work;
    uint64_t begun = 0;

    uint64_t end() const { return begun + work.size(); }
    void run_until(uint64_t position) {
      while (begun < position) {
        const std::function<void()> next = std::move(work.front());
        work.pop_front();
        ++begun;
        next();
      }
    }
  };

  WrappedBackend& backend_;
  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
};

Pending start(Engine& engine, Request request) {
  const auto promise = std::make_shared<std::promise<RequestOutput>>();
  std::future<RequestOutput> result = promise->get_future();
  const auto on_update = [promise, all = RequestOutput()](RequestOutput update) mutable {
    join(all, std::move(update));
    if (all.finish != FinishReason::none) promise->set_value(all);
  };
  return {engine.submit(std::move(request), on_update), std::move(result)};
}

RequestOutput run(Engine& engine, Request request) {
  return start(engine, std::move(request)).result.get();
}

std::vector<RequestOutput> run_together(Engine& engine, const std::vector<Request>& requests) {
  // Submitting from a handler holds the engine still until all of them are queued.
  std::promise<std::vector<Pending>> started;
  engine.submit(greedy({1}, 0), [&](const RequestOutput&) {
    std::vector<Pending> all;
    all.reserve(requests.size());
    for (const Request& request : requests) all.push_back(start(engine, request));
    started.set_value(std::move(all));
  });
  std::vector<RequestOutput> results;
  for (Pending& pending : started.get_future().get()) results.push_back(pending.result.get());
  return results;
}

Request greedy(std::vector<Token> prompt, int max_tokens) {
  return {std::move(prompt),
          {.temperature = 0, .max_tokens = max_tokens, .ignore_eos = true, .logprobs = 2}};
}

std::vector<Token> random_prompt(int length, uint64_t seed) {
  std::vector<Token> prompt(length);
  for (int i = 0; i < length; ++i) prompt[i] = 1 + mix_bits(seed, i) % (TinyHybrid::kVocab - 2);
  return prompt;
}

LogprobError logprob_error(Engine& engine, const std::vector<Token>& ids,
                           const std::vector<double>& expected, ptrdiff_t tokens) {
  return logprob_error(engine, greedy({ids.begin(), ids.begin() + tokens}, 0), expected);
}

LogprobError logprob_error(Engine& engine, Request request, const std::vector<double>& expected) {
  const std::vector<Token>& ids = request.prompt;
  const ptrdiff_t tokens = std::ssize(ids);
  request.params.prompt_logprobs = 0;
  const std::vector<TokenLogprobs> scores = run(engine, request).prompt_logprobs;
  EXPECT_EQ(std::ssize(scores), tokens - 1);
  LogprobError error;
  for (size_t i = 0; i < scores.size(); ++i) {
    EXPECT_EQ(scores[i].chosen.token, ids[i + 1]);
    const double difference = std::abs(scores[i].chosen.logprob - expected.at(i));
    error.mean += difference / static_cast<double>(tokens - 1);
    error.worst = std::max(error.worst, difference);
  }
  std::printf("  mean error %.4f, worst %.3f\n", error.mean, error.worst);
  return error;
}

std::shared_ptr<const ImageView> picture(ImageSize size, int seed) {
  ImageView view{.pixels = {size}};
  for (int i = 0; i < 3 * size.pixels(); ++i) {
    const int color = i % 3;
    const int x = i / 3 % size.width;
    const int y = i / 3 / size.width;
    view.pixels.rgb.push_back(7 * x + 13 * y + 71 * color +
                              29 * (x / 3 + seed) * (y / 2 + color + 1));
  }
  view.hash = std::bit_cast<ImageHash>(std::array<int32_t, 8>{size.width, size.height, seed});
  return std::make_shared<ImageView>(std::move(view));
}

Request image_request(const std::string& name, int max_tokens) {
  constexpr int kPixelsPerToken = 64;
  const auto expected = nlohmann::json::parse(std::ifstream(fixture(name) / "images.json"));
  Request request = greedy(expected["ids"], max_tokens);
  for (const auto& image : expected["images"]) {
    const ImageSize size{image["width"], image["height"]};
    request.images.push_back(
        {image["offset"], image.value("tokens", static_cast<int>(size.pixels() / kPixelsPerToken)),
         picture(size, image["seed"])});
  }
  return request;
}

std::vector<double> image_logprobs(const std::string& name) {
  return nlohmann::json::parse(std::ifstream(fixture(name) / "images.json"))["logprobs"];
}

LogprobError first_image_error(Engine& engine, const std::string& name) {
  Request request = image_request(name, 0);
  request.images.resize(1);
  request.prompt.resize(request.images.front().end() + 2);
  return logprob_error(engine, std::move(request), image_logprobs(name));
}

void expect_identical(const RequestOutput& actual, const RequestOutput& expected) {
  EXPECT_EQ(actual.error, "");
  EXPECT_EQ(actual.finish, expected.finish);
  EXPECT_EQ(actual.tokens, expected.tokens);
  EXPECT_EQ(flattened(actual.logprobs), flattened(expected.logprobs));
  EXPECT_EQ(flattened(actual.prompt_logprobs), flattened(expected.prompt_logprobs));
}

void expect_offloading_changes_nothing(EngineOptions options, int prompt_length,
                                       const std::function<std::unique_ptr<Backend>()>& open) {
  const Request request = greedy(random_prompt(prompt_length, 1), 5);
  Engine resident(options, open());
  options.offloaded_bytes = size_t{1} << 30;
  Engine offloaded(options, open());
  expect_identical(run(offloaded, request), run(resident, request));
  EXPECT_GT(offloaded.stats().experts.fetched, 0);
}

EngineOptions options_for(const std::filesystem::path& folder) {
  set_log_level(LogLevel::error);
  const auto load_tokenizer = [](const std::filesystem::path& own, int /*vocab*/) {
    const auto file = own / "tokenizer.json";
    return exists(file) ? std::make_shared<const Tokenizer>(file) : nullptr;
  };
  return {.model = folder.string(),
          .load_tokenizer = load_tokenizer,
          .device = "cpu",
          .cpu_threads = 1,
          .max_model_len = 256};
}

std::vector<Token> fixture_tokens(const std::string& name) {
  return nlohmann::json::parse(std::ifstream(fixture(name) / "expected.json"))["ids"];
}

std::filesystem::path fixture(const std::string& name) {
  return source_dir() / "tests/fixtures" / name;
}

SpeculationOptions block_drafting(const std::string& name, std::optional<int> drafts) {
  return {.method = Speculation::dflash, .drafts = drafts, .model = fixture("drafters/" + name)};
}

void change_drafts(const OpArgs& args, const std::function<void()>& launch,
                   const std::function<Token(Token)>& replace) {
  const auto* advance = std::get_if<AdvanceArgs>(&args);
  for (int row = 0; advance != nullptr && row < advance->num_spans; ++row) {
    const_cast<Token&>(advance->samples[row].token) = replace(advance->samples[row].token);
  }
  launch();
  const auto* choice = std::get_if<ChooseDraftsArgs>(&args);
  for (int span = 0; choice != nullptr && span < choice->num_spans; ++span) {
    Token* drafts = choice->slots.penalties.drafts_of(choice->spans[span].slot);
    for (int i = 0; i < choice->num_drafts; ++i)
      choice->results[span].drafts[i] = drafts[i] = replace(drafts[i]);
  }
}

TinyHybrid::TinyHybrid(bool experts) {
  const char* dense_start = R"({
    "architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5",
    "tie_word_embeddings": false,
    "text_config": {
      "model_type": "qwen3_5_text",)";
  const char* experts_start = R"({
    "architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe",
    "tie_word_embeddings": false,
    "text_config": {
      "model_type": "qwen3_5_moe_text", "num_experts": 12, "num_experts_per_tok": 3,
      "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16,)";
  std::ofstream(folder_.path() / "config.json") << (experts ? experts_start : dense_start) << R"(
      "vocab_size": 203, "eos_token_id": 7, "hidden_size": 48,
      "intermediate_size": 80, "num_hidden_layers": 4, "max_position_embeddings": 512,
      "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
      "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "attn_output_gate": true,
      "linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 128,
      "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "rms_norm_eps": 1e-6,
      "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    }})";
}

EngineOptions TinyHybrid::options() const {
  EngineOptions options = options_for(folder_.path());
  options.dummy_weights = true;
  return options;
}

WrappedBackend::WrappedBackend(bool has_graphs)
    : cpu_(open_backend("cpu", 1).backend), has_graphs_(has_graphs) {
  device_info = cpu_->device();
  free = cpu_->free_bytes();
  for (const NamedLauncher& inner : cpu_->launchers()) {
    launchers_.push_back({inner.name, [this, &inner](const OpArgs& args, Workspace workspace) {
                            auto launch = [this, &inner, args, workspace] {
                              const auto kernel = [&] { inner.launch(args, workspace); };
                              intercept ? intercept(inner.name, args, kernel) : kernel();
                            };
                            const bool meets = std::holds_alternative<AllReduceArgs>(args) ||
                                               std::holds_alternative<AllGatherArgs>(args);
                            is_rank_ |= meets;
                            if (recording_ == nullptr) {
                              ++eager_launches;
                              enqueue(launch);
                              if (meets) last_collective_ = queued_;
                              return;
                            }
                            const auto* embed = std::get_if<EmbedArgs>(&args);
                            if (embed != nullptr) captured_rows.push_back(embed->num_tokens);
                            recording_->emplace_back(std::move(launch));
                          }});
  }
}

// All ones is a NaN in every number format, so a read of unwritten memory shows.
DeviceMemory WrappedBackend::allocate(size_t bytes) {
  ++allocations;
  DeviceMemory memory = cpu_->allocate(bytes);
  cpu_->fill(memory.get(), 0xFF, bytes);
  *held_bytes += bytes;
  return {memory.release(),
          [held = held_bytes, bytes, inner = memory.get_deleter()](std::byte* at) {
            *held -= bytes;
            inner(at);
          }};
}

DeviceMemory WrappedBackend::allocate_mapped(size_t bytes) {
  if (bytes > max_mapped_bytes - mapped_bytes) return nullptr;
  mapped_bytes += bytes;
  DeviceMemory memory = cpu_->allocate(bytes);
  cpu_->fill(memory.get(), 0xFF, bytes);
  return memory;
}

void WrappedBackend::enqueue(std::function<void()> work) {
  EXPECT_EQ(recording_, nullptr) << "a capture holds launches only";
  queue_.push_back(std::move(work));
  ++queued_;
  if (!defers) run_until(queued_);
}

void WrappedBackend::run_until(uint64_t position) {
  while (queued_ - queue_.size() < position) {
    const std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    try {
      work();
    } catch (...) {
      queue_.clear();  // A stream that has failed does not go on with the rest.
      throw;
    }
  }
}

void WrappedBackend::upload(void* device, const void* host, size_t bytes) {
  ++uploads;
  uploaded_bytes += bytes;
  enqueue([this, device, staged = std::string(static_cast<const char*>(host), bytes)] {
    cpu_->upload(device, staged.data(), staged.size());
  });
}

void WrappedBackend::download(void* host, const void* device, size_t bytes) {
  ++waits;
  copy(host, device, bytes);
  run_until(queued_);
}

void WrappedBackend::copy(void* to, const void* from, size_t bytes) {
  enqueue([=, this] { cpu_->copy(to, from, bytes); });
}

void WrappedBackend::fill(void* device, int byte, size_t bytes) {
  enqueue([=, this] { cpu_->fill(device, byte, bytes); });
}

std::unique_ptr<Event> WrappedBackend::make_event() {
  auto event = std::make_unique<QueueEvent>();
  event->end = [this] { return queued_; };
  event->run_until = [this](uint64_t position) { run_until(position); };
  // Only a wait runs a collective. A poll would block in it, for a rank that has stopped polling.
  event->lag = [this] {
    if (queued_ - queue_.size() < last_collective_) return std::numeric_limits<int>::max();
    return defers ? 1 : 0;
  };
  event->waits = &waits;
  return event;
}

std::unique_ptr<CopyStream> WrappedBackend::make_copy_stream() {
  return std::make_unique<LaggingStream>(*this);
}

void WrappedBackend::wait_for(Event& event) {
  const auto& point = dynamic_cast<QueueEvent&>(event);
  enqueue([run = point.run_until, position = point.position] { run(position); });
}

std::unique_ptr<CapturedGraph> WrappedBackend::capture(const std::function<void()>& work) {
  if (!has_graphs_) return nullptr;
  auto graph = std::make_unique<RecordedGraph>();
  graph->on_replay = [this, &launches = graph->launches] {
    ++replays;
    for (const auto& launch : launches) enqueue(launch);
    if (is_rank_) last_collective_ = queued_;
  };
  recording_ = &graph->launches;
  work();
  recording_ = nullptr;
  return graph;
}

void WrappedBackend::write_layout(const HostWeight& weight, Layout layout, void* destination,
                                  Workspace scratch) {
  run_until(queued_);
  cpu_->pack(weight, layout, destination, scratch);
}

}  // namespace nybble::testing
