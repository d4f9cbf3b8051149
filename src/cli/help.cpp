#include <algorithm>
#include <string_view>
#include <utility>
#include "cli/command.h"

#include "base/error.h"

namespace nybble::cli {
namespace {

// Each begins with its command's name. The program's own help shows the first three.
constexpr std::string_view kExamples[] = {
    R"(run HuggingFaceTB/SmolLM2-135M-Instruct --quantize nvfp4 -p "Name three rivers.")",
    "serve nvidia/Qwen3.6-27B-NVFP4 --max-model-len 32K",
    "explain nvidia/Qwen3.6-27B-NVFP4 --device rtx5090",
    R"(run nvidia/Qwen3.6-27B-NVFP4 --system "Answer in French.")",
    "serve ./checkpoint --host 0.0.0.0 --port 8082 --api-key SECRET",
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

}  // namespace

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
    if (!flag.group.empty() && std::ranges::count(groups, flag.group) == 0) {
      groups.push_back(flag.group);
    }
  }
  text += " [FLAGS]\n";
  for (const std::string& group : groups) {
    text += format_text("\n{}\n", group);
    for (const Flag& flag : flags) {
      if (flag.group == group) text += row(label(flag), flag.help, kLabelWidth);
    }
  }
  text += "\nEXAMPLES\n";
  for (const std::string_view example : kExamples) {
    if (example.starts_with(command.name() + ' ')) text += format_text("  nybble {}\n", example);
  }
  return text;
}

}  // namespace nybble::cli
