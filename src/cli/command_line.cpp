// Finds the command that a command line names, and writes --help.
#include <algorithm>
#include <utility>

#include "base/log.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/program.h"
#include "options/arguments.h"

namespace nybble::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

// Each begins with its command's name. The program's own help shows the first three.
constexpr std::string_view kExamples[] = {
    R"(run HuggingFaceTB/SmolLM2-135M-Instruct --quantize nvfp4 -p "Name three rivers.")",
    "serve nvidia/Qwen3.6-27B-NVFP4 --max-model-len 32K",
    "explain nvidia/Qwen3.6-27B-NVFP4 --device rtx5090",
    "serve ./checkpoint --host 0.0.0.0 --port 8082 --api-key SECRET",
    "pull nvidia/Qwen3.6-27B-NVFP4",
    "connect claude",
    "connect codex --url http://127.0.0.1:8082",
    "bench nvidia/Qwen3.6-27B-NVFP4 --load-format dummy --sequences 1,32",
    "eval HuggingFaceTB/SmolLM2-135M-Instruct --quantize nvfp4 --text book.txt",
    "quantize HuggingFaceTB/SmolLM2-135M-Instruct ./smollm2-nvfp4",
    "tune nvidia/Qwen3.6-27B-NVFP4",
    "selftest --quick --filter linear",
};
constexpr size_t kProgramExamples = 3;

std::string row(std::string_view name, std::string_view text, int width) {
  constexpr size_t kColumns = 100;
  std::string done;
  std::string line = format_text("  {:<{}} ", name, width);
  for (const std::string& word : split(text, ' ')) {
    if (line.size() + 1 + word.size() > kColumns) {
      done += std::exchange(line, std::string(width + 3, ' ')) + '\n';
    }
    line += ' ' + word;
  }
  return done + line + '\n';
}

// The first name and the long one, without the other spellings: "-p, --prompt TEXT".
std::string label(const Flag& flag) {
  std::string first = split(flag.names, ',').front();
  if (!first.starts_with('-')) return first;
  std::string name = flag.main_name();
  if (flag.names.find('!') != std::string::npos) name.insert(2, "[no-]");
  if (!first.starts_with("--")) name = first + ", " + name;
  if (flag.value_name.empty()) return name;
  return format_text("{} {}{}", name, flag.value_name, flag.takes_several() ? "..." : "");
}

std::string program_help(const std::vector<std::unique_ptr<Command>>& commands) {
  std::string text =
      "Runs 4-bit language models from their Hugging Face checkpoints.\n\n"
      "Usage: nybble COMMAND [FLAGS]\n\nCOMMANDS\n";
  for (const auto& command : commands) text += row(command->name(), command->summary(), 8);
  text += "\nEXAMPLES\n";
  for (const std::string_view example : std::span(kExamples).first(kProgramExamples)) {
    text += format_text("  nybble {}\n", example);
  }
  return text +
         "\n`nybble COMMAND --help` lists its flags. `nybble --version` prints the version.\n";
}

std::string command_help(const Command& command, const std::vector<Flag>& flags) {
  constexpr int kLabelWidth = 35;
  std::string text = format_text("{}.\n\nUsage: nybble {}", command.summary(), command.name());
  std::vector<std::string> groups;
  for (const Flag& flag : flags) {
    if (!flag.names.starts_with('-')) text += ' ' + label(flag);
    if (!flag.help.empty() && std::ranges::count(groups, flag.group) == 0) {
      groups.push_back(flag.group);
    }
  }
  text += " [FLAGS]\n";
  for (const std::string& group : groups) {
    text += format_text("\n{}\n", group);
    for (const Flag& flag : flags) {
      if (flag.group == group && !flag.help.empty())
        text += row(label(flag), flag.help, kLabelWidth);
    }
  }
  text += "\nEXAMPLES\n";
  for (const std::string_view example : kExamples) {
    if (example.starts_with(command.name() + ' ')) text += format_text("  nybble {}\n", example);
  }
  return text;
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

int run_program(int argc, char** argv) {
  std::vector<std::unique_ptr<Command>> commands;
  for (const auto make :
       {serve_command, run_command, pull_command, connect_command, explain_command, bench_command,
        eval_command, quantize_command, tune_command, selftest_command}) {
    commands.push_back(make());
  }
  return run_command_line({argv + 1, argv + argc}, commands);
}

}  // namespace nybble::cli
