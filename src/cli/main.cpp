#include "cli/command.h"

int main(int argc, char** argv) {
  using namespace nybble::cli;
  std::vector<std::unique_ptr<Command>> commands;
  commands.push_back(serve_command());
  commands.push_back(run_command());
  commands.push_back(explain_command());
  commands.push_back(bench_command());
  commands.push_back(eval_command());
  commands.push_back(quantize_command());
  commands.push_back(tune_command());
  commands.push_back(selftest_command());
  return run_command_line({argv + 1, argv + argc}, commands);
}
