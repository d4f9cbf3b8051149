// Cuts text into the words that merges stay inside.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "text/bpe/pattern.h"

namespace nybble::bpe {

// Each step cuts up the pieces of the step before it.
class PreTokenizer {
 public:
  void add_pattern(std::string_view regex);
  void add_digits(bool individually);
  void add_prefix_space();

  void split(std::string_view text, const PieceSink& sink) const { split_from(0, text, sink); }

 private:
  using Step = std::function<void(std::string_view, const PieceSink&)>;

  void add(Step step);
  void split_from(size_t step, std::string_view text, const PieceSink& sink) const;

  std::vector<Step> steps_;
};

}  // namespace nybble::bpe
