// The only file that includes CLI11, which is slow to compile.
#include <CLI/CLI.hpp>

#include <algorithm>
#include <set>

#include "base/log.h"
#include "cli/arguments.h"
#include "cli/command.h"
#include "cli/flag_values.h"
#include "cli/help.h"
#include "cli/output.h"
#include "server/json.h"

namespace nybble::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

// Without short names of several letters, which plain_arguments() has replaced.
std::string ordinary_names(const Flag& flag) {
  std::string names;
  for (const std::string& name : split(flag.names, ',')) {
    if (name.size() > 2 && name[0] == '-' && name[1] != '-') continue;
    names += (names.empty() ? "" : ",") + name;
  }
  return names;
}

void add_flag(CLI::App& app, const Flag& flag, std::set<std::string>& given) {
  const auto set = [name = main_name(flag), set = flag.set, &given](const std::string& value) {
    given.insert(name);
    try {
      set(value);
    } catch (const Error& error) {
      fail("{} {}", name, error.what());
    }
  };
  if (flag.takes == Flag::Takes::nothing) {
    const auto set_switch = [set](int64_t count) { set(count > 0 ? "true" : "false"); };
    app.add_flag_function(ordinary_names(flag), set_switch)->take_last();
    return;
  }
  const auto set_each = [set](const CLI::results_t& values) {
    const bool marked = values == CLI::results_t{"{}", "%%"};  // as no empty list, by CLI11
    for (const std::string& value : std::span(values).first(marked ? 1 : values.size())) set(value);
    return true;
  };
  CLI::Option* option = app.add_option(ordinary_names(flag), set_each);
  if (flag.takes == Flag::Takes::repeated || takes_several(flag)) {
    option->take_all();
  } else {
    option->take_last();
  }
  if (takes_several(flag)) option->expected(1, -1)->allow_extra_args();
}

Flag config_flag(std::string& path) {
  return text_flag("--config", "FILE", "A YAML file of further flags", path);
}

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
    fail("there is no command {}; {}", server::abridged(first), suggestion(first, known));
  }
  return 0;
}

}  // namespace

void parse_flags(std::vector<Flag> flags, std::span<const std::string> arguments) {
  std::string config;
  flags.push_back(config_flag(config));
  std::vector<std::string> plain = plain_arguments(arguments, flags);

  CLI::App app;
  app.set_help_flag();
  std::set<std::string> given;
  for (const Flag& flag : flags) {
    // Declaring a flag takes time for each one before it, and there are hundreds of hidden ones.
    const auto is_used = [&](const std::string& argument) {
      return flag.names.find(argument.substr(0, argument.find('='))) != std::string::npos;
    };
    if (flag.group.empty() && std::none_of(plain.begin(), plain.end(), is_used)) continue;
    add_flag(app, flag, given);
  }
  std::reverse(plain.begin(), plain.end());
  try {
    app.parse(plain);
  } catch (const CLI::ParseError& error) {
    fail("{}; see --help", error.what());
  }
  if (given.contains("--config")) apply_config_file(config, flags, given);
}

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
    std::vector<Flag> listed = flags;
    std::string config;
    listed.push_back(config_flag(config));
    const auto own = std::span(arguments).subspan(1);
    if (plain_arguments(own, listed) == std::vector<std::string>{"--help"}) {
      print_text(command_help(command, listed));
      return 0;
    }
    parse_flags(std::move(flags), own);
    failure = kFailed;
    return command.run();
  } catch (const std::exception& error) {
    log_line(LogLevel::error, error.what());
    return failure;
  }
}

}  // namespace nybble::cli
