#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "options/flags.h"

namespace nybble::cli {

class Command {
 public:
  Command(std::string name, std::string summary)
      : name_(std::move(name)), summary_(std::move(summary)) {}
  virtual ~Command() = default;

  const std::string& name() const { return name_; }
  const std::string& summary() const { return summary_; }

  // They write into this object.
  virtual std::vector<Flag> flags() = 0;
  // Returns the exit status.
  virtual int run() = 0;

 private:
  std::string name_;
  std::string summary_;
};

// One file each, and an entry in run_program.
std::unique_ptr<Command> serve_command();
std::unique_ptr<Command> run_command();
std::unique_ptr<Command> pull_command();
std::unique_ptr<Command> connect_command();
std::unique_ptr<Command> explain_command();
std::unique_ptr<Command> bench_command();
std::unique_ptr<Command> tune_command();
std::unique_ptr<Command> selftest_command();
std::unique_ptr<Command> eval_command();
std::unique_ptr<Command> quantize_command();

// Parses `arguments`, which leave out the program's name, and runs the command that they name.
// Returns the command's status, 1 if it throws, or 2 for a wrong command line.
int run_command_line(const std::vector<std::string>& arguments,
                     const std::vector<std::unique_ptr<Command>>& commands);

}  // namespace nybble::cli
