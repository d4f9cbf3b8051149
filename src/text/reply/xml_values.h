// Where a value ends in Qwen's calls. The format has no escapes, so a value may hold any of its
// tags, and models leave a tag out, repeat it or misspell it now and then.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "text/reply/call_parser.h"
#include "text/reply/tags.h"

namespace nybble {

// What is known of the call being read.
struct XmlCall {
  const ToolSet& tools;
  bool hasty = false;
  bool exact = false;  // a grammar holds it to the template's form
  std::string name;
  std::vector<std::string> keys;  // that the tool declares
  std::set<std::string> given;
};

// The <function=NAME> tag of the call that starts at `at`, if one does.
std::optional<OpeningTag> call_head(Lookahead& text, size_t at, const ToolSet& tools);

// The closing tags from some place on, and what comes after them.
struct Sequel {
  enum class Next : uint8_t { key, call, end, text };
  Next next = Next::text;
  size_t closers_end = 0;
  size_t next_at = 0;
  OpeningTag key;
  bool closes_function = false;
  bool closes_call = false;
};
// With `values_may_end`, a </parameter> that is followed as it should be is text: it may be the
// true end of a value that holds the tags before it.
Sequel sequel_of(Lookahead& text, size_t at, const XmlCall& call, bool values_may_end);

// A </parameter> ends a value at once if it starts a line, matches no <parameter= inside the value,
// and is followed by a parameter or the end of the call. Any other likely end is only noted, and
// the best of those is taken if the text ends with no certain one.
class ValueScanner {
 public:
  // How well the text around a tag bears out that the value ends there.
  enum class Fit : uint8_t {
    weak,     // it is in the middle of a line, or closes little
    likely,   // text follows
    ended,    // the call's closing tags follow, and then text
    firm,     // a parameter, another call or the end of the text follows
    certain,  // and it is written as the template writes it
  };
  struct End {
    size_t value_end = 0;
    size_t tag = 0;  // where reading goes on
    Fit fit = Fit::weak;
    bool own = false;         // a </parameter> that matches no <parameter= inside the value
    bool nested = false;      // it comes inside such a parameter
    bool before_key = false;  // it is an own one, and a parameter follows it
  };

  // `at` follows the opening tag, and the text has a byte there or is complete. `call` outlives
  // this.
  ValueScanner(const Lookahead& text, size_t at, const XmlCall& call, std::string key,
               bool may_be_string);

  // Reads on. Without an end, and unless `text` is starved, the value runs to the text's end.
  std::optional<End> scan(Lookahead& text);

  size_t begin() const { return begin_; }
  size_t position() const { return position_; }
  // What lies before it is part of the value, whatever follows.
  size_t settled(const Lookahead& text) const;
  // One blank at each end of a value belongs to the tags, and so does a tag's indent.
  size_t end_before(const Lookahead& text, size_t tag) const;

 private:
  void read_tag(Lookahead& text);
  void read_opener(Lookahead& text, const OpeningTag& tag);
  void read_closer(Lookahead& text, const ClosingTag& tag);
  bool has_opened(const Lookahead& text, const ClosingTag& tag) const;
  bool starts_line(const Lookahead& text) const;
  bool is_due(const OpeningTag& key) const;
  Fit best_fit() const { return best_ ? best_->fit : Fit::weak; }
  bool note(const Lookahead& text, Fit fit, bool own, bool nested);

  const XmlCall& call_;
  std::string key_;
  bool may_be_string_;
  bool inline_;  // no newline follows the opening tag, so none is expected before the others
  size_t begin_;

  size_t position_;
  size_t claimed_ = 0;  // tags before it are the sequel of an earlier one
  // The parameters that are open inside the value: those on lines of their own, and the others.
  int open_blocks_ = 0;
  int open_inline_ = 0;
  int open_functions_ = 0;
  size_t first_end_ = kNowhere;
  std::optional<End> best_;
  bool moved_on_ = false;  // a parameter or a call has begun since the best end
};

}  // namespace nybble
