#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "device/backend.h"

namespace nybble {

struct OpenedBackend {
  std::unique_ptr<Backend> backend;
  std::string note;  // why "auto" chose the CPU, if it did
};

// `device` is auto, cpu, cuda[:N] or hip[:N]. GPU libraries are looked for beside libnybble.so,
// or beside a program that holds this code itself.
// "auto" throws if there is a GPU with a driver, and the back end that was built cannot use it.
// `cpu_threads` of 0 uses every core that this process may run on.
OpenedBackend open_backend(std::string_view device, int cpu_threads = 0);

// The files that hold our code for such a device: that file and, for a GPU, its library.
std::vector<std::filesystem::path> program_files(DeviceKind kind);

}  // namespace nybble
