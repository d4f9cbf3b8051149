#include "text/bpe/pre_tokenizer.h"

#include <string>

#include "base/error.h"
#include "text/unicode.h"
#include "text/utf8.h"

namespace nybble::bpe {
namespace {

constexpr size_t kMaxSteps = 64;

void split_digits(std::string_view text, bool individually, const PieceSink& sink) {
  size_t start = 0;
  bool after_digit = false;
  for (size_t at = 0; at < text.size();) {
    const Utf8Char next = first_char(text.substr(at));
    const bool digit = is_number(next.code);
    if (at > start && (digit != after_digit || (digit && individually))) {
      sink(text.substr(start, at - start));
      start = at;
    }
    after_digit = digit;
    at += next.size;
  }
  sink(text.substr(start));
}

}  // namespace

void PreTokenizer::add(Step step) {
  if (steps_.size() == kMaxSteps) fail("the pre-tokenizer has more than {} steps", kMaxSteps);
  steps_.push_back(std::move(step));
}

void PreTokenizer::add_pattern(std::string_view regex) {
  add([pattern = Pattern(regex)](std::string_view text, const PieceSink& sink) {
    pattern.split(text, sink);
  });
}

void PreTokenizer::add_digits(bool individually) {
  add([=](std::string_view text, const PieceSink& sink) {
    split_digits(text, individually, sink);
  });
}

void PreTokenizer::add_prefix_space() {
  add([](std::string_view text, const PieceSink& sink) {
    sink((text.starts_with(' ') ? "" : " ") + std::string(text));
  });
}

void PreTokenizer::split_from(size_t step, std::string_view text, const PieceSink& sink) const {
  if (step == steps_.size()) return sink(text);
  steps_[step](text, [&](std::string_view piece) { split_from(step + 1, piece, sink); });
}

}  // namespace nybble::bpe
