#include "text/reply/reply_parser.h"

#include <algorithm>
#include <array>
#include <utility>

namespace nybble {

using Kind = ReplyPiece::Kind;

ReplyParser::ReplyParser(ReplyFormat format)
    : format_(std::move(format)),
      phase_(format_.reasoning == Reasoning::none ? Phase::answer : Phase::start) {
  if (format_.calls != nullptr) calls_ = format_.calls->parser(format_.tools, out_);
}

ReplyPieces ReplyParser::push(std::string_view text) {
  read(characters_.push(text));
  return std::exchange(out_, {});
}

ReplyPieces ReplyParser::finish(bool cut) {
  read(characters_.finish());
  if (phase_ == Phase::start) leave_start();
  think(finder_.take());
  if (draft_ && !cut) {
    draft_->finish(cut);
    const bool only_calls =
        std::ranges::count(draft_pieces_, Kind::content, &ReplyPiece::kind) == 0;
    if (only_calls && !draft_pieces_.empty() && draft_pieces_.back().kind == Kind::call_end) {
      out_.insert(out_.end(), draft_pieces_.begin(), draft_pieces_.end());
      draft_text_.clear();
    }
  }
  dismiss_draft();
  if (calls_) calls_->finish(cut);
  return std::exchange(out_, {});
}

void ReplyParser::read(std::string_view text) {
  for (const char byte : text) {
    if (phase_ == Phase::start) {
      read_start(byte);
    } else if (phase_ == Phase::reasoning) {
      read_reasoning(byte);
    } else {
      read_answer(byte);
    }
  }
}

void ReplyParser::read_start(char byte) {
  start_ += byte;
  if (start_ == kThinkOpen) {
    phase_ = Phase::reasoning;
  } else if (!kThinkOpen.starts_with(start_)) {
    leave_start();
  }
}

void ReplyParser::leave_start() {
  phase_ = format_.reasoning == Reasoning::begun ? Phase::reasoning : Phase::answer;
  read(start_);
}

void ReplyParser::read_reasoning(char byte) {
  const std::array tags{kThinkClose, calls_ ? format_.calls->open_tag : kThinkClose};
  const TagFinder::Step step = finder_.push(byte, tags);
  think(step.text);
  if (step.tag == kThinkClose) {
    phase_ = Phase::after_reasoning;
  } else if (!step.tag.empty()) {
    if (!draft_) draft_ = format_.calls->parser(format_.tools, draft_pieces_);
    think(step.tag);
  }
}

void ReplyParser::read_answer(char byte) {
  if (phase_ == Phase::after_reasoning) {
    if (byte == '\n') return;
    dismiss_draft();
    phase_ = Phase::answer;
  }
  if (calls_) {
    calls_->push(byte);
  } else {
    add_piece(out_, Kind::content, {&byte, 1});
  }
}

void ReplyParser::think(std::string_view text) {
  if (!draft_) return write_reasoning(text);
  draft_text_ += text;
  for (const char byte : text) {
    draft_->push(byte);
    if (!draft_pieces_.empty() && draft_pieces_.back().kind == Kind::content) {
      return dismiss_draft();
    }
  }
}

// The newlines at either end belong to the tags.
void ReplyParser::write_reasoning(std::string_view text) {
  for (const char byte : text) {
    if (byte == '\n') {
      newlines_ += has_reasoned_ ? 1 : 0;
    } else {
      add_piece(out_, Kind::reasoning, std::string(std::exchange(newlines_, 0), '\n') + byte);
      has_reasoned_ = true;
    }
  }
}

void ReplyParser::dismiss_draft() {
  write_reasoning(std::exchange(draft_text_, {}));
  draft_.reset();
  draft_pieces_.clear();
}

}  // namespace nybble
