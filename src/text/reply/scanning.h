// Reading text that arrives a byte at a time.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "core/blanks.h"

namespace nybble {

// Holds back what may be the start of a tag.
class TagFinder {
 public:
  struct Step {
    std::string text;  // now known to be no part of a tag
    std::string tag;   // follows the text; empty unless this byte ends one
  };

  template <class Tags>
  Step push(char byte, const Tags& tags) {
    held_ += byte;
    Step step;
    while (!held_.empty()) {
      bool may_match = false;
      for (const std::string_view tag : tags) {
        if (tag == held_) return {std::move(step.text), take()};
        may_match = may_match || tag.starts_with(held_);
      }
      if (may_match) break;
      step.text += held_.front();
      held_.erase(0, 1);
    }
    return step;
  }

  std::string take() { return std::exchange(held_, {}); }

 private:
  std::string held_;
};

}  // namespace nybble
