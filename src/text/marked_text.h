// Text that remembers which of its bytes a chat template wrote. Only those may spell a control
// token: the rest came from a client, and stays text.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace nybble {

class MarkedText {
 public:
  MarkedText() = default;
  explicit MarkedText(std::string text, bool trusted = false);

  const std::string& text() const { return text_; }
  size_t size() const { return text_.size(); }
  size_t memory_bytes() const { return text_.size() + trusted_.size() * sizeof(Range); }

  // `part` is a view into text().
  bool is_trusted(std::string_view part) const;
  bool is_trusted() const { return is_trusted(text_); }

  void append(std::string_view more, bool trusted = false);
  // `part` is a view into source.text(), and keeps its marks.
  void append(const MarkedText& source, std::string_view part);
  MarkedText part(std::string_view part) const;

 private:
  struct Range {
    size_t begin;
    size_t end;
  };

  void trust(Range range);
  Range range_of(std::string_view part) const;
  std::vector<Range>::const_iterator first_ending_after(size_t position) const;

  std::string text_;
  std::vector<Range> trusted_;  // in order, none empty, and no two touching
};

}  // namespace nybble
