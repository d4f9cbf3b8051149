// The only file that includes CLI11, which is slow to compile.
#include <CLI/CLI.hpp>

#include <algorithm>

#include "cli/command.h"
#include "cli/output.h"
#include "core/log.h"

namespace nybble::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

void add_flag(CLI::App& app, const Flag& flag) {
  const std::string name = flag.names.substr(flag.names.rfind(',') + 1);
  const auto set = [name, set = flag.set](const std::string& value) {
    try {
      set(value);
    } catch (const Error& error) {
      throw CLI::ValidationError(format_text("{} {}", name, error.what()));
    }
  };
  if (flag.takes == Flag::Takes::nothing) {
    const auto set_switch = [set](int64_t count) { set(count > 0 ? "true" : "false"); };
    CLI::Option* option = app.add_flag_function(flag.names, set_switch, flag.help);
    option->take_last()->group(flag.group);
    return;
  }
  const auto set_each = [set](const CLI::results_t& values) {
    for (const std::string& value : values) set(value);
    return true;
  };
  CLI::Option* option = app.add_option(flag.names, set_each, flag.help);
  option->type_name(flag.value_name)->group(flag.group);
  if (flag.takes == Flag::Takes::value) {
    option->take_last();
  } else {
    option->take_all();
  }
  if (flag.takes == Flag::Takes::list) option->expected(1, -1)->allow_extra_args();
}

// vLLM reads --max_model_len as --max-model-len, and has one short name of two letters.
std::string respell(const std::string& argument, CLI::App& app) {
  const size_t length = std::min(argument.find('='), argument.size());
  std::string name = argument.substr(0, length);
  if (name == "-tp") name = "--tensor-parallel-size";
  if (!name.starts_with("--")) return argument;
  std::replace(name.begin(), name.end(), '_', '-');
  for (const CLI::App* command : app.get_subcommands(nullptr)) {
    if (command->get_option_no_throw(name) != nullptr) return name + argument.substr(length);
  }
  return argument;
}

}  // namespace

int run_command_line(const std::vector<std::string>& arguments,
                     const std::vector<std::unique_ptr<Command>>& commands) {
  CLI::App app("Runs 4-bit language models from their Hugging Face checkpoints.", "nybble");
  app.set_version_flag("--version", format_text("nybble {}", version()));
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(36);
  app.get_formatter()->enable_default_flag_values(false);
  for (const auto& command : commands) {
    CLI::App* parser = app.add_subcommand(command->name(), command->summary());
    for (const Flag& flag : command->flags()) add_flag(*parser, flag);
  }

  std::vector<std::string> reversed;
  for (auto argument = arguments.rbegin(); argument != arguments.rend(); ++argument) {
    reversed.push_back(respell(*argument, app));
  }
  try {
    app.parse(reversed);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }

  for (const auto& command : commands) {
    if (!app.got_subcommand(command->name())) continue;
    try {
      return command->run();
    } catch (const std::exception& error) {
      log_line(LogLevel::error, error.what());
      return kFailed;
    }
  }
  print_note(app.help());
  return kWrongUsage;
}

}  // namespace nybble::cli
