// Cancellation, bad checkpoints, bad kernels and a failing device.
#include <fstream>
#include <limits>
#include <set>
#include <sstream>

#include "base/log.h"
#include "engine/harness.h"
#include "kernels/catalog/catalog.h"

namespace nybble::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;

class Running : public ::testing::Test {
 protected:
  Engine& start_engine() {
    engine_ = std::make_unique<Engine>(options_, std::move(owned_backend_));
    return *engine_;
  }
  // Calls `action` on the engine thread during each step, with the step's number from 1.
  void on_step(const std::function<void(int)>& action) {
    backend_.intercept = [action, steps = 0](std::string_view, const OpArgs& args,
                                             const auto& launch) mutable {
      if (std::holds_alternative<EmbedArgs>(args)) action(++steps);
      launch();
    };
  }

  TinyHybrid model_;
  EngineOptions options_ = model_.options();
  std::unique_ptr<WrappedBackend> owned_backend_ = std::make_unique<WrappedBackend>(true);
  WrappedBackend& backend_ = *owned_backend_;
  std::unique_ptr<Engine> engine_;
};

TEST_F(Running, CancellingFreesARequestInEveryPhase) {
  options_.max_num_seqs = 1;
  options_.max_num_batched_tokens = 16;
  Engine& engine = start_engine();
  const RequestOutput expected = run(engine, greedy({4, 5}, 3));

  // The first request takes four steps to prefill. The second is queued all the while.
  for (const int cancel_at : {2, 6}) {
    std::promise<std::pair<RequestId, RequestId>> ids;
    int steps = 0;
    on_step([&](int step) {
      steps = step;
      if (step != cancel_at) return;
      const auto [running, queued] = ids.get_future().get();
      engine.cancel(queued);
      engine.cancel(running);
    });
    int updates = 0;
    const auto count = [&](const RequestOutput&) { ++updates; };
    const RequestId running = engine.submit(greedy(random_prompt(49, cancel_at), 190), count);
    const RequestId queued = engine.submit(greedy({1}, 200), count);
    ids.set_value({running, queued});
    expect_identical(run(engine, greedy({4, 5}, 3)), expected);
    EXPECT_EQ(steps, cancel_at + 3);
    EXPECT_EQ(updates, std::max(0, cancel_at - 3));
    EXPECT_EQ(engine.unfinished_requests(), 0);
    engine.cancel(running);
  }
}

TEST_F(Running, NonFiniteLogitsEndOneRequestAndHarmNoOther) {
  Engine& engine = start_engine();
  constexpr Token kPoison = TinyHybrid::kVocab - 1;
  backend_.intercept = [](std::string_view, const OpArgs& args, const auto& launch) {
    launch();
    const auto* embed = std::get_if<EmbedArgs>(&args);
    for (int row = 0; embed != nullptr && row < embed->num_tokens; ++row) {
      if (embed->tokens[row] != kPoison) continue;
      embed->residual[row * embed->stride] = std::numeric_limits<float>::quiet_NaN();
    }
  };
  Request good = greedy(random_prompt(9, 1), 5);
  good.params.logit_bias = {{kPoison, -100}};
  const RequestOutput expected = run(engine, good);
  Request scored = greedy({1, 2, kPoison, 3, 4}, 0);
  scored.params.prompt_logprobs = 0;

  const auto results = run_together(engine, {greedy({1, kPoison, 2}, 5), good, scored});
  EXPECT_EQ(results[0].finish, FinishReason::error);
  EXPECT_THAT(results[0].error, HasSubstr("not finite"));
  EXPECT_THAT(results[2].error, HasSubstr("not finite"));
  expect_identical(results[1], expected);
  // These take over the poisoned pages and slots.
  for (const RequestOutput& result : run_together(engine, {good, good, good})) {
    expect_identical(result, expected);
  }
  EXPECT_TRUE(engine.healthy());
}

TEST_F(Running, ADeviceErrorEndsEveryRequest) {
  options_.max_num_seqs = 1;
  Engine& engine = start_engine();
  on_step([](int step) {
    if (step == 4) fail("the device fell off the bus");
  });
  for (const RequestOutput& result : run_together(engine, {greedy({1}, 50), greedy({2}, 50)})) {
    EXPECT_EQ(result.finish, FinishReason::error);
    EXPECT_THAT(result.error, HasSubstr("fell off the bus"));
  }
  EXPECT_FALSE(engine.healthy());
  EXPECT_EQ(engine.unfinished_requests(), 0);
  EXPECT_THAT(error_of([&] { start(engine, greedy({1}, 1)); }), HasSubstr("fell off the bus"));
}

TEST_F(Running, ShuttingDownEndsUnfinishedRequests) {
  options_.max_num_seqs = 1;
  Engine& engine = start_engine();
  std::vector<Pending> pending;
  pending.reserve(200);
  for (int i = 0; i < 200; ++i) pending.push_back(start(engine, greedy({1}, 255)));
  engine_.reset();
  EXPECT_THAT(pending.back().result.get().error, HasSubstr("shutting down"));
  for (size_t i = 0; i + 1 < pending.size(); ++i) {
    EXPECT_NE(pending[i].result.get().finish, FinishReason::none);
  }
}

class BrokenKernel : public Running {
 protected:
  // Spoils every tuned linear kernel, and records which kernels run.
  void break_tuned_linears(const std::function<void(const LinearArgs&)>& spoil) {
    backend_.intercept = [this, spoil](std::string_view name, const OpArgs& args,
                                       const auto& launch) {
      launch();
      const auto* linear = std::get_if<LinearArgs>(&args);
      if (linear == nullptr) return;
      launched_.emplace(name);
      if (name != "linear_plain") spoil(*linear);
    };
  }

  void expect_replacement() {
    EngineOptions plain = options_;
    plain.forced_kernels = {"linear=linear_plain"};
    Engine reference(plain);

    set_log_level(LogLevel::warning);
    ::testing::internal::CaptureStderr();
    Engine& engine = start_engine();
    EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("failed its self-check"));
    launched_.clear();
    const Request request = greedy(random_prompt(40, 1), 5);
    expect_identical(run(engine, request), run(reference, request));
    EXPECT_THAT(launched_, ::testing::ElementsAre("linear_plain"));
  }

  std::set<std::string> launched_;
};

TEST_F(BrokenKernel, OneWrongElementIsCaughtAndTheKernelReplaced) {
  break_tuned_linears([](const LinearArgs& args) {
    const size_t last = size_t{1} * (args.num_tokens - 1) * args.out_stride;
    if (!args.epilogue.is_f32()) {
      static_cast<Bf16*>(args.out)[last] = to_bf16(1e4F);
    } else {
      static_cast<float*>(args.out)[last] = 1e4F;
    }
  });
  expect_replacement();
}

TEST_F(BrokenKernel, OneThatCannotLaunchIsReplaced) {
  break_tuned_linears([](const LinearArgs&) { fail("too many resources requested"); });
  expect_replacement();
}

TEST_F(BrokenKernel, WithNoReplacementTheEngineDoesNotStart) {
  backend_.intercept = [](std::string_view name, const OpArgs&, const auto& launch) {
    if (name != "norm") launch();
  };
  EXPECT_THAT(
      error_of([&] { start_engine(); }),
      AllOf(HasSubstr("no kernel can compute"), HasSubstr("norm: it failed its self-check")));
}

TEST_F(Running, WeightsThatCannotFitAreRefusedBeforeAnyKernelRuns) {
  backend_.free = 64 << 10;
  backend_.intercept = [](std::string_view name, const OpArgs&, const auto&) {
    ADD_FAILURE() << name << " was launched";
  };
  EXPECT_THAT(error_of([&] { start_engine(); }),
              AllOf(HasSubstr("not enough memory"), HasSubstr("No sizing flag makes it fit")));
}

TEST(Refusal, TheValueThatItOffersAllowsForWhatLoadingTheKernelsTakes) {
  const TinyHybrid model;
  EngineOptions options = model.options();
  const auto start_engine = [&] {
    auto backend = std::make_unique<WrappedBackend>();
    backend->free = 5 << 20;
    backend->intercept = [&free = backend->free](std::string_view, const OpArgs&,
                                                 const auto& launch) {
      free = 3 << 20;
      launch();
    };
    const Engine engine(options, std::move(backend));
  };
  options.max_num_seqs = 64;
  const std::string refusal = error_of(start_engine);
  const std::string advice = "would fit with --max-num-seqs ";
  ASSERT_THAT(refusal, AllOf(HasSubstr("not enough memory"), HasSubstr(advice)));
  options.max_num_seqs = std::stoi(refusal.substr(refusal.find(advice) + advice.size()));
  EXPECT_EQ(error_of(start_engine), "(no error)");
}

class BadCheckpoint : public ::testing::Test {
 protected:
  BadCheckpoint() { fs::copy(fixture("llama-nvfp4"), folder_.path()); }

  void replace(const std::string& file, const std::string& old_text, const std::string& new_text) {
    std::stringstream buffer;
    buffer << std::ifstream(folder_.path() / file, std::ios::binary).rdbuf();
    std::string bytes = buffer.str();
    const size_t at = bytes.find(old_text);
    ASSERT_NE(at, std::string::npos) << old_text;
    std::ofstream(folder_.path() / file, std::ios::binary)
        << bytes.replace(at, old_text.size(), new_text);
  }
  std::string error() const {
    return error_of([&] { const Engine engine(options_for(folder_.path())); });
  }

  TempDir folder_;
};

TEST_F(BadCheckpoint, TruncatedShard) {
  const fs::path shard = folder_.path() / "model.safetensors";
  fs::resize_file(shard, fs::file_size(shard) - 100);
  EXPECT_THAT(error(), HasSubstr("model.safetensors"));
}

TEST_F(BadCheckpoint, MissingNorm) {
  replace("model.safetensors", "layers.1.input_layernorm", "layers.1.other_layernorm");
  EXPECT_THAT(error(), HasSubstr("layers.1.input_layernorm"));
}

TEST_F(BadCheckpoint, WrongShape) {
  replace("config.json", "\"intermediate_size\": ", "\"intermediate_size\": 16");
  EXPECT_THAT(error(), HasSubstr("layers.0.mlp."));
}

TEST_F(BadCheckpoint, UnusedLayer) {
  replace("config.json", "\"num_hidden_layers\": ", "\"num_hidden_layers\": 1, \"was\": ");
  EXPECT_THAT(error(), HasSubstr("model.layers.1."));
}

}  // namespace
}  // namespace nybble::testing
