// The GPUs' collectives, between emulators that each run on a thread of their own.
#include <nlohmann/json.hpp>

#include <fstream>
#include <thread>

#include "engine/harness.h"
#include "engine/ranks/link_check.h"
#include "engine/ranks/rank_devices.h"
#include "engine/ranks/rank_group.h"
#include "kernels/catalog/named_gpus.h"
#include "kernels/gpu/emulator_backend.h"
#include "kernels/gpu/other_gpus.h"

namespace nybble::testing {
namespace {

using ::testing::HasSubstr;

struct Wiring {
  int ranks;
  MailPath path;
  bool shares_card;
};

Backends emulated_ranks(const Wiring& wiring) {
  Backends backends;
  for (int rank = 0; rank < wiring.ranks; ++rank) {
    backends.push_back(gpu::open_as(find_named_gpu("rtx3090").value_or(DeviceInfo{})));
    static_cast<gpu::EmulatorBackend&>(*backends.back()).index = wiring.shares_card ? 0 : rank;
  }
  return backends;
}

EngineOptions wired(EngineOptions options, const Wiring& wiring) {
  options.parallel = {.ranks = wiring.ranks, .path = wiring.path, .timeout_seconds = 600};
  options.forced_kernels = {"all_reduce=all_reduce_one_shot"};  // which keeps NCCL out
  options.graphs =
      wiring.ranks == 2;  // More kernels that wait at once would crowd a small machine.
  return options;
}

class Wired : public ::testing::TestWithParam<Wiring> {
 protected:
  // Connecting runs the start-up check, in several rounds and from graphs too.
  Wired() : group_(pointers_to(backends_), 600) { group_.connect(wired({}, GetParam())); }

  void launch(int rank, std::string_view kernel, const OpArgs& args, Workspace workspace = {}) {
    (*backends_[rank]->find_launcher(kernel))(args, workspace);
  }

  Backends backends_ = emulated_ranks(GetParam());
  RankGroup group_;
};

TEST_P(Wired, SumsInRankOrderWithTheResidualAndTheNorm) {
  constexpr int kRows = 5;
  constexpr int kWidth = 6152;
  constexpr int kStride = kWidth + 8;
  const int ranks = group_.size();
  // Sizes lie so far apart that FP32 sums depend on their order.
  const auto draw = [](int seed, int at) {
    const uint64_t bits = mix_bits(seed, at);
    return std::ldexp(static_cast<float>(bits % 2001) - 1000,
                      static_cast<int>(bits >> 60) * 2 - 30);
  };
  std::vector<float> weight(kWidth);
  for (int k = 0; k < kWidth; ++k) weight[k] = 1 + static_cast<float>(k % 7) / 8;
  std::vector<float> expected(size_t{kRows} * kStride, 1);
  for (int at = 0; at < kRows * kStride; ++at) {
    float sum = 0;
    for (int rank = 0; rank < ranks; ++rank) sum += to_float(to_bf16(draw(rank, at)));
    if (at % kStride < kWidth) expected[at] += sum;
  }
  const std::vector<double> normed = reference::norm(
      {expected.data(), nullptr, weight.data(), 1e-6F, kRows, kWidth, nullptr, kStride});

  // A stand-in for the library, which has the ranks' messages to itself between two meetings.
  std::vector<Bf16*> messages(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    Communicator& peers = group_.communicator(rank);
    peers.library_sum = [&, rank](void* values, size_t count) {
      messages[rank] = static_cast<Bf16*>(values);
      peers.meet();
      for (size_t at = 0; rank == 0 && at < count; ++at) {
        float sum = 0;
        for (const Bf16* message : messages) sum += to_float(message[at]);
        for (Bf16* message : messages) message[at] = to_bf16(sum);
      }
      peers.meet();
    };
  }

  for (const std::string_view kernel : {kOneShotKernel, kLibraryKernel}) {
    group_.run([&](int rank) {
      std::vector<float> branch(expected.size());
      for (int at = 0; at < kRows * kStride; ++at) branch[at] = draw(rank, at);
      std::vector<float> residual(expected.size(), 1);
      std::vector<Bf16> out(expected.size());
      std::vector<Bf16> message(size_t{kRows} * kWidth);
      launch(rank, kernel,
             AllReduceArgs{&group_.communicator(rank),
                           branch.data(),
                           OutputType::f32,
                           residual.data(),
                           true,
                           kRows,
                           kWidth,
                           kStride,
                           {residual.data(), nullptr, weight.data(), 1e-6F, kRows, kWidth,
                            out.data(), kStride}},
             {message.data(), std::span(message).size_bytes()});
      const double rounding = kernel == kLibraryKernel ? 0x1p-8 : 0;  // of the sum
      for (int at = 0; at < kRows * kStride; ++at) {
        const double slack = rounding * (std::abs(expected[at]) + 1);
        ASSERT_NEAR(residual[at], expected[at], slack) << kernel << " " << rank << " " << at;
        if (at % kStride >= kWidth) continue;
        ASSERT_EQ(branch[at], 0);
        const double wanted = normed[at / kStride * kWidth + at % kStride];
        ASSERT_NEAR(to_float(out[at]), wanted,
                    (0x1.1p-8 + 2 * rounding) * std::abs(wanted) + rounding);
      }
    });
  }
}

// The host's part is played by hand, since an emulator's launch does not return before its kernel.
TEST_P(Wired, AKernelNamesTheRankThatItWaitsForOnceTheAlarmIsRaised) {
  const int last = group_.size() - 1;
  Alarm& alarm = *group_.communicator(0).mail.alarm;
  group_.run([&](int rank) {
    if (rank == last) {
      std::this_thread::sleep_for(std::chrono::seconds(1));
      EXPECT_THAT(alarm.missing, ::testing::Each(0));
      return std::atomic_ref(alarm.raised).store(1);
    }
    std::vector<float> branch(64);
    group_.communicator(rank).takes_turns = false;
    launch(rank, kOneShotKernel,
           AllReduceArgs{&group_.communicator(rank), branch.data(), OutputType::f32, nullptr, false,
                         1, 64, 64});
  });
  for (int rank = 0; rank < kMaxRanks; ++rank) EXPECT_EQ(alarm.missing[rank], rank == last);
}

TEST_P(Wired, TheCheckFindsMessagesThatGoAstray) {
  Mail& mail = group_.communicator(1).mail;
  std::swap(mail.rank, group_.communicator(0).mail.rank);
  mail.alarm->raised = 1;
  EXPECT_THAT(error_of([&] { check_links(group_, kOneShotKernel, false); }),
              HasSubstr("all_reduce_one_shot gave"));
}

INSTANTIATE_TEST_SUITE_P(Ranks, Wired,
                         ::testing::Values(Wiring{2, MailPath::host, false},
                                           Wiring{2, MailPath::peer, false},
                                           Wiring{3, MailPath::peer, true},
                                           Wiring{8, MailPath::host, true}));

TEST(EmulatedRanks, GiveTheFixturesExpectedValues) {
  for (const auto& [name, wiring] : {std::pair{"sample", Wiring{2, MailPath::peer, true}},
                                     {"qwen3-moe-nvfp4", {2, MailPath::host, false}},
                                     {"gemma4-moe-nvfp4", {2, MailPath::peer, false}},
                                     {"awq", {2, MailPath::host, true}}}) {
    EngineOptions options = wired(options_for(fixture(name)), wiring);
    options.activation_bits = 16;
    options.kv_format = kBf16Kv;
    options.max_num_seqs = 1;
    options.max_num_batched_tokens = 32;
    options.kv_cache_bytes = 8 << 20;
    Engine engine(options, emulated_ranks(wiring));
    const auto expected = nlohmann::json::parse(std::ifstream(fixture(name) / "expected.json"));
    // The last token is a step of its own, from a graph.
    EXPECT_LT(mean_logprob_error(engine, expected["ids"], expected["logprobs"], 33), 0.03) << name;
  }
}

}  // namespace
}  // namespace nybble::testing
