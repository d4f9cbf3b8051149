// What needs an engine behind the API: its health, and the admission of requests.
#include "server/api.h"

#include <semaphore>
#include <thread>

#include "frontend/pipeline.h"
#include "support/test_support.h"

namespace nybble::server {
namespace {

using namespace std::chrono_literals;
using ::testing::HasSubstr;

EngineOptions small_engine() {
  return {.model = NYBBLE_SOURCE_DIR "/tests/fixtures/llama-nvfp4",
          .device = "cpu",
          .cpu_threads = 1,
          .max_model_len = 64,
          .max_num_seqs = 1};
}

bool is_healthy(const Admission& admission) {
  try {
    admission.check_health();
    return true;
  } catch (const ApiError& error) {
    EXPECT_EQ(error.status(), 503);
    EXPECT_THAT(error.what(), HasSubstr("no progress"));
    return false;
  }
}

bool becomes(const Admission& admission, bool healthy) {
  const auto deadline = std::chrono::steady_clock::now() + 30s;
  while (is_healthy(admission) != healthy) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(5ms);
  }
  return true;
}

TEST(Health, FollowsTheEnginesProgress) {
  std::counting_semaphore<> may_go_on{0};
  Engine engine(small_engine());
  const Metrics metrics("model", engine.info(), false);
  const Admission admission(engine, metrics, {.stall_seconds = 0.02});
  std::this_thread::sleep_for(50ms);
  EXPECT_TRUE(is_healthy(admission)) << "idleness is no stall";

  // A handler runs on the engine thread, so this one hangs it.
  engine.submit({.prompt = {1}, .params = {.max_tokens = 8, .ignore_eos = true}},
                [&](const RequestOutput& /*update*/) { may_go_on.acquire(); });
  EXPECT_TRUE(becomes(admission, false));
  may_go_on.release(8);
  EXPECT_TRUE(becomes(admission, true));
}

TEST(Health, ALargeModelsStepOnFewCoresIsNoStall) {
  EngineInfo info{.max_model_len = 32768, .max_num_batched_tokens = 512};
  info.work.bf16_flops_per_token = 2 * 27e9;
  info.device.num_sms = 2;
  info.device.kind = DeviceKind::cpu;
  const double at_ten_gigaflops = 512 * 2 * 27e9 / 10e9;
  EXPECT_GT(longest_step_seconds(info), at_ten_gigaflops);
  info.device.kind = DeviceKind::cuda;
  EXPECT_EQ(longest_step_seconds(info), 60);
}

TEST(Api, OnlyANewGrammarNeedsASlowWorker) {
  Pipeline pipeline({small_engine()});
  Api api(pipeline.engine(), {{"toy"}, "toy", pipeline.processor()}, {});
  const auto is_slow = [&](const char* constraint) {
    const HttpRequest request{
        .method = "POST",
        .path = "/v1/completions",
        .body = format_text(R"({{"prompt": [1], "structured_outputs": {}}})", constraint)};
    const Handling handling = api.handle(request, [] {});
    const auto* work = std::get_if<SlowWork>(&handling);
    return work != nullptr && (*work)() != nullptr;
  };
  EXPECT_FALSE(is_slow("null"));
  EXPECT_TRUE(is_slow(R"({"regex": "a+"})"));
  EXPECT_FALSE(is_slow(R"({"regex": "a+"})"));
  EXPECT_TRUE(is_slow(R"({"regex": "(a"})"));
  EXPECT_TRUE(is_slow(R"({"regex": "(a"})")) << "a failure is not kept";
}

}  // namespace
}  // namespace nybble::server
