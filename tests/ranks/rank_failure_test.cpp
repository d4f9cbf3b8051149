// A rank that fails, hangs or strays ends the engine with its name, in bounded time.
#include <chrono>
#include <thread>

#include "base/error.h"
#include "ranks/ranked.h"

namespace nybble::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

class FaultyRank : public ::testing::TestWithParam<bool> {
 protected:
  FaultyRank() { options_.parallel.timeout_seconds = 2; }

  // The error of a request during which rank 2 calls `fault` after each launch of that type.
  template <class Args>
  std::string error_after(const std::function<void(const Args&)>& fault) {
    WatchedRanks ranks(options_, [](int, WrappedBackend& backend) { backend.defers = GetParam(); });
    ranks.backends[2]->intercept = [fault](std::string_view, const OpArgs& args,
                                           const auto& launch) {
      launch();
      if (const auto* own = std::get_if<Args>(&args)) fault(*own);
    };
    const auto start = std::chrono::steady_clock::now();
    const RequestOutput output = run(*ranks.engine, greedy({1, 2, 3}, 5));
    EXPECT_EQ(output.finish, FinishReason::error);
    EXPECT_EQ(ranks.engine->failure(), output.error);
    ranks.engine.reset();
    EXPECT_LT(std::chrono::steady_clock::now() - start, std::chrono::seconds(15));
    return output.error;
  }

  EngineOptions options_ = on_ranks(options_for(fixture("llama-nvfp4")), 4);
};

TEST_P(FaultyRank, ThatFailsIsNamed) {
  EXPECT_THAT(error_after<AttentionArgs>([](const auto&) { fail("the bus has fallen off"); }),
              HasSubstr("rank 2 has failed: the bus has fallen off"));
}

// Before a collective the others wait for it, and after the last one only the engine does.
TEST_P(FaultyRank, ThatHangsIsNamed) {
  const auto hang = [](const auto&) { std::this_thread::sleep_for(std::chrono::hours(1)); };
  const auto names_it = AllOf(HasSubstr("failed: rank 2 did not answer within 2 s"),
                              HasSubstr("--distributed-timeout-seconds"));
  EXPECT_THAT(error_after<AttentionArgs>(hang), names_it);
  EXPECT_THAT(error_after<SampleArgs>(hang), names_it);
}

TEST_P(FaultyRank, ThatSamplesAnotherTokenIsNamed) {
  EXPECT_THAT(error_after<SampleArgs>([](const SampleArgs& args) { args.results->token ^= 1; }),
              HasSubstr("rank 2 chose other tokens than rank 0"));
}

TEST_P(FaultyRank, WhoseSumIsWrongStopsTheStart) {
  const auto spoil = [](int rank, WrappedBackend& backend) {
    backend.defers = GetParam();
    backend.intercept = [rank](std::string_view, const OpArgs& args, const auto& launch) {
      launch();
      const auto* sum = std::get_if<AllReduceArgs>(&args);
      if (sum != nullptr && rank == 3 && sum->peers != nullptr) sum->residual[77] += 1;
    };
  };
  EXPECT_THAT(error_of([&] { WatchedRanks(options_, spoil); }),
              AllOf(HasSubstr("rank 3 has failed: all_reduce gave"), HasSubstr("for element 77")));
}

INSTANTIATE_TEST_SUITE_P(AtOnceOrQueued, FaultyRank, ::testing::Bool());

}  // namespace
}  // namespace nybble::testing
