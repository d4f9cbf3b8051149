#include "engine/startup/memory_plan.h"

#include <random>

#include "kernels/catalog/named_gpus.h"
#include "support/test_support.h"

namespace nybble {
namespace {

// The sizes of Qwen3.6-27B: 19.8 GB of weights, 151 MB of state a sequence, 64 KiB of cache a
// token.
ModelNeeds large_hybrid() {
  const Problem attention = AttentionProblem{{24, 4, 256, 64, true}};
  return {
      .operations = {{"mlp", LinearProblem{{kNvfp4A16Weights, 5120, {34816}}}, {}, {}, 198},
                     {"attention", attention, TokenScope::sequence, {}, 16},
                     {"delta", GatedDeltaProblem{{16, 48}}, TokenScope::sequence}},
      .activation_bytes_per_token = 20480 + 10240 + 34816 + 12288,
      .caches = {{CacheSpec::Kind::recurrent, 0, std::vector<size_t>(48, 48 * 128 * 128 * 4)},
                 {CacheSpec::Kind::full, 0, std::vector<size_t>(32, 4 * 256 * 2 * kKvBlockTokens)}},
      .vocab = 248320,
      .max_positions = 262144};
}

class Memory : public ::testing::Test {
 protected:
  MemoryPlan plan(const MemoryRequest& request) const {
    const auto selections = select_kernels(needs_, {device_, kernels_for(device_.kind)});
    return plan_memory(needs_, selections, device_, supply_, request);
  }
  void use(std::string_view gpu_name) {
    device_ = *find_named_gpu(gpu_name);
    supply_ = idle_supply(device_);
  }

  ModelNeeds needs_ = large_hybrid();
  DeviceInfo device_ = *find_named_gpu("h100");
  MemorySupply supply_ = idle_supply(device_);
};

TEST_F(Memory, ALargeCardGetsTheFullContextAndSpendsItsBudget) {
  const MemoryPlan result = plan({});
  EXPECT_EQ(result.refusal, "");
  EXPECT_EQ(result.max_model_len, 262144);
  EXPECT_EQ(result.max_num_batched_tokens, 8192);
  EXPECT_GE(result.max_num_seqs, 64);
  EXPECT_NEAR(result.bytes.total(), 0.92 * device_.memory_bytes, 5 << 20);
  EXPECT_LE(result.bytes.state, result.bytes.cache);
}

TEST_F(Memory, DefaultsFitEveryCardThatHoldsTheWeights) {
  for (const std::string_view gpu_name : gpu_names()) {
    use(gpu_name);
    if (device_.memory_bytes < 20 * kGiB) continue;
    const MemoryPlan result = plan({});
    EXPECT_EQ(result.refusal, "") << gpu_name;
    EXPECT_GE(result.max_model_len, 8192) << gpu_name;
  }
}

TEST_F(Memory, AProgramThatStartsAtTheSameTimeIsNotChargedToTheBudget) {
  device_.memory_bytes = 140 * kGiB;
  supply_ = measured_supply(device_, 139 * kGiB, 30 * kGiB);
  EXPECT_EQ(plan({.max_model_len = 32768, .utilization = 0.3}).refusal, "");
}

TEST_F(Memory, OnlyWhatIsReallyFreeIsUsed) {
  supply_ = measured_supply(device_, 30 * kGiB, 29 * kGiB);
  const MemoryPlan result = plan({.max_model_len = 32768});
  EXPECT_EQ(result.refusal, "");
  EXPECT_LT(result.bytes.arena() + result.bytes.graphs, 29 * kGiB);
  EXPECT_GT(result.bytes.arena(), 28 * kGiB);
  EXPECT_GT(result.bytes.driver, kGiB);
}

TEST_F(Memory, TheCpuLeavesMostOfTheRamAlone) {
  device_ = {.name = "a CPU", .memory_bytes = 256 * kGiB};
  supply_ = {250 * kGiB};
  EXPECT_LT(plan({}).bytes.total() - plan({}).bytes.weights, 5 * kGiB);
  EXPECT_EQ(plan({.max_model_len = 262144}).cache_tokens, 262144);
}

TEST_F(Memory, GraphsStopAtMaxNumSeqsAndPaddingGetsASlot) {
  const MemoryPlan padded = plan({.max_num_seqs = 40});
  EXPECT_THAT(padded.graph_sizes, ElementsAre(1, 2, 4, 8, 16, 24, 32, 40));
  EXPECT_EQ(padded.allocated_slots, 41);
  EXPECT_EQ(plan({.max_num_seqs = 2}).allocated_slots, 2);
}

TEST_F(Memory, ThePrefixCacheGetsSlotsAndPagesEvenBesideOneSequence) {
  MemoryRequest request{.max_model_len = 4096, .max_num_seqs = 1, .max_num_batched_tokens = 2048};
  const MemoryPlan bare = plan(request);
  EXPECT_EQ(bare.spare_slots, 0);
  request.prefix_caching = true;
  const MemoryPlan caching = plan(request);
  EXPECT_EQ(caching.allocated_slots, 33);
  EXPECT_GT(caching.kv_blocks, 100 * bare.kv_blocks);

  // With room for little else, a default context leaves two slots and a given one leaves none.
  request.utilization = 1e-4 + 1.0 * bare.bytes.total() / device_.memory_bytes;
  EXPECT_EQ(plan(request).refusal, "");
  EXPECT_EQ(plan(request).spare_slots, 0);
  request.utilization += 0.02;
  request.max_model_len.reset();
  EXPECT_EQ(plan(request).spare_slots, 2);
}

TEST_F(Memory, ATiedWeightIsCountedOnce) {
  const size_t before = plan({}).bytes.weights;
  needs_.operations.push_back({"head", needs_.operations[0].problem, TokenScope::logits, 0});
  EXPECT_EQ(plan({}).bytes.weights, before);
}

TEST_F(Memory, RefusalsGiveTheNumbers) {
  use("rtx5090");
  EXPECT_THAT(plan({.max_model_len = 262144}).refusal,
              AllOf(HasSubstr("KV cache 16.00 GiB"), HasSubstr("--gpu-memory-utilization 0.92 of"),
                    HasSubstr("--max-model-len "), HasSubstr("--kv-cache-dtype fp8")));
  EXPECT_THAT(
      plan({.max_model_len = 4096, .kv_cache_bytes = 64 << 20}).refusal,
      AllOf(HasSubstr("holds 1024 tokens"), HasSubstr("--kv-cache-memory-bytes 268435456")));
  supply_.free_bytes = 10 * kGiB;
  EXPECT_THAT(plan({}).refusal, AllOf(HasSubstr("what is free"), HasSubstr("No sizing flag")));
}

TEST_F(Memory, FlagsOutOfRangeAreNamed) {
  EXPECT_THAT(error_of([&] { plan({.max_model_len = 262145}); }), HasSubstr("262144 positions"));
  EXPECT_THAT(error_of([&] { plan({.max_num_seqs = 0}); }), HasSubstr("--max-num-seqs"));
  EXPECT_THAT(error_of([&] { plan({.utilization = 1.5}); }), HasSubstr("--gpu-memory-utilization"));
}

// The request with the first remedy that a refusal offers, if that has numbers.
std::optional<MemoryRequest> follow_advice(MemoryRequest request, const std::string& refusal) {
  const size_t start = refusal.find("would fit with");
  if (start == std::string::npos) return std::nullopt;
  const std::string advice = refusal.substr(start, refusal.find(", or", start) - start);
  const auto read = [&](std::string_view flag, auto& field) {
    const size_t at = advice.find(flag);
    if (at != std::string::npos) field = std::stod(advice.substr(at + flag.size()));
  };
  read("--max-model-len ", request.max_model_len);
  read("--max-num-seqs ", request.max_num_seqs);
  read("--max-num-batched-tokens ", request.max_num_batched_tokens);
  read("--gpu-memory-utilization ", request.utilization);
  return request;
}

TEST_F(Memory, APlanKeepsItsFlagsAndItsBudgetAndAdviceWorks) {
  needs_.kv_format = kFp8Kv;
  std::mt19937 random(5);
  const auto maybe = [&](int most) {
    return random() % 2 == 0 ? std::optional<int>(1 + random() % most) : std::nullopt;
  };
  int advised = 0;
  for (int trial = 0; trial < 300; ++trial) {
    SCOPED_TRACE(trial);
    do {
      use(gpu_names()[random() % gpu_names().size()]);
    } while (device_.memory_bytes < 20 * kGiB);
    MemoryRequest request{maybe(262144), maybe(400), maybe(30000), 0.5 + 0.01 * (random() % 51)};
    request.prefix_caching = random() % 2 == 0;
    MemoryPlan result = plan(request);
    if (!result.refusal.empty()) {
      const auto remedy = follow_advice(request, result.refusal);
      ASSERT_TRUE(remedy) << result.refusal;
      request = *remedy;
      result = plan(request);
      ++advised;
    }
    ASSERT_EQ(result.refusal, "");
    EXPECT_LE(result.bytes.total(), request.utilization * device_.memory_bytes);
    EXPECT_LE(result.bytes.arena() + result.bytes.graphs, supply_.free_bytes);
    EXPECT_GE(result.cache_tokens, result.max_model_len);
    EXPECT_EQ(result.max_model_len, request.max_model_len.value_or(result.max_model_len));
    EXPECT_EQ(result.max_num_seqs, std::min(request.max_num_seqs.value_or(result.max_num_seqs),
                                            result.max_num_batched_tokens));
  }
  EXPECT_GT(advised, 30);
}

}  // namespace
}  // namespace nybble
