#include <algorithm>

#include "base/log.h"
#include "cli/command.h"
#include "cli/output.h"
#include "options/arguments.h"

namespace nybble::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

// Returns the status of a command line that names no command.
int run_without_command(const std::vector<std::string>& arguments,
                        const std::vector<std::unique_ptr<Command>>& commands) {
  if (arguments.empty()) {
    print_note(program_help(commands));
    return kWrongUsage;
  }
  const std::string& first = arguments.front();
  if (first == "--version") {
    print_line("nybble {}", version());
  } else if (first == "--help" || first == "-h" || first == "help") {
    print_text(program_help(commands));
  } else {
    std::vector<std::string> known = {"--help", "--version"};
    for (const auto& command : commands) known.push_back(command->name());
    fail("there is no command {}; {}", abridged(first), suggestion(first, known));
  }
  return 0;
}

}  // namespace

int run_command_line(const std::vector<std::string>& arguments,
                     const std::vector<std::unique_ptr<Command>>& commands) {
  const auto named = std::ranges::find_if(commands, [&](const auto& command) {
    return !arguments.empty() && arguments.front() == command->name();
  });
  int failure = kWrongUsage;
  try {
    if (named == commands.end()) return run_without_command(arguments, commands);
    Command& command = **named;
    std::vector<Flag> flags = command.flags();
    if (!set_flags(flags, std::span(arguments).subspan(1))) {
      flags.push_back(config_flag());
      print_text(command_help(command, flags));
      return 0;
    }
    failure = kFailed;
    return command.run();
  } catch (const std::exception& error) {
    log_line(LogLevel::error, error.what());
    return failure;
  }
}

}  // namespace nybble::cli
