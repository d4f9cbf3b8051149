#include "text/marked_text.h"

#include <algorithm>
#include <utility>

namespace nybble {

MarkedText::MarkedText(std::string text, bool trusted) : text_(std::move(text)) {
  if (trusted) trust({0, text_.size()});
}

bool MarkedText::is_trusted(std::string_view part) const {
  if (part.empty()) return true;
  const Range wanted = range_of(part);
  const auto range = first_ending_after(wanted.begin);
  return range != trusted_.end() && range->begin <= wanted.begin && range->end >= wanted.end;
}

void MarkedText::append(std::string_view more, bool trusted) {
  if (trusted) trust({size(), size() + more.size()});
  text_ += more;
}

void MarkedText::append(const MarkedText& source, std::string_view part) {
  if (part.empty()) return;
  const auto [begin, end] = source.range_of(part);
  for (auto range = source.first_ending_after(begin);
       range != source.trusted_.end() && range->begin < end; ++range) {
    trust({size() + std::max(range->begin, begin) - begin,
           size() + std::min(range->end, end) - begin});
  }
  text_ += part;
}

MarkedText MarkedText::part(std::string_view part) const {
  MarkedText result;
  result.append(*this, part);
  return result;
}

void MarkedText::trust(Range range) {
  if (range.begin == range.end) return;
  if (!trusted_.empty() && trusted_.back().end == range.begin) {
    trusted_.back().end = range.end;
  } else {
    trusted_.push_back(range);
  }
}

MarkedText::Range MarkedText::range_of(std::string_view part) const {
  const auto begin = static_cast<size_t>(part.data() - text_.data());
  return {begin, begin + part.size()};
}

std::vector<MarkedText::Range>::const_iterator MarkedText::first_ending_after(
    size_t position) const {
  return std::partition_point(trusted_.begin(), trusted_.end(),
                              [&](const Range& range) { return range.end <= position; });
}

}  // namespace nybble
