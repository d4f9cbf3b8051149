// The only file that includes CLI11, which is slow to compile.
#include <CLI/CLI.hpp>

#include <algorithm>
#include <set>

#include "cli/arguments.h"
#include "cli/command.h"
#include "cli/flag_values.h"
#include "cli/output.h"
#include "core/log.h"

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
    CLI::Option* option = app.add_flag_function(ordinary_names(flag), set_switch, flag.help);
    option->take_last()->group(flag.group);
    return;
  }
  const auto set_each = [set](const CLI::results_t& values) {
    const bool marked = values == CLI::results_t{"{}", "%%"};  // as no empty list, by CLI11
    for (const std::string& value : std::span(values).first(marked ? 1 : values.size())) set(value);
    return true;
  };
  CLI::Option* option = app.add_option(ordinary_names(flag), set_each, flag.help);
  option->type_name(flag.value_name)->group(flag.group);
  if (flag.takes == Flag::Takes::repeated || flag.takes == Flag::Takes::list) {
    option->take_all();
  } else {
    option->take_last();
  }
  if (flag.takes == Flag::Takes::list) option->expected(1, -1)->allow_extra_args();
}

// `arguments` begin with the command's name.
void set_flags(CLI::App& app, Command& command, const std::vector<std::string>& arguments) {
  std::string config;
  std::vector<Flag> flags = command.flags();
  flags.push_back(text_flag("--config", "FILE", "A YAML file of further flags", config));
  std::vector<std::string> plain = plain_arguments(std::span(arguments).subspan(1), flags);

  std::set<std::string> given;
  for (const Flag& flag : flags) {
    // Declaring a flag takes time for each one before it, and there are hundreds of hidden ones.
    const auto is_used = [&](const std::string& argument) {
      return flag.names.find(argument.substr(0, argument.find('='))) != std::string::npos;
    };
    if (flag.group.empty() && std::none_of(plain.begin(), plain.end(), is_used)) continue;
    add_flag(*app.get_subcommand(command.name()), flag, given);
  }
  std::reverse(plain.begin(), plain.end());
  plain.push_back(command.name());
  app.parse(plain);
  if (given.contains("--config")) apply_config_file(config, flags, given);
}

}  // namespace

int run_command_line(const std::vector<std::string>& arguments,
                     const std::vector<std::unique_ptr<Command>>& commands) {
  CLI::App app("Runs 4-bit language models from their Hugging Face checkpoints.", "nybble");
  app.set_version_flag("--version", format_text("nybble {}", version()));
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(36);
  app.get_formatter()->enable_default_flag_values(false);
  Command* chosen = nullptr;
  for (const auto& command : commands) {
    app.add_subcommand(command->name(), command->summary());
    if (!arguments.empty() && arguments.front() == command->name()) chosen = command.get();
  }

  try {
    if (chosen == nullptr) {
      app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
      print_note(app.help());
      return kWrongUsage;
    }
    set_flags(app, *chosen, arguments);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  } catch (const Error& error) {
    log_line(LogLevel::error, error.what());
    return kWrongUsage;
  }

  try {
    return chosen->run();
  } catch (const std::exception& error) {
    log_line(LogLevel::error, error.what());
    return kFailed;
  }
}

}  // namespace nybble::cli
