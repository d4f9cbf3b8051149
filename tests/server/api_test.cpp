#include "server/api.h"

#include "frontend/pipeline.h"
#include "support/test_support.h"

namespace nybble::server {
namespace {

TEST(Api, OnlyANewGrammarNeedsASlowWorker) {
  Pipeline pipeline({{.model = NYBBLE_SOURCE_DIR "/tests/fixtures/llama-nvfp4",
                      .device = "cpu",
                      .cpu_threads = 1,
                      .max_model_len = 64,
                      .max_num_seqs = 1}});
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
