// Results go to standard output, and everything else to standard error.
#pragma once

#include <string>
#include <string_view>

#include "base/error.h"
#include "base/version.h"
#include "device/device_info.h"

namespace nybble::cli {

// Writes to standard output at once. Throws if that fails.
void print_text(std::string_view text);
// Writes to standard error.
void print_note(std::string_view text);

template <class... Args>
void print_line(fmt::format_string<Args...> pattern, Args&&... args) {
  print_text(format_erased(pattern, fmt::make_format_args(args...)) + '\n');
}

// "NVIDIA H200 (sm_90, 132 multiprocessors, 140.4 GiB)"
std::string describe_device(const DeviceInfo& device);

// Without the control characters by which a model's output could command a terminal.
std::string safe_for_terminal(std::string_view text);

}  // namespace nybble::cli
