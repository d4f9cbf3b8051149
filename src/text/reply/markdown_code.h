// Follows the code in Markdown: fenced blocks, indented blocks and spans between backticks.
#pragma once

#include <cstddef>
#include <vector>

#include "text/reply/scanning.h"

namespace nybble {

// It follows CommonMark, but takes any indent or list marker before a fence. Where a model closes
// its code in a way that CommonMark does not know, the text so far counts as code, and yet the code
// stays open: open code proves nothing, so neither reading loses.
class MarkdownCode {
 public:
  // `position` grows with each byte. If the byte shows that code has closed, returns where that
  // code began, and otherwise kNowhere. The text's end is pushed as a newline.
  size_t push(char byte, size_t position);

  // Where the outermost fence or span that is open began, or kNowhere.
  size_t opened_at() const { return open_.empty() ? kNowhere : open_.front().position; }
  // The last byte is in an indented block, which needs no closing.
  bool indented() const { return line_.indented; }
  // The best guess for the last byte, for one who cannot wait to see whether the code closes.
  bool seems_code() const;

 private:
  // Of backticks or tildes.
  struct Run {
    char mark = 0;
    size_t length = 0;
    size_t position = 0;
    size_t column = 0;
    int quotes = 0;        // the block quotes around it
    bool fence = false;    // or else it opens a span
    bool first = false;    // only indents and the markers of quotes and lists precede it
    bool escaped = false;  // a backslash precedes it
    bool after_blank = false;
  };
  struct Line {
    size_t position = 0;
    size_t column = 0;
    int indent = 0;  // since the last marker
    int quotes = 0;
    bool margin = true;   // it has only had indents and the markers of quotes and lists
    bool marker = false;  // of a list, among those
    bool heading = false;
    bool indented = false;  // it is in an indented block
    Run last_run;
    bool bare = false;  // only blanks follow that run
    bool word = false;  // only a word follows it, such as a language's name
  };

  size_t end_run(char next);
  void open_or_close_span(Run run, char next);
  void read_margin(char byte);
  void end_line(size_t position);
  void end_paragraph();
  void open_fence(Run run);

  std::vector<Run> open_;  // outermost first
  Run run_;                // being read
  Line line_;
  bool may_indent_ = true;  // an indented block cannot interrupt a paragraph
  bool escaping_ = false;   // the last byte is a backslash that none escapes
  char previous_ = '\n';
};

}  // namespace nybble
