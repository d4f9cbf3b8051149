// A command and its flags as plain data, so that only one file includes the flag parser.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace nybble::cli {

struct Flag {
  enum class Takes : uint8_t {
    nothing,    // `set` gets "true", or "false" for a name that is declared as !--no-x
    value,      // the last one given counts
    object,     // the same for a JSON object, whose members may also come as --flag.key=value
    json_list,  // the same for a JSON list
    repeated,   // one value each time, and `set` gets them all in turn
    list,       // the same, with any number of values each time
    secrets,    // a list, where a value that is left empty is passed on and not skipped
  };

  std::string names;  // "-p,--prompt"; a name without dashes is positional
  std::string value_name;
  std::string help;
  // Throws an Error that says what the value must be. The flag's name is added to it.
  std::function<void(const std::string& value)> set;
  Takes takes = Takes::value;
  std::string group = "OPTIONS";  // a heading in --help; empty hides the flag
};

inline bool takes_several(const Flag& flag) {
  return flag.takes == Flag::Takes::list || flag.takes == Flag::Takes::secrets;
}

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

// One file each, and one line in main.cpp.
std::unique_ptr<Command> serve_command();
std::unique_ptr<Command> run_command();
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
