#include "text/reply/markdown_code.h"

#include <algorithm>
#include <string_view>
#include <utility>

namespace nybble {
namespace {

constexpr size_t kShortestFence = 3;
constexpr int kCodeIndent = 4;  // also the width of a tab
constexpr std::string_view kListMarkers = "-*+0123456789.)";

}  // namespace

size_t MarkdownCode::push(char byte, size_t position) {
  const size_t closed = run_.length > 0 && byte != run_.mark ? end_run(byte) : kNowhere;
  if (byte == '`' || byte == '~') {
    if (run_.length == 0) {
      run_ = {.mark = byte,
              .position = position,
              .column = line_.column,
              .quotes = line_.quotes,
              .first = line_.margin,
              .escaped = escaping_,
              .after_blank = is_blank(previous_)};
    }
    ++run_.length;
  } else if (!is_blank(byte)) {
    line_.word = is_letter(byte) && (line_.word || previous_ == '`');
    line_.bare = false;
  } else if (byte == ' ') {
    line_.word = false;
  }
  if (byte == '\n') {
    end_line(position);
  } else {
    if (line_.margin) read_margin(byte);
    line_.column += byte == '\t' ? kCodeIndent : 1;
  }
  escaping_ = byte == '\\' && !escaping_;
  previous_ = byte;
  return closed;
}

bool MarkdownCode::seems_code() const {
  // A backtick on an earlier line is more often a stray one.
  return line_.indented || std::ranges::any_of(open_, [&](const Run& open) {
           return open.fence || open.length >= kShortestFence || open.position >= line_.position;
         });
}

size_t MarkdownCode::end_run(char next) {
  const Run run = std::exchange(run_, {});
  if (run.mark == '~' && run.length < kShortestFence) {
    line_.bare = false;
    return kNowhere;
  }
  // A line with more backticks opens a span, not a fence.
  if (line_.last_run.mark == '`' && run.mark == '`' && !open_.empty() &&
      open_.back().position == line_.last_run.position) {
    open_.back().fence = false;
  }
  line_.last_run = run;
  line_.bare = true;
  line_.word = false;

  const auto closed = std::ranges::find_if(open_, [&](const Run& open) {
    return open.mark == run.mark &&
           (open.fence ? run.length >= open.length : run.length == open.length);
  });
  // As in "a stray ` and then `code`", where CommonMark would pair the first two.
  const bool opens = closed != open_.end() && !closed->fence && run.after_blank && is_letter(next);
  const size_t begin = closed == open_.end() || opens ? kNowhere : closed->position;
  if (run.first && run.length >= kShortestFence) {
    end_paragraph();
    open_fence(run);
  } else if (run.mark == '`') {
    open_or_close_span(run, next);
  }
  return begin;
}

void MarkdownCode::open_or_close_span(Run run, char next) {
  const auto closed = std::ranges::find_if(
      open_, [&](const Run& open) { return !open.fence && open.length == run.length; });
  if (closed != open_.end()) {
    open_.erase(closed, open_.end());
    // After a stray backtick, this is the one that was meant to open a span.
    if (!run.after_blank || is_blank(next)) return;
  } else if (run.escaped && --run.length == 0) {
    return;
  }
  open_.push_back(run);
}

void MarkdownCode::read_margin(char byte) {
  if (is_blank(byte)) {
    if (line_.marker) end_paragraph();
    if (byte != '\r') line_.indent += byte == '\t' ? kCodeIndent : 1;
    return;
  }
  if ((may_indent_ || line_.marker) && line_.indent >= kCodeIndent) line_.indented = true;
  if (byte == '>') {
    ++line_.quotes;
  } else if (kListMarkers.find(byte) != kNowhere) {
    line_.marker = true;
  } else {
    line_.heading = byte == '#';
    if (line_.heading) end_paragraph();
    line_.margin = false;
  }
  line_.indent = -1;  // One blank belongs to a marker.
}

void MarkdownCode::end_line(size_t position) {
  const Run& run = line_.last_run;
  const bool blank = line_.margin && !line_.marker;
  may_indent_ = blank || line_.indented || line_.heading;
  if (blank) end_paragraph();
  if (line_.bare && run.first && !line_.marker) {
    const auto closed = std::ranges::find_if(open_, [&](const Run& open) {
      return open.fence && open.position < run.position && open.mark == run.mark &&
             open.length <= run.length && open.quotes == run.quotes &&
             run.column < open.column + kCodeIndent;
    });
    may_indent_ = may_indent_ || closed != open_.end();
    open_.erase(closed, open_.end());
  } else if (line_.word && run.length >= kShortestFence && !open_.empty() && !open_.back().fence &&
             open_.back().position == run.position) {
    end_paragraph();  // As in "Like this: ```xml".
    open_fence(run);
  }
  line_ = {.position = position};
}

// A span ends with its paragraph. Spans come last in open_, since a fence ends a paragraph too.
void MarkdownCode::end_paragraph() {
  while (!open_.empty() && !open_.back().fence) open_.pop_back();
}

// One inside another counts if the outer is never closed, unless its closer would do for both.
void MarkdownCode::open_fence(Run run) {
  run.fence = true;
  const auto covers = [&](const Run& open) {
    return open.mark == run.mark && open.length <= run.length;
  };
  if (std::ranges::none_of(open_, covers)) open_.push_back(run);
}

}  // namespace nybble
