#include <fstream>
#include <sstream>

#include "cli/engine_flags.h"
#include "cli/flag_values.h"
#include "cli/output.h"
#include "support/test_support.h"

namespace nybble::cli {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

struct Parsed {
  int status = 0;
  std::string messages;
  EngineOptions options;
  std::vector<std::string> names;
};

class Probe : public Command {
 public:
  explicit Probe(Parsed& parsed) : Command("probe", ""), parsed_(parsed) {}
  std::vector<Flag> flags() override { return flags_.after({}); }
  int run() override {
    parsed_.options = flags_.options();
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
  EXPECT_EQ(parsed.options.kv_type, KvType::e4m3);
  EXPECT_EQ(parsed.options.max_model_len, 32768);
  EXPECT_EQ(parsed.options.max_num_seqs, 1);
  EXPECT_EQ(parsed.options.gpu_memory_utilization, 0.88);
  EXPECT_FALSE(parsed.options.graphs);
  EXPECT_THAT(parsed.names, ElementsAre("a_b", "c"));
  EXPECT_THAT(parsed.messages, HasSubstr("--block-size 16 changes nothing"));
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
  EXPECT_EQ(parse("--kernel a=b m").options.model, "m");
}

TEST(Flags, WhatCannotBeKeptIsRefusedByName) {
  for (const std::string flag :
       {"--tensor-parallel-size 2", R"(--speculative-config {"method":"mtp"})", "--dtype float32",
        "--kv-cache-dtype fp8_e5m2", "--gpu-memory-utilization 1.5", "--max-model-len lots",
        "--chat-template missing.jinja", "--kernel linear", "--enable-lora "}) {
    const Parsed parsed = parse("m " + flag);
    EXPECT_EQ(parsed.status, 2) << flag;
    EXPECT_THAT(parsed.messages, HasSubstr(flag.substr(0, flag.find(' '))));
  }
  EXPECT_THAT(parse("").messages, HasSubstr("MODEL is missing"));
}

TEST(Flags, AChatTemplateIsAFileOrText) {
  const testing::TempDir folder;
  const auto path = folder.path() / "chat.jinja";
  std::ofstream(path) << "\xEF\xBB\xBF{{ a }}";
  EXPECT_EQ(parse("m --chat-template " + path.string()).options.chat_template, "{{ a }}");
  EXPECT_EQ(parse("m --chat-template {{b}}").options.chat_template, "{{b}}");
}

TEST(Output, AModelCannotCommandTheTerminal) {
  EXPECT_EQ(safe_for_terminal("a\x1b[2J\r\u009b\tb\u00a0\u201c\n"), "a[2J\tb\u00a0\u201c\n");
}

}  // namespace
}  // namespace nybble::cli
