// The text of --help.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cli/command.h"

namespace nybble::cli {

std::string program_help(const std::vector<std::unique_ptr<Command>>& commands);
std::string command_help(const Command& command, const std::vector<Flag>& flags);

}  // namespace nybble::cli
