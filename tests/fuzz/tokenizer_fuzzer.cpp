// The input is a tokenizer.json, a tokenizer_config.json, and a text to encode.
#include "fuzz_target.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

namespace nybble::fuzzing {

void fuzz(std::string_view input) {
  const auto folder = write_files({"tokenizer.json", "tokenizer_config.json"}, input);
  const Tokenizer tokenizer(folder / "tokenizer.json");
  for (const Token token : tokenizer.encode(input, false)) {
    require(token >= 0 && token < tokenizer.size());
  }
  const std::string text = tokenizer.decode(tokenizer.encode(input, true), false);
  require(to_valid_utf8(text) == text);
}

}  // namespace nybble::fuzzing
