#include "engine/output_text.h"

#include <algorithm>
#include <utility>

namespace nybble {

OutputText::OutputText(std::vector<std::string> stops, bool include_stop)
    : stops_(std::move(stops)), include_stop_(include_stop) {}

std::string OutputText::push(std::string_view bytes, bool may_stop) {
  const size_t old_size = held_.size();
  held_ += characters_.push(bytes);
  if (may_stop && cut_at_stop(old_size)) return std::exchange(held_, {});
  const size_t safe = first_unsafe_byte();
  std::string text = held_.substr(0, safe);
  held_.erase(0, safe);
  return text;
}

std::string OutputText::finish() {
  if (stop_string_) return {};
  return std::exchange(held_, {}) + characters_.finish();
}

// The match that ends first wins, and then the longest, so token boundaries make no difference.
bool OutputText::cut_at_stop(size_t old_size) {
  std::pair<size_t, size_t> best(std::string::npos, 0);  // end and start
  for (const std::string& stop : stops_) {
    const size_t start = held_.find(stop, old_size - std::min(old_size, stop.size() - 1));
    if (start == std::string::npos || std::pair(start + stop.size(), start) >= best) continue;
    best = {start + stop.size(), start};
    stop_string_ = stop;
  }
  if (stop_string_) held_.resize(include_stop_ ? best.first : best.second);
  return stop_string_.has_value();
}

size_t OutputText::first_unsafe_byte() const {
  for (size_t start = 0; start < held_.size(); ++start) {
    const std::string_view tail = std::string_view(held_).substr(start);
    for (const std::string& stop : stops_) {
      if (stop.size() > tail.size() && stop.starts_with(tail)) return start;
    }
  }
  return held_.size();
}

}  // namespace nybble
