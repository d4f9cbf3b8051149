#include "server/api.h"

#include "support/test_support.h"

namespace nybble::server {
namespace {

TEST(Api, OnlyANewGrammarNeedsASlowWorker) {
  TextModel text;
  const auto engine = start_engine({.model = NYBBLE_SOURCE_DIR "/tests/fixtures/llama-nvfp4",
                                    .device = "cpu",
                                    .cpu_threads = 1,
                                    .max_model_len = 64,
                                    .max_num_seqs = 1},
                                   {}, text);
  Api api(*engine, served_model(text, "toy", {}), {});
  const auto is_taken = [&](const char* constraint, bool on_slow_worker) {
    const HttpRequest request{
        .method = "POST",
        .path = "/v1/completions",
        .body = format_text(R"({{"prompt": [1], "structured_outputs": {}}})", constraint),
        .on_slow_worker = on_slow_worker};
    return api.handle(request, [] {}) != nullptr;
  };

  EXPECT_TRUE(is_taken("null", false));
  EXPECT_FALSE(is_taken(R"({"regex": "a+"})", false));
  EXPECT_TRUE(is_taken(R"({"regex": "a+"})", true));
  EXPECT_TRUE(is_taken(R"({"regex": "a+"})", false));

  EXPECT_TRUE(is_taken(R"({"regex": "(a"})", true));
  EXPECT_FALSE(is_taken(R"({"regex": "(a"})", false)) << "a failure is not kept";
}

}  // namespace
}  // namespace nybble::server
