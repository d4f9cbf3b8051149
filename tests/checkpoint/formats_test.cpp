#include <cmath>
#include <numeric>

#include "checkpoint_support.h"

namespace nybble::testing {
namespace {

TEST(Sample, HasTheMixedFormatsOfTheReferenceModel) {
  const auto checkpoint = open_checkpoint(sample_checkpoint());
  EXPECT_EQ(checkpoint->files().prefix, "model.language_model.");
  EXPECT_EQ(count_formats(*checkpoint),
            (FormatCounts{{"FP8 W8A8", 13}, {"NVFP4 W4A16", 13}, {"BF16", 7}}));
  EXPECT_TRUE(checkpoint->files().quantization.cache == CacheFormat::fp8);
  EXPECT_FALSE(checkpoint->read_kv_scales("model.language_model.layers.3.self_attn"));
}

// Its matrices are the module "m" of shape [2, 32].
class Formats : public CheckpointFolder {
 protected:
  static Fields declaring(const std::string& algorithm) {
    return quantized_by(R"({"quant_algo": ")" + algorithm + R"("})");
  }
  static RawTensors fp8(RawTensors changes = {}) {
    changes.insert({{"m.weight", {"F8_E4M3", "[2, 32]", std::string(64, '\xFE')}},
                    {"m.weight_scale", scalar(0.5F)},
                    {"m.input_scale", scalar(3)}});
    return changes;
  }
  static RawTensors nvfp4(RawTensors changes = {}) {
    changes.insert({{"m.weight", {"U8", "[2, 16]", std::string(32, '\xFF')}},
                    {"m.weight_scale", {"F8_E4M3", "[2, 2]", {'\0', '\x01', '\x38', '\x7E'}}},
                    {"m.weight_scale_2", {"BF16", "[1]", bytes_of<Bf16>({to_bf16(0.25F)})}},
                    {"m.input_scale", scalar(3)}});
    return changes;
  }
  static RawTensors without(RawTensors tensors, const std::string& name) {
    tensors.erase(name);
    return tensors;
  }
  std::string format_of(const RawTensors& tensors, const Fields& config) {
    return format_name(open_with(tensors, config)->describe_matrix({"m", 2, 32}));
  }
  std::string error(const RawTensors& tensors, const std::string& algorithm) {
    return error_of([&] { open_with(tensors, declaring(algorithm))->read_matrix({"m", 2, 32}); });
  }
};

TEST_F(Formats, ActivationsNarrowOnlyWhenDeclaredAndCalibrated) {
  EXPECT_EQ(format_of(nvfp4(), declaring("NVFP4")), "NVFP4 W4A4");
  EXPECT_EQ(format_of(nvfp4(), declaring("W4A16_NVFP4")), "NVFP4 W4A16");
  EXPECT_EQ(format_of(nvfp4(), {}), "NVFP4 W4A16");
  EXPECT_EQ(format_of(without(nvfp4(), "m.input_scale"), declaring("NVFP4")), "NVFP4 W4A16");
  EXPECT_EQ(format_of(fp8(), declaring("FP8")), "FP8 W8A8");
  EXPECT_EQ(format_of(without(fp8(), "m.input_scale"), declaring("FP8")), "FP8 W8A16");
  EXPECT_EQ(format_of({{"m.weight", {"F16", "[2, 32]", std::string(128, 0)}}}, declaring("FP8")),
            "FP16");
}

TEST_F(Formats, APartOutlivesItsCheckpointAndKeepsZeroAndSubnormalScales) {
  const WeightPart part = open_with(nvfp4(), declaring("NVFP4"))->read_matrix({"m", 2, 32});
  const std::vector<float> weights = dequantize_nvfp4(part, 64);
  EXPECT_THAT((std::vector{weights[0], weights[16], weights[32], weights[63]}),
              ElementsAre(0, -1.5F / 512, -1.5F, -672));
  EXPECT_EQ(part.input_scale, 3);
}

TEST_F(Formats, Fp32IsNarrowedToBf16) {
  const auto checkpoint =
      open_with({{"m.weight", {"F32", "[2, 1]", bytes_of<float>({1.005F, -3})}}});
  EXPECT_EQ(checkpoint->describe_matrix({"m", 2, 1}), kBf16Weights);
  EXPECT_THAT(read_weights(*checkpoint, {"m", 2, 1}), ElementsAre(1.0078125F, -3));
}

TEST_F(Formats, MissingTensorsAndWrongShapesAreNamed) {
  for (const std::string name : {"m.weight", "m.weight_scale", "m.weight_scale_2"}) {
    EXPECT_THAT(error(without(nvfp4(), name), "NVFP4"), Mentions(name + " is missing"));
  }
  EXPECT_THAT(error(fp8({{"m.weight", {"F8_E4M3", "[32, 2]", std::string(64, 0)}}}), "FP8"),
              Mentions("m.weight", "[32, 2]", "[2, 32]"));
  EXPECT_THAT(error(nvfp4({{"m.weight_scale", {"F8_E4M3", "[2, 1]", "88"}}}), "NVFP4"),
              Mentions("m.weight_scale", "[2, 1]", "[2, 2]"));
  EXPECT_THAT(error(fp8({{"m.weight_scale", {"F32", "[3]", std::string(12, 0)}}}), "FP8"),
              Mentions("m.weight_scale", "[3]", "each of 2 rows"));
  EXPECT_THAT(error_of([&] {
                open_with({{"n", scalar(1)}})->read_floats({"n", {4}});
              }),
              Mentions("tensor n", "[4]"));
}

TEST_F(Formats, BadScalesAreNamed) {
  const std::pair<float, const char*> bad[] = {{NAN, "NaN"}, {INFINITY, "infinity"}, {-2, "-2"}};
  for (const auto& [value, text] : bad) {
    EXPECT_THAT(error(nvfp4({{"m.weight_scale_2", scalar(value)}}), "NVFP4"),
                Mentions("m.weight_scale_2", text));
    EXPECT_THAT(error(fp8({{"m.weight_scale", scalar(value)}}), "FP8"),
                Mentions("m.weight_scale", text));
    EXPECT_EQ(format_of(fp8({{"m.input_scale", scalar(value)}}), declaring("FP8")), "FP8 W8A16");
  }
  EXPECT_EQ(format_of(fp8({{"m.input_scale", scalar(0)}}), declaring("FP8")), "FP8 W8A16");
  EXPECT_THAT(error(nvfp4({{"m.weight_scale", {"F8_E4M3", "[2, 2]", "888\x7F"}}}), "NVFP4"),
              Mentions("m.weight_scale", "NaN at element 3"));
  EXPECT_THAT(error(nvfp4({{"m.weight_scale", {"F8_E4M3", "[2, 2]", "888\xB8"}}}), "NVFP4"),
              Mentions("m.weight_scale", "-1"));
}

TEST_F(Formats, OneBadElementIsFoundAnywhereInALargeMatrix) {
  constexpr int kCount = (5 << 20) + 3;
  const struct {
    const char* dtype;
    std::string largest;
    std::string bad;
    const char* text;
  } types[] = {{"F8_E4M3", "\xFE", "\xFF", "NaN"},
               {"BF16", "\x7F\xFF", "\x80\x7F", "infinity"},
               {"F16", "\xFF\xFB", "\x01\x7C", "NaN"}};
  for (const auto& type : types) {
    const size_t size = type.bad.size();
    std::string good = type.largest;
    while (good.size() < kCount * size) good += good;
    good.resize(kCount * size);
    for (const int index : {0, (4 << 20) + 13, kCount - 1}) {
      RawTensors tensors{{"m.weight", {type.dtype, format_text("[1, {}]", kCount), good}}};
      tensors["m.weight"].bytes.replace(index * size, size, type.bad);
      if (size == 1) tensors["m.weight_scale"] = scalar(1);
      EXPECT_THAT(error_of([&] {
                    open_with(tensors)->read_matrix({"m", 1, kCount});
                  }),
                  Mentions("m.weight", format_text("{} at element {};", type.text, index)));
    }
  }
}

TEST_F(Formats, OtherFormatsAreNamed) {
  EXPECT_THAT(error(nvfp4({{"m.bias", scalar(1)}}), "NVFP4"), Mentions("m.bias", "no bias"));
  EXPECT_THAT(error(fp8({{"m.weight", {"I8", "[2, 32]", std::string(64, 0)}}}), "FP8"),
              Mentions("m.weight is I8"));
  EXPECT_THAT(error(fp8({{"m.weight", {"BF16", "[2, 32]", std::string(128, 0)}}}), "FP8"),
              Mentions("m.weight is BF16", "m.weight_scale"));
  EXPECT_THAT(error(nvfp4({{"m.weight_scale", {"U8", "[2, 1]", "xx"}}}), "NVFP4"),
              Mentions("m.weight_scale is U8"));
  EXPECT_THAT(error(fp8(), "NVFP4"), Mentions("declares NVFP4", "F8_E4M3"));
}

TEST_F(Formats, Fp8BlocksAtTheEdgesAreShort) {
  const std::vector<float> scales{1, -2, 3, 4, 0, 255};
  const RawTensor ones{"F8_E4M3", "[130, 257]", std::string(130 * 257, '\x38')};
  const auto checkpoint =
      open_with({{"m.weight", ones}, {"m.weight_scale_inv", {"F32", "[2, 3]", bytes_of(scales)}}});
  const std::vector<float> weights = read_weights(*checkpoint, {"m", 130, 257});
  for (int i = 0; i < 130 * 257; ++i)
    ASSERT_EQ(weights[i], scales[i / 257 / 128 * 3 + i % 257 / 128]);
  EXPECT_THAT(error(fp8({{"m.weight_scale", {"F32", "[2]", bytes_of<float>({1, -256})}}}), "FP8"),
              Mentions("m.weight_scale", "-256 at element 1"));
}

TEST_F(Formats, Mxfp4IsExactOverEighteenOctavesAndRoundsBelowThem) {
  // Each row holds every code twice, but the last holds zeros.
  const auto read = [&](const std::vector<uint8_t>& exponents) {
    const int rows = static_cast<int>(exponents.size());
    std::string codes;
    for (int i = 0; i < 2 * (rows - 1); ++i) codes += "\x10\x32\x54\x76\x98\xBA\xDC\xFE";
    codes += std::string(16, '\x80');
    const auto checkpoint =
        open_with({{"m.weight_packed", {"U8", format_text("[{}, 16]", rows), codes}},
                   {"m.weight_scale", {"U8", format_text("[{}, 1]", rows), bytes_of(exponents)}}});
    return read_weights(*checkpoint, {"m", rows, 32});
  };
  std::vector<uint8_t> exponents(20, 254);
  for (int octave = 0; octave < 19; ++octave) exponents[octave] = 120 - octave;
  const std::vector<float> weights = read(exponents);
  const float halved[] = {0, 0, 1, 2, 2, 3, 4, 6};
  for (int i = 0; i < 20 * 32; ++i) {
    float code = i / 32 == 19 ? 0 : e2m1_to_float(i % 16);
    if (i / 32 == 18) code = std::copysign(halved[i % 8], code);
    ASSERT_EQ(weights[i], std::ldexp(code, exponents[i / 32] - 127)) << i;
  }
  EXPECT_EQ(read({0, 0})[7], 6 * 0x1p-127F);
  EXPECT_THAT(error_of([&] { read({1, 255}); }), Mentions("m.weight_scale", "NaN at element 1"));
  EXPECT_THAT(error_of([&] { read({135, 1}); }), Mentions("m.weight_scale", "256 at element 0"));
}

TEST_F(Formats, InputFactorsCountAsUsedOnlyOnceTheyAreRead) {
  const std::vector<float> factors(32, 3);
  const auto checkpoint =
      open_with(fp8({{"m.pre_quant_scale", {"F32", "[32]", bytes_of(factors)}}}));
  checkpoint->describe_matrix({"m", 2, 32});
  EXPECT_THAT(error_of([&] { checkpoint->account_for_tensors("M"); }),
              Mentions("m.pre_quant_scale"));
  EXPECT_THAT(read_weights(*checkpoint, {"m", 2, 32}), Each(-448 * 0.5F * 3));
  EXPECT_NO_THROW(checkpoint->account_for_tensors("M"));
}

TEST_F(Formats, StackedExpertsAreServedOneByOne) {
  std::vector<float> counting(3 * 4 * 16);
  std::iota(counting.begin(), counting.end(), 0);
  const std::string experts = "model.layers.0.mlp.experts.";
  RawTensors tensors{{experts + "gate_up_proj", {"F32", "[3, 4, 16]", bytes_of(counting)}},
                     {experts + "down_proj", {"F32", "[3, 16, 4]", bytes_of(counting)}}};
  const auto read = [&](int expert, int part, int rows, int cols, bool quantize = false) {
    const bool down = part == 2;
    const StackSlice place{experts + (down ? "down_proj" : "gate_up_proj"), 3, expert, down ? 1 : 2,
                           part % 2};
    return read_weights(*open_with(tensors, {}, {.quantize_nvfp4 = quantize}),
                        {.module = experts + "m", .size_n = rows, .size_k = cols, .stack = place});
  };
  const auto slice = [&](int first, int count) {
    return std::vector(counting.begin() + first, counting.begin() + first + count);
  };
  EXPECT_EQ(read(1, 0, 2, 16), slice(64, 32));
  EXPECT_EQ(read(2, 1, 2, 16), slice(160, 32));
  EXPECT_EQ(read(2, 2, 16, 4), slice(128, 64));
  EXPECT_THAT(read(2, 0, 2, 16, true),
              ::testing::Pointwise(::testing::FloatNear(12), slice(128, 32)));
  EXPECT_THAT(error_of([&] { read(0, 1, 8, 4); }), Mentions("[3, 4, 16]", "[3, 16, 4]"));
  tensors[experts + "down_proj"] = {"F8_E4M3", "[3, 16, 4]", std::string(192, 0)};
  EXPECT_THAT(error_of([&] { read(0, 2, 16, 4); }), Mentions("F8_E4M3", "in a stack"));
}

TEST_F(Formats, AStackOfAlternatingRowsIsReadTransposedOrFromMxfp4) {
  const std::string stack = "model.layers.0.mlp.experts.gate_up_proj";
  const auto read = [&](const RawTensors& tensors, int expert, int part, int cols) {
    return read_weights(*open_with(tensors),
                        {.module = stack + ".m",
                         .size_n = 2,
                         .size_k = cols,
                         .stack = StackSlice{stack, 2, expert, 2, part, StackLayout::blocks}});
  };
  std::vector<float> counting(2 * 3 * 4);
  std::iota(counting.begin(), counting.end(), 0);
  const RawTensors plain{{stack, {"F32", "[2, 3, 4]", bytes_of(counting)}}};
  EXPECT_THAT(read(plain, 1, 1, 3), ElementsAre(13, 17, 21, 15, 19, 23));
  EXPECT_THAT(error_of([&] { read(plain, 0, 0, 4); }), Mentions(stack, "[2, 3, 4]", "[2, 4, 4]"));

  // Every row is 0.5, -6, 0.5, -6 and so on, times 2 to the power of its number.
  RawTensors packed{{stack + "_blocks", {"U8", "[2, 4, 1, 16]", std::string(128, '\xF1')}},
                    {stack + "_scales", {"U8", "[2, 4, 1]", "\x7F\x80\x81\x82\x83\x84\x85\x86"}}};
  const std::vector<float> gate = read(packed, 1, 0, 32);
  EXPECT_THAT((std::vector{gate[0], gate[31], gate[32]}), ElementsAre(8, -96, 32));
  EXPECT_EQ(read(packed, 0, 1, 32)[32], 4);
  packed[stack + "_scales"].bytes[6] = '\xFF';
  EXPECT_THAT(error_of([&] { read(packed, 1, 0, 32); }), Mentions("_scales", "expert 1"));
  packed[stack + "_scales"].dtype = "F8_E4M3";
  EXPECT_THAT(error_of([&] { read(packed, 0, 0, 32); }), Mentions("_scales", "F8_E4M3", "U8"));
  packed.erase(stack + "_scales");
  EXPECT_THAT(error_of([&] { read(packed, 0, 0, 32); }), Mentions(stack + "_scales"));
}

TEST_F(Formats, KvScalesAreReadInPairsUnderEachSpellingAndSkippedIfForAnotherCache) {
  for (const auto& [key, value] : Fields{{"a.k_proj.k_scale", "a.v_proj.v_scale"},
                                         {"a.k_scale", "a.v_scale"},
                                         {"a.k_proj.output_scale", "a.v_proj.output_scale"},
                                         {"a.attn.k_scale", "a.attn.v_scale"}}) {
    RawTensors pair{{key, scalar(2)}, {value, scalar(3)}};
    EXPECT_THAT(open_with(pair)->read_kv_scales("a"), ::testing::Optional(FieldsAre(2, 3)));
    pair.erase(value);
    EXPECT_THAT(error_of([&] { open_with(pair)->read_kv_scales("a"); }),
                Mentions(value + " is missing"));
  }
  EXPECT_THAT(open_with({{"a.kv_scale", scalar(6)}})->read_kv_scales("a"),
              ::testing::Optional(FieldsAre(6, 6)));

  const RawTensors pair{{"a.k_scale", scalar(2)}, {"a.v_scale", scalar(3)}};
  const char* fp4_cache = R"({"quant_algo": "NVFP4", "kv_cache_scheme": "NVFP4"})";
  EXPECT_FALSE(open_with(pair, quantized_by(fp4_cache))->read_kv_scales("a"));
  const auto per_head = open_with(pair, {{"quantization_config", R"({"quant_method":
      "compressed-tensors", "kv_cache_scheme": {"type": "float", "strategy": "attn_head"}})"}});
  EXPECT_FALSE(per_head->files().quantization.cache == CacheFormat::fp8);
  EXPECT_FALSE(per_head->read_kv_scales("a"));
  EXPECT_THAT(per_head->account_for_tensors("M"), ElementsAre(FieldsAre(HasSubstr("KV scale"), 2)));
}

TEST_F(Formats, EveryTensorIsUsedOrSkippedForAReason) {
  RawTensors tensors = nvfp4({{"model.visual.a", scalar(1)},
                              {"model.visual.b", scalar(1)},
                              {"mtp.fc.weight", scalar(1)},
                              {"model.rotary_emb.inv_freq", scalar(1)}});
  const auto account = [&] {
    const auto checkpoint = open_with(tensors, declaring("W4A16_NVFP4"));
    checkpoint->describe_matrix({"m", 2, 32});
    return checkpoint->account_for_tensors("M");
  };
  EXPECT_THAT(account(), ::testing::UnorderedElementsAre(FieldsAre(HasSubstr("vision"), 2),
                                                         FieldsAre(HasSubstr("MTP"), 1),
                                                         FieldsAre(HasSubstr("rotary"), 1),
                                                         FieldsAre(HasSubstr("input scale"), 1)));
  tensors["model.layers.9.mlp.up_proj.weight"] = scalar(1);
  EXPECT_THAT(error_of(account), Mentions("model.layers.9.mlp.up_proj.weight", "no use"));
}

TEST_F(Formats, AStoredHeadIsTiedOnlyIfItCopiesTheEmbedding) {
  RawTensors tensors{{"model.embed_tokens.weight", {"BF16", "[1, 1]", "ab"}},
                     {"lm_head.weight", {"BF16", "[1, 1]", "ac"}}};
  EXPECT_FALSE(open_with(tensors)->ties("lm_head", "model.embed_tokens"));
  tensors["lm_head.weight"].bytes = "ab";
  const auto checkpoint = open_with(tensors);
  EXPECT_TRUE(checkpoint->ties("lm_head", "model.embed_tokens"));
  checkpoint->describe_matrix({"model.embed_tokens", 1, 1});
  EXPECT_THAT(checkpoint->account_for_tensors("M"), ElementsAre(FieldsAre(HasSubstr("tied"), 1)));
}

size_t resident_bytes() {
  size_t mapped = 0;
  size_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

TEST_F(Formats, ReleasingAPartDropsItsPages) {
  const auto checkpoint =
      open_with({{"m.weight", {"BF16", "[4096, 2048]", std::string(16 << 20, 1)}}});
  WeightPart part = checkpoint->read_matrix({"m", 4096, 2048});
  const size_t held = resident_bytes();
  part = {};
  EXPECT_LT(resident_bytes() + (12 << 20), held);
  EXPECT_EQ(checkpoint->read_matrix({"m", 4096, 2048}).values[8 << 20], 1);
}

TEST_F(Formats, ARankMapsAndDropsOnlyThePagesOfItsRows) {
  const auto checkpoint =
      open_with({{"m.weight", {"BF16", "[8192, 2048]", std::string(32 << 20, 1)}}});
  const auto load = [&](Slice rows) {
    return checkpoint->load_matrix({.module = "m", .size_n = 8192, .size_k = 2048, .rows = {rows}});
  };
  constexpr size_t kSlack = 6 << 20;  // The system may map huge pages.
  const size_t before = resident_bytes();
  const WeightPart first = load({0, 4096});
  const size_t held = resident_bytes();
  EXPECT_LT(held, before + (16 << 20) + kSlack);
  load({4096, 4096});
  EXPECT_GT(resident_bytes() + kSlack, held);
}

}  // namespace
}  // namespace nybble::testing
