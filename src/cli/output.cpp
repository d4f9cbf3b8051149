#include "cli/output.h"

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "kernels/catalog/named_gpus.h"

namespace nybble::cli {

void print_text(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail("cannot write to standard output: {}", std::strerror(errno));
  }
}

void print_note(std::string_view text) { std::fwrite(text.data(), 1, text.size(), stderr); }

std::string describe_device(const DeviceInfo& device) {
  return format_text("{} ({}, {}, {:.1f} GiB)", device.name, device.architecture,
                     processors_text(device), static_cast<double>(device.memory_bytes) / 0x1p30);
}

std::string safe_for_terminal(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte >= 0x80 && byte < 0xA0 && safe.ends_with('\xC2')) {
      safe.pop_back();  // U+0080 to U+009F
    } else if ((byte >= 0x20 && byte != 0x7F) || letter == '\n' || letter == '\t') {
      safe += letter;
    }
  }
  return safe;
}

}  // namespace nybble::cli
