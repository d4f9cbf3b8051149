#include <algorithm>
#include <fstream>
#include <set>
#include <sstream>

#include "cli/command.h"
#include "cli/output.h"
#include "options/engine_flags.h"
#include "support/test_support.h"

namespace nybble::cli {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

struct Parsed {
  int status = 0;
  std::string messages;
  EngineOptions options;
  TextOptions text;
  ImageInputOptions images;
  std::vector<std::string> names;
  std::string object;
};

class Probe : public Command {
 public:
  explicit Probe(Parsed& parsed) : Command("probe", ""), parsed_(parsed) {}
  std::vector<Flag> flags() override {
    const auto set = [this](const Json& value) { parsed_.object = object_in(value).dump(); };
    return flags_.after({object_flag("--an-object", "", set)});
  }
  int run() override {
    parsed_.options = flags_.options();
    parsed_.text = flags_.pipeline().text;
    parsed_.images = flags_.pipeline().processor.images;
    parsed_.names = flags_.served_names();
    return 0;
  }

 private:
  Parsed& parsed_;
  EngineFlags flags_;
};

Parsed parse(const std::string& line) {
  std::vector<std::string> arguments = {"probe"};
  std::istringstream words(line);
  for (std::string word; words >> word;) arguments.push_back(word);
  Parsed parsed;
  std::vector<std::unique_ptr<Command>> commands;
  commands.push_back(std::make_unique<Probe>(parsed));
  ::testing::internal::CaptureStderr();
  parsed.status = run_command_line(arguments, commands);
  parsed.messages = ::testing::internal::GetCapturedStderr();
  return parsed;
}

TEST(Flags, CountsReadAsInVllm) {
  EXPECT_EQ(parse_count("32K"), 32768);
  EXPECT_EQ(parse_count("32k"), 32000);
  EXPECT_EQ(parse_count("25.6k"), 25600);
  EXPECT_EQ(parse_count("8G", int64_t{1} << 40), int64_t{8} << 30);
  EXPECT_THAT(parse_counts("1,2K"), ElementsAre(1, 2048));
  for (const char* text : {"", "K", "0", "-4", "1.5", "8G", "nank", "infK", "12x", "1,", "1,,2"}) {
    EXPECT_THROW(parse_counts(text), Error) << text;
  }
}

TEST(Flags, AVllmLineWorks) {
  const Parsed parsed = parse(
      "org/my_model -tp 1 --load-format safetensors --quantization modelopt_fp4 --dtype bfloat16 "
      "--kv_cache_dtype=fp8_e4m3 --max_model_len 32K --max-num-seqs 9 --max-num-seqs 1 "
      "--max-num-batched-tokens 8192 --gpu-memory-utilization 0.88 --enable-chunked-prefill "
      "--served-model-name a_b c --speculative-config none --enforce-eager --block-size 16");
  ASSERT_EQ(parsed.status, 0) << parsed.messages;
  EXPECT_EQ(parsed.options.model, "org/my_model");
  EXPECT_EQ(parsed.options.kv_format, kFp8Kv);
  EXPECT_EQ(parsed.options.max_model_len, 32768);
  EXPECT_EQ(parsed.options.max_num_seqs, 1);
  EXPECT_EQ(parsed.options.gpu_memory_utilization, 0.88);
  EXPECT_FALSE(parsed.options.graphs);
  EXPECT_THAT(parsed.names, ElementsAre("a_b", "c"));
  EXPECT_THAT(parsed.messages, HasSubstr("--block-size changes nothing"));
}

TEST(Flags, OurOwnFlagsAndOtherSpellingsWork) {
  const Parsed parsed = parse(
      "--kernel a=b --kernel c=d --model m --max-model-len -1 --enforce-eager --no-enforce-eager "
      "--activation-bits 16 --quantize nvfp4 --load-format dummy");
  ASSERT_EQ(parsed.status, 0) << parsed.messages;
  EXPECT_EQ(parsed.options.model, "m");
  EXPECT_THAT(parsed.options.forced_kernels, ElementsAre("a=b", "c=d"));
  EXPECT_EQ(parsed.options.max_model_len, std::nullopt);
  EXPECT_EQ(parsed.options.activation_bits, 16);
  EXPECT_TRUE(parsed.options.graphs && parsed.options.quantize_nvfp4 &&
              parsed.options.dummy_weights);
  EXPECT_TRUE(parse("m --no-enable-prefix-caching=False").options.prefix_caching);
  EXPECT_EQ(parse("--kernel a=b m").options.model, "m");
}

TEST(Flags, ImagesAreLimitedAsInVllm) {
  for (const std::string limit :
       {R"( {"image":3,"video":0})", R"( {"image":{"count":3}})", " image=3,video=1", ".image=3"}) {
    const Parsed parsed = parse("m --limit-mm-per-prompt" + limit);
    EXPECT_TRUE(parsed.options.images.enabled) << parsed.messages;
    EXPECT_EQ(parsed.images.max_images, 3) << limit;
  }
  for (const std::string flags :
       {"--language-model-only", "--limit-mm-per-prompt.image=0 --no-language-model-only"}) {
    EXPECT_FALSE(parse("m " + flags).options.images.enabled) << flags;
  }
  const Parsed parsed = parse(
      "m --mm-processor-kwargs.max_pixels=5000 --mm-processor-cache-gb 0.5 "
      "--allowed-media-domains A.example ::1");
  EXPECT_EQ(parsed.options.images.processor_overrides, R"({"max_pixels":5000})");
  EXPECT_EQ(parsed.images.cache_bytes, 512 << 20);
  EXPECT_THAT(parsed.images.urls.hosts, ElementsAre("a.example", "::1"));
  EXPECT_THAT(parse("m --limit-mm-per-prompt.images=1").messages, HasSubstr("is no medium"));
  EXPECT_THAT(parse("m --allowed-media-domains https://a").messages, HasSubstr("with no scheme"));
  EXPECT_THAT(parse("m --allowed-local-media-path /no/such").messages, HasSubstr("be a folder"));
}

TEST(Flags, SpeculationIsChosenAsInVllm) {
  const auto chosen = [](const std::string& flags) {
    const SpeculationOptions options = parse("m " + flags).options.speculation;
    return format_text("{} {} {}-{}", speculation_name(options.method), options.drafts.value_or(0),
                       options.shortest_match, options.longest_match);
  };
  EXPECT_EQ(chosen(""), "automatic 0 3-8");
  EXPECT_EQ(chosen("-sc none"), "none 0 3-8");
  EXPECT_EQ(chosen(R"(--speculative-config {"method":"qwen3_5_mtp","num_speculative_tokens":2})"),
            "mtp 2 3-8");
  EXPECT_EQ(chosen("-sc.method ngram -sc.prompt_lookup_max=2 -sc.num_speculative_tokens 10"),
            "ngram 10 2-2");
  EXPECT_EQ(chosen("-sc.method dflash -sc.model org/draft -sc.num_speculative_tokens 99"),
            "dflash 15 3-8");
  EXPECT_EQ(chosen("--speculative-model [ngram] --num-speculative-tokens 5"), "ngram 5 3-8");
}

TEST(Flags, WhatCannotBeKeptIsRefusedByName) {
  for (const std::string flag :
       {"--tensor-parallel-size 9", R"(--speculative-config {"method":"eagle3"})",
        R"(--speculative-config {"tree":1})", "--spec-tokens 0", "--dtype float32",
        "--kv-cache-dtype fp8_e5m2", "--gpu-memory-utilization 1.5", "--max-model-len lots",
        "--chat-template missing.jinja", "--kernel linear", "--enable-lora ",
        "--enforce-eager=maybe", "--lora-modules a=b c=d", "--hf-overrides [1]",
        "--pipeline-parallel-size 2", "--max-num-seqs --enforce-eager"}) {
    const Parsed parsed = parse("m " + flag);
    EXPECT_EQ(parsed.status, 2) << flag;
    EXPECT_THAT(parsed.messages, HasSubstr(flag.substr(0, flag.find_first_of(" ="))));
  }
  EXPECT_THAT(parse("m -sc.model=org/draft -sc.method=mtp").messages,
              HasSubstr("the method is dflash"));
  EXPECT_THAT(parse("").messages, HasSubstr("MODEL is missing"));
}

TEST(Flags, WhatAsksForNothingPassesWithALineAtMost) {
  EXPECT_EQ(parse("m -pp 1 -dp=1 --no-enable-lora --cpu-offload-gb 0 --hf-overrides {}").messages,
            "");
  for (const char* flag : {"-O3", "-O 2", "-cc.mode=0 -cc.cudagraph_mode NONE", "-qawq", "-ep",
                           "--cudagraph_capture_sizes 1 2 4", "--no-async-scheduling",
                           "--dtype half", "--trust_remote_code"}) {
    const Parsed parsed = parse(std::string("m ") + flag);
    EXPECT_EQ(parsed.status, 0) << parsed.messages;
    EXPECT_EQ(std::count(parsed.messages.begin(), parsed.messages.end(), '\n'), 1) << flag;
  }
}

TEST(Flags, NoTwoFlagsShareAName) {
  std::set<std::string> names;
  for (const Flag& flag : serve_command()->flags()) {
    for (const std::string& name : split(flag.names, ',')) {
      EXPECT_TRUE(names.insert(name.substr(name.starts_with('!') ? 1 : 0)).second) << name;
    }
  }
}

TEST(Flags, DottedKeysBuildAnObject) {
  EXPECT_EQ(parse(R"(m --an-object {"a":1} --an_object.b_c.d=0.5 --an-object.b_c.e False )"
                  "--an-object.f+=x,y --an-object.f+ z --an-object.g=a=b --an-object.h [1]")
                .object,
            R"({"a":1,"b_c":{"d":0.5,"e":false},"f":["x","y","z"],"g":"a=b","h":[1]})");
  EXPECT_THAT(parse("m --an-object.=1").messages, HasSubstr("--an-object must be followed by"));
  EXPECT_THAT(parse("m --seed.a=1").messages, HasSubstr("--seed is not JSON"));
}

TEST(Flags, OverridesOfTheConfigAreOneObject) {
  EXPECT_EQ(parse(R"(m --hf-overrides {"a":1} --hf-overrides.b.c=2)").options.hf_overrides,
            R"({"a":1,"b":{"c":2}})");
}

TEST(Flags, AnUnknownParserIsRefusedWithTheKnownOnes) {
  const auto error = [](const Keyword& keyword) {
    return testing::error_of([&] { library_options({&keyword, 1}); });
  };
  EXPECT_EQ(error({"tool_call_parser", "x"}),
            R"(--tool-call-parser must be openai, muse_glimmer, muse, inkling, gemma4, )"
            R"(qwen3_coder, qwen3_xml, qwen4, hermes, llama3_json, or none, not "x")");
  EXPECT_THAT(error({"reasoning_parser", "x"}), HasSubstr("qwen3"));
  EXPECT_THAT(error({"default_chat_template_kwargs", "[]"}), HasSubstr("must be a JSON object"));
}

TEST(Flags, AValueIsNeverReadAsAFlag) {
  EXPECT_EQ(parse("m --revision -tp").options.revision, "-tp");
  EXPECT_EQ(parse("m --revision=--max_num_seqs").options.revision, "--max_num_seqs");
  EXPECT_EQ(parse("m --revision=").options.revision, "");
}

TEST(Flags, AMistypedFlagGetsASuggestion) {
  EXPECT_THAT(parse("m --max-modle-len 4").messages, HasSubstr("did you mean --max-model-len?"));
  EXPECT_EQ(parse("m --gpu-memory=1").options.gpu_memory_utilization, 1);
  const Parsed parsed = parse("m --dance");
  EXPECT_EQ(parsed.status, 2);
  EXPECT_THAT(parsed.messages, HasSubstr("there is no flag --dance; see --help"));
}

Parsed parse_config(const std::string& text, const std::string& line = "") {
  const testing::TempDir folder;
  const auto path = folder.path() / "serve.yaml";
  std::ofstream(path) << text;
  return parse("--config " + path.string() + " " + line);
}

TEST(Config, SuppliesWhatTheCommandLineDoesNot) {
  const std::string text =
      "\xEF\xBB\xBF# A comment\r\n---\r\nmodel: org/a\r\nrevision: 0123\r\nmax_model_len: '32K'\r\n"
      "seed:\r\nenable-prefix-caching: No\r\nno-enforce-eager: false\r\n"
      "served-model-name:\r\n  - a\r\n  - 7\r\n"
      "an-object:\r\n  a: {b: [1, '2', off, x, ~]}\r\nan-object.c: 1.5\r\n";
  Parsed parsed = parse_config(text);
  ASSERT_EQ(parsed.status, 0) << parsed.messages;
  EXPECT_EQ(parsed.options.model, "org/a");
  EXPECT_EQ(parsed.options.revision, "0123");
  EXPECT_EQ(parsed.options.max_model_len, 32768);
  EXPECT_FALSE(parsed.options.prefix_caching || parsed.options.graphs);
  EXPECT_THAT(parsed.names, ElementsAre("a", "7"));
  EXPECT_EQ(parsed.object, R"({"a":{"b":[1,"2",false,"x",null]},"c":1.5})");

  parsed = parse_config(text, "b --enable-prefix-caching --served-model-name c --max-model-len -1");
  EXPECT_EQ(parsed.options.model, "b");
  EXPECT_EQ(parsed.options.max_model_len, std::nullopt);
  EXPECT_TRUE(parsed.options.prefix_caching);
  EXPECT_THAT(parsed.names, ElementsAre("c"));
  EXPECT_EQ(parse_config("# Nothing\n", "m").status, 0);
}

TEST(Config, AMistakeIsNamedWithItsLine) {
  const std::pair<const char*, const char*> cases[] = {
      {"model: m\nseed: many", "serve.yaml line 2: --seed must be an integer"},
      {"model: m\nseeed: 1", "line 2: there is no flag --seeed; did you mean --seed?"},
      {"pipeline-parallel-size: 2", "line 1: --pipeline-parallel-size cannot be '2'"},
      {"enforce-eager: maybe", "--enforce-eager must be true or false"},
      {"model: [a, b]", "--model takes one value"},
      {"model: m\n\tseed: 1", "line 2 is not valid YAML"},
      {"an-object:\n\ta: 1", "not tabs"},
      {"seed:\u00a01\nmodel: m", "no-break spaces"},
      {"--seed 1", "line 1: expected lines such as"},
      {"seed: 1\n---\nseed: 2", "a second document"},
      {"an-object: &a {b: *a}", "levels of nesting"},
      {"config: other.yaml", "cannot name another"},
      {"model: caf\xE9 a", "save it as UTF-8"}};
  for (const auto& [text, message] : cases) {
    const Parsed parsed = parse_config(text);
    EXPECT_EQ(parsed.status, 2) << text;
    EXPECT_THAT(parsed.messages, HasSubstr(message));
  }
  EXPECT_THAT(parse("m --config missing.yaml").messages, HasSubstr("cannot read missing.yaml"));
}

TEST(Flags, AChatTemplateIsAFileOrText) {
  const testing::TempDir folder;
  const auto path = folder.path() / "chat.jinja";
  std::ofstream(path) << "\xEF\xBB\xBF{{ a }}";
  EXPECT_EQ(parse("m --chat-template " + path.string()).text.chat_template, "{{ a }}");
  EXPECT_EQ(parse("m --chat-template {{b}}").text.chat_template, "{{b}}");
}

TEST(Output, AModelCannotCommandTheTerminal) {
  EXPECT_EQ(safe_for_terminal("a\x1b[2J\r\u009b\tb\u00a0\u201c\n"), "a[2J\tb\u00a0\u201c\n");
}

}  // namespace
}  // namespace nybble::cli
