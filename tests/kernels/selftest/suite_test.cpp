// The suite must catch a kernel with one small fault, and pass one that only rounds.
#include <algorithm>
#include <cstring>

#include "kernels/selftest/cases.h"
#include "kernels/selftest/weights.h"
#include "ops/attention/nvfp4_kv.h"
#include "stand_in.h"
#include "support/test_support.h"
#include "tensor_core_rounding.h"

namespace nybble::testing {
namespace {

const KernelInfo& cpu_kernel(std::string_view name) {
  return *std::ranges::find(cpu_kernels(), name, &KernelInfo::name);
}

// Declared as a GPU's, a kernel gets the widest tolerances that the suite has.
KernelInfo as_gpu_kernel(std::string_view name) {
  KernelInfo kernel = cpu_kernel(name);
  kernel.device = DeviceKind::cuda;
  return kernel;
}

// Runs the cases that match `filter`, of which there must be one, with `faulty` in the place of a
// CPU kernel. It is handed the arguments and a function that launches the real kernel.
template <class Args, class Faulty>
CheckResult run_faulty(std::string_view name, const std::string& filter, Faulty faulty) {
  StandIn backend;
  backend.install(as_gpu_kernel(name), [&](const OpArgs& args, Workspace workspace) {
    faulty(std::get<Args>(args), [&](const Args& changed) {
      (*backend.cpu().find_launcher(name))(changed, workspace);
      return workspace;
    });
  });
  const std::vector<CheckResult> results = backend.run({.filter = filter});
  EXPECT_EQ(results.size(), 1) << filter;
  CheckResult result = results.at(0);
  EXPECT_EQ(result.passed, result.detail.empty());
  return result;
}

template <class Faulty>
std::string linear_fault(Faulty faulty,
                         const std::string& filter = "/nvfp4a16-n256+128+128-k1024-r9-") {
  return run_faulty<LinearArgs>("linear_f32", filter, faulty).detail;
}

// Launches with `element` changed, and then restores it.
template <class T, class Launch>
void with_changed(const T& element, T value, const Launch& launch) {
  const T saved = std::exchange(const_cast<T&>(element), value);
  launch();
  const_cast<T&>(element) = saved;
}

// A linear kernel that reads its packed weight with the lowest bit of that byte flipped.
auto flipping(int offset) {
  return [offset](LinearArgs args, auto launch) {
    const uint8_t& byte = static_cast<const uint8_t*>(args.weight->data)[offset];
    with_changed(byte, static_cast<uint8_t>(byte ^ 1), [&] { launch(args); });
  };
}

TEST(Suite, PassesTheUnchangedKernel) {
  EXPECT_EQ(linear_fault([](auto args, auto launch) { launch(args); }), "");
}

TEST(Suite, CatchesOneWrongWeightOrScale) {
  for (const int offset : {1000, 288 * 5 + 256 + 3}) {
    EXPECT_THAT(linear_fault(flipping(offset)), HasSubstr("of 4608 wrong"));
  }
}

// One code that is off by one hides in the rounding of a long sum, and shows in an exact case.
TEST(Suite, CatchesOneWrongInt4ScaleZeroPointOrCode) {
  constexpr const char* kRandom = "/int4g128z-f16-n256+128+128-k1024-r100-";
  constexpr const char* kExact = "/codes-int4g128z-f16-n256-k256-r8-";
  for (const auto& [at, filter] : {std::pair{1, kRandom}, {64 + 5, kRandom}, {96 + 128, kExact}}) {
    EXPECT_THAT(linear_fault(flipping(at), filter), HasSubstr(" wrong")) << at;
  }
}

TEST(Suite, CatchesATileThatGoesToAnotherExpert) {
  const auto misroute = [](ExpertLinearArgs args, auto launch) {
    with_changed(args.expert_tiles[1].expert, args.expert_tiles[0].expert, [&] { launch(args); });
  };
  EXPECT_THAT(run_faulty<ExpertLinearArgs>("expert_f32", "/bf16-n24+24-k288", misroute).detail,
              HasSubstr(" wrong"));
}

TEST(Suite, CatchesARoutingThatBreaksATieWronglyOrRepeatsAnExpert) {
  const auto favour_later = [](RouteArgs args, auto launch) {
    std::vector<float> logits(args.logits, args.logits + args.num_tokens * args.stride);
    for (size_t i = 0; i < logits.size(); ++i) logits[i] += 1e-6F * (i % args.stride);
    args.logits = logits.data();
    launch(args);
  };
  EXPECT_THAT(run_faulty<RouteArgs>("route", "top8-r16-tied", favour_later).detail,
              HasSubstr("inverse_permutation: "));
  const auto repeat = [](RouteArgs args, auto launch) {
    launch(args);
    args.expert_tiles[1].expert = args.expert_tiles[0].expert;
  };
  EXPECT_THAT(run_faulty<RouteArgs>("route", "top8-r1-wild", repeat).detail,
              HasSubstr("token 0 has a wrong expert"));
}

TEST(Suite, CatchesTheGlobalScaleOfAnotherPart) {
  const auto share_scale = [](LinearArgs args, auto launch) {
    PackedWeight weight = *args.weight;
    weight.global_scales[2] = weight.global_scales[0];
    args.weight = &weight;
    launch(args);
  };
  EXPECT_THAT(linear_fault(share_scale), HasSubstr("columns 384..511"));
}

TEST(Suite, CatchesARowThatIsNotWritten) {
  const auto skip_last_row = [](LinearArgs args, auto launch) {
    --args.num_tokens;
    launch(args);
  };
  EXPECT_THAT(linear_fault(skip_last_row, "/fp8-n128+128-k512-gated-r9-"),
              HasSubstr("128 of 1152 wrong (128 NaN) in rows 8..8"));
}

TEST(Suite, CatchesWritesToInputsGuardsAndPadding) {
  EXPECT_THAT(linear_fault([](LinearArgs args, auto launch) {
                launch(args);
                const_cast<Bf16*>(args.x)[5] = {};
              }),
              HasSubstr("x: 1 written that must not be"));
  EXPECT_THAT(linear_fault([](LinearArgs args, auto launch) {
                const Workspace workspace = launch(args);
                static_cast<char*>(workspace.data)[workspace.bytes] = 0;
              }),
              HasSubstr("workspace: written at byte"));
  const auto write_padding = [](NormArgs args, auto launch) {
    launch(args);
    args.out[args.width] = {};
  };
  EXPECT_THAT(run_faulty<NormArgs>("norm", "/c72-r1", write_padding).detail, HasSubstr("[0, 72]"));
}

TEST(Suite, CatchesBitsThatDifferBetweenRuns) {
  int runs = 0;
  const auto drift = [&](LinearArgs args, auto launch) {
    launch(args);
    *static_cast<uint8_t*>(args.out) ^= runs++;
  };
  EXPECT_THAT(linear_fault(drift, "/fp16-n256+128+128-k1024-r9-f32"), HasSubstr("other bits"));
}

TEST(Suite, CatchesOneMissingKeyAmongThousands) {
  const auto drop_newest = [](AttentionArgs args, auto launch) {
    const int32_t& context_len = args.batch.sequences[0].context_len;
    with_changed(context_len, context_len - 1, [&] { launch(args); });
  };
  EXPECT_FALSE(
      run_faulty<AttentionArgs>("attention", "h4x6-d256-gated-bf16-decode-5000", drop_newest)
          .passed);
}

TEST(Suite, CatchesAWindowThatIsOffByOneOrIgnored) {
  for (const int window : {62, 64, 0}) {
    const auto resize = [&](AttentionArgs args, auto launch) {
      args.shape.window = window;
      launch(args);
    };
    const CheckResult result =
        run_faulty<AttentionArgs>("attention", "d256-gated-bf16-w63-sliding-chunks", resize);
    EXPECT_FALSE(result.passed) << window;
    // A longer window reaches a stale block, which holds NaNs.
    EXPECT_EQ(result.detail.find("(0 NaN)") != std::string::npos, window == 62) << result.detail;
  }
}

TEST(Suite, CatchesABiasScaleOrMagnitudeThatIsIgnored) {
  const auto without = [](auto field, auto value) {
    return [=](auto args, auto launch) {
      args.*field = value;
      launch(args);
    };
  };
  EXPECT_NE(linear_fault(without(&LinearArgs::bias, nullptr), "/fp8-n96+16+16-k256-bias-r24"), "");
  EXPECT_FALSE(run_faulty<AttentionArgs>("attention", "h2x4-d128-bf16-w4096",
                                         without(&AttentionArgs::scale, 0))
                   .passed);
  EXPECT_FALSE(run_faulty<RopeCacheArgs>("rope_cache", "d80-gated-bf16-rot20-r3",
                                         without(&RopeCacheArgs::magnitude, 1))
                   .passed);
}

TEST(Suite, CatchesAPositionThatIsOffByOne) {
  const auto shift = [](RopeCacheArgs args, auto launch) {
    const int32_t& position =
        args.rotary_positions != nullptr ? args.rotary_positions[0].axes[0] : args.positions[0];
    with_changed(position, position + 1, [&] { launch(args); });
  };
  EXPECT_FALSE(run_faulty<RopeCacheArgs>("rope_cache", "h4x6-d256-gated-bf16", shift).passed);
  EXPECT_FALSE(run_faulty<RopeCacheArgs>("rope_cache", "h4x6-d256-gated-nvfp4", shift).passed);
}

TEST(Suite, CatchesFaultsInAnNvfp4Cache) {
  const auto fault_of = [](auto faulty) {
    return run_faulty<RopeCacheArgs>("rope_cache", "h4x6-d256-gated-nvfp4", faulty).detail;
  };
  EXPECT_THAT(fault_of([](RopeCacheArgs args, auto launch) {
                args.key_balance = nullptr;
                launch(args);
              }),
              ::testing::AllOf(HasSubstr("keys: "), HasSubstr("qkv: ")));

  // Changes the first token's values after the launch. A head of 256 is one chunk.
  const auto after = [&](auto change) {
    return fault_of([&](RopeCacheArgs args, auto launch) {
      launch(args);
      const size_t first = reference::cache_index(args.shape, args.slot_mapping[0], 0);
      change(static_cast<uint8_t*>(args.cache.values) + nvfp4_kv::word_offset(first),
             args.qkv + args.shape.value_column());
    });
  };
  EXPECT_EQ(after([](uint8_t*, const Bf16*) {}), "");
  EXPECT_THAT(after([](uint8_t* chunk, const Bf16*) { chunk[0] ^= 1; }), HasSubstr("not nearest"));
  EXPECT_THAT(after([](uint8_t* chunk, const Bf16*) { chunk[kKvChunkBytes] = 0; }),
              HasSubstr("must not be"));
  const auto round_coarsely = [](uint8_t* chunk, const Bf16* values) {
    float group[kNvfp4Group];
    std::transform(values, values + kNvfp4Group, group, to_float);
    const uint8_t scale = chunk[nvfp4_kv::scale_offset(0)] += 16;
    const uint32_t words[] = {nvfp4_kv::pack_word(group, scale),
                              nvfp4_kv::pack_word(group + 8, scale)};
    std::memcpy(chunk, words, sizeof words);
  };
  EXPECT_THAT(after(round_coarsely), HasSubstr("is better"));

  // Queries of zero steer nothing.
  const auto unsteered = [](RopeCacheArgs args, auto launch) {
    const std::vector<float> zeros(args.shape.head_dim);
    args.query_norm = zeros.data();
    launch(args);
  };
  EXPECT_THAT(fault_of(unsteered), HasSubstr("keys: the error is not steered"));

  const auto swap_arrays = [](AttentionArgs args, auto launch) {
    std::swap(args.cache.keys, args.cache.values);
    launch(args);
  };
  EXPECT_FALSE(
      run_faulty<AttentionArgs>("attention", "h4x6-d256-gated-nvfp4-decode-5000", swap_arrays)
          .passed);
}

TEST(Suite, CatchesOneSkippedUpdateOfTheState) {
  const auto skip = [](GatedDeltaArgs args, auto launch) {
    const float& b = args.ab[900 * args.ab_stride + args.shape.value_heads + 1];
    with_changed(b, -30.0F, [&] { launch(args); });
  };
  const CheckResult result = run_faulty<GatedDeltaArgs>("gated_delta", "1000-parallel", skip);
  EXPECT_THAT(result.detail, HasSubstr("out: "));
}

TEST(Suite, CatchesANewSequenceThatReadsItsState) {
  const auto keep_state = [](GatedDeltaArgs args, auto launch) {
    with_changed(args.batch.sequences[0].context_len, 4, [&] { launch(args); });
  };
  const CheckResult result = run_faulty<GatedDeltaArgs>("gated_delta", "h1x3-decode6", keep_state);
  EXPECT_THAT(result.detail, HasSubstr("state: 49152 of 294912 wrong (49152 NaN)"));
}

TEST(Suite, CatchesADeferredUpdateThatIsLostOrAppliedTwice) {
  const auto lose = [](GatedDeltaArgs args, auto launch) {
    for (int head = 0; head < args.shape.value_heads; ++head) {
      int32_t& count = args.deferred[args.batch.sequences[0].state_index * 3 + head].count;
      count = std::max(count - 1, 0);
    }
    launch(args);
  };
  const auto keep = [](GatedDeltaArgs args, auto launch) {
    DeferredUpdates* first = args.deferred + args.batch.sequences[0].state_index * 3;
    const std::vector before(first, first + 3);
    launch(args);
    std::ranges::copy(before, first);
  };
  EXPECT_THAT(run_faulty<GatedDeltaArgs>("gated_delta", "h1x3-decode1", lose).detail,
              HasSubstr("state: "));
  EXPECT_THAT(run_faulty<GatedDeltaArgs>("gated_delta", "h1x3-decode1", keep).detail,
              HasSubstr("state: "));
}

TEST(Suite, CatchesARelativeBiasThatIsOneTokenOff) {
  const auto fault = [](int skipped, int dropped) {
    const auto faulty = [=](RelativeAttentionArgs args, auto launch) {
      args.profiles += skipped * kRelativeRank;
      args.extent -= dropped;
      launch(args);
    };
    return run_faulty<RelativeAttentionArgs>("relative_attention", "d128-gated-bf16-bias90-ragged",
                                             faulty)
        .detail;
  };
  EXPECT_EQ(fault(0, 0), "");
  EXPECT_THAT(fault(0, 1), HasSubstr("out: "));
  EXPECT_THAT(fault(1, 1), HasSubstr("out: "));
}

TEST(Suite, CatchesEachFilterOfTheSamplerWhenItIsALittleOff) {
  using Change = void (*)(SampleSettings&);
  int index = 0;
  for (const Change change : std::initializer_list<Change>{
           [](SampleSettings& row) { row.top_k += row.top_k > 0 ? 1 : 0; },
           [](SampleSettings& row) { row.top_p *= 1.05F; },
           [](SampleSettings& row) { row.min_p *= 0.9F; },
           [](SampleSettings& row) { row.temperature *= 1.05F; },
           [](SampleSettings& row) { row.penalties.num_drafts = 0; },
           [](SampleSettings& row) { row.penalties.min_len += 1; },
           [](SampleSettings& row) { row.penalties.frequency = 0; }}) {
    SCOPED_TRACE(index++);
    const auto faulty = [&](SampleArgs args, auto launch) {
      std::vector<SampleSettings> settings(args.settings, args.settings + args.num_tokens);
      std::for_each(settings.begin(), settings.end(), change);
      args.settings = settings.data();
      launch(args);
    };
    EXPECT_THAT(run_faulty<SampleArgs>("sample", "v1000-r408", faulty).detail, HasSubstr("token"));
  }
}

TEST(Suite, GoesOnAfterALaunchFails) {
  StandIn backend;
  backend.install(cpu_kernel("swiglu"), [](auto&&...) { fail("no such luck"); });
  const std::vector<CheckResult> results = backend.run({.quick = true});
  ASSERT_GT(results.size(), 1);
  EXPECT_EQ(describe(results[0]), "FAIL  swiglu/c8-r1  worst 0  it did not run: no such luck");
}

TEST(Suite, FailsAKernelThatNoCaseFits) {
  KernelInfo kernel = cpu_kernel("swiglu");
  kernel.min_tokens = 1'000'000;
  StandIn backend;
  backend.install(kernel, [](auto&&...) {});
  EXPECT_THAT(backend.run({}).at(0).detail, HasSubstr("declines every case"));
}

TEST(SelfCheck, PassesEveryCpuKernelAndFailsOneThatDoesNothing) {
  for (const KernelInfo& kernel : cpu_kernels()) {
    Problem problem;
    Ops::for_each([&]<class P>(P each) {
      if constexpr (requires { each.weight; }) each.weight = {kNvfp4Weights, 5120, {17408}};
      if constexpr (requires { each.width; }) each.width = 5120;
      if constexpr (requires { each.route; }) each.route = {256, 8, true};
      if constexpr (requires { each.shape.window; }) each.shape = {24, 4, 256, 64, true};
      if constexpr (requires { each.shape.key_heads; }) each.shape = {16, 48};
      if constexpr (std::is_same_v<P, AttendDepthProblem>) each.width = 2304;
      if constexpr (std::is_same_v<P, GateMessagesProblem>) each.width = 2304;
      if constexpr (std::is_same_v<P, ConvolveHeadsProblem>) each.shape = {24, 8, 128, true};
      if constexpr (std::is_same_v<P, PatchifyProblem>) each.shape = {16, 2, 48, 1152};
      if constexpr (std::is_same_v<P, PatchAttentionProblem>) each.shape = {16, 72};
      if constexpr (std::is_same_v<P, NormHeadsProblem>) each.shape = {16, 72};
      if constexpr (std::is_same_v<P, StateSpaceProblem>) each.shape = {64, 64, 8};
      if constexpr (std::is_same_v<P, BlockConvProblem>) each.shape = {5120, 2, 16};
      if constexpr (std::is_same_v<P, TopTokensProblem>) each.shape = {5120, 16};
      if constexpr (std::is_same_v<P, ChooseDraftsProblem>) each.shape = {16, 256};
      if constexpr (requires { each.shape.total(); }) each.shape = {4, 2560};
      if constexpr (requires { each.shape.heads_each; }) each.shape = {3, 8, 160};
      if constexpr (requires { each.shape.dilation; }) each.shape = {10240, 3};
      if constexpr (requires {
                      each.shape.key_column();
                      each.shape.budget;
                    })
        each.shape = {4, 128, 64, 512};
      if constexpr (requires { each.shape.attention; }) each.shape = {{24, 2, 256, 64, true}, 512};
      if (P::Args::kOp == kernel.op) problem = each;
    });
    StandIn backend;
    const CheckResult result = check_kernel(backend.cpu(), kernel, problem);
    EXPECT_TRUE(result.passed) << describe(result);
    EXPECT_THAT(check_kernel(backend, kernel, problem).detail, HasSubstr("no launcher"));
    backend.install(kernel, [](auto&&...) {});
    EXPECT_THAT(check_kernel(backend, kernel, problem).detail, HasSubstr("wrong"));
  }
}

void expect_all_pass(StandIn& backend, const ConformanceOptions& options) {
  const std::vector<CheckResult> results = backend.run(options);
  EXPECT_FALSE(results.empty());
  for (const CheckResult& result : results) EXPECT_TRUE(result.passed) << describe(result);
}

TEST(Tolerances, AdmitTensorCoreGemms) {
  for (const bool fp8 : {false, true}) {
    KernelInfo kernel = as_gpu_kernel("linear_plain");
    kernel.activation_bits = fp8 ? 8 : 16;
    kernel.max_tokens = 9;
    StandIn backend;
    backend.install(kernel, [&](const OpArgs& args, Workspace) {
      rounded_linear(std::get<LinearArgs>(args), backend.last_weight(), fp8);
    });
    expect_all_pass(backend, {.filter = fp8 ? "/fp8-" : "/fp16"});
  }
}

TEST(Tolerances, AdmitScalesAndScaledWeightsInBf16) {
  KernelInfo kernel = as_gpu_kernel("linear_plain");
  kernel.max_tokens = 8;
  StandIn backend;
  backend.install(kernel, [&](const OpArgs& args, Workspace) {
    rounded_linear(std::get<LinearArgs>(args), conformance::with_bf16_scales(backend.last_weight()),
                   false);
  });
  for (const char* filter : {"int4g96", "int4row", "fp8row"}) {
    expect_all_pass(backend, {.filter = filter});
  }
}

TEST(Tolerances, AdmitBf16SoftmaxWeights) {
  StandIn backend;
  backend.install(as_gpu_kernel("attention"), [](const OpArgs& args, Workspace) {
    rounded_attention(std::get<AttentionArgs>(args));
  });
  expect_all_pass(backend, {.quick = true});
}

TEST(Tolerances, AdmitTheChunkedDeltaRule) {
  StandIn backend;
  backend.install(as_gpu_kernel("gated_delta"), [](const OpArgs& args, Workspace) {
    rounded_gated_delta(std::get<GatedDeltaArgs>(args));
  });
  expect_all_pass(backend, {.filter = "h1x3"});
}

// What entitles the int8 kernel to declare 8 bits.
TEST(Activations, Int8GroupsLoseLessThanPerTokenFp8) {
  conformance::Random random("int8");
  for (const float outlier : {1.0F, 10.0F, 100.0F, 10000.0F}) {
    std::vector<float> x(4096);
    float largest = 0;
    for (float& value : x) {
      value = random.normal() * (random.below(50) == 0 ? outlier : 1);
      largest = std::max(largest, std::abs(value));
    }
    const auto squared_error = [&](conformance::Activations activations) {
      const auto seen =
          conformance::quantize_activations(x, x.size(), activations, largest / kE4m3Max);
      double sum = 0;
      for (size_t i = 0; i < x.size(); ++i) sum += std::pow(seen[i] - x[i], 2);
      return sum;
    };
    EXPECT_LT(squared_error(conformance::Activations::int8_groups),
              squared_error(conformance::Activations::e4m3) / 2);
  }
}

}  // namespace
}  // namespace nybble::testing
