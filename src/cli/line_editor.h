// Reads messages from a terminal, with editing, history and pastes of many lines.
#pragma once

#include <memory>
#include <optional>
#include <string>

namespace nybble::cli {

// Standard input must be a terminal. It belongs to the thread that made it.
class LineEditor {
 public:
  // Null if the system has no libedit.
  static std::unique_ptr<LineEditor> open();

  virtual ~LineEditor() = default;
  // UTF-8, without its last line end. Nothing after Ctrl-D or Ctrl-C on an empty line.
  virtual std::optional<std::string> read() = 0;
  // Whether that was Ctrl-C.
  virtual bool interrupted() const = 0;
};

}  // namespace nybble::cli
