// Usage: grammar_bench TOKENIZER_JSON
//
// Processor time to compile JSON Schemas, and to make a token's mask while an answer is written.
#include <sys/resource.h>

#include <fmt/format.h>

#include <cstdio>
#include <exception>
#include <stdexcept>
#include <string>
#include <vector>

#include "text/grammar.h"

namespace nybble {
namespace {

constexpr std::string_view kSentence =
    R"("She said \"hi\" to the 3 visitors from 東京, and left.\nThen he came to ask what it was about, and nobody could tell him.")";

struct Case {
  std::string name;
  std::string property;  // the schema of each
  std::string value;
  int properties;
};

// Of this process, and of the trials that it has waited for.
double cpu_seconds() {
  double seconds = 0;
  for (const auto who : {RUSAGE_SELF, RUSAGE_CHILDREN}) {
    rusage usage{};
    getrusage(who, &usage);
    for (const timeval& time : {usage.ru_utime, usage.ru_stime}) {
      seconds += static_cast<double>(time.tv_sec) + 1e-6 * static_cast<double>(time.tv_usec);
    }
  }
  return seconds;
}

void run(const Case& work, const Tokenizer& tokenizer, const GrammarCompiler& compiler) {
  std::string properties;
  std::string answer;
  for (int index = 0; index < work.properties; ++index) {
    const std::string key = fmt::format(R"({}"field{}": )", index > 0 ? ", " : "", index);
    properties += key + work.property;
    answer += key + work.value;
  }
  const double start = cpu_seconds();
  const auto grammar =
      compiler.compile({GrammarSpec::Kind::json_schema,
                        fmt::format(R"({{"type": "object", "properties": {{{}}}}})", properties)});
  const double compile_seconds = cpu_seconds() - start;

  const std::vector<Token> tokens = tokenizer.encode("{" + answer + "}", false);
  std::vector<uint32_t> mask(tokenizer.size() / 32 + 1);
  const double begun = cpu_seconds();
  const auto matcher = GrammarMatcher::make(grammar);
  for (const Token token : tokens) {
    matcher->fill_mask(mask);
    if (!matcher->accept(token)) throw std::runtime_error(work.name + " refuses its answer");
  }
  fmt::print("{:<52} {:>10.3f} {:>14.3f}\n", work.name, compile_seconds,
             1e3 * (cpu_seconds() - begun) / static_cast<double>(tokens.size()));
}

void run_all(const char* tokenizer_json) {
  const Tokenizer tokenizer(tokenizer_json);
  const GrammarCompiler compiler(tokenizer, tokenizer.size() + 1, {tokenizer.size()});
  const std::string sentence(kSentence);
  const std::vector<Case> cases = {
      {"5 strings of maxLength 255, as the first schema", R"({"type": "string", "maxLength": 255})",
       sentence, 5},
      {"5 strings of maxLength 256", R"({"type": "string", "maxLength": 256})", sentence, 5},
      {"5 strings", R"({"type": "string"})", sentence, 5},
      {"5 strings of maxLength 255 that match ^[^@]+$",
       R"({"type": "string", "maxLength": 255, "pattern": "^[^@]+$"})", sentence, 5},
      {"5 email addresses", R"({"format": "email"})", R"("first.last@example.com")", 5},
      {"5 host names, by Zod's pattern",
       R"({"pattern": "^(?=.{1,253}\\.?$)[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?(\\.[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)*\\.?$"})",
       R"("www.example.com")", 5},
      {"5 objects with any keys", R"({"type": "object"})",
       R"({"name": "Ada", "born": 1815, "fields": ["mathematics", "poetry"], "alive": false})", 5},
      {"20 numbers in a range", R"({"minimum": -90, "exclusiveMaximum": 90.5})", "47.3769", 20},
      {"2000 optional integers", R"({"type": "integer"})", "12", 2000},
  };
  fmt::print("{} tokens\n{:<52} {:>10} {:>14}\n", tokenizer.size(), "", "compile, s", "a mask, ms");
  for (const Case& work : cases) run(work, tokenizer, compiler);
}

}  // namespace
}  // namespace nybble

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: grammar_bench TOKENIZER_JSON");
  nybble::run_all(argv[1]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
