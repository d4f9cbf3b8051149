#include "text/reply/xml_values.h"

#include <algorithm>
#include <utility>

namespace nybble {
namespace {

using Next = Sequel::Next;

constexpr size_t kDeepestIndent = 32;

bool is_followed_properly(Lookahead& text, const ClosingTag& tag) {
  const size_t next = text.skip(tag.end);
  return text.is(next, "</function>") || text.is(next, "<parameter=");
}

// The text may stop in the middle of a tag.
bool ends_with_fragment(Lookahead& text, size_t at) {
  return text.ends_in(at, "</") || text.ends_in(at, "<parameter") || text.ends_in(at, kCallOpen) ||
         text.ends(skip_call_openers(text, at));
}

}  // namespace

std::optional<OpeningTag> call_head(Lookahead& text, size_t at, const ToolSet& tools) {
  const size_t function = skip_call_openers(text, at);
  const auto tag = function_tag(text, function, tools.names());
  if (!tag || !(tag->known || (function > at && tag->whole))) return std::nullopt;
  // A name makes no call until another of the call's tags follows it.
  const size_t next = text.skip(tag->end);
  const auto closer = closing_tag(text, next);
  const bool goes_on = closer ? closer->resembles_markup() && closer->name != "parameter"
                              : parameter_tag(text, next, {}).has_value();
  return goes_on ? tag : std::nullopt;
}

Sequel sequel_of(Lookahead& text, size_t at, const XmlCall& call, bool values_may_end) {
  Sequel sequel{.closers_end = at, .next_at = text.skip(at)};
  for (int count = 0; const auto tag = closing_tag(text, sequel.next_at); ++count) {
    if (values_may_end && count == kMaxRepeats) {
      sequel.next = Next::end;
      return sequel;
    }
    if (sequel.closes_call && !tag->resembles_markup() && !tag->name.empty()) break;
    if (values_may_end && tag->name == "parameter" && is_followed_properly(text, *tag)) {
      return sequel;
    }
    sequel.closes_function = sequel.closes_function || tag->name.starts_with("fun");
    sequel.closes_call = sequel.closes_call || tag->name.starts_with("tool");
    sequel.closers_end = tag->end;
    sequel.next_at = text.skip(tag->end);
  }
  if (ends_with_fragment(text, sequel.next_at)) {
    sequel.next = Next::end;
    sequel.closers_end = sequel.next_at = text.size();
  } else if (auto key = parameter_tag(text, sequel.next_at, call.keys)) {
    sequel.next = Next::key;
    sequel.key = std::move(*key);
  } else if (call_head(text, sequel.next_at, call.tools)) {
    sequel.next = Next::call;
  }
  return sequel;
}

ValueScanner::ValueScanner(const Lookahead& text, size_t at, const XmlCall& call, std::string key,
                           bool may_be_string)
    : call_(call),
      key_(std::move(key)),
      may_be_string_(may_be_string),
      inline_(at == text.size() || (text[at] != '\n' && text[at] != '\r')),
      begin_(at + (at < text.size() && is_blank(text[at]) ? 1 : 0)),
      position_(begin_) {}

std::optional<ValueScanner::End> ValueScanner::scan(Lookahead& text) {
  while (best_fit() != Fit::certain) {
    position_ = text.find(position_, '<');
    if (position_ == text.size()) break;
    read_tag(text);
    if (text.starved()) break;
    ++position_;
    if (call_.hasty && moved_on_ && best_ && !best_->nested) return best_;
  }
  if (text.starved() || !best_) return std::nullopt;
  // An example inside a value that was cut off must not pass for the value's end.
  const bool doubtful = best_->nested || best_->fit < Fit::ended;
  return text.cut() && doubtful ? std::nullopt : best_;
}

size_t ValueScanner::settled(const Lookahead& text) const {
  return std::min(first_end_, end_before(text, position_));
}

size_t ValueScanner::end_before(const Lookahead& text, size_t tag) const {
  const size_t from = std::max(begin_, tag - std::min(tag, kDeepestIndent));
  const size_t last = text.between(from, tag).find_last_not_of(" \t");
  if (last != kNowhere && text[from + last] == '\n') return from + last;
  return tag > begin_ && is_blank(text[tag - 1]) ? tag - 1 : tag;
}

// Nothing changes unless the text suffices to judge the tag.
void ValueScanner::read_tag(Lookahead& text) {
  if (call_.exact && !inline_) {
    const bool closes =
        position_ > begin_ && text[position_ - 1] == '\n' && text.is(position_, kParameterClose);
    if (closes) note(text, Fit::certain, true, false);
  } else if (const auto closer = closing_tag(text, position_)) {
    read_closer(text, *closer);
    const bool outer = closer->name == "function" || closer->name == "tool_call";
    if (outer && open_functions_ > 0 && !text.starved()) --open_functions_;
  } else if (const auto opener = parameter_tag(text, position_, call_.keys)) {
    read_opener(text, *opener);
  } else if (call_head(text, position_, call_.tools) && !text.starved()) {
    // One example may follow another.
    moved_on_ = best_ && best_->fit > (best_->nested ? Fit::likely : Fit::weak);
    if (!text.is(position_, kCallOpen)) ++open_functions_;
  }
}

void ValueScanner::read_opener(Lookahead& text, const OpeningTag& tag) {
  const bool on_line = starts_line(text);
  const bool ends_line = text.is(tag.end, '\n') && !text.is(tag.end + 1, kParameterClose);
  if (text.starved()) return;
  if (on_line && is_due(tag) && open_blocks_ == 0 && open_functions_ == 0) {
    if (best_fit() == Fit::weak) note(text, Fit::firm, false, false);
    moved_on_ = true;
  }
  ++(on_line || ends_line ? open_blocks_ : open_inline_);
}

void ValueScanner::read_closer(Lookahead& text, const ClosingTag& tag) {
  const bool proper = tag.name == "parameter";
  const bool outer = tag.name == "function" || tag.name == "tool_call";
  if (text.starved()) return;
  // Such as </param>, or the key's own name.
  const bool misspelt =
      !proper && !outer && (tag.resembles_markup() || tag.name == key_ || tag.name == call_.name);
  if (position_ < claimed_ || !(proper || outer || misspelt)) return;
  const bool on_line = starts_line(text);
  int& open = !on_line && open_inline_ > 0 ? open_inline_ : open_blocks_;
  // A value that is no string has no tags on lines of their own, unless it has ended before them.
  const bool nested = open > 0 && (may_be_string_ || inline_ || !on_line || best_fit() > Fit::weak);
  const bool own = proper && !nested;
  // The opening tag's newline cannot be the closing tag's too, unless the value is left out.
  const bool as_written = own && on_line && (inline_ || position_ > begin_);
  size_t after = tag.end;
  while (as_written && (text.is(after, "\n</parameter>") || text.is(after, kParameterClose))) {
    after = text.find(after, '>') + 1;  // The model has repeated itself.
  }
  Sequel sequel = sequel_of(text, after, call_, true);
  if (text.starved()) return;
  sequel.closes_function = sequel.closes_function || tag.name == "function";
  sequel.closes_call = sequel.closes_call || tag.name == "tool_call";

  const bool closes = sequel.closes_function || sequel.closes_call;
  const bool breaks_line = on_line || sequel.next == Next::end ||
                           text.between(tag.end, sequel.next_at).find('\n') != kNowhere;
  const bool goes_on = sequel.next == Next::key   ? (proper && on_line) || is_due(sequel.key)
                       : sequel.next == Next::end ? proper || closes || !text.cut()
                                                  : sequel.next == Next::call;
  Fit fit = Fit::weak;
  if (as_written && (sequel.next == Next::key || !may_be_string_ ||
                     (sequel.closes_function && (goes_on || call_.hasty)))) {
    fit = Fit::certain;
  } else if (breaks_line && goes_on) {
    fit = Fit::firm;
  } else if (breaks_line && proper && closes) {
    fit = Fit::ended;
  } else if ((own && on_line) || (breaks_line && sequel.closes_call)) {
    fit = Fit::likely;
  }
  if (nested && open_functions_ > 0) fit = std::min(fit, Fit::likely);  // It is an example's.
  if (misspelt && (fit == Fit::weak || best_fit() >= fit || has_opened(text, tag))) return;
  // After a </parameter>, the value needs no other tag to end it.
  const bool needless = !proper && best_ && best_->own && best_->fit > Fit::weak;
  if (best_ && best_->before_key && proper && nested && !on_line && fit == Fit::firm) {
    best_->fit = Fit::firm;  // The model has gone over to writing its tags in line.
  }
  if (!needless && note(text, fit, own, nested)) {
    best_->before_key = own && goes_on && sequel.next == Next::key;
  }
  if (proper && nested && (on_line || fit > Fit::weak || open_inline_ > 0)) --open;
  if (fit > Fit::weak) claimed_ = sequel.next == Next::key ? sequel.key.end : sequel.closers_end;
}

bool ValueScanner::has_opened(const Lookahead& text, const ClosingTag& tag) const {
  return text.between(begin_, position_).rfind("<" + std::string(tag.name)) != kNowhere;
}

bool ValueScanner::starts_line(const Lookahead& text) const {
  return inline_ || position_ == begin_ || text[end_before(text, position_)] == '\n';
}

bool ValueScanner::is_due(const OpeningTag& key) const {
  return key.known && !call_.given.contains(key.name);
}

// Returns whether it is the best end so far.
bool ValueScanner::note(const Lookahead& text, Fit fit, bool own, bool nested) {
  const End end{end_before(text, position_), position_, fit, own, nested};
  first_end_ = std::min(first_end_, end.value_end);
  // Tags that pair up inside the value were an example, if the value's own closer follows them.
  const bool first_own = own && fit >= Fit::ended && best_ && !best_->own;
  if (best_ && fit != Fit::certain && !first_own && (fit <= best_->fit || moved_on_)) return false;
  best_ = end;
  moved_on_ = false;
  return true;
}

}  // namespace nybble
